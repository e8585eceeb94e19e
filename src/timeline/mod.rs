//! Stream order: what has finished on a stream, with as few fences as possible.
//!
//! Recording a fence costs several times a whole allocation, so a drop only notes the stream's
//! *epoch*. Recording a fence ends the epoch, and that fence covers every note up to it.
//!
//! A stream that is capturing a graph takes no fence, so its latest epochs may be out of reach for
//! a while. A wait for those is [`BackingError::Capturing`].

mod marks;

use std::collections::VecDeque;

use smallvec::SmallVec;

pub(crate) use self::marks::Marks;
use crate::backing::{Backing, BackingError, Driver, Result, unless_capturing};
use crate::sync::{Arc, AtomicU64, Mutex, Ordering, RwLock};

/// Stands for all the work that was queued on a stream when the epoch was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

impl Epoch {
    /// Has passed on every stream.
    pub const PAST: Self = Self(0);
    /// Ends with a retired stream's last fence.
    const LAST: Self = Self(u64::MAX);
}

/// A stalled stream must not collect fences without end. A later fence can stand in for any.
const MAX_FENCES: usize = 64;

pub(crate) struct Timeline<B: Backing> {
    /// Never used twice in a pool.
    pub serial: u64,
    /// `None` for a graph, which runs on any stream at any time. The pool queues nothing for it, so
    /// it gets only memory whose work has passed.
    stream: Option<B::Stream>,
    current: AtomicU64,
    passed: AtomicU64,
    /// The fences not yet seen to pass, by epoch. No driver call is made under this lock, so a
    /// slow one on this stream holds no other thread up.
    fences: Mutex<VecDeque<Recorded<B>>>,
    /// Read during the calls that any thread may make on the stream, so that it is not retired, and
    /// then destroyed, under it.
    in_service: RwLock,
}

struct Recorded<B: Backing> {
    ends: Epoch,
    fence: Arc<B::Fence>,
    /// The serials of the streams that already wait for it.
    waiters: SmallVec<[u64; 2]>,
}

impl<B: Backing> Timeline<B> {
    pub fn new(serial: u64, stream: Option<B::Stream>) -> Self {
        let (current, passed) = (AtomicU64::new(stream.is_some().into()), AtomicU64::new(0));
        let (fences, in_service) = Default::default();
        Self { serial, stream, current, passed, fences, in_service }
    }

    pub fn stream(&self) -> Result<&B::Stream> {
        self.stream.as_ref().ok_or(BackingError::Capturing)
    }

    #[inline]
    pub fn now(&self) -> Epoch {
        Epoch(self.current.load(Ordering::SeqCst))
    }

    /// The latest epoch known to have passed. It does not ask the driver.
    pub fn passed(&self) -> Epoch {
        Epoch(self.passed.load(Ordering::Acquire))
    }

    pub fn is_retired(&self) -> bool {
        self.now() == Epoch::LAST
    }

    /// Tries to cover `epoch` with a fence, and gives the latest epoch up to it that is covered.
    pub fn fence(&self, driver: &Driver<B>, epoch: Epoch) -> Result<Epoch> {
        let covered = unless_capturing(self.cover(driver, epoch))?;
        Ok(covered.map_or_else(|| self.covered().min(epoch), |()| epoch))
    }

    /// A fence for the caller alone, behind the work queued so far; `None` on a retired stream.
    pub fn own_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>> {
        self.while_in_service(|_| self.record(driver)).transpose()
    }

    /// Calls `action` with the stream, which is not retired meanwhile; `None` if it is already.
    pub fn while_in_service<T>(&self, action: impl FnOnce(&B::Stream) -> T) -> Option<T> {
        let _in_service = self.in_service.read();
        self.stream.as_ref().filter(|_| !self.is_retired()).map(action)
    }

    /// The capture that the stream is in, if any. Another thread must not end it meanwhile.
    pub fn capture_id(&self, driver: &Driver<B>) -> Result<Option<u64>> {
        let ask = |stream: &_| driver.call(|| driver.backing.capture_id(stream));
        self.while_in_service(ask).unwrap_or(Ok(None))
    }

    pub fn is_capturing(&self, driver: &Driver<B>) -> Result<bool> {
        let ask = |stream: &_| driver.call(|| driver.backing.is_capturing(stream));
        self.while_in_service(ask).unwrap_or(Ok(false))
    }

