//! The state behind every handle, and the two fast paths: a hit and a drop.
//!
//! Locks are taken in this order: `slow`, a graph's, `pending`, `lanes`, the ledger, the arena's
//! map, a lane's cache with its holding. Of these only `slow` is held across a driver call, and a hit
//! never blocks on it. A timeline's locks, `allocations`, `scopes`, `stranded` and the recorder's
//! come last.

use super::allocations::Allocations;
use super::books::Place;
use super::bucket::Page;
use super::capture::Scope;
use super::debug::Tracker;
use super::direct::Direct;
use super::lane::{Cache, Lane, LaneList, Lanes, Locked};
use super::layout::Request;
use super::ledger::{Ledger, Totals};
use super::pending::Pending;
use super::policy::Policy;
use super::slow::SlowState;
use super::stranded::Stranded;
use crate::arena::{Arena, Held, Search, Workshop};
use crate::backing::{Backing, Counter, Driver, log_failure};
use crate::config::{Config, ConfigError, Source};
use crate::error::Result;
use crate::recorder::Recorder;
use crate::stats::{BucketStats, Stats};
use crate::sync::{Arc, AtomicBool, AtomicU64, Mutex, MutexGuard, Ordering};

pub(super) struct Shared<B: Backing> {
    pub policy: Policy,
    pub arena: Option<Arena>,
    pub slow: Mutex<SlowState<B>>,
    pub pending: Mutex<Pending<B>>,
    pub lanes: Mutex<Lanes<B>>,
    pub ledger: Ledger<B>,
    /// Apart from `slow`, so that the lookup of an address never waits for the driver.
    pub allocations: Mutex<Allocations>,
    /// The capture scopes that are open.
    pub scopes: Mutex<Vec<Arc<Scope<B>>>>,
    /// How many values of graph memory there are, without their clones.
    pub graphs: Counter,
    pub stranded: Mutex<Vec<Stranded<B>>>,
    /// Only with `track_buffers` or `debug_memory`.
    pub tracker: Option<Tracker>,
    /// Only with `record`.
    pub recorder: Option<Arc<Recorder>>,
    /// The limit in force, or `u64::MAX`. It changes only under `slow`.
    pub limit: AtomicU64,
    /// Whether live buffers kept the pool above a lowered limit, when it last tried to shrink.
    pub over_limit: AtomicBool,
    /// See [`super::ceiling`].
    pub device_share: AtomicU64,
    /// What new host buffers start with.
    pub implicit_wait: AtomicBool,
    /// Set when the last `Pool` is gone. Nothing can reuse a page then, so drops release them.
    pub closed: AtomicBool,
    /// Last, so that the backing outlives its streams and fences.
    pub driver: Driver<B>,
}

/// What a look in a stream's own cache found.
pub(super) enum Lookup {
    Hit(Page),
    Miss,
    /// The lane is due to [`tick`](Shared::tick), and did not look.
    Tick,
}

impl<B: Backing> Shared<B> {
    pub fn new(driver: Driver<B>, config: &Config) -> Result<Self> {
        let record = |path| Recorder::start(path, &driver.properties);
        let recorder = config.record.as_deref().map(record).transpose()?;
        let (arena, workshop) = open_arena(&driver, config)?.unzip();
        let policy =
            Policy::new(config, &driver.properties, arena.as_ref().map(|arena| arena.unit));
        let (rest, crowd) = Default::default();
        let tracker = Tracker::new(config);
        driver.detours.add((policy.prefetch || tracker.is_some() || recorder.is_some()).into());
        Ok(Self {
            arena,
            tracker,
            recorder,
            limit: AtomicU64::new(policy.limit.map_or(u64::MAX, |bytes| bytes as u64)),
            scopes: Mutex::default(),
            graphs: Counter::default(),
            stranded: Mutex::default(),
            slow: Mutex::new(SlowState { direct: Direct::new(), rest, crowd, workshop }),
            pending: Mutex::new(Pending::new()),
            lanes: Mutex::new(Lanes::new()),
            ledger: Ledger::new(policy.buckets),
            allocations: Mutex::new(Allocations::new(driver.properties.granule)),
            over_limit: AtomicBool::new(false),
            device_share: AtomicU64::new(0),
            implicit_wait: AtomicBool::new(true),
            closed: AtomicBool::new(false),
            policy,
            driver,
        })
    }

