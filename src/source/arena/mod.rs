//! The arena: pages are cut from one range of addresses, and chunks of physical memory are mapped
//! under the parts that need them.
//!
//! ```text
//! pages      |  A  | B |    free     | C | free |              |   D   | free |
//! heaps      |      stream 1         | stream 2 |              |   stream 1   |
//! chunks     |  chunk  |    chunk    |  chunk   |     gap      |    chunk     |
//! addresses  ---------------------------------------------------------------------->
//! ```
//!
//! A hit or a drop touches only its stream's own [heap](crate::heap). On a miss an [`attempt`]
//! looks at the [`map`], makes a [`plan`] and has the [`chunks`] mapped. The second chunk
//! above is wholly idle, so it could be moved into the gap. No driver call is made under the lock
//! of a heap or of the map.

mod addresses;
mod attempt;
mod borrow;
mod chunks;
mod donors;
mod map;
mod pace;
mod plan;
mod policy;
mod rungs;
mod scan;
mod shrink;
mod spill;
mod terms;

use std::ops::Range;

use self::addresses::Addresses;
use self::chunks::Chunks;
use self::map::{Map, SharedMap};
use self::pace::{Pace, TimeSlice};
use self::plan::Span;
use self::policy::ChunkPolicy;
use super::{Effort, Env, Held, Miss, Opened, Outcome, PageSource, Rung};
use crate::backing::{Backing, Driver, Result};
use crate::cache::{Aging, Cache, Page};
use crate::config::{Config, Source};
use crate::error::OutOfMemory;
use crate::heap::{HeapId, PerZone, Touched};
use crate::stats::Place;
use crate::stream::StreamState;
use crate::sync::Arc;
use crate::timeline::{Epoch, Timeline};

pub(super) struct Arena<B: Backing> {
    map: Arc<SharedMap>,
    addresses: Addresses,
    chunks: Chunks<B>,
    policy: ChunkPolicy,
    pace: Pace,
    /// The reserved bytes plus the device's free ones, unless that is to be asked again.
    device_room: Option<usize>,
    /// The same once others had given up their idle memory, if they have since the last sweep.
    room_by_asking: Option<usize>,
    /// The last scan of the map and the last sweep's bitmap, kept so that their memory is reused.
    spans: Vec<Span>,
    touched: PerZone<Touched>,
    /// Why the last miss failed, if not for the device's memory.
    lacks_addresses: bool,
    host_is_full: bool,
    /// Whether the last search for one block found one that another stream's work still holds.
    has_busy_fit: bool,
    /// The heap that took another's block last, and how many times in a row.
    last_borrower: (HeapId, u32),
}

impl<B: Backing> Arena<B> {
    /// Reserves addresses for all the memory that the pool may take; `None` if too few are left.
    pub fn open(driver: &Driver<B>, config: &Config) -> Result<Option<Opened<B>>> {
        let (policy, all) =
            (ChunkPolicy::new(config, &driver.properties), driver.properties.capacity);
        let memory = config.limit.map_or(all, |limit| limit.of(all).min(all));
        let spill = config.spill.of(all);
        let mut addresses = Addresses::new(memory.saturating_add(spill), policy.unit);
        let Some(zones) = addresses.reserve_zones(driver, spill > 0)? else { return Ok(None) };
        let map = Map::new(zones);
        let (touched, map) = (map.untouched.clone(), Arc::new(SharedMap::new(map)));
        let (chunks, spans, lacks_addresses) = Default::default();
        Ok(Some(Opened {
            pages: Arc::<SharedMap>::clone(&map),
            source: Box::new(Self {
                map,
                addresses,
                chunks,
                policy,
                pace: Pace::new(config.max_move_time),
                device_room: None,
                room_by_asking: None,
                spans,
                touched,
                lacks_addresses,
                host_is_full: false,
                has_busy_fit: false,
                last_borrower: (HeapId::COMMON, 0),
            }),
            kind: Source::Arena,
            granule: 1,
            max_bucket_page: config.max_bucket_page,
            // Pages of any size are cheap to make, so fine buckets and a tight budget cost little.
            buckets_per_doubling: 8,
            max_waste: 0.0025,
        }))
    }
}

impl<B: Backing> PageSource<B> for Arena<B> {
    fn try_rung(&mut self, rung: Rung, miss: &Miss<'_, B>) -> Result<Outcome> {
        self.attempt_rung(rung, miss)
    }

    fn take_back(&mut self, page: Page, cache: &mut Cache, _: &Arc<Timeline<B>>) {
        cache.free_to_heap(page, Place::Bucket);
    }

