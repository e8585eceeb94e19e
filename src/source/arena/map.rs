//! The map of the arena: which addresses are gaps, and which heap has each of the rest.

use std::ops::{ControlFlow, Range};

use rangemap::{RangeMap, RangeSet};

use super::scan::LockedHeaps;
use crate::backing::Backing;
use crate::cache::{Page, SharedCache};
use crate::config::MAX_CHUNK;
use crate::heap::{Block, BlockId, Heap, HeapId, PerZone, Touched, Zone};
use crate::region::RegionId;
use crate::source::PageMap;
use crate::stream::StreamState;
use crate::sync::{Arc, Mutex};
use crate::timeline::Epoch;

pub(super) const ADMITTED: &str = "a heap is admitted to the map before it has any memory";

/// It is locked before any heap.
pub(super) type SharedMap = Mutex<Map>;

/// Addresses that are in neither `owners` nor `gaps` are a stale mapping, a graph's, or claimed for
/// a plan that is being carried out.
pub(super) struct Map {
    /// By their ids.
    heaps: Vec<Option<HeapRef>>,
    owners: RangeMap<usize, HeapId>,
    /// Nothing is mapped here.
    pub gaps: PerZone<RangeSet<usize>>,
    zones: RangeMap<usize, Zone>,
    /// What each heap's bitmap starts as.
    pub untouched: PerZone<Touched>,
}

/// A heap, by way of the cache whose lock it shares.
#[derive(Clone)]
pub(super) struct HeapRef(Arc<SharedCache>);

impl HeapRef {
    pub fn with<T>(&self, action: impl FnOnce(&mut Heap) -> T) -> T {
        action(self.0.lock().heap.as_mut().expect(ADMITTED))
    }
}

/// The block at `address`, free or taken, in whichever heap has it.
pub(super) fn block_at(map: &SharedMap, address: u64) -> Option<Block> {
    with_block_at(map, address, |heap, id| *heap.block(id))
}

/// Runs `action` on that block, with its heap locked.
pub(super) fn with_block_at<T>(
    map: &SharedMap,
    address: u64,
    action: impl Fn(&mut Heap, BlockId) -> T,
) -> Option<T> {
    let map = map.lock();
    // A panic in a drop can leave a page behind in a heap that has gone since.
    let heap = map.heaps[map.owners.get(&(address as usize))?.0].clone()?;
    drop(map);
    loop {
        for _ in 0..8 {
            let step = |heap: &mut Heap| {
                heap.seek(address as usize).map_break(|found| found.map(|id| action(heap, id)))
            };
            if let ControlFlow::Break(outcome) = heap.with(step) {
                return outcome;
            }
        }
        // The lock is not fair, so hits on that stream need a gap in a long search.
        std::thread::yield_now();
    }
}

fn addresses_of(block: Block) -> Range<u64> {
    block.start as u64..block.range().end as u64
}

impl<B: Backing> PageMap<B> for SharedMap {
    fn page_at(&self, address: u64) -> Option<Range<u64>> {
        block_at(self, address).map(addresses_of)
    }

    fn taken_page_at(&self, address: u64) -> Option<Range<u64>> {
        block_at(self, address).filter(|block| block.epoch().is_none()).map(addresses_of)
    }

    fn region_at(&self, address: u64) -> Option<RegionId> {
        self.lock().zones.get(&(address as usize)).map(|zone| zone.region())
    }

    fn can_split(&self) -> bool {
        true
    }

    fn detach(&self, stream: &StreamState<B>, mut page: Page) -> Page {
        if let Some(block) = page.block.take() {
            self.lock().detach(stream.cache.id, block);
        }
        page
    }

    fn attach(&self, stream: &StreamState<B>, page: Page) -> Page {
        let (mut map, start) = (self.lock(), page.address as usize);
        map.admit(&stream.cache);
        Page { block: Some(map.attach(stream.cache.id, start..start + page.size)), ..page }
    }
}

impl Map {
    pub fn new(addresses: PerZone<Range<usize>>) -> Self {
        let mut map = Self {
            heaps: Vec::new(),
            owners: RangeMap::new(),
            gaps: PerZone::default(),
            zones: RangeMap::new(),
            untouched: PerZone::new(|kind| {
                Touched::new(&addresses[Zone::new(RegionId::REST, kind)])
            }),
        };
        let used = addresses.zones().filter(|zone| !addresses[*zone].is_empty());
        used.for_each(|zone| map.extend(zone, addresses[zone].clone()));
        map
    }

