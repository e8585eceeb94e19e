//! The pool's handle for each raw stream that it has met.

use std::sync::OnceLock;

use super::shards::Shards;
use super::{RawBacking, RawStream, thread_end};
use crate::error::Result;
use crate::pool::{Buffer, Pool, Stream};
use crate::sync::Arc;

pub(super) struct Streams<B: RawBacking> {
    /// By the backing's key. Threads refer to it weakly, to take their default streams out as they
    /// end.
    all: Arc<Shards<Stream<B>>>,
    /// The context's own default stream, with its key. Most programs allocate on it, and nobody can
    /// retire it, so a hit there needs no lock of the table.
    legacy: OnceLock<(u64, Stream<B>)>,
}

impl<B: RawBacking> Streams<B> {
    pub fn new() -> Self {
        Self { all: Arc::new(Shards::new()), legacy: OnceLock::new() }
    }

    #[inline]
    pub fn find(&self, pool: &Pool<B>, raw: RawStream) -> Option<Stream<B>> {
        let key = pool.backing().key(raw);
        // A retired stream's handle may be a new stream's by now.
        self.all.lock(key).get(&key).filter(|known| !known.timeline().is_retired()).cloned()
    }

    /// A hit on a known stream.
    #[inline(always)]
    pub fn hit(&self, pool: &Pool<B>, raw: RawStream, bytes: usize) -> Option<Buffer<B>> {
        let key = pool.backing().key(raw);
        let known;
        let stream = match self.legacy.get() {
            Some((its_key, legacy)) if *its_key == key => legacy,
            // That includes a forked child, where the table's lock may be held for good.
            _ if pool.core().driver.needs_slow_path() => return None,
            _ => {
                // Holding the lock costs less than a clone of the handle.
                known = self.all.lock(key);
                known.get(&key)?
            }
        };
        pool.allocate_fast(bytes, stream)
    }

    #[cold]
    pub fn add(&self, pool: &Pool<B>, raw: RawStream) -> Result<Stream<B>> {
        let (key, new) = (pool.backing().key(raw), pool.stream(pool.backing().queue(raw))?);
        let is_per_thread = B::is_default(raw) && raw == RawStream::PER_THREAD;
        // A thread that is ending already gets a handle for this call alone.
        if is_per_thread && !thread_end::remove_then(&self.all, key) {
            return Ok(new);
        }
        // A green context's default stream has the same handle, and goes with that context.
        if B::is_default(raw) && !new.can_vanish() {
            self.legacy.get_or_init(|| (key, new.clone()));
        }
        let _forerunner = self.all.lock(key).insert(key, new.clone());
        Ok(new)
    }

    pub fn retire(&self, pool: &Pool<B>, raw: RawStream) -> Result<()> {
        if let Some(known) = self.find(pool, raw).filter(|_| !B::is_default(raw)) {
            known.retire()?;
            let key = pool.backing().key(raw);
            self.all.lock(key).remove(&key);
        }
        Ok(())
    }

    /// Lets go of a stream that the pool has retired, so that the pool can forget it too.
    pub fn forget(&self, key: u64) {
        let mut shard = self.all.lock(key);
        if shard.get(&key).is_some_and(|known| known.timeline().is_retired()) {
            shard.remove(&key);
        }
    }

    pub fn clear(&self) {
        self.all.clear();
    }
}