    fn release_idle(&mut self, env: Env<'_, B>, bytes: usize, effort: Effort) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // Any small page may be what keeps a chunk from being idle.
        self.empty_buckets(env, env.streams.active(), usize::MAX, None);
        let waited = self.unplace_idle(env, bytes, effort);
        let released = waited.and_then(|()| self.release_unplaced(env, TimeSlice::ENDLESS));
        self.chunks.report_to(env.streams, None);
        released
    }

    fn release_passed(&mut self, env: Env<'_, B>) -> Result<()> {
        self.release_unplaced(env, TimeSlice::start(env.driver))
    }

    fn release_spilled(&mut self, env: Env<'_, B>, effort: Effort) -> Result<()> {
        if self.chunks.host_bytes() == 0 { Ok(()) } else { self.release_host_chunks(env, effort) }
    }

    fn sweep(&mut self, env: Env<'_, B>, aging: Aging, is_in_request: bool) -> Result<()> {
        self.device_room = None;
        self.room_by_asking = None;
        self.sweep_chunks(env, aging);
        let slice = if is_in_request { TimeSlice::start(env.driver) } else { TimeSlice::ENDLESS };
        self.release_unplaced(env, slice)
    }

    /// Other streams borrow from the heap but not from the buckets, so those are emptied into it.
    fn wind_down(&mut self, stream: &StreamState<B>) -> Epoch {
        stream.cache.visit(|cache| {
            for idle in cache.idle().collect::<Vec<_>>() {
                while let Some(page) = cache.take_idle(idle, None) {
                    cache.free_to_heap(page, Place::Bucket);
                }
            }
            cache.idle_blocks().latest
        })
    }

    fn forget(&mut self, env: Env<'_, B>, stream: &StreamState<B>) -> bool {
        let has_passed = stream.cache.lock().idle_blocks().latest <= stream.users.passed();
        if has_passed {
            let mut map = self.map.lock();
            map.admit(&env.streams.common.cache);
            map.forget(stream.cache.id);
        }
        has_passed
    }

    fn placed(&self) -> Vec<Range<u64>> {
        let all = self.chunks.within(0..usize::MAX);
        all.map(|(addresses, _)| addresses.start as u64..addresses.end as u64).collect()
    }

    fn leaving_bytes(&self) -> usize {
        self.chunks.leaving_device().map(|(chunk, _)| chunk.size).sum()
    }

    fn leaving(&self, miss: &Miss<'_, B>) -> Held<B> {
        let unplaced = self.chunks.leaving_device().filter(|_| self.policy.move_chunks);
        let mut held = unplaced.filter(|(_, users)| !users.are_before(&miss.stream.timeline));
        let Some((first, users)) = held.next() else { return Held::default() };
        (first.size + held.map(|(chunk, _)| chunk.size).sum::<usize>(), users.clone())
    }

    fn search_cost(&self) -> usize {
        self.spans.len()
    }

    fn note_ask(&mut self, room: Option<usize>) {
        self.device_room = None;
        self.room_by_asking = room;
    }

    fn explain(&self, report: OutOfMemory) -> OutOfMemory {
        let &Self { lacks_addresses, host_is_full, .. } = self;
        let has_large_chunks = self.chunks.largest() > self.policy.unit;
        OutOfMemory { lacks_addresses, host_is_full, has_large_chunks, ..report }
    }

    /// Gives the addresses back, unless driver failures have left chunks behind.
    fn close(&mut self, driver: &Driver<B>) -> Result<()> {
        if !self.chunks.is_empty() {
            return Ok(());
        }
        // SAFETY: without chunks nothing is mapped.
        unsafe { self.addresses.release(driver) }
    }

    #[cfg(any(test, fuzzing))]
    fn check_invariants(&self, detached: usize) -> (usize, usize) {
        let map = self.map.lock();
        let blocks = map.check_invariants();
        let (placed, mapped) = self.chunks.check_invariants();
        assert!(blocks.iter().all(|block| placed.gaps(&block.range()).next().is_none()));
        assert!(map.gaps.0.iter().all(|gaps| mapped.iter().all(|range| !gaps.overlaps(range))));
        let gaps = map.gaps.0.iter().flat_map(|gaps| gaps.iter());
        let covered: usize = mapped.iter().chain(gaps).map(|range| range.len()).sum();
        assert_eq!(covered, self.addresses.usable());
        let in_heaps: usize = blocks.iter().map(|block| block.len).sum();
        assert_eq!(in_heaps + detached, placed.iter().map(|range| range.len()).sum::<usize>());
        let free = blocks.iter().filter(|block| block.epoch().is_some()).map(|block| block.len);
        (free.sum(), self.chunks.unplaced_bytes())
    }
}
