//! What a pool keeps for each stream, the list of its streams, and the pages that wait for them.

mod batch;
mod list;
mod pending;
mod registry;

pub(crate) use self::list::{Snapshot, Streams};
pub(crate) use self::pending::{DroppedPage, Found, Pending};
pub(crate) use self::registry::Registry;
use crate::backing::Backing;
use crate::cache::SharedCache;
use crate::sync::{Arc, ShortLock};
use crate::timeline::{Epoch, Timeline};

pub(crate) struct StreamState<B: Backing> {
    pub timeline: Arc<Timeline<B>>,
    /// The work that may still use what the stream has dropped, which the epochs of its pages and
    /// blocks refer to. It is `timeline`, or with undeclared use the work of all streams.
    pub users: Arc<Timeline<B>>,
    pub cache: Arc<SharedCache>,
    /// See [`StreamInfo::fence_at_drop`](crate::backing::StreamInfo::fence_at_drop).
    pub can_vanish: bool,
    /// Whether it can vanish, and no context fence can stand in for it then.
    pub fence_at_drop: bool,
    /// Set while the user has let go of the stream: the end of its work, which may launch a graph.
    last_work: ShortLock<Option<Epoch>>,
}

impl<B: Backing> StreamState<B> {
    /// Tells the pool's streams apart. Unlike the id of its cache it is never used again.
    pub fn serial(&self) -> u64 {
        self.timeline.serial
    }

    /// The end of the stream's work, if it has been found unused.
    pub fn last_work(&self) -> Option<Epoch> {
        *self.last_work.lock()
    }

    /// Follows the end of the stream's timeline. Its next allocation then stops for upkeep, which
    /// finds it retired.
    pub fn stop_hits(&self) {
        self.cache.lock().until_upkeep = 0;
    }

    fn note_unused(&self) -> Epoch {
        *self.last_work.lock().get_or_insert(self.timeline.now())
    }
}
