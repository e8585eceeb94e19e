//! Stream order: what has finished on a stream, with as few fences as possible.
//!
//! Recording a fence costs several times a whole allocation, so a drop only notes the stream's
//! *epoch*. Recording a fence ends the epoch, and that fence covers every note up to it.
//!
//! A stream that is capturing a graph takes no fence, so its latest epochs may be *out of reach*
//! for a while. A wait for those is [`BackingError::Capturing`].

mod clock;
mod context;
mod marks;

use std::sync::OnceLock;
use std::time::Duration;

pub(crate) use self::clock::{Clock, Epoch};
pub(crate) use self::context::Context;
pub(crate) use self::marks::{Marks, Waited};
use crate::backing::{Backing, BackingError, Driver, Result, unless_capturing};
use crate::sync::{Arc, AtomicBool, Ordering, ReadGuard, RwLock};

pub(crate) struct Timeline<B: Backing> {
    /// The stream whose new work comes after all the epochs. No two streams of a pool share one.
    pub serial: u64,
    /// `None` for the whole context, and for a graph, which runs on any stream at any time. The
    /// pool queues nothing for a graph, so it gets only memory whose work has passed.
    stream: Option<B::Stream>,
    pub clock: Arc<Clock<B>>,
    /// Takes the fences that the stream cannot.
    context: Option<Arc<Context<B>>>,
    /// Whether the backing must be asked, before each fence, if the stream is within reach.
    can_vanish: bool,
    /// Set once the stream may be destroyed, to its [unique id](Backing::unique_id) if that is known.
    destructible: OnceLock<Option<u64>>,
    /// Whether a later stream has been seen with its id.
    was_destroyed: AtomicBool,
    /// Read during the calls that any thread may make on the stream, so that it is not retired, and
    /// then destroyed, under it.
    in_service: RwLock,
}

impl<B: Backing> Timeline<B> {
    /// A stream's timeline, or without a stream a graph's.
    pub fn new(
        serial: u64,
        stream: Option<B::Stream>,
        context: Option<Arc<Context<B>>>,
        can_vanish: bool,
    ) -> Self {
        let (clock, destructible) = (Clock::new(stream.is_some()), OnceLock::new());
        let (was_destroyed, in_service) = (AtomicBool::new(false), RwLock::default());
        Self { serial, stream, clock, context, can_vanish, destructible, was_destroyed, in_service }
    }

    /// The work of all streams. The stream with `serial` counts as coming after it: its user makes
    /// it wait for any other stream that has used its memory.
    pub fn of_context(context: &Arc<Context<B>>, serial: u64) -> Self {
        let clock = Arc::clone(&context.clock);
        Self { clock, ..Self::new(serial, None, Some(Arc::clone(context)), false) }
    }

    pub fn stream(&self) -> Result<&B::Stream> {
        self.stream.as_ref().ok_or(BackingError::Capturing)
    }

    #[inline]
    pub fn now(&self) -> Epoch {
        self.clock.now()
    }

    /// The latest epoch known to have passed. It does not ask the driver.
    pub fn passed(&self) -> Epoch {
        self.clock.passed()
    }

    pub fn is_retired(&self) -> bool {
        self.now() == Epoch::LAST
    }

    /// From now on only a call that names the stream may touch it. The context takes its fences.
    pub fn allow_destruction(&self, unique_id: Option<u64>) {
        let _in_service = self.in_service.write();
        self.destructible.get_or_init(|| unique_id);
    }

    #[inline]
    pub fn may_be_destroyed(&self) -> bool {
        self.destructible.get().is_some()
    }

    /// Whether the stream that has its id now, and this unique one, may be a later stream. That one
    /// does not come after the work which was left queued here.
    pub fn is_replaced_by(&self, unique_id: u64) -> bool {
        let Some(&own) = self.destructible.get() else { return false };
        if own.is_some_and(|own| own != unique_id) {
            self.was_destroyed.store(true, Ordering::Release);
        }
        own != Some(unique_id)
    }

