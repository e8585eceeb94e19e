//! The state behind every handle, and the two fast paths: a hit and a drop.
//!
//! Locks are taken in this order: `slow`, `pending`, `lanes`, the ledger, one lane's cache.
//! Only `slow` is held across memory calls and waits, and a hit never blocks on it.

use super::books::Place;
use super::bucket::Page;
use super::direct::Direct;
use super::lane::{Lane, LaneList, Lanes};
use super::layout::Request;
use super::ledger::{Ledger, Totals};
use super::pending::Parked;
use super::policy::Policy;
use crate::backing::Backing;
use crate::driver::Driver;
use crate::error::{OutOfMemory, Result};
use crate::stats::{BucketStats, Stats};
use crate::sync::{Arc, AtomicBool, Mutex, MutexGuard, Ordering};

pub(super) struct Shared<B: Backing> {
    pub policy: Policy,
    pub slow: Mutex<Direct<B>>,
    pub pending: Mutex<Vec<Parked<B>>>,
    pub lanes: Mutex<Lanes<B>>,
    pub ledger: Ledger<B>,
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
    pub fn new(driver: Driver<B>, policy: Policy) -> Self {
        Self {
            slow: Mutex::new(Direct::new()),
            pending: Mutex::new(Vec::new()),
            lanes: Mutex::new(Lanes::new()),
            ledger: Ledger::new(policy.buckets),
            closed: AtomicBool::new(false),
            policy,
            driver,
        }
    }

    #[inline]
    pub fn look_up(&self, lane: &Arc<Lane<B>>, request: Request) -> Lookup {
        self.ledger.turn_to(lane);
        let mut cache = lane.cache.lock();
        if cache.until_tick == 0 {
            return Lookup::Tick;
        }
        cache.until_tick -= 1;
        let bucket = cache.bucket(request.bucket);
        bucket.observe(request.bytes, self.policy.average_weight);
        match bucket.take(request.size) {
            Some(page) => Lookup::Hit(cache.reuse(page, Place::Idle, request.bytes)),
            None => Lookup::Miss,
        }
    }

    /// Makes a page available to `lane`, which its epoch must refer to.
    #[inline(always)]
    pub fn put(&self, lane: &Arc<Lane<B>>, page: Page, from: Place) {
        self.ledger.turn_to(lane);
        lane.cache.lock().shelve(page, from);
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
        let info = self.driver.backing.identify(&stream)?;
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.find(info.id) {
            return Ok(lane);
        }
        let lane = lanes.add(info, stream, self.policy.buckets);
        let overgrown = lanes.is_overgrown();
        drop(lanes);
        if overgrown && let Some(slow) = self.try_slow() {
            slow.forget_unused_streams();
        }
        Ok(lane)
    }

    pub fn stats(&self) -> Stats {
        let totals = self.totals();
        let accounts = totals.books.buckets().iter().enumerate();
        let buckets = accounts.filter(|(_, account)| account.hits + account.misses > 0);
        let describe = |(index, account): (usize, &super::books::Account)| BucketStats {
            max_bytes: self.policy.layout.top(index),
            usage: account.usage(),
        };
        Stats {
            source: self.policy.source,
            total: totals.books.total.usage(),
            buckets: buckets.map(describe).collect(),
            sweeps: totals.sweeps,
            fences: self.driver.fences.get(),
            stream_waits: self.driver.stream_waits.get(),
            host_waits: self.driver.host_waits.get(),
            driver_time: self.driver.time(),
        }
    }

    pub fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let usage = self.totals().books.total.usage();
        OutOfMemory {
            requested,
            live: usage.live.now,
            reserved: usage.reserved.now,
            cached: usage.cached.now,
            pending: usage.pending.now,
            limit: self.policy.limit,
            device_free: self.driver.backing.free_bytes().ok(),
            device_capacity: self.driver.properties.capacity,
        }
    }
}

impl<B: Backing> Drop for Shared<B> {
    fn drop(&mut self) {
        self.close();
    }
}
