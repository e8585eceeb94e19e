//! Zones: parts of the arena's addresses that hold different kinds of pages, and share no chunk.
//!
//! There is one for pages of up to 64 KiB, one for those of up to 1 MiB, one for larger ones, and
//! one for spilling. Without them, a program that keeps a small result from each step would hold a
//! large chunk in place with each. Whole idle chunks move between zones, and when all else fails a
//! page takes a hole in another.

use std::ops::{Index, IndexMut};

use smallvec::SmallVec;

use crate::policy::tuning::{MAX_SMALL_PAGE, MAX_TINY_PAGE};
use crate::region::RegionId;

/// A page often outlives far larger ones around it, and would then pin a chunk that is mostly idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ZoneKind {
    Tiny,
    Small,
    Large,
    /// Where requests get host chunks. None looks here until the device is full.
    Spill,
}

impl ZoneKind {
    pub const ALL: [Self; KINDS] = [Self::Tiny, Self::Small, Self::Large, Self::Spill];
}

const KINDS: usize = 4;

/// Each region has a zone of each kind, so that its chunks hold nothing of any other's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Zone(u16);

pub(crate) type Zones = SmallVec<[Zone; 2 * KINDS]>;

impl Zone {
    #[inline(always)]
    pub fn new(region: RegionId, kind: ZoneKind) -> Self {
        Self((region.index() * KINDS + kind as usize) as u16)
    }

    /// Where a page of `len` bytes belongs.
    #[inline(always)]
    pub fn of(region: RegionId, len: usize) -> Self {
        let kind = usize::from(len > MAX_TINY_PAGE) + usize::from(len > MAX_SMALL_PAGE);
        Self::new(region, ZoneKind::ALL[kind])
    }

    pub fn all_of(region: RegionId) -> [Self; KINDS] {
        ZoneKind::ALL.map(|kind| Self::new(region, kind))
    }

    pub fn region(self) -> RegionId {
        RegionId((usize::from(self.0) / KINDS) as u8)
    }

    #[inline(always)]
    pub fn is_of_rest(self) -> bool {
        usize::from(self.0) < KINDS
    }

    pub fn kind(self) -> ZoneKind {
        ZoneKind::ALL[usize::from(self.0) % KINDS]
    }

    pub fn is_small(self) -> bool {
        matches!(self.kind(), ZoneKind::Tiny | ZoneKind::Small)
    }

    /// Whether any request may have its pages, and so all of them lie on the device. Only those
    /// go into buckets.
    pub fn is_ordinary(self) -> bool {
        self.is_of_rest() && self.kind() != ZoneKind::Spill
    }
}

/// One value for each zone. Those of a region take room only once they have been changed.
#[derive(Clone, Debug, Default)]
pub(crate) struct PerZone<T> {
    /// Those of no region lie in place, as every hit goes to them.
    rest: [T; KINDS],
    regions: Vec<T>,
    /// The value of the zones past those.
    blank: T,
}

impl<T: Default> PerZone<T> {
    /// `value` gives those of no region.
    pub fn new(value: impl FnMut(ZoneKind) -> T) -> Self {
        Self { rest: ZoneKind::ALL.map(value), regions: Vec::new(), blank: T::default() }
    }
}

impl<T> PerZone<T> {
    /// The zones that may have been changed.
    pub fn zones(&self) -> impl Iterator<Item = Zone> + use<T> {
        (0..(KINDS + self.regions.len()) as u16).map(Zone)
    }

    #[cfg(any(test, fuzzing))]
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.rest.iter().chain(&self.regions)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.rest.iter_mut().chain(&mut self.regions)
    }
}

impl<T> Index<Zone> for PerZone<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, Zone(zone): Zone) -> &T {
        let zone = usize::from(zone);
        self.rest.get(zone).unwrap_or_else(|| {
            std::hint::cold_path();
            self.regions.get(zone - KINDS).unwrap_or(&self.blank)
        })
    }
}

impl<T: Default> IndexMut<Zone> for PerZone<T> {
    #[inline(always)]
    fn index_mut(&mut self, Zone(zone): Zone) -> &mut T {
        #[cold]
        #[inline(never)]
        fn of_region<T: Default>(regions: &mut Vec<T>, index: usize) -> &mut T {
            regions.resize_with(regions.len().max(index + 1), T::default);
            &mut regions[index]
        }
        let zone = usize::from(zone);
        self.rest.get_mut(zone).unwrap_or_else(|| of_region(&mut self.regions, zone - KINDS))
    }
}
