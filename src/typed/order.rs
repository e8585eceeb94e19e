//! Ordering the uses of one buffer across streams.
//!
//! The stream that a buffer was allocated on is its *home*. Uses there are not recorded, to keep
//! them fast, so a use on any other stream waits for all that the home has queued. Such a use is
//! logged as a *visit*, and later uses that conflict with it (one of the two writes) wait for it.
//! Once the home has waited for a visit, waiting for the home covers it, and it is forgotten.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::log::VisitLog;
use super::refusal::{check_record, may_block_on};
use crate::backing::cuda::calls::Marker;
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::backing::{Backing, BackingError};
use crate::error::{Error, Result};
use crate::host::Access;
use crate::pool::{Buffer, Stream};
use crate::sync::{Arc, Mutex, MutexGuard};
use crate::timeline::{Epoch, Timeline};

/// What the borrow behind a use allows.
#[derive(Clone, Copy)]
pub(super) struct BorrowKind {
    pub access: Access,
    /// Whether another part of the buffer may be borrowed mutably. If not, every visit that
    /// conflicts with this use has had its work queued, and its guard dropped.
    pub is_split: bool,
}

impl BorrowKind {
    /// The borrow of the buffer's owner, who may write all of it.
    pub const WHOLE: Self = Self { access: Access::Write, is_split: false };
}

/// A buffer, and its visits.
pub(super) struct Ordered {
    /// Leaked rather than dropped if a visit that the pool does not know of may still be running.
    buffer: ManuallyDrop<Buffer<Cuda>>,
    /// A bit for each kind of access that conflicts with some visit.
    conflicts: AtomicU8,
    log: OnceLock<Box<Mutex<VisitLog>>>,
}

fn bit(access: Access) -> u8 {
    1 << access as u8
}

impl Ordered {
    /// Wraps a buffer, on the assumption that any of its streams may still be writing to it.
    #[inline]
    pub fn new(buffer: Buffer<Cuda>) -> Self {
        let (buffer, conflicts) = (ManuallyDrop::new(buffer), AtomicU8::new(0));
        let this = Self { buffer, conflicts, log: OnceLock::new() };
        if this.buffer.driver().is_in_child() {
            return this;
        }
        let others = this.buffer.other_timelines();
        if !others.is_empty() || this.buffer.is_any_scope_open() {
            let (mut log, driver) = (this.log(), this.buffer.driver());
            // If the driver will not say, the work counts as outside a capture.
            let capture = |stream: &Timeline<Cuda>| stream.capture_id(driver).ok().flatten();
            others.iter().for_each(|other| log.add_held(other, Access::Write, capture(other)));
            log.add_home(this.home(), Access::Write, capture(this.home()));
            this.publish(&log);
        }
        this
    }

    #[inline]
    pub fn buffer(&self) -> &Buffer<Cuda> {
        &self.buffer
    }

    /// Unwraps the buffer. The caller must first make a [whole](BorrowKind::WHOLE) use on the home
    /// stream, so that no visit is left that only a marker tracks.
    pub fn into_buffer(self) -> Buffer<Cuda> {
        let mut this = ManuallyDrop::new(self);
        this.log.take();
        // SAFETY: `this` is neither used again nor dropped.
        unsafe { ManuallyDrop::take(&mut this.buffer) }
    }

    #[inline]
    fn home(&self) -> &Arc<Timeline<Cuda>> {
        self.buffer.own_timeline()
    }

    #[inline]
    pub fn home_queue(&self) -> &CudaQueue {
        self.home().stream().expect("a buffer is allocated on a stream")
    }

