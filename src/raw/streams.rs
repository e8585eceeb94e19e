//! The pool's handle for each raw stream that it has met.

use super::shards::Shards;
use super::{RawBacking, RawStream, thread_end};
use crate::error::Result;
use crate::pool::{Buffer, Pool, Stream};
use crate::sync::Arc;

/// By the backing's key. Threads refer to it weakly, to take their default streams out as they end.
pub(super) struct Streams<B: RawBacking>(Arc<Shards<Stream<B>>>);

impl<B: RawBacking> Streams<B> {
    pub fn new() -> Self {
        Self(Arc::new(Shards::new()))
    }

    #[inline]
    pub fn find(&self, pool: &Pool<B>, raw: RawStream) -> Option<Stream<B>> {
        let key = pool.backing().key(raw);
        self.0.lock(key).get(&key).cloned()
    }

    /// A hit on a known stream that nobody destroys unseen. It runs under the table's lock, which
    /// costs less than a clone of the handle.
    #[inline]
    pub fn hit(&self, pool: &Pool<B>, raw: RawStream, bytes: usize) -> Option<Buffer<B>> {
        let key = pool.backing().key(raw);
        let known = self.0.lock(key);
        let stream = known.get(&key).filter(|stream| !stream.timeline().may_be_destroyed())?;
        pool.allocate_fast(bytes, stream)
    }

    #[cold]
    pub fn add(&self, pool: &Pool<B>, raw: RawStream) -> Result<Stream<B>> {
        let (key, new) = (pool.backing().key(raw), pool.stream(pool.backing().queue(raw))?);
        let is_per_thread = B::is_default(raw) && raw == RawStream::PER_THREAD;
        // A thread that is ending already gets a handle for this call alone.
        if is_per_thread && !thread_end::remove_then(&self.0, key) {
            return Ok(new);
        }
        let _forerunner = self.0.lock(key).insert(key, new.clone());
        Ok(new)
    }

    pub fn retire(&self, pool: &Pool<B>, raw: RawStream) -> Result<()> {
        if let Some(known) = self.find(pool, raw).filter(|_| !B::is_default(raw)) {
            known.retire()?;
            let key = pool.backing().key(raw);
            self.0.lock(key).remove(&key);
        }
        Ok(())
    }

    pub fn clear(&self) {
        self.0.clear();
    }
}
