//! A direct pool's record of its driver allocations, and of what they take from the device.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;

/// What the driver handed out, which for a padded page starts before the page.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub base: u64,
    pub bytes: usize,
    pub page_size: usize,
}

pub(super) struct Allocations {
    granule: usize,
    /// By the address of the page.
    all: BTreeMap<u64, Allocation>,
    /// The bytes we have in each of the blocks that the driver packs small allocations into.
    blocks: HashMap<u64, usize>,
}

impl Allocations {
    pub fn new(granule: usize) -> Self {
        Self { granule, all: BTreeMap::new(), blocks: HashMap::new() }
    }

    /// The allocation of a page that is about to be freed. Lookups no longer find the page, as the
    /// driver may give its address to someone else before we can note the free.
    pub fn hide(&mut self, page: u64) -> Option<Allocation> {
        let allocation = self.all.get_mut(&page)?;
        allocation.page_size = 0;
        Some(*allocation)
    }

    /// The page that `address` lies in.
    pub fn page_at(&self, address: u64) -> Option<Range<u64>> {
        let (&start, allocation) = self.all.range(..=address).next_back()?;
        Some(start..start + allocation.page_size as u64).filter(|page| page.contains(&address))
    }

    /// The least that an allocation of `bytes` can take from the device.
    pub fn least_cost(&self, bytes: usize) -> usize {
        let granule = self.granule;
        let has_room = |(block, used): (&u64, &usize)| {
            used + bytes <= granule && self.widest_hole(*block) >= bytes as u64
        };
        let may_pack = bytes <= granule / 2 && self.blocks.iter().any(has_room);
        if may_pack { 0 } else { bytes.next_multiple_of(granule) }
    }

    fn widest_hole(&self, block: u64) -> u64 {
        let (mut next, mut widest) = (block * self.granule as u64, 0);
        let end = next + self.granule as u64;
        for Allocation { base, bytes, .. } in self.all.range(next..end).map(|(_, found)| found) {
            (widest, next) = (widest.max(base.saturating_sub(next)), base + *bytes as u64);
        }
        widest.max(end.saturating_sub(next))
    }

    /// Notes an allocation, and returns what it took from the device.
    pub fn enter(&mut self, page: u64, allocation: Allocation) -> usize {
        let (Allocation { base, bytes, .. }, granule) = (allocation, self.granule);
        self.all.insert(page, allocation);
        if bytes > granule / 2 {
            return bytes.next_multiple_of(granule);
        }
        let used = self.blocks.entry(base / granule as u64).or_default();
        *used += bytes;
        if *used == bytes { granule } else { 0 }
    }

    /// Notes a free, and returns what it gave back to the device.
    pub fn leave(&mut self, page: u64) -> usize {
        let granule = self.granule;
        let Some(Allocation { base, bytes, .. }) = self.all.remove(&page) else { return 0 };
        if bytes > granule / 2 {
            return bytes.next_multiple_of(granule);
        }
        let block = base / granule as u64;
        let used = self.blocks.entry(block).or_default();
        *used -= bytes;
        if *used > 0 {
            return 0;
        }
        self.blocks.remove(&block);
        granule
    }
}