    fn log(&self) -> MutexGuard<'_, VisitLog> {
        self.log.get_or_init(Box::default).lock()
    }

    /// Gets the home ready for work that is queued next.
    #[inline]
    pub fn use_at_home(&self, usage: BorrowKind) -> Result<()> {
        let is_plain = !self.buffer.driver().needs_slow_path()
            && !self.home().is_retired()
            && !self.buffer.is_paused();
        if is_plain && !self.has_conflict(usage) { Ok(()) } else { self.return_home(usage) }
    }

    #[inline]
    fn has_conflict(&self, usage: BorrowKind) -> bool {
        self.conflicts.load(Ordering::Acquire) & bit(usage.access) != 0
    }

    #[cold]
    fn return_home(&self, usage: BorrowKind) -> Result<()> {
        let (home, driver) = (self.home(), self.buffer.driver());
        driver.check()?;
        self.buffer.check_not_paused()?;
        if home.is_retired() {
            return Err(Error::RetiredStream);
        }
        if !self.has_conflict(usage) && !self.buffer.is_any_scope_open() {
            return Ok(());
        }
        let (mut log, capture) = (self.log(), home.capture_id(driver)?);
        let is_final = self.order(&log, usage.access, home, capture)? && !usage.is_split;
        // The graph keeps it as at a drop. Unlike `use_on`, that lets later captures reuse it.
        if let Some(capture) = self.buffer.capture_on(home)? {
            self.buffer.extras().claims.add(&capture.scope.graph);
        }
        if is_final {
            log.forget_conflicts(usage.access);
            self.publish(&log);
        }
        log.add_home(home, usage.access, capture);
        Ok(())
    }

    /// Gets `stream` ready for work that is queued before the borrow behind `usage` ends.
    #[inline]
    pub fn use_on(&self, usage: BorrowKind, stream: &Stream<Cuda>) -> Result<()> {
        // `visit` refuses the default stream of another thread, or of an absent green context.
        if Arc::ptr_eq(stream.timeline(), self.home()) && self.home_queue().check_reach().is_ok() {
            self.use_at_home(usage)
        } else {
            self.visit(usage, stream)
        }
    }

    fn visit(&self, usage: BorrowKind, stream: &Stream<Cuda>) -> Result<()> {
        stream.check_usable(self.buffer.core())?;
        self.buffer.check_not_paused()?;
        if self.buffer.is_empty() {
            return Ok(());
        }
        let (mut log, timeline) = (self.log(), stream.timeline());
        let capture = timeline.capture_id(self.buffer.driver())?;
        self.order(&log, usage.access, timeline, capture)?;
        self.buffer.use_on(stream)?;
        log.add_held(timeline, usage.access, capture);
        self.publish(&log);
        Ok(())
    }

    /// Gets `stream` ready for work that is queued before the guard is dropped.
    ///
    /// # Safety
    ///
    /// For as long as the guard lives, the caller holds the borrow that `usage` describes.
    #[inline]
    pub unsafe fn use_by_cudarc<'a>(
        &'a self,
        usage: BorrowKind,
        stream: &'a CudaStream,
    ) -> Result<SyncOnDrop<'a>> {
        // A retired stream's handle may be a new stream's by now.
        if self.home_queue().is(stream) && !self.home().is_retired() {
            return self.use_at_home(usage).map(|()| SyncOnDrop::Sync(None));
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.visit_by_cudarc(usage, stream) }
    }

    /// # Safety
    ///
    /// As for [`use_by_cudarc`](Self::use_by_cudarc).
    unsafe fn visit_by_cudarc<'a>(
        &'a self,
        usage: BorrowKind,
        stream: &'a CudaStream,
    ) -> Result<SyncOnDrop<'a>> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1 << 63);
        let driver = self.buffer.driver();
        driver.check()?;
        self.buffer.check_not_paused()?;
        if self.buffer.is_empty() {
            return Ok(SyncOnDrop::Sync(None));
        }
        // SAFETY: it does not outlive this call.
        let queue = unsafe { CudaQueue::borrowed(stream) };
        let id = driver.call(|| driver.backing.identify(&queue))?.id;
        if let Some(known) = self.buffer.known_stream(id) {
            return self.use_on(usage, &known).map(|()| SyncOnDrop::Sync(None));
        }

        let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
        let stranger = Timeline::new(serial, Some(queue), None, false);
        let (mut log, queue) = (self.log(), stranger.stream()?);
        if stranger.is_capturing(driver)? {
            return Err(BackingError::Capturing.into());
        }
        self.order(&log, usage.access, &stranger, None)?;
        if !stream.context().is_managing_stream_synchronization() {
            // cudarc would record no event.
            return may_block_on(queue).map(|()| SyncOnDrop::sync_stream(stream));
        }
        check_record(stream)?;
        let event = if let Some(marker) = log.marker(usage.access, id, queue) {
            // The id may once have been another stream's. Wait for the marker before it is recorded
            // again, so that it goes on covering that stream's work.
            driver.call(|| marker.hold_back(queue))?;
            ptr::from_ref(marker.event())
        } else {
            let marker = driver.call(|| Marker::new(stream))?;
            let event = ptr::from_ref(marker.event());
            log.add_marker(usage.access, id, marker);
            self.publish(&log);
            event
        };
        // SAFETY: the event does not move, and goes only with `self` or with its visit. That takes
        // a use that conflicts and is not split, which the caller's borrow rules out meanwhile.
        Ok(SyncOnDrop::Record(Some((unsafe { &*event }, stream))))
    }

    /// Makes `waiter`, which is in `capture`, wait for the home and for the visits that conflict
    /// with `access`. It returns whether the order is permanent, so that those visits can be
    /// forgotten. That is not so if a capture took part.
    fn order(
        &self,
        log: &VisitLog,
        access: Access,
        waiter: &Timeline<Cuda>,
        capture: Option<u64>,
    ) -> Result<bool, BackingError> {
        let driver = self.buffer.driver();
        let follow = |user: &Timeline<Cuda>, eager: Epoch| {
            // A graph is launched on one stream, and so would not wait for work that a side stream
            // queued before the capture. The host waits for that work instead.
            if capture.is_some()
                && let Some(theirs) = self.buffer.capture_on(user)?
                && !theirs.scope.begins_on(user, &self.buffer.core().streams)
            {
                user.host_wait(driver, user.fence(driver, user.now())?.max(eager))?;
            }
            if user.serial == waiter.serial {
                return Ok(true);
            }
            let Some(theirs) = user.capture_id(driver)? else {
                return user.order_all_before(driver, waiter).map(|()| true);
            };
            // No fence can be recorded on a capturing stream, so only the work up to its latest
            // fence can be waited for.
            let reach = user.fence(driver, user.now())?;
            if capture == Some(theirs) {
                driver.call(|| waiter.stream()?.follow_in_capture(user.stream()?))?;
            } else if log.written_in == Some(theirs)
                || eager > reach
                || self.buffer.capture_on(user)?.is_none()
            {
                return Err(BackingError::Capturing);
            }
            user.order_before(driver, reach, waiter).map(|()| false)
        };
        let mut for_good = follow(self.home(), log.home_eager)? && capture.is_none();
        for visit in log.held(access) {
            for_good &= follow(&visit.stream, visit.eager)?;
        }
        for marker in log.markers(access) {
            driver.call(|| marker.hold_back(waiter.stream()?))?;
        }
        Ok(for_good)
    }

    fn publish(&self, log: &VisitLog) {
        let conflicts =
            [Access::Read, Access::Write].into_iter().filter(|access| log.has_conflict(*access));
        self.conflicts.store(conflicts.map(bit).sum(), Ordering::Release);
    }

    /// Makes the home wait for the visits that only markers track, before the buffer goes back to
    /// the pool. The pool itself waits for the streams that it knows.
    #[cold]
    fn settle_markers(&self) -> Result<(), BackingError> {
        let driver = self.buffer.driver();
        driver.check()?;
        self.log().markers(Access::Write).try_for_each(|marker| {
            let hold_back = |queue: &CudaQueue| driver.call(|| marker.hold_back(queue));
            match self.home().while_in_service(hold_back) {
                Some(Ok(())) => Ok(()),
                _ => driver.host_wait(|| marker.wait()),
            }
        })
    }
}

impl Drop for Ordered {
    #[inline]
    fn drop(&mut self) {
        if *self.conflicts.get_mut() != 0 {
            match self.settle_markers() {
                Ok(()) | Err(BackingError::Lost(_)) => {}
                Err(error) => {
                    return tracing::warn!(
                        "{:?} may be in use, and is leaked: {error}",
                        *self.buffer
                    );
                }
            }
        }
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.buffer) };
    }
}
