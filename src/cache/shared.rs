//! A cache behind its lock, and how its counts reach the pool's totals.
//!
//! A shared counter would make every hit on every thread write the same line of the CPU's cache.
//! Instead each stream counts under its own lock, and they take turns: only the stream that has the
//! turn may have unreported changes, and the next to take the turn reports them first. So the
//! totals see every change in order, and peaks are exact.
//!
//! A stream that finds a lock busy while it takes the turn is racing with another thread, where
//! order means little. It may then count out of turn for a while.

use std::sync::Weak;

use super::active::Active;
use super::{Cache, CachePolicy, Page};
use crate::heap::HeapId;
use crate::stats::{Count, Place, Totals};
use crate::sync::{Arc, AtomicU64, Mutex, Ordering, ShortGuard, ShortLock};

/// The operations that a stream may count out of turn after a race.
const OUT_OF_TURN: u64 = 4096;
const HAS_TURN: u64 = u64::MAX;

pub(crate) type CacheGuard<'a> = ShortGuard<'a, Cache>;

/// No driver call is made under its lock. It is aligned so that threads on their own streams share
/// no line of the CPU's cache.
#[repr(align(128))]
pub(crate) struct SharedCache {
    cache: ShortLock<Cache>,
    /// `HAS_TURN`, or else how many more operations it may count out of turn.
    turn: AtomicU64,
    aggregator: Arc<Aggregator>,
    /// The number that its heap has, or would have, in an arena.
    pub id: HeapId,
}

/// Keeps the pool's totals. It is locked before any cache.
#[repr(align(128))]
pub(crate) struct Aggregator {
    turns: Mutex<Turns>,
    pub active: Active,
}

struct Turns {
    totals: Totals,
    has_turn: Weak<SharedCache>,
}

impl Turns {
    /// The totals, with the changes of the cache that has the turn in.
    fn collect(&mut self) -> &mut Totals {
        if let Some(cache) = self.has_turn.upgrade() {
            self.totals.absorb(&mut cache.lock().counters);
        }
        &mut self.totals
    }
}

impl Aggregator {
    pub fn new() -> Self {
        let turns = Mutex::new(Turns { totals: Totals::new(), has_turn: Weak::new() });
        Self { turns, active: Active::default() }
    }

    /// Reads or changes the totals. They may lack the changes of streams that are racing.
    pub fn with<T>(&self, action: impl FnOnce(&mut Totals) -> T) -> T {
        action(self.turns.lock().collect())
    }
}

impl SharedCache {
    pub fn new(id: HeapId, policy: CachePolicy, aggregator: Arc<Aggregator>) -> Self {
        Self { cache: ShortLock::new(Cache::new(policy)), turn: AtomicU64::new(0), aggregator, id }
    }

    /// Locks the cache for anything that changes no counter.
    #[inline(always)]
    pub fn lock(&self) -> CacheGuard<'_> {
        self.cache.lock()
    }

    /// Takes the turn and locks the cache, for a change that its own stream makes.
    pub fn enter(self: &Arc<Self>) -> CacheGuard<'_> {
        self.get_turn();
        self.activate(self.lock())
    }

    /// Like [`enter`](Self::enter), but it gives up if the cache is locked or not active.
    #[inline(always)]
    pub fn try_enter(self: &Arc<Self>) -> Option<CacheGuard<'_>> {
        self.get_turn();
        self.cache.try_lock().filter(|cache| cache.is_active)
    }

    /// Puts the cache, which must be this one, in the set of active ones.
    pub fn activate<'a>(self: &Arc<Self>, mut cache: CacheGuard<'a>) -> CacheGuard<'a> {
        if !std::mem::replace(&mut cache.is_active, true) {
            self.aggregator.active.insert(self);
        }
        cache
    }

    /// Takes the cache out of that set if it is empty, and says whether it is. With `shrink` it
    /// also gives up its tables, which the stream's next use must then make again.
    pub fn deactivate_if_empty(&self, shrink: bool) -> bool {
        let deactivate = |totals: &mut Totals| {
            let mut cache = self.lock();
            let is_empty = cache.is_empty();
            if is_empty {
                totals.absorb(&mut cache.counters);
                if std::mem::take(&mut cache.is_active) {
                    self.aggregator.active.remove(self);
                }
                if shrink {
                    cache.shrink();
                }
            }
            is_empty
        };
        let is_empty = self.lock().is_empty();
        is_empty && self.aggregator.with(deactivate)
    }

    /// For a change from outside, such as a sweep: it is reported at once, and the turn stays put.
    pub fn visit<T>(&self, change: impl FnOnce(&mut Cache) -> T) -> T {
        self.aggregator.with(|totals| {
            let mut cache = self.lock();
            let result = change(&mut cache);
            totals.absorb(&mut cache.counters);
            result
        })
    }

    /// Counts the move of a page that does not end in a cache.
    pub fn count_move(self: &Arc<Self>, page: &Page, from: Place, to: Place) {
        if from != Place::Graph && to != Place::Graph {
            self.enter().counters.rows(page.bucket).shift(page.size, from, to);
            return;
        }
        // The fall comes before the rise, or the page would count twice in the recent peak.
        self.aggregator.with(|totals| {
            let counters = &mut self.lock().counters;
            totals.take_from_graph(if from == Place::Graph { page.size } else { 0 });
            let mut rows = counters.rows(page.bucket);
            rows.shift(page.size, from, to);
            if let Place::Buffer(_) = to {
                rows.count(Count::Hits);
            }
            totals.absorb(counters);
            totals.give_to_graph(if to == Place::Graph { page.size } else { 0 });
        });
    }

    /// Reports the stream's allocations to the sweep clock, and gives the pool's allocations since
    /// the last sweep; `None` if another thread has the totals.
    pub fn report_allocations(&self) -> Option<u64> {
        let mut turns = self.aggregator.turns.try_lock()?;
        let turn = self.turn.load(Ordering::Relaxed);
        if turn == HAS_TURN {
            turns.totals.absorb_allocations(&mut self.lock().counters);
        } else {
            turns.collect().absorb(&mut self.lock().counters);
            if turn > 0 {
                turns.totals.note_racer(std::ptr::from_ref(self).addr());
            }
        }
        Some(turns.totals.allocations_since_sweep())
    }

    /// Gets the turn, or else leave to count one operation out of turn. It never blocks.
    #[inline(always)]
    fn get_turn(self: &Arc<Self>) {
        match self.turn.load(Ordering::Relaxed) {
            HAS_TURN => {}
            0 => self.take_turn(),
            left => self.turn.store(left - 1, Ordering::Relaxed),
        }
    }

    #[cold]
    fn take_turn(self: &Arc<Self>) {
        let take = || {
            let mut turns = self.aggregator.turns.try_lock()?;
            if let Some(last) = turns.has_turn.upgrade() {
                turns.totals.absorb(&mut last.cache.try_lock()?.counters);
                last.turn.store(0, Ordering::Relaxed);
            }
            turns.has_turn = Arc::downgrade(self);
            Some(turns)
        };
        // The totals stay locked over the store, so that it cannot undo the next stream's turn.
        let turns = take();
        self.turn.store(if turns.is_some() { HAS_TURN } else { OUT_OF_TURN }, Ordering::Relaxed);
    }
}
