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
//! A hit or a drop touches only its stream's own [heap](crate::heap). A miss starts in [`serve`].
//! If no free block fits, an [`attempt`] looks at the [`map`], makes a [`plan`] and has the
//! [`chunks`] mapped. The second chunk above is wholly idle, so it could be moved into the gap. No
//! driver call is made under the lock of a heap or of the map.

mod addresses;
mod attempt;
mod backups;
mod borrow;
mod chunks;
mod donors;
mod ledger;
mod map;
mod plan;
mod scan;
mod serve;
mod shrink;
mod spill;
mod swap;
mod terms;
mod time_slice;
mod trade;

use std::ops::Range;

use self::addresses::Addresses;
use self::backups::Backups;
use self::chunks::Chunks;
use self::map::{Map, SharedMap};
use self::plan::Span;
use self::time_slice::TimeSlice;
use super::{Effort, Env, Miss, Opened, Outcome, PageSource, Swap};
use crate::backing::{Backing, Driver, Result};
use crate::cache::{Aging, Cache, Page};
use crate::config::{Config, Source};
use crate::error::OutOfMemory;
use crate::heap::{PerZone, RESOLUTION, Touched};
use crate::policy::ChunkRange;
use crate::policy::tuning::{ARENA_WASTE, PERIODS_REMEMBERED};
use crate::stats::Place;
use crate::stream::StreamState;
use crate::sync::Arc;
use crate::timeline::{Epoch, Timeline};

pub(super) struct Arena<B: Backing> {
    map: Arc<SharedMap>,
    addresses: Addresses,
    chunks: Chunks<B>,
    backups: Backups,
    range: ChunkRange,
    may_move: bool,
    /// The most pages that misses have lately seen in each zone. It fades with the sweeps.
    most_pages: PerZone<usize>,
    /// Set while chunks that were [traded](trade) may be yet to be released.
    trading: Option<trade::Charge>,
    /// The free blocks that the last search for idle chunks looked at.
    blocks_searched: usize,
    /// The reserved bytes plus the device's free ones, unless that is to be asked again.
    device_room: Option<usize>,
    /// The same once others had given up their idle memory, if they have since the last sweep.
    room_by_asking: usize,
    /// The last scan of the map and the last sweep's bitmap, kept so that their memory is reused.
    spans: Vec<Span>,
    touched: PerZone<Touched>,
    /// Why the last miss failed, if not for the device's memory.
    lacks_addresses: bool,
    host_is_full: bool,
}

impl<B: Backing> Arena<B> {
    /// Reserves addresses for all the memory that the pool may take; `None` if too few are left.
    pub fn open(driver: &Driver<B>, config: &Config) -> Result<Option<Opened<B>>> {
        let unit = driver.properties.granule.max(config.alignment).max(RESOLUTION);
        let all = driver.properties.capacity;
        let memory = config.limit.map_or(all, |limit| limit.of(all).min(all));
        let spill = config.spill.of(all);
        let mut addresses = Addresses::new(memory.saturating_add(spill), unit);
        let Some(zones) = addresses.reserve_zones(driver, spill > 0)? else { return Ok(None) };
        let map = Map::new(zones);
        let (touched, map) = (map.untouched.clone(), Arc::new(SharedMap::new(map)));
        Ok(Some(Opened {
            pages: Arc::<SharedMap>::clone(&map),
            source: Box::new(Self {
                map,
                addresses,
                chunks: Chunks::default(),
                backups: Backups::default(),
                trading: None,
                blocks_searched: 0,
                range: ChunkRange { unit, largest: config.chunk_size.next_multiple_of(unit) },
                may_move: config.move_chunks,
                most_pages: PerZone::default(),
                device_room: None,
                room_by_asking: 0,
                spans: Vec::new(),
                touched,
                lacks_addresses: false,
                host_is_full: false,
            }),
            kind: Source::Arena,
            granule: 1,
            max_bucket_page: config.max_bucket_page,
            // Pages of any size are cheap to make, so fine buckets and a tight budget cost little.
            buckets_per_doubling: 8,
            least_waste: ARENA_WASTE,
        }))
    }
}

impl<B: Backing> PageSource<B> for Arena<B> {
    fn serve(&mut self, miss: &Miss<'_, B>) -> Result<Outcome<B>> {
        self.serve_miss(miss)
    }

    fn grow_apart(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        self.grow_alone(miss)
    }

    fn last_resort(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        self.give_up_all(miss)
    }

    fn spill(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        self.spill_to_host(miss)
    }

    fn swap(&mut self) -> Option<&mut dyn Swap<B>> {
        Some(self)
    }

    fn take_back(&mut self, page: Page, cache: &mut Cache, _: &Arc<Timeline<B>>) {
        cache.free_to_heap(page, Place::Bucket);
    }

    fn release_idle(&mut self, env: Env<'_, B>, bytes: usize, effort: Effort) -> Result<()> {
        self.end_idle_vacancies(env, effort);
        if bytes == 0 {
            return Ok(());
        }
        // A trim leaves no idle chunk for earlier crowds of pages to come back to.
        if effort != Effort::Background {
            self.most_pages = PerZone::default();
        }
        // Any small page may be what keeps a chunk from being idle.
        self.empty_buckets(env, env.streams.active(), usize::MAX, None);
        let waited = self.unplace_idle(env, bytes, effort);
        let released = waited.and_then(|()| self.release_unplaced(env, TimeSlice::ENDLESS));
        self.chunks.ledger.report_to(env.streams, None);
        released
    }

    fn release_passed(&mut self, env: Env<'_, B>) -> Result<()> {
        self.release_unplaced(env, TimeSlice::start(env.driver))
    }

    fn release_spilled(&mut self, env: Env<'_, B>, effort: Effort) -> Result<()> {
        if self.chunks.host_bytes() == 0 { Ok(()) } else { self.release_host_chunks(env, effort) }
    }

    fn sweep(&mut self, env: Env<'_, B>, aging: &mut Aging, is_in_request: bool) -> Result<()> {
        self.device_room = None;
        self.room_by_asking = 0;
        self.most_pages.values_mut().for_each(|most| *most -= most.div_ceil(PERIODS_REMEMBERED));
        self.end_idle_vacancies(env, Effort::Background);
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

    fn search_cost(&self) -> usize {
        self.blocks_searched
    }

    fn note_ask(&mut self, room: usize) {
        self.device_room = None;
        self.room_by_asking = room;
    }

    fn explain(&self, report: OutOfMemory) -> OutOfMemory {
        let &Self { lacks_addresses, host_is_full, .. } = self;
        let has_large_chunks = self.chunks.largest() > self.range.unit;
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
        assert!(map.gaps.values().all(|gaps| mapped.iter().all(|range| !gaps.overlaps(range))));
        let gaps = map.gaps.values().flat_map(|gaps| gaps.iter());
        let covered: usize = mapped.iter().chain(gaps).map(|range| range.len()).sum();
        assert_eq!(covered, self.addresses.usable());
        let in_heaps: usize = blocks.iter().map(|block| block.len).sum();
        assert_eq!(in_heaps + detached, placed.iter().map(|range| range.len()).sum::<usize>());
        let free = blocks.iter().filter(|block| block.epoch().is_some()).map(|block| block.len);
        (free.sum(), self.chunks.unplaced_bytes())
    }
}
