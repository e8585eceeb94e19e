//! What every layer knows of a region: its number, and what it was made with.

use crate::sync::{AtomicBool, AtomicU64, Ordering};

/// The number of a region in its pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RegionId(pub u8);

impl RegionId {
    /// The buffers that were put in no region.
    pub const REST: Self = Self(0);

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// How a [`Region`](crate::Region) is treated. By default its contents outlast a pause, and it is
/// not cold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionOptions {
    /// Whether a pause lets its contents go. That takes no time and no host memory, and its buffers
    /// are uninitialised again after the resume.
    pub discard: bool,
    /// Whether its memory is seldom used, and so should be the first to lie on the host under
    /// [`spill`](crate::Config::spill). See [`Pool::rebalance`](crate::Pool::rebalance).
    pub cold: bool,
}

impl RegionOptions {
    /// Sets [`discard`](Self#structfield.discard).
    #[must_use]
    pub fn discard(self, discard: bool) -> Self {
        Self { discard, ..self }
    }

    /// Sets [`cold`](Self#structfield.cold).
    #[must_use]
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }
}

/// One region. It lasts as long as its pool.
#[derive(Default)]
pub(crate) struct RegionState {
    pub id: RegionId,
    pub name: String,
    pub options: RegionOptions,
    is_paused: AtomicBool,
    /// The bytes of its buffers. Those of [the rest](RegionId::REST) are not counted here.
    pub live: AtomicU64,
}

impl RegionState {
    pub fn new(id: RegionId, name: &str, options: RegionOptions) -> Self {
        Self { id, name: name.into(), options, ..Self::default() }
    }

    pub fn is_rest(&self) -> bool {
        self.id == RegionId::REST
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Acquire)
    }

    /// Says whether that was a change.
    pub fn set_paused(&self, is_paused: bool) -> bool {
        self.is_paused.swap(is_paused, Ordering::AcqRel) != is_paused
    }
}
