//! When it is the CPU's turn to touch a host-visible buffer.

use super::uses::{IfBusy, Uses};
use crate::backing::{Driver, HostMemory};
use crate::error::Result;
use crate::graph;
use crate::pool::{Buffer, Stream};
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// The caller has the buffer to itself.
    Write,
}

/// A buffer, and the device's work on it since the CPU last had it.
pub(super) struct InFlight<B: HostMemory> {
    pub buffer: Buffer<B>,
    pub implicit_wait: bool,
    /// Set when a copy into the buffer was refused by a call that cannot return an error. The next
    /// access reports that, and clears this.
    pub is_stale: AtomicBool,
    reads: Uses<B>,
    writes: Uses<B>,
}

/// Notes a use when its work has been queued, even if that ends in a panic.
struct Queuing<'a, B: HostMemory>(&'a InFlight<B>, Access, &'a Arc<Timeline<B>>);

impl<B: HostMemory> Drop for Queuing<'_, B> {
    fn drop(&mut self) {
        self.0.note(self.1, self.2);
    }
}

impl<B: HostMemory> InFlight<B> {
    /// For a buffer that no work uses.
    pub fn new(buffer: Buffer<B>) -> Self {
        Self {
            implicit_wait: buffer.core().implicit_wait.load(Ordering::Relaxed),
            buffer,
            is_stale: AtomicBool::new(false),
            reads: Uses::default(),
            writes: Uses::default(),
        }
    }

    /// For a buffer that any of its streams may be writing.
    pub fn in_use(buffer: Buffer<B>) -> Self {
        let this = Self::new(buffer);
        this.buffer.timelines().for_each(|stream| this.note(Access::Write, &stream));
        this
    }

    fn driver(&self) -> &Driver<B> {
        self.buffer.driver()
    }

    pub fn use_on<R>(
        &self,
        access: Access,
        stream: &Stream<B>,
        queue_work: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        self.buffer.use_on(stream)?;
        let timeline = stream.timeline();
        // Asked before and after, since `queue_work` may begin or end the capture.
        if timeline.is_capturing(self.driver())? {
            self.note_graph(timeline);
        }
        let _queuing = Queuing(self, access, timeline);
        Ok(queue_work(self.buffer.address()))
    }

    /// Waits for the work that conflicts with `access`, and notes a use on `stream` whose work is
    /// queued before the caller's borrow ends. With no stream, the caller waits for that work.
    pub fn begin_use(&self, access: Access, stream: Option<&Stream<B>>) -> Result<()> {
        let Some(stream) = stream else { return self.finish(access, IfBusy::Wait).map(drop) };
        self.buffer.use_on(stream)?;
        let timeline = stream.timeline();
        let is_capturing = timeline.is_capturing(self.driver())?;
        // A capture touches no memory, and would not survive the wait for an earlier graph.
        if !(is_capturing && self.is_in_graph()) {
            self.finish(access, IfBusy::Wait)?;
        }
        if is_capturing {
            self.note_graph(timeline);
        } else if !self.is_in_graph() && !self.buffer.is_empty() {
            self.uses(access).add_open(timeline);
        }
        Ok(())
    }

    fn uses(&self, access: Access) -> &Uses<B> {
        if access == Access::Write { &self.writes } else { &self.reads }
    }

    fn note(&self, access: Access, stream: &Arc<Timeline<B>>) {
        // If the driver will not say, the longer wait is the safe one.
        if stream.is_capturing(self.driver()).unwrap_or(true) {
            self.note_graph(stream);
        }
        if !self.is_in_graph() && !self.buffer.is_empty() {
            self.uses(access).add(self.driver(), stream, self.implicit_wait);
        }
    }

    pub fn note_graph(&self, stream: &Timeline<B>) {
        if !self.buffer.is_empty() {
            let capture = self.buffer.capture_on(stream).ok().flatten();
            let mut extras = self.buffer.extras();
            extras.wait_for_graphs = Some(B::wait_for_devices);
            match capture {
                Some(capture) => extras.claims.add(&capture.scope.graph),
                None => extras.has_unscoped_graph = true,
            }
        }
    }

    fn is_in_graph(&self) -> bool {
        self.buffer.extra(|extras| extras.wait_for_graphs).is_some()
    }

    /// Waits for the work that conflicts with `access`, unless the implicit wait is off.
    pub fn wait(&self, access: Access) -> Result<()> {
        self.driver().check()?;
        if self.implicit_wait || self.is_in_graph() {
            self.finish(access, IfBusy::Wait)?;
        }
        Ok(())
    }

    /// Whether the work that the CPU's `access` would race with is done.
    pub fn finish(&self, access: Access, if_busy: IfBusy) -> Result<bool> {
        self.driver().check()?;
        if self.is_in_graph() {
            let wait = || graph::wait_for_device(self.buffer.core().env(), B::wait_for_devices);
            return Ok(if_busy == IfBusy::Wait && wait().map(|()| true)?);
        }
        let finish = |uses: &Uses<B>| uses.finish(self.driver(), if_busy);
        Ok(finish(&self.writes)? && (access == Access::Read || finish(&self.reads)?))
    }
}
