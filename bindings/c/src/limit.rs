//! A pool's limit, of which another allocator may have a part.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use pagepool::{Backing, Pool, Size, lock};

use crate::status::Outcome;

pub(crate) struct Limit {
    /// From `pagepool_set_limit`. It is atomic so that reading it never waits for a release.
    chosen: AtomicUsize,
    /// What the other allocator has. Locked until the pool has been given its own part.
    outside: Mutex<usize>,
}

impl Limit {
    pub fn none() -> Self {
        Self { chosen: AtomicUsize::new(usize::MAX), outside: Mutex::new(0) }
    }

    /// The limit of both allocators together.
    pub fn whole(&self, pool: &Pool<impl Backing>) -> Option<usize> {
        let of_device = |size: Size| size.of(pool.backing().properties().capacity);
        let setting = pool.config().limit.map_or(usize::MAX, of_device);
        Some(setting.min(self.chosen.load(Ordering::Relaxed))).filter(|bytes| *bytes < usize::MAX)
    }

    pub fn set(&self, pool: &Pool<impl Backing>, bytes: usize) -> Outcome {
        let outside = lock(&self.outside);
        self.chosen.store(bytes, Ordering::Relaxed);
        self.apply(pool, *outside)
    }

    /// Notes what the other allocator has now.
    pub fn share(&self, pool: &Pool<impl Backing>, bytes: usize) -> Outcome {
        let mut outside = lock(&self.outside);
        let has_changed = std::mem::replace(&mut *outside, bytes) != bytes;
        if has_changed && self.whole(pool).is_some() { self.apply(pool, bytes) } else { Ok(()) }
    }

    fn apply(&self, pool: &Pool<impl Backing>, outside: usize) -> Outcome {
        let own = self.whole(pool).map(|whole| whole.saturating_sub(outside));
        Ok(pool.set_limit(own.map(Size::Bytes))?)
    }
}
