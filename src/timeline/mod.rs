//! Stream order: what has finished on a stream, with as few fences as possible.
//!
//! Recording a fence costs several times a whole allocation, so a drop only notes the stream's
//! *epoch*. Recording a fence ends the epoch, and that fence covers every note up to it.
//!
//! A stream that is capturing a graph takes no fence, so its latest epochs may be out of reach for a
//! while. A wait for those is [`BackingError::Capturing`].

mod marks;

use std::collections::VecDeque;

use smallvec::SmallVec;

pub(crate) use self::marks::Marks;
use crate::backing::Backing;
use crate::driver::{Driver, unless_capturing};
use crate::error::BackingError;
use crate::sync::{Arc, AtomicU64, Mutex, Ordering};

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
    /// The fences not yet seen to pass, oldest first.
    fences: Mutex<VecDeque<Recorded<B>>>,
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
        Self { serial, stream, current, passed, fences: Mutex::new(VecDeque::new()) }
    }

    pub fn stream(&self) -> Result<&B::Stream, BackingError> {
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
    pub fn fence(&self, driver: &Driver<B>, epoch: Epoch) -> Result<Epoch, BackingError> {
        let mut fences = self.fences.lock();
        unless_capturing(self.cover(driver, &mut fences, epoch))?;
        Ok(fences.back().map_or(Epoch::PAST, |last| last.ends).max(self.passed()).min(epoch))
    }

    /// A fence for the caller alone, behind the work queued so far; `None` on a retired stream.
    pub fn own_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>, BackingError> {
        // Keeps the stream from being retired, and then destroyed, under the call.
        let _fences = self.fences.lock();
        let record = || Ok(self.record(driver, Epoch::PAST)?.fence);
        (!self.is_retired()).then(record).transpose()
    }

    /// The capture that the stream is in, if any.
    pub fn capture_id(&self, driver: &Driver<B>) -> Result<Option<u64>, BackingError> {
        // As in `own_fence`.
        let _fences = self.fences.lock();
        match &self.stream {
            Some(stream) if !self.is_retired() => driver.call(|| driver.backing.capture_id(stream)),
            _ => Ok(None),
        }
    }

    /// Whether `epoch` has passed, by the driver's word. If not, a fence now covers it if one can.
    pub fn has_passed(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool, BackingError> {
        if epoch > self.passed() {
            self.ask(driver, &mut self.fences.lock(), epoch)?;
        }
        Ok(epoch <= self.passed())
    }

    /// Brings [`passed`](Self::passed) up to date as far as `epoch`, unless that would mean waiting
    /// for another thread's driver call.
    fn poll(&self, driver: &Driver<B>, epoch: Epoch) -> Result<(), BackingError> {
        let fences = (epoch > self.passed()).then(|| self.fences.try_lock()).flatten();
        fences.map_or(Ok(()), |mut fences| self.ask(driver, &mut fences, epoch))
    }

    fn ask(
        &self,
        driver: &Driver<B>,
        fences: &mut VecDeque<Recorded<B>>,
        epoch: Epoch,
    ) -> Result<(), BackingError> {
        unless_capturing(self.cover(driver, fences, epoch))?;
        while let Some(oldest) = fences.front()
            && driver.call(|| driver.backing.has_passed(&oldest.fence))?
        {
            self.passed.fetch_max(oldest.ends.0, Ordering::Release);
            fences.pop_front();
        }
        Ok(())
    }

    /// The latest epoch that new work on `waiter` is already sure to come after.
    pub fn behind(&self, waiter: &Self) -> Epoch {
        if waiter.serial == self.serial {
            return Epoch::LAST;
        }
        let fences = self.fences.lock();
        let awaited = fences.iter().rfind(|fence| fence.waiters.contains(&waiter.serial));
        awaited.map_or(Epoch::PAST, |fence| fence.ends).max(self.passed())
    }

    /// Puts new work on `waiter` after `epoch`, with a wait on the device if it takes one. A wait
    /// for outside work would break a capture, so for a `waiter` in one the host waits instead.
    pub fn order(
        &self,
        driver: &Driver<B>,
        epoch: Epoch,
        waiter: &Self,
    ) -> Result<(), BackingError> {
        if epoch <= self.behind(waiter) || self.has_passed(driver, epoch)? {
            return Ok(());
        }
        let mut fences = self.fences.lock();
        if let Some(recorded) = self.cover(driver, &mut fences, epoch)? {
            let wait = || driver.backing.stream_wait(waiter.stream()?, &recorded.fence);
            if unless_capturing(driver.call(wait))?.is_none() {
                drop(fences);
                return self.host_wait(driver, epoch).map(drop);
            }
            recorded.waiters.push(waiter.serial);
            driver.counts.stream_waits.add(1);
            tracing::debug!(stream = waiter.serial, on = self.serial, "stream wait");
        }
        Ok(())
    }

    /// Blocks until `epoch` has passed, and says whether that took a wait.
    pub fn host_wait(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool, BackingError> {
        if self.has_passed(driver, epoch)? {
            return Ok(false);
        }
        // The lock is gone before the wait, so that drops on this stream can go on.
        let covering = self
            .cover(driver, &mut self.fences.lock(), epoch)?
            .map(|recorded| (recorded.ends, Arc::clone(&recorded.fence)));
        let Some((ends, fence)) = covering else { return Ok(false) };
        tracing::debug!(on = self.serial, "host wait");
        driver.host_wait(|| driver.backing.host_wait(&fence))?;
        self.passed.fetch_max(ends.0, Ordering::Release);
        Ok(true)
    }

    /// Records a last fence that covers every epoch, so that the stream is never touched again.
    pub fn retire(&self, driver: &Driver<B>) -> Result<(), BackingError> {
        let mut fences = self.fences.lock();
        if !self.is_retired() {
            fences.push_back(self.record(driver, Epoch::LAST)?);
            self.current.store(Epoch::LAST.0, Ordering::SeqCst);
        }
        Ok(())
    }

    /// The first fence that covers `epoch`, recorded now if need be; `None` if the epoch has
    /// passed.
    fn cover<'a>(
        &self,
        driver: &Driver<B>,
        fences: &'a mut VecDeque<Recorded<B>>,
        epoch: Epoch,
    ) -> Result<Option<&'a mut Recorded<B>>, BackingError> {
        if epoch <= self.passed() {
            return Ok(None);
        }
        if fences.back().is_none_or(|last| last.ends < epoch) {
            // The epoch ends first: a drop that races with the record must fall in the next one.
            let ends = Epoch(self.current.fetch_add(1, Ordering::SeqCst));
            let recorded = self.record(driver, ends)?;
            if fences.len() >= MAX_FENCES {
                fences.remove(MAX_FENCES / 2);
            }
            fences.push_back(recorded);
        }
        Ok(fences.iter_mut().find(|recorded| recorded.ends >= epoch))
    }

    fn record(&self, driver: &Driver<B>, ends: Epoch) -> Result<Recorded<B>, BackingError> {
        let fence = Arc::new(driver.call(|| driver.backing.record(self.stream()?))?);
        driver.counts.fences.add(1);
        Ok(Recorded { ends, fence, waiters: SmallVec::new() })
    }
}
