//! A device's memory, rounded and packed as `cuMemAlloc` does it.

use std::collections::{BTreeMap, BTreeSet};

use super::GRANULE;
use crate::backing::{BackingError, Result};

pub(super) const ALIGNMENT: usize = 512;
const BLOCK: u64 = GRANULE as u64;

#[derive(Default)]
pub(super) struct PhysicalMemory {
    capacity: usize,
    used: usize,
    /// Only grows, so that a stale address is caught. Addresses in a shared block are reused.
    next_address: u64,
    /// The free ranges in the 2 MiB blocks that small allocations share, as lengths by start.
    /// `spare_by_length` has the same ranges as (length, start), to find the best fit.
    spare: BTreeMap<u64, u64>,
    spare_by_length: BTreeSet<(u64, u64)>,
}

impl PhysicalMemory {
    pub fn new(capacity: usize, first_address: u64) -> Self {
        Self { capacity, next_address: first_address, ..Self::default() }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn available(&self) -> usize {
        self.capacity - self.used
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        if bytes > GRANULE / 2 {
            return self.take_granules(bytes);
        }
        let length = bytes.next_multiple_of(ALIGNMENT) as u64;
        let (room, start) = match self.spare_by_length.range((length, 0)..).next() {
            Some(&best) => best,
            None => (BLOCK, self.take_granules(GRANULE)?),
        };
        self.remove_spare(start, room);
        self.add_spare(start + length, room - length);
        Ok(start)
    }

    pub fn free(&mut self, address: u64, bytes: usize) {
        if bytes > GRANULE / 2 {
            self.used -= bytes.next_multiple_of(GRANULE);
            return;
        }
        let (mut start, mut end) = (address, address + bytes.next_multiple_of(ALIGNMENT) as u64);
        let block = address - address % BLOCK;
        if let Some((&before, &length)) = self.spare.range(block..start).next_back()
            && before + length == start
        {
            self.remove_spare(before, length);
            start = before;
        }
        if let Some(&length) = self.spare.get(&end).filter(|_| end < block + BLOCK) {
            self.remove_spare(end, length);
            end += length;
        }
        match end - start {
            BLOCK => self.used -= GRANULE,
            length => self.add_spare(start, length),
        }
    }

    fn take_granules(&mut self, bytes: usize) -> Result<u64> {
        let fits = |rounded: &usize| *rounded <= self.available();
        let rounded = bytes.checked_next_multiple_of(GRANULE).filter(fits);
        let rounded = rounded.ok_or(BackingError::OutOfMemory)?;
        let address = self.take_addresses(rounded)?;
        self.used += rounded;
        Ok(address)
    }

    pub fn take_addresses(&mut self, bytes: usize) -> Result<u64> {
        let end = self.next_address.checked_add(bytes as u64).ok_or(BackingError::OutOfMemory)?;
        Ok(std::mem::replace(&mut self.next_address, end))
    }

    fn add_spare(&mut self, start: u64, length: u64) {
        if length > 0 {
            self.spare.insert(start, length);
            self.spare_by_length.insert((length, start));
        }
    }

    fn remove_spare(&mut self, start: u64, length: u64) {
        self.spare.remove(&start);
        self.spare_by_length.remove(&(length, start));
    }
}
