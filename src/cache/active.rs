//! The active caches: all that may have idle memory, or counts that the totals lack.
//!
//! Misses, sweeps and statistics look only at these, so streams that lie unused cost them nothing.
//! A cache joins at its first change, and leaves when a miss finds it empty.

use std::collections::BTreeMap;
use std::sync::Weak;

use smallvec::SmallVec;

use super::SharedCache;
use crate::policy::tuning::STREAMS_AT_ONCE;
use crate::sync::{Arc, Mutex};

pub(crate) type Caches = SmallVec<[Arc<SharedCache>; STREAMS_AT_ONCE]>;

/// Its lock comes after that of any cache.
#[derive(Default)]
pub(crate) struct Active(Mutex<Set>);

#[derive(Default)]
struct Set {
    by_id: BTreeMap<usize, Weak<SharedCache>>,
    /// The id at which the next sample starts.
    next: usize,
    /// The last two caches that have missed, the latest first.
    askers: [usize; 2],
}

impl Active {
    pub(super) fn insert(&self, cache: &Arc<SharedCache>) {
        self.0.lock().by_id.insert(cache.id.0, Arc::downgrade(cache));
    }

    pub(super) fn remove(&self, cache: &SharedCache) {
        self.0.lock().by_id.remove(&cache.id.0);
    }

    /// Whether a [sample](Self::sample) leaves some out.
    pub fn is_crowded(&self) -> bool {
        self.0.lock().by_id.len() > STREAMS_AT_ONCE
    }

    pub fn all(&self) -> Caches {
        self.0.lock().by_id.values().filter_map(Weak::upgrade).collect()
    }

    /// Up to [`STREAMS_AT_ONCE`] of them, the same until the next [rotation](Self::rotate). It adds the one
    /// that missed before the latest, which is the likeliest to have memory.
    pub fn sample(&self) -> Caches {
        let set = self.0.lock();
        let earlier = set.by_id.get_key_value(&set.askers[1]);
        let earlier = earlier.filter(|(wanted, _)| set.sampled().all(|(id, _)| id != *wanted));
        set.sampled().chain(earlier).filter_map(|(_, cache)| cache.upgrade()).collect()
    }

    pub fn note_miss(&self, cache: &SharedCache) {
        let askers = &mut self.0.lock().askers;
        if askers[0] != cache.id.0 {
            *askers = [cache.id.0, askers[0]];
        }
    }

    /// Moves the sample on to the next caches.
    pub fn rotate(&self) {
        let mut set = self.0.lock();
        set.next = set.sampled().last().map_or(0, |(id, _)| id + 1);
    }
}

impl Set {
    fn sampled(&self) -> impl Iterator<Item = (&usize, &Weak<SharedCache>)> {
        self.by_id.range(self.next..).chain(self.by_id.range(..self.next)).take(STREAMS_AT_ONCE)
    }
}
