//! The ranges of addresses that an arena has reserved.

use std::ops::{Range, RangeInclusive};

use super::chunks::mapping;
use crate::backing::{Backing, Driver, Result, if_room};
use crate::heap::{PerZone, ZoneKind};
use crate::size::GIB;

/// Addresses for each byte of memory. Stale mappings keep theirs until a fence passes, and gaps
/// between pages take addresses but no memory, so a range must be far larger than the device.
const FACTOR: usize = 16;
/// Moves stop when stale mappings come to this many times the peak, before they use up the addresses.
pub(super) const MAX_STALE: usize = 4;
const LENGTHS: RangeInclusive<usize> = 64 * GIB..=(16 << 10) * GIB;
/// The most addresses that one arena takes: half of those that a process has.
const MAX_TOTAL: usize = (64 << 10) * GIB;

pub(super) struct Addresses {
    /// The most memory that the arena can come to hold.
    memory: usize,
    unit: usize,
    reservations: Vec<(u64, usize)>,
}

impl Addresses {
    pub fn new(memory: usize, unit: usize) -> Self {
        Self { memory, unit, reservations: Vec::new() }
    }

    pub fn total(&self) -> usize {
        self.reservations.iter().map(|(_, len)| len).sum()
    }

    #[cfg(any(test, fuzzing))]
    pub fn usable(&self) -> usize {
        self.total() - (self.reservations.len() + ZoneKind::ALL.len() - 1) * self.unit
    }

    /// The first range, cut into zones with a unit between them. Only a pool that `spills` gives
    /// that zone any.
    pub fn reserve_zones<B: Backing>(
        &mut self,
        driver: &Driver<B>,
        spills: bool,
    ) -> Result<Option<PerZone<Range<usize>>>> {
        let Some(Range { start, end }) = self.reserve(driver)? else { return Ok(None) };
        let (unit, part) = (self.unit, (end - start) / 16 / self.unit * self.unit);
        let spill = end - if spills { 4 * part } else { 0 };
        let (small, tiny) = (spill - 2 * part, spill - part);
        Ok(Some(PerZone::new(|kind| match kind {
            ZoneKind::Large => start..small - unit,
            ZoneKind::Small => small..tiny - unit,
            ZoneKind::Tiny => tiny..spill - unit,
            ZoneKind::Spill => spill..end,
        })))
    }

    /// One more range, aligned to the unit; `None` if the process has too few addresses left.
    pub fn reserve<B: Backing>(&mut self, driver: &Driver<B>) -> Result<Option<Range<usize>>> {
        self.reserve_for(driver, self.memory)
    }

    /// The same for a zone that is to hold this much `memory`.
    pub fn reserve_for<B: Backing>(
        &mut self,
        driver: &Driver<B>,
        memory: usize,
    ) -> Result<Option<Range<usize>>> {
        let (mapping, unit) = (mapping(driver)?, self.unit);
        let wanted = memory.saturating_mul(FACTOR).clamp(*LENGTHS.start(), *LENGTHS.end());
        let least = memory.min(*LENGTHS.end()).max(32 * unit);
        let lengths = std::iter::successors(Some(wanted), |len| Some(len / 2));
        for len in lengths.take_while(|len| *len >= least).map(|len| len.next_multiple_of(unit)) {
            // The spare unit pays for alignment, and keeps two ranges from ever looking like one.
            let padded = len + unit;
            if self.total() + padded <= MAX_TOTAL
                && let Some(start) = if_room(driver.timed(|| mapping.reserve_addresses(padded)))?
            {
                self.reservations.push((start, padded));
                let start = (start as usize).next_multiple_of(unit);
                return Ok(Some(start..start + len));
            }
        }
        Ok(None)
    }

    /// # Safety
    ///
    /// Nothing is mapped in any of the ranges.
    pub unsafe fn release<B: Backing>(&mut self, driver: &Driver<B>) -> Result<()> {
        let mapping = mapping(driver)?;
        // SAFETY: each is a reservation as it was made, and the caller promises the rest.
        let release =
            |(start, len)| driver.call(|| unsafe { mapping.release_addresses(start, len) });
        self.reservations.drain(..).try_for_each(release)
    }
}