    /// Gives a zone new addresses.
    pub fn extend(&mut self, zone: Zone, addresses: Range<usize>) {
        self.zones.insert(addresses.clone(), zone);
        self.add_gap(addresses);
    }

    pub fn add_gap(&mut self, addresses: Range<usize>) {
        let zone = self.zone_at(addresses.start);
        self.gaps[zone].insert(addresses);
    }

    fn zone_at(&self, address: usize) -> Zone {
        *self.zones.get(&address).expect("each address of the arena is in a zone")
    }

    /// Gives `cache` an empty heap, unless it has one.
    pub fn admit(&mut self, cache: &Arc<SharedCache>) {
        let id = cache.id;
        self.heaps.resize(self.heaps.len().max(id.0 + 1), None);
        self.heaps[id.0].get_or_insert_with(|| {
            let heap = Box::new(Heap::new(self.untouched.clone()));
            cache.lock().heap = Some(heap);
            HeapRef(Arc::clone(cache))
        });
    }

    /// Frees the id of a heap whose blocks are all free, with no work on them.
    pub fn forget(&mut self, id: HeapId) {
        if self.heaps.get(id.0).is_some_and(Option::is_some) {
            self.hand_over(id, Epoch::LAST, HeapId::COMMON, Epoch::PAST);
            let (gone, common) = (self.heaps[id.0].take(), self.heap(HeapId::COMMON));
            let keep_marks =
                |gone: &mut Heap| common.with(|c| c.touched.take_from(&mut gone.touched));
            gone.expect(ADMITTED).with(keep_marks);
        }
    }

    /// Moves the free blocks of one heap, up to an epoch, to another, where they get `epoch`.
    pub fn hand_over(&mut self, from: HeapId, up_to: Epoch, to: HeapId, epoch: Epoch) {
        let Self { heaps, owners, .. } = self;
        let [giver, taker] = [from, to].map(|id| heaps[id.0].as_ref().expect(ADMITTED));
        giver.with(|giver| {
            taker.with(|taker| {
                giver.surrender_up_to(up_to, |block| {
                    owners.insert(block.range(), to);
                    let received = taker.receive(block.range(), block.zone, block.overhang());
                    taker.put(received, epoch);
                });
            });
        });
    }

    pub fn heap(&self, id: HeapId) -> &HeapRef {
        self.heaps[id.0].as_ref().expect(ADMITTED)
    }

    pub fn heaps(&self) -> impl Iterator<Item = &HeapRef> {
        self.heaps.iter().flatten()
    }

    /// Takes a page's block out of its heap, and gives its addresses. The arena leaves them alone
    /// until they are attached again.
    pub fn detach(&mut self, heap: HeapId, page: BlockId) -> Range<usize> {
        let range = self.heap(heap).with(|heap| heap.surrender(page)).range();
        self.owners.remove(range.clone());
        range
    }

    /// Makes detached addresses a taken block of `heap`.
    pub fn attach(&mut self, heap: HeapId, range: Range<usize>) -> BlockId {
        self.owners.insert(range.clone(), heap);
        let zone = self.zone_at(range.start);
        // What lies under it is not known here. The first miss that meets the block looks.
        self.heap(heap).with(|heap| heap.receive(range, zone, MAX_CHUNK))
    }

    /// Locks those of these heaps that exist. Their ids are in order. Only a thread that has the
    /// map locks more than one heap, so the order of the locks does not matter.
    pub fn lock_heaps(&mut self, ids: impl Iterator<Item = HeapId>) -> LockedHeaps<'_> {
        let Self { heaps, owners, gaps, .. } = self;
        let caches = ids.filter_map(|id| Some((id, heaps.get(id.0)?.as_ref()?.0.lock()))).collect();
        LockedHeaps { caches, owners, gaps }
    }

    /// The blocks of every heap, after checking them against the map.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> Vec<Block> {
        let (mut all, mut owners) = (Vec::new(), RangeMap::new());
        for heap in self.heaps() {
            for block in heap.with(|heap| heap.check_invariants()) {
                assert_eq!(block.zone, self.zone_at(block.start));
                assert!(!owners.overlaps(&block.range()));
                assert!(!self.gaps[block.zone].overlaps(&block.range()));
                owners.insert(block.range(), heap.0.id);
                all.push(block);
            }
        }
        assert_eq!(owners, self.owners);
        all
    }
}
