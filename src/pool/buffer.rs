//! The handle that owns a page.

use std::fmt;
use std::sync::OnceLock;

use super::books::Place;
use super::bucket::Page;
use super::stream::{Link, Stream};
use crate::backing::{Advice, Backing};
use crate::error::Result;
use crate::sync::{Arc, Mutex, MutexGuard};
use crate::timeline::Timeline;

/// Uninitialised memory from a [`Pool`](crate::Pool), which gets it back when this is dropped.
///
/// Work on the stream that it was allocated on may use it at once, and it may be dropped as soon as
/// that work is queued. It may be dropped on any thread, and outlives the pool's handles.
pub struct Buffer<B: Backing> {
    /// `None` in an empty buffer.
    page: Option<Page>,
    len: usize,
    pub(super) home: Arc<Link<B>>,
    /// Boxed, since few buffers have any and the rest should fit a cache line.
    extras: OnceLock<Box<Mutex<Extras<B>>>>,
}

/// What a drop has to see to, besides the page.
pub(super) struct Extras<B: Backing> {
    pub other_streams: Vec<Arc<Timeline<B>>>,
    pub advice: Vec<Advice>,
}

impl<B: Backing> Default for Extras<B> {
    fn default() -> Self {
        Self { other_streams: Vec::new(), advice: Vec::new() }
    }
}

impl<B: Backing> Buffer<B> {
    #[inline]
    pub(super) fn new(page: Option<Page>, len: usize, stream: &Stream<B>) -> Self {
        Self { page, len, home: Arc::clone(&stream.link), extras: OnceLock::new() }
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

    /// Declares that work on another stream uses this buffer too, like PyTorch's `record_stream`.
    ///
    /// The memory is then not reused until the work queued on that stream before the drop has
    /// finished. For that, one call for each such stream is enough, at any time before the drop.
    ///
    /// It does not order the use itself. Make `stream` wait for the buffer's own stream first, even
    /// if it only writes: the page's previous owner may still be at work there.
    pub fn use_on(&self, stream: &Stream<B>) -> Result<()> {
        let timeline = &stream.link.lane.timeline;
        stream.link.check(&self.home.shared)?;
        stream.link.check_in_service()?;
        if !Arc::ptr_eq(timeline, &self.home.lane.timeline) {
            let others = &mut self.extras().other_streams;
            if !others.iter().any(|known| Arc::ptr_eq(known, timeline)) {
                others.push(Arc::clone(timeline));
            }
        }
        Ok(())
    }

    pub(super) fn extras(&self) -> MutexGuard<'_, Extras<B>> {
        self.extras.get_or_init(Box::default).lock()
    }

    /// Every stream that may have used it.
    pub(super) fn streams(&self) -> Vec<Arc<Timeline<B>>> {
        let others = self.extras.get().map(|extras| extras.lock().other_streams.clone());
        let mut streams = others.unwrap_or_default();
        streams.push(Arc::clone(&self.home.lane.timeline));
        streams
    }

    /// The page, noted as used by its own stream up to now.
    #[inline(always)]
    fn take_page(&mut self) -> Option<Page> {
        Some(Page { epoch: self.home.lane.timeline.now(), used: true, ..self.page.take()? })
    }

    #[cold]
    fn drop_with_fences(&mut self) {
        let extras = self.extras.take().map(|mut extras| std::mem::take(extras.get_mut()));
        let Extras { other_streams, advice } = extras.unwrap_or_default();
        self.withdraw_at_drop(&advice);
        if let Some(page) = self.take_page() {
            self.home.shared.put_fenced(&self.home.lane, page, self.len, &other_streams);
        }
    }
}

impl<B: Backing> Drop for Buffer<B> {
    fn drop(&mut self) {
        let Link { lane, shared } = &*self.home;
        if self.extras.get().is_some()
            || lane.fence_at_drop
            || shared.driver.properties.host_visible
        {
            self.drop_with_fences();
        } else if let Some(page) = self.take_page() {
            self.home.shared.put(&self.home.lane, page, Place::Buffer(self.len));
        }
        if self.home.shared.watches_drops() {
            self.home.shared.after_drop(self.len);
        }
    }
}

impl<B: Backing> fmt::Debug for Buffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.address())
    }
}
