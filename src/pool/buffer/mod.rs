//! The handle that owns a page.

mod drop;
mod hints;
mod migrate;
mod stream_ref;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

pub(super) use self::stream_ref::{BufferCount, StreamRef};
use super::{Core, Stream, regions};
use crate::backing::{self, Advice, Backing, Driver};
use crate::cache::Page;
use crate::error::Result;
use crate::graph::{Claims, DeviceWait, InCapture};
use crate::inspect::Guards;
use crate::sync::{Arc, Mutex, MutexGuard, Ordering};
use crate::timeline::Timeline;

/// Uninitialised memory from a [`Pool`](crate::Pool), which gets it back when this is dropped.
///
/// Work on the stream that it was allocated on may use it at once, and it may be dropped as soon as
/// that work is queued. It may be dropped on any thread, and outlives the pool's handles.
pub struct Buffer<B: Backing> {
    /// `None` in an empty buffer.
    pub(super) page: Option<Page>,
    len: usize,
    /// The stream that it was allocated on.
    home: StreamRef<B>,
    /// Boxed, since few buffers have any and the rest should fit 64 bytes. A buffer that has some
    /// is dropped on the slow path, which takes them out, so the field needs no drop.
    extras: ManuallyDrop<OnceLock<Box<Mutex<Extras<B>>>>>,
}

/// What a drop has to see to, besides the page.
#[derive_where::derive_where(Default)]
pub(crate) struct Extras<B: Backing> {
    /// Those given to [`Buffer::use_on`].
    other_streams: Vec<Arc<Timeline<B>>>,
    advice: Vec<Advice>,
    pub claims: Claims<B>,
    /// Set once a graph is known to use host-visible memory.
    pub wait_for_graphs: Option<DeviceWait<B>>,
    /// Whether one of those graphs has no graph memory to keep the page. The drop then waits.
    pub has_unscoped_graph: bool,
    /// Set if it has guard bytes. Its page's address has then been moved past the front guard.
    pub(super) guards: Option<Guards>,
}

impl<B: Backing> Buffer<B> {
    #[inline(always)]
    pub(super) fn new(home: StreamRef<B>, page: Option<Page>, len: usize) -> Self {
        Self { page, len, home, extras: ManuallyDrop::new(OnceLock::new()) }
    }

    /// A buffer from the slow path, which its region counts until the drop.
    pub(super) fn counted(stream: &Stream<B>, page: Page, len: usize) -> Self {
        if !stream.inner.region.is_rest() {
            stream.inner.region.live.fetch_add(len as u64, Ordering::Relaxed);
        }
        Self::new(StreamRef::new(stream), Some(page), len)
    }

    /// The device address of the first byte, or 0 if the buffer is empty.
    #[inline]
    pub fn address(&self) -> u64 {
        self.page.as_ref().map_or(0, |page| page.address)
    }

    /// The number of bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no bytes were asked for.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that it was allocated on, in its region.
    pub fn stream(&self) -> Stream<B> {
        Stream { inner: self.home.to_arc() }
    }

    /// Declares that work on another stream uses this buffer too, like PyTorch's `record_stream`.
    ///
    /// The memory is then not reused until the work queued on that stream before the drop has
    /// finished. For that, one call for each such stream is enough, at any time before the drop.
    ///
    /// It does not order the use itself. Make `stream` wait for the buffer's own stream first, even
    /// if it only writes: the page's previous owner may still be at work there.
    ///
    /// It also does what [`keep_for`](Self::keep_for) does.
    pub fn use_on(&self, stream: &Stream<B>) -> Result<()> {
        let (core, timeline) = (self.core(), stream.timeline());
        self.keep_for(stream)?;
        if !Arc::ptr_eq(timeline, self.own_timeline()) {
            let others = &mut self.extras().other_streams;
            if !others.iter().any(|known| Arc::ptr_eq(known, timeline)) {
                // A buffer may outlive any number of streams.
                others.retain(|old| !old.is_over(&core.driver));
                others.push(Arc::clone(timeline));
                if let Some(recording) = &core.recording {
                    recording.writer.used(self.address(), timeline.serial);
                }
            }
        }
        Ok(())
    }

