//! What a pool keeps for each stream, the list of its streams, and the pages that wait for them.

mod list;
mod pending;

pub(crate) use self::list::Streams;
pub(crate) use self::pending::{DroppedPage, Pending};
use crate::backing::Backing;
use crate::cache::SharedCache;
use crate::heap::HeapId;
use crate::sync::{Arc, ShortLock};
use crate::timeline::{Epoch, Timeline};

pub(crate) struct StreamState<B: Backing> {
    pub timeline: Arc<Timeline<B>>,
    pub cache: Arc<SharedCache>,
    /// The number that the cache's heap has, or would have, in an arena.
    pub heap_id: HeapId,
    /// See [`StreamInfo::fence_at_drop`](crate::backing::StreamInfo::fence_at_drop).
    pub fence_at_drop: bool,
    /// Set while the user has let go of the stream: the end of its work, which may launch a graph.
    last_work: ShortLock<Option<Epoch>>,
}

impl<B: Backing> StreamState<B> {
    /// Tells the pool's streams apart. Unlike `heap_id` it is never used again.
    pub fn serial(&self) -> u64 {
        self.timeline.serial
    }

    /// The end of the stream's work, if it has been found unused.
    pub fn last_work(&self) -> Option<Epoch> {
        *self.last_work.lock()
    }

    fn note_unused(&self) -> Epoch {
        *self.last_work.lock().get_or_insert(self.timeline.now())
    }
}
