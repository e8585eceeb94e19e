//! Stream order: what has finished on a stream, with as few fences as possible.
//!
//! Recording a fence costs several times a whole allocation, so a drop only notes the stream's
//! *epoch*. Recording a fence ends the epoch, and that fence covers every note up to it.
//!
//! A stream that is capturing a graph takes no fence, so its latest epochs may be *out of reach*
//! for a while. A wait for those is [`BackingError::Capturing`].
//!
//! A late fence takes in the stream's whole backlog. So one is recorded at the drop for a second
//! stream's use, and for host-visible memory, which would otherwise wait for much later work.

mod clock;
mod context;
mod marks;

use std::sync::OnceLock;
use std::time::Duration;

pub(crate) use self::clock::{Clock, Epoch};
pub(crate) use self::context::Context;
pub(crate) use self::marks::{Marks, Waited};
use crate::backing::{Backing, BackingError, Driver, Result, unless_capturing};
use crate::sync::{Arc, ReadGuard, RwLock};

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
    /// Whether the stream may have been destroyed without a word, so that it is not to be asked.
    pub may_end_unseen: bool,
    /// The epoch in which the stream was destroyed, if it could take no last fence then.
    abandoned_in: OnceLock<Epoch>,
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
        Self {
            serial,
            clock: Clock::new(stream.is_some()),
            stream,
            context,
            can_vanish,
            may_end_unseen: false,
            abandoned_in: OnceLock::new(),
            in_service: RwLock::default(),
        }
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

    /// Whether the pool has let go of the stream, which may be gone.
    pub fn is_retired(&self) -> bool {
        self.has_last_fence() || self.is_abandoned()
    }

    /// Whether the stream is retired, and all its work has passed.
    pub fn is_over(&self, driver: &Driver<B>) -> bool {
        let last = self.abandoned_in.get().copied().unwrap_or(Epoch::LAST);
        self.is_retired() && self.has_passed(driver, last) == Ok(true)
    }

    fn has_last_fence(&self) -> bool {
        self.now() == Epoch::LAST
    }

    fn is_abandoned(&self) -> bool {
        self.abandoned_in.get().is_some()
    }

    /// Tries to cover `epoch` with a fence, and gives the latest epoch up to it that is covered.
    pub fn fence(&self, driver: &Driver<B>, epoch: Epoch) -> Result<Epoch> {
        let covered = unless_capturing(self.cover(driver, epoch))?;
        Ok(covered.map_or_else(|| self.clock.covered().min(epoch), |()| epoch))
    }

    /// A fence for the caller alone, behind the work queued so far; `None` on a retired stream.
    pub fn own_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>> {
        let (_in_service, context) = self.choose_recorder(driver);
        (!self.has_last_fence()).then(|| self.record(driver, context)).transpose()
    }

    /// Like [`own_fence`](Self::own_fence), but it refuses to fence more than the stream, and to
    /// touch one that may be gone.
    pub fn exact_fence(&self, driver: &Driver<B>) -> Result<Option<Arc<B::Fence>>> {
        let (_in_service, context) = self.choose_recorder(driver);
        match context {
            _ if self.stream.is_none() || self.is_retired() => Ok(None),
            None if !self.may_end_unseen => self.record(driver, None).map(Some),
            _ => Err(BackingError::Capturing),
        }
    }

    /// Calls `action` with the stream, which is not retired meanwhile; `None` if it is already.
    pub fn while_in_service<T>(&self, action: impl FnOnce(&B::Stream) -> T) -> Option<T> {
        let _in_service = self.in_service.read();
        self.stream.as_ref().filter(|_| !self.is_retired()).map(action)
    }

    /// The capture that the stream is in, if any.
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

    /// The same for all the stream's work so far, for a caller that cannot do without. On an older
    /// driver nothing can fence a stream that went without its last fence, so the host then waits.
    pub fn order_all_before(&self, driver: &Driver<B>, waiter: &Self) -> Result<()> {
        let has_no_fences = self.context.as_ref().is_some_and(|context| !context.has_fences);
        match self.abandoned_in.get() {
            Some(last) if has_no_fences => self.host_wait(driver, *last).map(drop),
            // No work follows a stream's last epoch, and a later one would need a new context fence.
            last => self.order_before(driver, last.copied().unwrap_or(self.now()), waiter),
        }
    }

    /// Blocks until `epoch` has passed, and says whether that took a wait.
    pub fn host_wait(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        if self.has_passed(driver, epoch)? {
            return Ok(false);
        }
        tracing::debug!(on = self.serial, "host wait");
        if let Some(context) = self.context_alone().filter(|context| !context.has_fences) {
            return self.wait_for_context(driver, context).map(|()| true);
        }
        self.cover(driver, epoch)?;
        let Some((ends, fence)) = self.clock.fence_for(epoch) else { return Ok(false) };
        driver.host_wait(|| driver.backing.host_wait(&fence))?;
        self.clock.note_passed(ends);
        Ok(true)
    }

    /// Like [`host_wait`](Self::host_wait), but only for as much as is within reach.
    fn wait_for_reachable(&self, driver: &Driver<B>, epoch: Epoch) -> Result<bool> {
        let reachable = self.fence(driver, epoch)?;
        // The backing may be able to wait for all streams where it cannot record a fence.
        if let Some(context) = self.context_alone().filter(|_| reachable < epoch)
            && unless_capturing(self.wait_for_context(driver, context))?.is_some()
        {
            return Ok(true);
        }
        self.host_wait(driver, reachable)
    }

    fn wait_for_context(&self, driver: &Driver<B>, context: &Context<B>) -> Result<()> {
        let ended = self.clock.end_epoch();
        context.wait(driver).map(|()| self.clock.note_passed(ended))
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
            let waited = driver.timed(|| driver.backing.host_wait_within(&oldest, patience));
            let Some(waited) = unless_capturing(waited)? else { return Ok(Waited::OutOfReach) };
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

    /// Lets go of a stream that could not be retired. The context takes its fences from now on.
    pub fn abandon(&self) {
        let _in_service = self.in_service.write();
        self.abandoned_in.get_or_init(|| self.now());
    }

    /// Records a fence, unless `epoch` is covered. Two threads may both do so, in either order.
    fn cover(&self, driver: &Driver<B>, epoch: Epoch) -> Result<()> {
        if epoch <= self.passed() || epoch <= self.clock.covered() {
            return Ok(());
        }
        let (_in_service, context) = self.choose_recorder(driver);
        if self.has_last_fence() {
            Ok(())
        } else {
            self.clock.end_with(|| self.record(driver, context))
        }
    }

    /// The context, if nothing else can show that the work has passed.
    fn context_alone(&self) -> Option<&Context<B>> {
        self.context.as_deref().filter(|_| self.stream.is_none() || self.is_abandoned())
    }

    /// Where a fence must be recorded now: on the stream, which stays in service for as long as the
    /// guard lasts, or else on the context.
    fn choose_recorder(&self, driver: &Driver<B>) -> (Option<ReadGuard<'_>>, Option<&Context<B>>) {
        let in_service = self.in_service.read();
        let has_vanished = |context: &&Context<B>| {
            let is_refused = |stream| driver.backing.identify(stream).is_err();
            (self.can_vanish && context.has_fences && !self.is_retired())
                && self.stream.as_ref().is_some_and(is_refused)
        };
        match self.context_alone().or_else(|| self.context.as_deref().filter(has_vanished)) {
            Some(context) => (None, Some(context)),
            None => (Some(in_service), None),
        }
    }

    fn record(&self, driver: &Driver<B>, context: Option<&Context<B>>) -> Result<Arc<B::Fence>> {
        let fence = match context {
            Some(context) => context.record(driver, self.stream.as_ref())?,
            None if self.is_abandoned() => return Err(BackingError::Capturing),
            None => driver.call(|| driver.backing.record(self.stream()?))?,
        };
        driver.counts.fences.add(1);
        Ok(Arc::new(fence))
    }
}