    /// If `stream` is in a graph capture, makes the graph keep the memory after the drop.
    pub fn keep_for(&self, stream: &Stream<B>) -> Result<()> {
        let core = self.core();
        stream.check_usable(core)?;
        if let Some((graph, capture)) = core.scopes.graph_on(&core.driver, stream.timeline())? {
            self.extras().claims.declare(&graph, capture);
        }
        Ok(())
    }

    /// Answers [`Notice::CaptureEnding`](crate::backing::Notice::CaptureEnding): if one of the
    /// `addresses` lies in the buffer, that capture's graph keeps the memory after the drop.
    #[doc(hidden)]
    pub fn keep_if_named(&self, capture: u64, addresses: &[u64]) {
        let next = addresses.get(addresses.partition_point(|at| *at < self.address()));
        if next.is_some_and(|at| at - self.address() < self.len as u64)
            && let Some(graph) = self.core().scopes.graph_of(self.driver(), capture)
        {
            self.extras().claims.add(&graph);
        }
    }

    /// Names the buffer in [`Pool::live_buffers`](crate::Pool::live_buffers) and in an
    /// [`Overrun`](crate::Overrun). Without [`track_buffers`](crate::Config::track_buffers) it does
    /// nothing, and the label is not even formatted.
    pub fn set_label(&self, label: impl fmt::Display) {
        if let Some(tracker) = self.core().tracker.as_ref().filter(|_| !self.driver().is_in_child())
        {
            tracker.set_label(self.address(), label.to_string());
        }
    }

    /// Whether its [region](crate::Region) is paused, so that no work may use it.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.home.region.is_paused()
    }

    pub(crate) fn check_not_paused(&self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { regions::check_not_paused(&self.home.region) }
    }

    #[inline]
    pub(crate) fn core(&self) -> &Core<B> {
        &self.home.core
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver<B> {
        &self.home.core.driver
    }

    #[inline]
    pub(crate) fn own_timeline(&self) -> &Arc<Timeline<B>> {
        &self.home.state.timeline
    }

    /// The streams that were given to [`use_on`](Self::use_on).
    pub(crate) fn other_timelines(&self) -> Vec<Arc<Timeline<B>>> {
        self.extra(|extras| Some(extras.other_streams.clone())).unwrap_or_default()
    }

    /// Every stream that may have used it.
    pub(crate) fn timelines(&self) -> impl Iterator<Item = Arc<Timeline<B>>> {
        self.other_timelines().into_iter().chain([Arc::clone(self.own_timeline())])
    }

    /// A handle for the live stream with the backing's `id`, if the buffer's pool holds that stream.
    pub(crate) fn known_stream(&self, id: u64) -> Option<Stream<B>> {
        Some(Stream::new(self.core().streams.find(id)?, &self.home.core))
    }

    /// The capture that `stream` is in, if that has a scope in the buffer's pool.
    pub(crate) fn capture_on(&self, stream: &Timeline<B>) -> backing::Result<Option<InCapture<B>>> {
        self.core().scopes.capture_on(self.driver(), stream)
    }

    pub(crate) fn is_any_scope_open(&self) -> bool {
        self.core().scopes.is_any_open(self.driver())
    }

    pub(crate) fn extras(&self) -> MutexGuard<'_, Extras<B>> {
        self.extras.get_or_init(Box::default).lock()
    }

    /// Something from the extras, without making any.
    pub(crate) fn extra<T>(&self, get: impl FnOnce(&Extras<B>) -> Option<T>) -> Option<T> {
        get(&self.extras.get()?.lock())
    }
}

impl<B: Backing> fmt::Debug for Buffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.address())
    }
}
