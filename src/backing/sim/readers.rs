//! The reads of a range of bytes, as a list that the parts of a split range share.

use hashbrown::HashSet;

use super::queues::{Step, WorkQueues};
use crate::sync::Arc;

/// The fewest reads that are added to a list between two tries to shorten it.
const MIN_ROOM: usize = 16;

/// Newest first. Adding a read copies nothing, however many streams have read before.
#[derive(Clone, Default)]
pub(super) struct Readers(Option<Arc<Node>>);

struct Node {
    read: Step,
    older: Readers,
    /// How many more reads may be added before the next try to shorten the list.
    room: usize,
}

impl Readers {
    pub fn iter(&self) -> impl Iterator<Item = Step> {
        std::iter::successors(self.0.as_deref(), |node| node.older.0.as_deref())
            .map(|node| node.read)
    }

    pub fn with(self, read: Step, queues: &WorkQueues) -> Self {
        let (older, room) = match self.0.as_deref() {
            None => (self, MIN_ROOM),
            Some(last) if last.read.stream == read.stream => (last.older.clone(), last.room),
            Some(&Node { room: 0, .. }) => self.shortened(queues),
            Some(&Node { room, .. }) => (self, room - 1),
        };
        Self(Some(Arc::new(Node { read, older, room })))
    }

    /// The list with only the last pending read of each stream, and the room that it then has.
    fn shortened(self, queues: &WorkQueues) -> (Self, usize) {
        let mut seen = HashSet::new();
        let matters = |read: &Step| !queues.is_done(*read) && seen.insert(read.stream);
        let kept: Vec<_> = self.iter().filter(matters).collect();
        let room = kept.len().max(MIN_ROOM);
        // A copy is shared with no other range, so it must save enough to be worth its memory.
        if 2 * kept.len() > self.iter().count() {
            return (self, room);
        }
        let push = |older, read| Self(Some(Arc::new(Node { read, older, room })));
        (kept.into_iter().rev().fold(Self::default(), push), room)
    }
}

/// By identity, which is enough to join neighbouring ranges that were split.
impl PartialEq for Readers {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Eq for Readers {}

/// In a loop, since a long list would overflow the stack.
impl Drop for Readers {
    fn drop(&mut self) {
        while let Some(mut node) = self.0.take().and_then(Arc::into_inner) {
            self.0 = node.older.0.take();
        }
    }
}