    /// Whether the stream is known to be gone, while its epochs go on. Only context fences end them,
    /// and no stream counts as coming after them, so one such timeline stands for any other.
    pub fn stands_for_destroyed(&self) -> bool {
        self.was_destroyed.load(Ordering::Acquire) && !self.is_retired()
    }

    /// Tries to cover `epoch` with a fence, and gives the latest epoch up to it that is covered.
    pub fn fence(&self, driver: &Driver<B>, epoch: Epoch) -> Result<Epoch> {
        let covered = unless_capturing(self.cover(driver, epoch))?;
        Ok(covered.map_or_else(|| self.clock.covered().min(epoch), |()| epoch))
    }

    /// A fence for the caller alone, behind the work queued so far; `None` on a retired stream.
    pub fn own_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>> {
        let (_in_service, context) = self.choose_recorder(driver);
        (!self.is_retired()).then(|| self.record(driver, context)).transpose()
    }

    /// Like [`own_fence`](Self::own_fence), but it refuses to fence the whole context, which would
    /// break a capture that nobody has announced.
    pub fn harmless_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>> {
        let (_in_service, context) = self.choose_recorder(driver);
        match context {
            _ if self.stream.is_none() || self.is_retired() => Ok(None),
            Some(_) => Err(BackingError::Capturing),
            None => self.record(driver, None).map(Some),
        }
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

    /// For a stream that the pool's caller has named, and that therefore still exists.
    pub fn is_capturing(&self, driver: &Driver<B>) -> Result<bool> {
        let ask = |stream: &_| driver.call(|| driver.backing.is_capturing(stream));
        self.while_in_service(ask).unwrap_or(Ok(false))
    }

    /// For any other stream. One that may have been destroyed is not asked.
    pub fn is_known_to_capture(&self, driver: &Driver<B>) -> Result<bool> {
        let ask = |stream: &_| {
            Ok(!self.may_be_destroyed() && driver.call(|| driver.backing.is_capturing(stream))?)
        };
        self.while_in_service(ask).unwrap_or(Ok(false))
    }

    /// Whether `epoch` has passed, by the driver's word. If not, a fence now covers it if one can.
    pub fn has_passed(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if epoch > self.passed() {
            unless_capturing(self.cover(driver, epoch))?;
            // Other threads may record fences faster than we can ask about them.
            let latest = self.clock.covered();
            while let Some((ends, oldest)) = self.clock.fence_for(Epoch::PAST)
                && ends <= latest
                && driver.call(|| driver.backing.has_passed(&oldest))?
            {
                self.clock.note_passed(ends);
            }
        }
        Ok(epoch <= self.passed())
    }

    /// The latest epoch that new work on `waiter` is already sure to come after.
    pub fn latest_before(&self, waiter: &Self) -> Epoch {
        if waiter.serial == self.serial {
            Epoch::LAST
        } else {
            self.clock.awaited_by(waiter.serial)
        }
    }

    /// Puts new work on `waiter` after `epoch`, with a wait on the device if it takes one. A wait
    /// for outside work would break a capture, so for a `waiter` in one the host waits instead.
    pub fn order_before(&self, driver: &Driver<B>, epoch: Epoch, waiter: &Self) -> Result<()> {
        if epoch <= self.latest_before(waiter) || self.has_passed(driver, epoch)? {
            return Ok(());
        }
        self.cover(driver, epoch)?;
        let Some((ends, fence)) = self.clock.fence_for(epoch) else { return Ok(()) };
        let wait = || driver.backing.stream_wait(waiter.stream()?, &fence);
        if unless_capturing(driver.call(wait))?.is_none() {
            return self.host_wait(driver, epoch).map(drop);
        }
        self.clock.note_waiter(ends, waiter.serial);
        driver.counts.stream_waits.add(1);
        tracing::debug!(stream = waiter.serial, on = self.serial, "stream wait");
        Ok(())
    }

    /// Blocks until `epoch` has passed, and says whether that took a wait.
    pub fn host_wait(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if self.has_passed(driver, epoch)? {
            return Ok(false);
        }
        tracing::debug!(on = self.serial, "host wait");
        if let Some(context) = self.context_without_fences() {
            return context.wait(driver).map(|()| true);
        }
        self.cover(driver, epoch)?;
        let Some((ends, fence)) = self.clock.fence_for(epoch) else { return Ok(false) };
        driver.host_wait(|| driver.backing.host_wait(&fence))?;
        self.clock.note_passed(ends);
        Ok(true)
    }

    /// Like [`host_wait`](Self::host_wait), but only for as much as is within reach.
    fn wait_for_reachable(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if self.context_without_fences().is_some() {
            return Ok(unless_capturing(self.host_wait(driver, epoch))?.unwrap_or(false));
        }
        self.host_wait(driver, self.fence(driver, epoch)?)
    }

    /// Blocks until all that is within reach of `epoch` has passed, or no fence has for `patience`.
    fn wait_within(&self, driver: &Driver<B>, epoch: Epoch, patience: Duration) -> Result<Waited> {
        if self.has_passed(driver, epoch)? {
            return Ok(Waited::No);
        }
        let reachable = epoch.min(self.clock.covered());
        if reachable > self.passed() {
            tracing::debug!(on = self.serial, "host wait");
            driver.counts.host_waits.add(1);
        }
        let mut total = Duration::ZERO;
        while let Some((ends, oldest)) = self.clock.fence_for(Epoch::PAST)
            && reachable > self.passed()
        {
            let waited = driver.timed(|| driver.backing.host_wait_within(&oldest, patience))?;
            let Some(time) = waited else { return Ok(Waited::InVain) };
            self.clock.note_passed(ends);
            driver.counts.bounded_waits.add(1, time);
            total += time;
        }
        Ok(if reachable < epoch { Waited::OutOfReach } else { Waited::For(total) })
    }

    /// Records a last fence that covers every epoch, so that the stream is never touched again.
    pub fn retire(&self, driver: &Driver<B>) -> Result<()> {
        let (in_service, context) = self.choose_recorder(driver);
        drop(in_service);
        let context = context.filter(|_| !self.is_retired());
        let by_context = context.map(|_| self.record(driver, context)).transpose()?;
        let _in_service = self.in_service.write();
        if !self.is_retired() {
            let last = by_context.map_or_else(|| self.record(driver, None), Ok)?;
            self.clock.stop(last);
        }
        Ok(())
    }

    /// Records a fence, unless `epoch` is covered. Two threads may both do so, in either order.
    fn cover(&self, driver: &Driver<B>, epoch: Epoch) -> Result<()> {
        if epoch <= self.passed() || epoch <= self.clock.covered() {
            return Ok(());
        }
        let (_in_service, context) = self.choose_recorder(driver);
        if self.is_retired() {
            Ok(())
        } else {
            self.clock.end_with(|| self.record(driver, context))
        }
    }

    fn context_without_fences(&self) -> Option<&Context<B>> {
        self.context.as_deref().filter(|context| !context.has_fences && self.stream.is_none())
    }

    /// Where a fence must be recorded now: on the stream, which stays in service for as long as the
    /// guard lasts, or else on the context. That asks the stream itself, and so comes with no guard.
    fn choose_recorder(&self, driver: &Driver<B>) -> (Option<ReadGuard<'_>>, Option<&Context<B>>) {
        let in_service = self.in_service.read();
        let is_within_reach = |stream| {
            !self.may_be_destroyed()
                && (!self.can_vanish
                    || self.is_retired()
                    || driver.backing.identify(stream).is_ok())
        };
        match self.context.as_deref() {
            Some(context) if !self.stream.as_ref().is_some_and(is_within_reach) => {
                (None, Some(context))
            }
            _ => (Some(in_service), None),
        }
    }

    fn record(&self, driver: &Driver<B>, context: Option<&Context<B>>) -> Result<Arc<B::Fence>> {
        let fence = match context {
            Some(context) => context.record(driver)?,
            None => driver.call(|| driver.backing.record(self.stream()?))?,
        };
        driver.counts.fences.add(1);
        Ok(Arc::new(fence))
    }
}
