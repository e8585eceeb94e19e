//! Stream order: what has finished on a stream, with as few fences as possible.
//!
//! Recording a fence costs several times a whole allocation, so a drop only notes the stream's
//! *epoch*. Recording a fence ends the epoch, and that fence covers every note up to it.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::backing::Backing;
use crate::driver::Driver;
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
    pub stream: B::Stream,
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
    pub fn new(serial: u64, stream: B::Stream) -> Self {
        let (current, passed) = (AtomicU64::new(1), AtomicU64::new(0));
        Self { serial, stream, current, passed, fences: Mutex::new(VecDeque::new()) }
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

    /// Makes sure that a fence covers `epoch`.
    pub fn fence(&self, driver: &Driver<B>, epoch: Epoch) -> Result<(), BackingError> {
        self.cover(driver, &mut self.fences.lock(), epoch).map(drop)
    }

    /// A fence for the caller alone, behind the work queued so far; `None` on a retired stream.
    pub fn own_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>, BackingError> {
        // Keeps the stream from being retired, and then destroyed, under the call.
        let _fences = self.fences.lock();
        let record = || Ok(self.record(driver, Epoch::PAST)?.fence);
        (!self.is_retired()).then(record).transpose()
    }

    /// Whether `ask` holds for the stream, which it is taken not to for a retired one.
    pub fn is(
        &self,
        ask: impl FnOnce(&B::Stream) -> Result<bool, BackingError>,
    ) -> Result<bool, BackingError> {
        // As in `own_fence`.
        let _fences = self.fences.lock();
        Ok(!self.is_retired() && ask(&self.stream)?)
    }

    /// Whether `epoch` has passed, by the driver's word. If not, a fence now covers it.
    pub fn has_passed(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool, BackingError> {
        if epoch > self.passed() {
            let mut fences = self.fences.lock();
            self.cover(driver, &mut fences, epoch)?;
            while let Some(oldest) = fences.front()
                && driver.backing.has_passed(&oldest.fence)?
            {
                self.passed.fetch_max(oldest.ends.0, Ordering::Release);
                fences.pop_front();
            }
        }
        Ok(epoch <= self.passed())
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

    /// Puts new work on `waiter` after `epoch`, with a wait on the device if it takes one.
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
            driver.backing.stream_wait(&waiter.stream, &recorded.fence)?;
            recorded.waiters.push(waiter.serial);
            driver.stream_waits.add(1);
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
        let fence = Arc::new(driver.backing.record(&self.stream)?);
        driver.fences.add(1);
        Ok(Recorded { ends, fence, waiters: SmallVec::new() })
    }
}

/// The work queued on one stream up to some moment.
struct Mark<B: Backing> {
    timeline: Arc<Timeline<B>>,
    epoch: Epoch,
}

impl<B: Backing> Mark<B> {
    fn new(timeline: &Arc<Timeline<B>>, epoch: Epoch) -> Self {
        Self { timeline: Arc::clone(timeline), epoch }
    }

    /// By what is known already; it does not ask the driver.
    fn has_passed(&self) -> bool {
        self.epoch <= self.timeline.passed()
    }
}

/// The latest of many marks for each stream, so that each stream is asked only once.
pub(crate) struct Marks<B: Backing>(SmallVec<[Mark<B>; 2]>);

impl<B: Backing> Clone for Marks<B> {
    fn clone(&self) -> Self {
        Self(self.0.iter().map(|mark| Mark::new(&mark.timeline, mark.epoch)).collect())
    }
}

impl<B: Backing> Marks<B> {
    pub fn new() -> Self {
        Self(SmallVec::new())
    }

    pub fn add(&mut self, timeline: &Arc<Timeline<B>>, epoch: Epoch) {
        match self.0.iter_mut().find(|mark| Arc::ptr_eq(&mark.timeline, timeline)) {
            Some(mark) => mark.epoch = mark.epoch.max(epoch),
            None => self.0.push(Mark::new(timeline, epoch)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|mark| self.add(&mark.timeline, mark.epoch));
    }

    pub fn streams(&self) -> usize {
        self.0.len()
    }

    /// A number that rises whenever more is known to have passed on any of the streams.
    pub fn progress(&self) -> u128 {
        self.0.iter().map(|mark| u128::from(mark.timeline.passed().0)).sum()
    }

    pub fn have_passed(&self) -> bool {
        self.0.iter().all(Mark::has_passed)
    }

    pub fn fence(&self, driver: &Driver<B>) -> Result<(), BackingError> {
        self.0.iter().try_for_each(|mark| mark.timeline.fence(driver, mark.epoch))
    }

    /// Brings what is known of each stream up to date.
    pub fn poll(&self, driver: &Driver<B>) -> Result<(), BackingError> {
        self.0.iter().try_for_each(|mark| mark.timeline.has_passed(driver, mark.epoch).map(drop))
    }

    /// Whether new work on `waiter` is already sure to come after all of them.
    pub fn are_behind(&self, waiter: &Timeline<B>) -> bool {
        self.0.iter().all(|mark| mark.epoch <= mark.timeline.behind(waiter))
    }

    pub fn order(&self, driver: &Driver<B>, waiter: &Timeline<B>) -> Result<(), BackingError> {
        self.0.iter().try_for_each(|mark| mark.timeline.order(driver, mark.epoch, waiter))
    }

    /// Blocks until all have passed, and says whether that took a wait.
    pub fn host_wait(&self, driver: &Driver<B>) -> Result<bool, BackingError> {
        let wait =
            |waited, mark: &Mark<B>| Ok(mark.timeline.host_wait(driver, mark.epoch)? | waited);
        self.0.iter().try_fold(false, wait)
    }
}
