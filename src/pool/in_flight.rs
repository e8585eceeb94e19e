//! When it is the CPU's turn to touch a host-visible buffer.

use super::uses::{Patience, Uses};
use super::{Buffer, Stream};
use crate::backing::HostMemory;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    /// The caller has the buffer to itself.
    Write,
}

/// A buffer, and the device's work on it since the CPU last had it.
pub(super) struct InFlight<B: HostMemory> {
    pub buffer: Buffer<B>,
    pub implicit_wait: bool,
    reads: Uses<B>,
    writes: Uses<B>,
    in_graph: AtomicBool,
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
            implicit_wait: buffer.home.shared.implicit_wait.load(Ordering::Relaxed),
            buffer,
            reads: Uses::new(),
            writes: Uses::new(),
            in_graph: AtomicBool::new(false),
        }
    }

    /// For a buffer that any of its streams may be writing.
    pub fn in_use(buffer: Buffer<B>) -> Self {
        let this = Self::new(buffer);
        this.buffer.streams().iter().for_each(|stream| this.note(Access::Write, stream));
        this
    }

    pub fn into_buffer(mut self) -> Buffer<B> {
        self.in_graph.store(false, Ordering::Relaxed);
        self.take_buffer()
    }

    fn take_buffer(&mut self) -> Buffer<B> {
        let empty = Buffer::new(None, 0, &Stream { link: Arc::clone(&self.buffer.home) });
        std::mem::replace(&mut self.buffer, empty)
    }

    fn driver(&self) -> &Driver<B> {
        &self.buffer.home.shared.driver
    }

    fn is_capturing(&self, stream: &Timeline<B>) -> Result<bool> {
        Ok(stream.is(|queue| self.driver().backing.is_capturing(queue))?)
    }

    pub fn use_on<R>(
        &self,
        access: Access,
        stream: &Stream<B>,
        queue_work: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        self.buffer.use_on(stream)?;
        let timeline = &stream.link.lane.timeline;
        // Asked before and after, since `queue_work` may begin or end the capture.
        if self.is_capturing(timeline)? {
            self.note_graph();
        }
        let _queuing = Queuing(self, access, timeline);
        Ok(queue_work(self.buffer.address()))
    }

    fn note(&self, access: Access, stream: &Arc<Timeline<B>>) {
        // If the driver will not say, the longer wait is the safe one.
        if self.is_capturing(stream).unwrap_or(true) {
            self.note_graph();
        }
        if !self.is_in_graph() && !self.buffer.is_empty() {
            let uses = if access == Access::Write { &self.writes } else { &self.reads };
            uses.add(self.driver(), stream, self.implicit_wait);
        }
    }

    pub fn note_graph(&self) {
        self.in_graph.store(!self.buffer.is_empty(), Ordering::Relaxed);
    }

    fn is_in_graph(&self) -> bool {
        self.in_graph.load(Ordering::Relaxed)
    }

    /// The implicit wait.
    pub fn wait(&self, access: Access) -> Result<()> {
        if self.implicit_wait || self.is_in_graph() {
            self.finish(access, Patience::Wait)?;
        }
        Ok(())
    }

    /// Whether the work that the CPU's `access` would race with is done.
    pub fn finish(&self, access: Access, patience: Patience) -> Result<bool> {
        if self.is_in_graph() {
            return Ok(patience == Patience::Wait && self.wait_for_graphs().map(|()| true)?);
        }
        let finish = |uses: &Uses<B>| {
            self.refuse_captures(&uses.unfenced())?;
            Ok::<_, Error>(uses.finish(self.driver(), patience)?)
        };
        Ok(finish(&self.writes)? && (access == Access::Read || finish(&self.reads)?))
    }

    fn wait_for_graphs(&self) -> Result<()> {
        let lanes = self.buffer.home.shared.lane_list();
        self.refuse_captures(lanes.iter().map(|lane| &lane.timeline))?;
        let driver = self.driver();
        Ok(driver.host_wait(|| driver.backing.wait_for_devices())?)
    }

    fn refuse_captures<'a>(
        &self,
        streams: impl IntoIterator<Item = &'a Arc<Timeline<B>>>,
    ) -> Result<()> {
        for stream in streams {
            if self.is_capturing(stream)? {
                return Err(Error::Capturing);
            }
        }
        Ok(())
    }
}

impl<B: HostMemory> Drop for InFlight<B> {
    fn drop(&mut self) {
        if self.is_in_graph()
            && let Err(error) = self.wait_for_graphs()
        {
            tracing::warn!(%error, "a graph may still use a dropped buffer, so it stays live");
            std::mem::forget(self.take_buffer());
        }
    }
}
