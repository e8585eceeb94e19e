//! The pool's handle for each stream that C has named.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pagepool::{Pool, Stream};

use crate::device::{Device, RawStream};
use crate::shards::Shards;
use crate::status::Outcome;
use crate::thread_end;

pub(crate) struct Known<D: Device> {
    pub queue: D::Stream,
    pub stream: Stream<D>,
    may_be_destroyed: AtomicBool,
}

impl<D: Device> Known<D> {
    /// Frameworks call this before each use of a stream, so a repeat does nothing.
    pub fn allow_destruction(&self) -> Outcome {
        if !self.may_be_destroyed.load(Ordering::Acquire) {
            self.stream.allow_destruction()?;
            self.may_be_destroyed.store(true, Ordering::Release);
        }
        Ok(())
    }
}

/// By [`Device::key`]. Threads refer to it weakly, to take their default streams out as they end.
pub(crate) struct Streams<D: Device>(Arc<Shards<Arc<Known<D>>>>);

impl<D: Device> Streams<D> {
    pub fn new() -> Self {
        Self(Arc::new(Shards::new()))
    }

    #[inline]
    pub fn find(&self, pool: &Pool<D>, raw: RawStream) -> Option<Arc<Known<D>>> {
        let key = pool.backing().key(raw);
        self.0.lock(key).get(&key).cloned()
    }

    #[cold]
    pub fn add(&self, pool: &Pool<D>, raw: RawStream) -> Outcome<Arc<Known<D>>> {
        let (key, queue) = (pool.backing().key(raw), pool.backing().queue(raw));
        let (stream, may_be_destroyed) = (pool.stream(queue.clone())?, AtomicBool::new(false));
        let new = Arc::new(Known { queue, stream, may_be_destroyed });
        // A thread that is ending already gets a handle for this call alone.
        if D::is_per_thread(raw) && !thread_end::remove_then(&self.0, key) {
            return Ok(new);
        }
        Ok(Arc::clone(self.0.lock(key).entry(key).or_insert(new)))
    }

    pub fn retire(&self, pool: &Pool<D>, raw: RawStream) -> Outcome {
        if let Some(known) = self.find(pool, raw).filter(|_| !D::is_default(raw)) {
            known.stream.retire()?;
            let key = pool.backing().key(raw);
            self.0.lock(key).remove(&key);
        }
        Ok(())
    }
}

impl<D: Device> Drop for Streams<D> {
    /// A thread that is ending may hold the table, and must not be left with the pool's memory.
    fn drop(&mut self) {
        self.0.clear();
    }
}
