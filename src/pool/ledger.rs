//! The pool's totals, gathered from streams that count on their own.
//!
//! A shared counter would make every hit on every thread write the same cache line. Instead each
//! lane counts under its own lock, and one lane at a time, the *holder*, may have changes
//! unreported. Another lane collects those before it counts, so the totals see every change in
//! order, and peaks are exact. A lane that meets another thread while doing so is in a race, where
//! order means little; it skips the turn-taking for a while.

use std::sync::Weak;
use std::time::Instant;

use smallvec::SmallVec;

use super::books::{Books, Gauge, Place};
use super::bucket::Page;
use super::lane::Lane;
use crate::backing::Backing;
use crate::sync::{Arc, AtomicU64, Mutex, MutexGuard, Ordering};

/// Operations for which a lane stays out of the turn-taking after a race.
const RACE_PASS: u64 = 4096;

/// Bounds the delay of a sweep, should streams come and go.
const MAX_RACERS: usize = 16;

pub(super) struct Ledger<B: Backing> {
    /// The serial of `Totals::holder`, readable without the lock.
    holder: AtomicU64,
    totals: Mutex<Totals<B>>,
}

/// Aligned, so that its lock shares no cache line with what every hit reads.
#[repr(align(128))]
pub(super) struct Totals<B: Backing> {
    pub books: Books,
    holder: Weak<Lane<B>>,
    pub kept_for_graphs: Gauge,
    /// Live bytes and those kept for graphs, with their peak since the last sweep.
    period: Gauge,
    previous_period_peak: usize,
    allocations_at_sweep: u64,
    /// The serials of the lanes that have reported in a race since the last sweep.
    racers: SmallVec<[u64; MAX_RACERS]>,
    pub last_sweep: Instant,
    pub sweeps: u64,
}

impl<B: Backing> Ledger<B> {
    pub fn new(buckets: usize) -> Self {
        let totals = Totals {
            books: Books::new(buckets),
            holder: Weak::new(),
            kept_for_graphs: Gauge::default(),
            period: Gauge::default(),
            previous_period_peak: 0,
            allocations_at_sweep: 0,
            racers: SmallVec::new(),
            last_sweep: Instant::now(),
            sweeps: 0,
        };
        Self { holder: AtomicU64::new(u64::MAX), totals: Mutex::new(totals) }
    }

    /// Comes before each change to a lane's books.
    pub fn turn_to(&self, lane: &Arc<Lane<B>>) {
        if !self.lets_count(lane) && self.try_change_holder(lane).is_none() {
            lane.race_pass.store(RACE_PASS, Ordering::Relaxed);
        }
    }

    /// Whether the lane may change its books once without [`turn_to`](Self::turn_to).
    #[inline(always)]
    pub fn lets_count(&self, lane: &Lane<B>) -> bool {
        self.holder.load(Ordering::Relaxed) == lane.serial || {
            let pass = lane.race_pass.load(Ordering::Relaxed).checked_sub(1);
            pass.map(|left| lane.race_pass.store(left, Ordering::Relaxed)).is_some()
        }
    }

    fn try_change_holder(&self, lane: &Arc<Lane<B>>) -> Option<()> {
        let mut totals = self.totals.try_lock()?;
        if let Some(holder) = totals.holder.upgrade() {
            totals.absorb(&mut holder.cache.try_lock()?.books);
        }
        totals.holder = Arc::downgrade(lane);
        self.holder.store(lane.serial, Ordering::Relaxed);
        Some(())
    }

    /// Takes a lane's allocations in and gives those since the last sweep, unless another thread has
    /// the totals.
    pub fn report(&self, lane: &Lane<B>) -> Option<u64> {
        let mut totals = self.totals.try_lock()?;
        if self.holder.load(Ordering::Relaxed) == lane.serial {
            // The rest can wait. Fresh gauges would keep passing their peaks, which is slow.
            let account = &mut lane.cache.lock().books.total;
            totals.books.total.hits += std::mem::take(&mut account.hits);
            totals.books.total.misses += std::mem::take(&mut account.misses);
        } else {
            totals.collect_holder();
            totals.collect(lane);
        }
        let is_racing = lane.race_pass.load(Ordering::Relaxed) > 0;
        if is_racing && totals.racers.len() < MAX_RACERS && !totals.racers.contains(&lane.serial) {
            totals.racers.push(lane.serial);
        }
        Some(totals.allocations_since_sweep())
    }

    /// The totals, with the holder's changes in. No lane may be locked by the caller.
    pub fn open(&self) -> MutexGuard<'_, Totals<B>> {
        let mut totals = self.totals.lock();
        totals.collect_holder();
        totals
    }
}

impl<B: Backing> Totals<B> {
    pub fn collect(&mut self, lane: &Lane<B>) {
        self.absorb(&mut lane.cache.lock().books);
    }

    fn collect_holder(&mut self) {
        if let Some(holder) = self.holder.upgrade() {
            self.collect(&holder);
        }
    }

    pub fn absorb(&mut self, changes: &mut Books) {
        self.period.absorb(changes.total.live);
        self.books.absorb(changes);
    }

    /// Books a move to or from a graph. What a graph keeps is not waste, so for the budget it
    /// counts as live.
    pub fn shift(&mut self, page: &Page, from: Place, to: Place) {
        self.books.shift(page, from, to);
        for (place, apply) in [(from, Gauge::lower as fn(&mut Gauge, usize)), (to, Gauge::raise)] {
            match place {
                Place::Buffer(bytes) => apply(&mut self.period, bytes),
                Place::Graph => {
                    apply(&mut self.period, page.size);
                    apply(&mut self.kept_for_graphs, page.size);
                }
                _ => {}
            }
        }
    }

    pub fn reset_peaks(&mut self) {
        self.books.reset_peaks();
        self.kept_for_graphs.reset_peak();
    }

    /// The peak of live bytes over this sweep period and the last, were `bytes` more to be live
    /// now.
    pub fn recent_peak_with(&self, bytes: usize) -> usize {
        let live = self.period.level();
        (live.now + bytes).max(live.peak).max(self.previous_period_peak)
    }

    fn allocations(&self) -> u64 {
        self.books.total.hits + self.books.total.misses
    }

    /// For each of the threads that allocate at the same time. A period has to span a step of each,
    /// and a sweep disturbs them all.
    pub fn allocations_since_sweep(&self) -> u64 {
        (self.allocations() - self.allocations_at_sweep) / self.racers.len().max(1) as u64
    }

    pub fn start_sweep_period(&mut self) {
        self.previous_period_peak = self.period.level().peak;
        self.period.reset_peak();
        self.allocations_at_sweep = self.allocations();
        self.racers.clear();
        self.last_sweep = Instant::now();
        self.sweeps += 1;
    }
}
