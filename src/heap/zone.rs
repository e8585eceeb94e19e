//! Zones: parts of the arena's addresses that hold different kinds of pages, and share no chunk.

use std::ops::{Index, IndexMut};

use crate::policy::tuning::{MAX_SMALL_PAGE, MAX_TINY_PAGE};

/// A page often outlives far larger ones around it, and would then pin a chunk that is mostly idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Zone {
    #[default]
    Tiny,
    Small,
    Large,
    /// The only zone with host chunks. No request looks here until the device is full.
    Spill,
}

impl Zone {
    pub const ALL: [Self; 4] = [Self::Tiny, Self::Small, Self::Large, Self::Spill];

    /// Where a page of `len` bytes belongs.
    #[inline(always)]
    pub fn of(len: usize) -> Self {
        Self::ALL[usize::from(len > MAX_TINY_PAGE) + usize::from(len > MAX_SMALL_PAGE)]
    }

    pub fn is_small(self) -> bool {
        matches!(self, Self::Tiny | Self::Small)
    }
}

/// One value for each zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PerZone<T>(pub [T; Zone::ALL.len()]);

impl<T> PerZone<T> {
    pub fn new(value: impl FnMut(Zone) -> T) -> Self {
        Self(Zone::ALL.map(value))
    }
}

impl PerZone<bool> {
    pub fn only(zone: Zone) -> Self {
        Self::new(|other| other == zone)
    }
}

impl<T> Index<Zone> for PerZone<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, zone: Zone) -> &T {
        &self.0[zone as usize]
    }
}

impl<T> IndexMut<Zone> for PerZone<T> {
    #[inline(always)]
    fn index_mut(&mut self, zone: Zone) -> &mut T {
        &mut self.0[zone as usize]
    }
}
