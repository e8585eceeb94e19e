//! Byte and event counts, overall and per bucket.
//!
//! One type serves for the pool's totals and for the changes that a stream has not reported yet.

use super::bucket::Page;
use crate::arena::Tally;
use crate::stats::{Level, Usage};

/// A value and its highest point. In a stream's books both are relative to its last report.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gauge {
    peak: i64,
    /// How far the value is below the peak. Kept so, a change is one instruction and a rare branch.
    below: i64,
}

impl Gauge {
    #[inline(always)]
    pub fn raise(&mut self, bytes: usize) {
        self.below -= bytes as i64;
        if self.below < 0 {
            std::hint::cold_path();
            self.peak -= std::mem::take(&mut self.below);
        }
    }

    #[inline(always)]
    pub fn lower(&mut self, bytes: usize) {
        self.below += bytes as i64;
    }

    fn now(self) -> i64 {
        self.peak - self.below
    }

    /// Changes it by as much as another count has changed.
    fn follow(&mut self, before: usize, after: usize) {
        self.lower(before);
        self.raise(after);
    }

    pub fn absorb(&mut self, changes: Self) {
        self.raise(changes.peak as usize);
        self.lower(changes.below as usize);
    }

    pub fn reset_peak(&mut self) {
        *self = Self { peak: self.now(), below: 0 };
    }

    /// A total can dip below zero while a racing stream has yet to report.
    pub fn level(self) -> Level {
        Level { now: self.now().max(0) as usize, peak: self.peak.max(0) as usize }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    pub live: Gauge,
    pub reserved: Gauge,
    pub cached: Gauge,
    pub pending: Gauge,
    pub hits: u64,
    pub misses: u64,
    pub driver_allocations: u64,
    pub driver_frees: u64,
    pub swept: u64,
    touched: bool,
}

impl Account {
    fn absorb(&mut self, changes: &Self) {
        self.live.absorb(changes.live);
        self.reserved.absorb(changes.reserved);
        self.cached.absorb(changes.cached);
        self.pending.absorb(changes.pending);
        self.hits += changes.hits;
        self.misses += changes.misses;
        self.driver_allocations += changes.driver_allocations;
        self.driver_frees += changes.driver_frees;
        self.swept += changes.swept;
    }

    /// A graph may leave pieces in a bucket that has had no request.
    pub fn is_used(&self) -> bool {
        self.hits + self.misses > 0 || self.reserved.now() > 0
    }

    pub fn usage(&self) -> Usage {
        Usage {
            live: self.live.level(),
            reserved: self.reserved.level(),
            cached: self.cached.level(),
            pending: self.pending.level(),
            hits: self.hits,
            misses: self.misses,
            driver_allocations: self.driver_allocations,
            driver_frees: self.driver_frees,
            swept: self.swept,
        }
    }
}

/// Where a page is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    /// Not yet made, or gone. The pool's reserved total is the source's to keep, as only it knows
    /// the driver's rounding.
    Driver,
    /// Part of the arena's free memory, which is cached but in no bucket.
    Arena,
    /// In a buffer of this many bytes.
    Buffer(usize),
    /// Idle in a bucket.
    Idle,
    /// Waiting for fences, or to be freed.
    Pending,
    /// Kept for a graph, and in no bucket. Only [`Totals::shift`](super::ledger::Totals::shift)
    /// books this.
    Graph,
}

#[derive(Debug)]
pub(super) struct Books {
    pub total: Account,
    /// Kept in the pool's totals only.
    pub chunk_moves: u64,
    buckets: Box<[Account]>,
    /// The buckets that have changed, so that a report need not visit them all.
    touched: Vec<u16>,
}

impl Books {
    pub fn new(buckets: usize) -> Self {
        Self {
            total: Account::default(),
            chunk_moves: 0,
            buckets: vec![Account::default(); buckets].into(),
            touched: Vec::with_capacity(buckets),
        }
    }

