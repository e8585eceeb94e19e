//! A count of epochs, and the fences that end them. It makes no driver call.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::backing::{Backing, Result};
use crate::sync::{Arc, AtomicU64, Mutex, Ordering};

/// Stands for all the work that was queued when the epoch was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(super) u64);

impl Epoch {
    /// Has passed on every stream.
    pub const PAST: Self = Self(0);
    /// Ends with a retired stream's last fence.
    pub const LAST: Self = Self(u64::MAX);
}

/// A stalled stream must not collect fences without end. A later fence can stand in for any.
const MAX_FENCES: usize = 64;

pub(crate) struct Clock<B: Backing> {
    current: AtomicU64,
    passed: AtomicU64,
    /// The fences not yet seen to pass, by epoch. No driver call is made under this lock, so a
    /// slow one holds no other thread up.
    fences: Mutex<VecDeque<Recorded<B>>>,
}

struct Recorded<B: Backing> {
    ends: Epoch,
    fence: Arc<B::Fence>,
    /// The serials of the streams that already wait for it.
    waiters: SmallVec<[u64; 2]>,
}

impl<B: Backing> Clock<B> {
    /// Without `has_work` it stays at the epoch that has always passed.
    pub(super) fn new(has_work: bool) -> Arc<Self> {
        let (current, passed) = (AtomicU64::new(has_work.into()), AtomicU64::new(0));
        Arc::new(Self { current, passed, fences: Mutex::default() })
    }

    #[inline]
    pub fn now(&self) -> Epoch {
        Epoch(self.current.load(Ordering::SeqCst))
    }

    pub(super) fn passed(&self) -> Epoch {
        Epoch(self.passed.load(Ordering::Acquire))
    }

    /// The latest epoch that has a fence, or has passed.
    pub(super) fn covered(&self) -> Epoch {
        let fences = self.fences.lock();
        fences.back().map_or_else(|| self.passed(), |last| last.ends)
    }

    /// Starts the next epoch, and gives the one that has ended. It must come before the fence or
    /// the wait for that epoch, so that a drop which races with those falls in the next one.
    pub(super) fn end_epoch(&self) -> Epoch {
        // A clock that has been stopped stays so.
        let next = |epoch: u64| epoch.checked_add(1);
        self.current
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, next)
            .map_or(Epoch::LAST, Epoch)
    }

    /// Ends the epoch with the fence that `record` makes.
    pub(super) fn end_with(&self, record: impl FnOnce() -> Result<Arc<B::Fence>>) -> Result<()> {
        let ends = self.end_epoch();
        record().map(|fence| self.note_fence(ends, fence))
    }

    /// Ends all epochs, present and future.
    pub(super) fn stop(&self, last: Arc<B::Fence>) {
        self.note_fence(Epoch::LAST, last);
        self.current.store(Epoch::LAST.0, Ordering::SeqCst);
    }

    /// The first fence for an epoch that is covered, and the epoch that it ends. If there is none,
    /// the epoch has passed.
    pub(super) fn fence_for(&self, epoch: Epoch) -> Option<(Epoch, Arc<B::Fence>)> {
        let fences = self.fences.lock();
        let first = fences.iter().find(|recorded| recorded.ends >= epoch)?;
        Some((first.ends, Arc::clone(&first.fence)))
    }

    /// The latest epoch that has passed, or that the stream with this serial waits for.
    pub(super) fn awaited_by(&self, waiter: u64) -> Epoch {
        let fences = self.fences.lock();
        let awaited = fences.iter().rfind(|fence| fence.waiters.contains(&waiter));
        awaited.map_or(Epoch::PAST, |fence| fence.ends).max(self.passed())
    }

    pub(super) fn note_waiter(&self, ends: Epoch, waiter: u64) {
        if let Some(recorded) = self.fences.lock().iter_mut().find(|known| known.ends == ends) {
            recorded.waiters.push(waiter);
        }
    }

    pub(super) fn note_passed(&self, epoch: Epoch) {
        let mut fences = self.fences.lock();
        self.passed.fetch_max(epoch.0, Ordering::Release);
        while fences.pop_front_if(|oldest| oldest.ends <= epoch).is_some() {}
    }

    fn note_fence(&self, ends: Epoch, fence: Arc<B::Fence>) {
        let mut fences = self.fences.lock();
        if fences.len() >= MAX_FENCES {
            fences.remove(MAX_FENCES / 2);
        }
        // Another thread's fence may have come first, and cover more.
        if ends > fences.back().map_or_else(|| self.passed(), |last| last.ends) {
            fences.push_back(Recorded { ends, fence, waiters: SmallVec::new() });
        }
    }
}