    /// Whether `epoch` has passed, by the driver's word. If not, a fence now covers it if one can.
    pub fn has_passed(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if epoch > self.passed() {
            unless_capturing(self.cover(driver, epoch))?;
            // Other threads may record fences faster than we can ask about them.
            let latest = self.covered();
            while let Some((ends, oldest)) = self.fence_for(Epoch::PAST)
                && ends <= latest
                && driver.call(|| driver.backing.has_passed(&oldest))?
            {
                self.note_passed(ends);
            }
        }
        Ok(epoch <= self.passed())
    }

    /// The latest epoch that new work on `waiter` is already sure to come after.
    pub fn latest_before(&self, waiter: &Self) -> Epoch {
        if waiter.serial == self.serial {
            return Epoch::LAST;
        }
        let fences = self.fences.lock();
        let awaited = fences.iter().rfind(|fence| fence.waiters.contains(&waiter.serial));
        awaited.map_or(Epoch::PAST, |fence| fence.ends).max(self.passed())
    }

    /// Puts new work on `waiter` after `epoch`, with a wait on the device if it takes one. A wait
    /// for outside work would break a capture, so for a `waiter` in one the host waits instead.
    pub fn order_before(&self, driver: &Driver<B>, epoch: Epoch, waiter: &Self) -> Result<()> {
        if epoch <= self.latest_before(waiter) || self.has_passed(driver, epoch)? {
            return Ok(());
        }
        self.cover(driver, epoch)?;
        let Some((ends, fence)) = self.fence_for(epoch) else { return Ok(()) };
        let wait = || driver.backing.stream_wait(waiter.stream()?, &fence);
        if unless_capturing(driver.call(wait))?.is_none() {
            return self.host_wait(driver, epoch).map(drop);
        }
        if let Some(recorded) = self.fences.lock().iter_mut().find(|known| known.ends == ends) {
            recorded.waiters.push(waiter.serial);
        }
        driver.counts.stream_waits.add(1);
        tracing::debug!(stream = waiter.serial, on = self.serial, "stream wait");
        Ok(())
    }

    /// Blocks until `epoch` has passed, and says whether that took a wait.
    pub fn host_wait(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if self.has_passed(driver, epoch)? {
            return Ok(false);
        }
        self.cover(driver, epoch)?;
        let Some((ends, fence)) = self.fence_for(epoch) else { return Ok(false) };
        tracing::debug!(on = self.serial, "host wait");
        driver.host_wait(|| driver.backing.host_wait(&fence))?;
        self.note_passed(ends);
        Ok(true)
    }

    /// Records a last fence that covers every epoch, so that the stream is never touched again.
    pub fn retire(&self, driver: &Driver<B>) -> Result<()> {
        let _in_service = self.in_service.write();
        if !self.is_retired() {
            self.note_fence(Epoch::LAST, self.record(driver)?);
            self.current.store(Epoch::LAST.0, Ordering::SeqCst);
        }
        Ok(())
    }

    /// The latest epoch that has a fence, or has passed.
    fn covered(&self) -> Epoch {
        let fences = self.fences.lock();
        fences.back().map_or_else(|| self.passed(), |last| last.ends)
    }

    /// Records a fence, unless `epoch` is covered. Two threads may both do so, in either order.
    fn cover(&self, driver: &Driver<B>, epoch: Epoch) -> Result<()> {
        if epoch <= self.passed() || epoch <= self.covered() {
            return Ok(());
        }
        let _in_service = self.in_service.read();
        if !self.is_retired() {
            // The epoch ends first: a drop that races with the record must fall in the next one.
            let ends = Epoch(self.current.fetch_add(1, Ordering::SeqCst));
            self.note_fence(ends, self.record(driver)?);
        }
        Ok(())
    }

    /// The first fence for an epoch that is covered, and the epoch that it ends. If there is none,
    /// the epoch has passed.
    fn fence_for(&self, epoch: Epoch) -> Option<(Epoch, Arc<B::Fence>)> {
        let fences = self.fences.lock();
        let first = fences.iter().find(|recorded| recorded.ends >= epoch)?;
        Some((first.ends, Arc::clone(&first.fence)))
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

    fn note_passed(&self, epoch: Epoch) {
        let mut fences = self.fences.lock();
        self.passed.fetch_max(epoch.0, Ordering::Release);
        while fences.pop_front_if(|oldest| oldest.ends <= epoch).is_some() {}
    }

    fn record(&self, driver: &Driver<B>) -> Result<Arc<B::Fence>> {
        let fence = driver.call(|| driver.backing.record(self.stream()?))?;
        driver.counts.fences.add(1);
        Ok(Arc::new(fence))
    }
}
