//! A direct source's record of its driver allocations, and of what they take from the device.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;

use crate::backing::Backing;
use crate::cache::Page;
use crate::source::PageMap;
use crate::stats::{Bytes, Count, Counters, Place};
use crate::sync::Mutex;

/// What the driver handed out, which for a padded page starts before the page.
struct Allocation {
    base: u64,
    bytes: usize,
    page_size: usize,
}

/// It counts the pool's reserved bytes, as only it knows the driver's rounding.
pub(super) struct Allocations {
    /// The driver rounds allocations above half of this up to it, and packs the rest into granules.
    granule: usize,
    records: Mutex<Records>,
}

#[derive(Default)]
struct Records {
    /// By the address of the page.
    all: BTreeMap<u64, Allocation>,
    /// The bytes that we have in each of the packed granules, by the granule's number.
    packed: HashMap<u64, usize>,
}

impl<B: Backing> PageMap<B> for Allocations {
    fn page_at(&self, address: u64) -> Option<Range<u64>> {
        let records = self.records.lock();
        let (&start, allocation) = records.all.range(..=address).next_back()?;
        Some(start..start + allocation.page_size as u64).filter(|page| page.contains(&address))
    }
}

impl Allocations {
    pub fn new(granule: usize) -> Self {
        Self { granule, records: Mutex::default() }
    }

    /// Whether an allocation of `bytes` could take no more than `headroom` from the device. A small
    /// one takes nothing if the driver packs it into one of our granules.
    pub fn may_fit(&self, bytes: usize, headroom: usize) -> bool {
        let (granule, records) = (self.granule, self.records.lock());
        let has_room = |(number, used): (&u64, &usize)| {
            let addresses = number * granule as u64..(number + 1) * granule as u64;
            used + bytes <= granule && records.widest_hole(addresses) >= bytes as u64
        };
        bytes.next_multiple_of(granule) <= headroom
            || bytes <= granule / 2 && records.packed.iter().any(has_room)
    }

    /// Records the allocation under a new page, and returns what it took from the device.
    pub fn add(&self, page: &Page, base: u64, bytes: usize, counters: &mut Counters) -> usize {
        let (granule, mut records) = (self.granule, self.records.lock());
        records.all.insert(page.address, Allocation { base, bytes, page_size: page.size });
        let mut cost = bytes.next_multiple_of(granule);
        if bytes <= granule / 2 {
            let used = records.packed.entry(base / granule as u64).or_default();
            cost = if *used == 0 { granule } else { 0 };
            *used += bytes;
        }
        let mut rows = counters.rows(page.bucket);
        rows.count(Count::DriverAllocations).total.gauge(Bytes::Reserved).raise(cost);
        cost
    }

    /// The address and size of the allocation under a page that is about to be freed. Lookups then
    /// miss the page, as the driver may give its address to someone else before we note the free.
    pub fn hide(&self, page: &Page) -> Option<(u64, usize)> {
        let mut records = self.records.lock();
        let allocation = records.all.get_mut(&page.address)?;
        allocation.page_size = 0;
        Some((allocation.base, allocation.bytes))
    }

    /// Records that the allocation under a pending page has been freed, and returns what that gave
    /// back to the device.
    pub fn remove(&self, page: &Page, counters: &mut Counters) -> usize {
        let (granule, mut records) = (self.granule, self.records.lock());
        let Some(Allocation { base, bytes, .. }) = records.all.remove(&page.address) else {
            return 0;
        };
        let mut returned = bytes.next_multiple_of(granule);
        if bytes <= granule / 2 {
            let number = base / granule as u64;
            let left = records.packed.remove(&number).map_or(0, |used| used - bytes);
            records.packed.extend((left > 0).then_some((number, left)));
            returned = if left == 0 { granule } else { 0 };
        }
        let mut rows = counters.rows(page.bucket);
        rows.count(Count::DriverFrees).total.gauge(Bytes::Reserved).lower(returned);
        rows.shift(page.size, Place::Pending, Place::Driver);
        returned
    }

    /// The addresses of each allocation.
    pub fn all(&self) -> Vec<Range<u64>> {
        let addresses = |&Allocation { base, bytes, .. }: &Allocation| base..base + bytes as u64;
        self.records.lock().all.values().map(addresses).collect()
    }
}

impl Records {
    fn widest_hole(&self, within: Range<u64>) -> u64 {
        let (mut next, mut widest) = (within.start, 0);
        for (_, Allocation { base, bytes, .. }) in self.all.range(within.clone()) {
            (widest, next) = (widest.max(base.saturating_sub(next)), base + *bytes as u64);
        }
        widest.max(within.end.saturating_sub(next))
    }
}