    pub fn buckets(&self) -> &[Account] {
        &self.buckets
    }

    #[inline(always)]
    fn total_and_bucket(&mut self, bucket: u16) -> [&mut Account; 2] {
        #[cold]
        fn touch(account: &mut Account, touched: &mut Vec<u16>, bucket: u16) {
            account.touched = true;
            touched.push(bucket);
        }

        let account = &mut self.buckets[usize::from(bucket)];
        if !account.touched {
            touch(account, &mut self.touched, bucket);
        }
        [&mut self.total, account]
    }

    /// Counts an event in a bucket and in the total.
    #[inline(always)]
    pub fn count(&mut self, bucket: u16, counter: impl Fn(&mut Account) -> &mut u64) {
        self.total_and_bucket(bucket).into_iter().for_each(|account| *counter(account) += 1);
    }

    #[inline(always)]
    pub fn shift(&mut self, page: &Page, from: Place, to: Place) {
        shift(&mut self.total_and_bucket(page.bucket), page, from, to);
    }

    /// Books a request of `bytes` that a page from `from` has served.
    #[inline(always)]
    pub fn hit(&mut self, page: &Page, from: Place, bytes: usize) {
        let mut accounts = self.total_and_bucket(page.bucket);
        shift(&mut accounts, page, from, Place::Buffer(bytes));
        accounts.into_iter().for_each(|account| account.hits += 1);
    }

    /// Books what the arena did with chunks, for a request in `bucket` if there was one.
    pub fn follow_arena(&mut self, before: Tally, after: Tally, bucket: Option<u16>) {
        let total = &mut self.total;
        total.reserved.follow(before.placed + before.loose, after.placed + after.loose);
        total.cached.follow(before.placed, after.placed);
        total.pending.follow(before.loose, after.loose);
        total.driver_allocations += after.created - before.created;
        total.driver_frees += after.released - before.released;
        total.swept += after.swept - before.swept;
        self.chunk_moves += after.moved - before.moved;
        if let Some(bucket) = bucket {
            self.buckets[usize::from(bucket)].driver_allocations += after.created - before.created;
        }
    }

    /// Adds `changes` to these books, and clears them.
    pub fn absorb(&mut self, changes: &mut Self) {
        self.total.absorb(&std::mem::take(&mut changes.total));
        for bucket in changes.touched.drain(..).map(usize::from) {
            self.buckets[bucket].absorb(&std::mem::take(&mut changes.buckets[bucket]));
        }
    }

    pub fn reset_peaks(&mut self) {
        for account in self.buckets.iter_mut().chain([&mut self.total]) {
            let Account { live, reserved, cached, pending, .. } = account;
            [live, reserved, cached, pending].into_iter().for_each(Gauge::reset_peak);
        }
    }
}

/// Always inlined: with the places known, it folds to a few additions.
#[inline(always)]
fn shift(accounts: &mut [&mut Account; 2], page: &Page, from: Place, to: Place) {
    change(accounts, page, from, Gauge::lower, Gauge::raise);
    change(accounts, page, to, Gauge::raise, Gauge::lower);
}

#[inline(always)]
fn change(
    [total, bucket]: &mut [&mut Account; 2],
    page: &Page,
    place: Place,
    apply: impl Fn(&mut Gauge, usize),
    undo: impl Fn(&mut Gauge, usize),
) {
    match place {
        Place::Driver | Place::Graph => undo(&mut bucket.reserved, page.size),
        Place::Arena => {
            apply(&mut total.cached, page.size);
            undo(&mut bucket.reserved, page.size);
        }
        Place::Buffer(bytes) => {
            apply(&mut total.live, bytes);
            apply(&mut bucket.live, bytes);
        }
        Place::Idle => {
            apply(&mut total.cached, page.size);
            apply(&mut bucket.cached, page.size);
        }
        Place::Pending => {
            apply(&mut total.pending, page.size);
            apply(&mut bucket.pending, page.size);
        }
    }
}