    /// Locks a lane in order to change its books.
    pub fn enter<'a>(&self, lane: &'a Arc<Lane<B>>) -> Locked<'a> {
        self.ledger.turn_to(lane);
        lane.cache.lock()
    }

    /// The same, if the pool needs no detour and nothing is in the way.
    #[inline(always)]
    pub fn enter_at_once<'a>(&self, lane: &'a Lane<B>) -> Option<Locked<'a>> {
        (!self.driver.has_detour() && self.ledger.lets_count(lane))
            .then(|| lane.cache.try_lock())?
    }

    pub fn look_up(&self, lane: &Arc<Lane<B>>, request: Request) -> Lookup {
        let mut cache = self.enter(lane);
        if cache.until_tick == 0 {
            return Lookup::Tick;
        }
        if let Some(page) = self.hit(&mut cache, request) {
            return Lookup::Hit(page);
        }
        cache.until_tick -= 1;
        if request.size <= self.policy.max_bucket_page {
            let average = &mut cache.bucket(request.bucket).average;
            *average = average.with(request.bytes, self.policy.average_weight);
        }
        Lookup::Miss
    }

    /// A page from the lane's buckets or free ranges, if it has one and is not due to tick.
    /// Otherwise nothing changes, so that the request can start again on the slow way.
    #[inline(always)]
    pub fn hit(&self, cache: &mut Held<Cache>, request: Request) -> Option<Page> {
        let left = cache.until_tick.checked_sub(1)?;
        let page = if request.size > self.policy.max_bucket_page {
            self.carve(cache, request, request.size)?
        } else {
            let bucket = cache.bucket(request.bucket);
            let average = bucket.average.with(request.bytes, self.policy.average_weight);
            if let Some(page) = bucket.take(request.size) {
                bucket.average = average;
                cache.reuse(page, Place::Idle, request.bytes)
            } else {
                std::hint::cold_path();
                let page = self.carve(cache, request, self.policy.size_for(request, average))?;
                cache.bucket(request.bucket).average = average;
                page
            }
        };
        cache.until_tick = left;
        Some(page)
    }

    /// Makes a page available to `lane`, which its epoch must refer to.
    pub fn put(&self, lane: &Arc<Lane<B>>, page: Page, from: Place) {
        self.put_in(&mut self.enter(lane), page, from);
    }

    #[inline(always)]
    pub fn put_in(&self, cache: &mut Held<Cache>, page: Page, from: Place) {
        if page.size <= self.policy.max_bucket_page {
            cache.shelve(page, from);
        } else {
            self.uncarve(cache, page, from);
        }
    }

    /// Whether a drop must go on to [`after_drop`](Self::after_drop). Read after the page is back:
    /// a closing pool then either finds the page, or is seen to be closed.
    #[inline]
    pub fn watches_drops(&self) -> bool {
        self.policy.max_cached.is_some() || self.closed.load(Ordering::Relaxed)
    }

    pub fn lane_list(&self) -> LaneList<B> {
        self.lanes.lock().list()
    }

    /// The totals, with every lane's changes in.
    pub fn totals(&self) -> MutexGuard<'_, Totals<B>> {
        let lanes = self.lane_list();
        let mut totals = self.ledger.open();
        lanes.iter().for_each(|lane| totals.collect(lane));
        totals
    }

    pub fn reserved(&self) -> usize {
        self.ledger.open().books.total.reserved.level().now
    }

    /// The lane of `stream`, made now if the stream is new.
    pub fn register(&self, stream: B::Stream) -> Result<Arc<Lane<B>>> {
        let info = self.driver.call(|| self.driver.backing.identify(&stream))?;
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.find(info.id) {
            return Ok(lane);
        }
        let lane = lanes.add(Some((info, stream)), self.policy.buckets, self.arena.as_ref());
        let overgrown = lanes.is_overgrown();
        drop(lanes);
        if overgrown && let Some(slow) = self.try_slow() {
            slow.forget_unused_streams();
        }
        Ok(lane)
    }

    pub fn stats(&self) -> Stats {
        if self.driver.is_in_child() {
            return Stats::empty(self.policy.source);
        }
        let totals = self.totals();
        let accounts = totals.books.buckets().iter().enumerate();
        let buckets = accounts.filter(|(_, account)| account.is_used());
        let describe = |(index, account): (usize, &super::books::Account)| BucketStats {
            max_bytes: self.policy.layout.top(index),
            usage: account.usage(),
        };
        Stats {
            source: self.policy.source,
            total: totals.books.total.usage(),
            buckets: buckets.map(describe).collect(),
            kept_for_graphs: totals.kept_for_graphs.level(),
            sweeps: totals.sweeps,
            chunk_moves: totals.books.chunk_moves,
            fences: self.driver.counts.fences.get(),
            stream_waits: self.driver.counts.stream_waits.get(),
            host_waits: self.driver.counts.host_waits.get(),
            driver_time: self.driver.time(),
        }
    }
}

/// The arena, if the config and the backing come to one.
fn open_arena<B: Backing>(
    driver: &Driver<B>,
    config: &Config,
) -> Result<Option<(Arena, Workshop<B>)>> {
    let properties = &driver.properties;
    let (arena, lack) = match (config.source, driver.backing.mapping()) {
        (Source::Direct, _) => return Ok(None),
        (_, None) => (None, "cannot map memory"),
        (_, Some(_)) => {
            let memory = config.limit.map_or(usize::MAX, |limit| limit.of(properties.capacity));
            let unit = Arena::unit(properties, config.alignment);
            (
                Arena::new(driver, memory.min(properties.capacity), unit)?,
                "has too few addresses left",
            )
        }
    };
    if arena.is_none() && config.source == Source::Arena {
        let problem = format!("no arena, as {} {lack}; use auto or direct", properties.name);
        return Err(ConfigError::new("source", problem).into());
    }
    Ok(arena)
}

impl<B: Backing> Drop for Shared<B> {
    fn drop(&mut self) {
        if self.driver.is_in_child() {
            return;
        }
        log_failure(self.slow().trim_to(0, Search::Thorough));
        if let Some(workshop) = self.slow.get_mut().workshop.take() {
            log_failure(workshop.close(&self.driver));
        }
    }
}
