//! The handle that owns a page.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use super::books::Place;
use super::bucket::Page;
use super::graph::Claims;
use super::home::Home;
use super::pending::Parked;
use super::stranded::WaitForGraphs;
use super::stream::{Link, Stream};
use crate::backing::{Advice, Backing};
use crate::error::Result;
use crate::sync::{Arc, Mutex, MutexGuard, Ordering};
use crate::timeline::{Marks, Timeline};

/// Uninitialised memory from a [`Pool`](crate::Pool), which gets it back when this is dropped.
///
/// Work on the stream that it was allocated on may use it at once, and it may be dropped as soon as
/// that work is queued. It may be dropped on any thread, and outlives the pool's handles.
pub struct Buffer<B: Backing> {
    /// `None` in an empty buffer.
    pub(super) page: Option<Page>,
    len: usize,
    pub(super) home: Home<B>,
    /// Boxed, since few buffers have any and the rest should fit a cache line. The detour takes them
    /// out, so a plain drop need not look twice.
    extras: ManuallyDrop<OnceLock<Box<Mutex<Extras<B>>>>>,
}

/// What a drop has to see to, besides the page.
pub(super) struct Extras<B: Backing> {
    pub other_streams: Vec<Arc<Timeline<B>>>,
    pub advice: Vec<Advice>,
    pub claims: Claims<B>,
    /// Set once a graph is known to use host-visible memory.
    pub wait_for_graphs: Option<WaitForGraphs<B>>,
    /// Whether one of those graphs has no memory of its own to keep the page, so that the drop
    /// waits.
    pub has_unscoped_graph: bool,
    /// Whether it has guard bytes. Its page's address has then been moved past the front guard.
    pub guarded: bool,
}

impl<B: Backing> Default for Extras<B> {
    fn default() -> Self {
        let (other_streams, advice, claims, wait_for_graphs) = Default::default();
        let (has_unscoped_graph, guarded) = (false, false);
        Self { other_streams, advice, claims, wait_for_graphs, has_unscoped_graph, guarded }
    }
}

impl<B: Backing> Buffer<B> {
    pub(super) fn new(page: Option<Page>, len: usize, stream: &Stream<B>) -> Self {
        Self::at(Home::new(&stream.link), page, len)
    }

    #[inline(always)]
    pub(super) fn at(home: Home<B>, page: Option<Page>, len: usize) -> Self {
        Self { page, len, home, extras: ManuallyDrop::new(OnceLock::new()) }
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
    ///
    /// On a stream that is in a [`Capture`](crate::Capture), the buffer's own included, it also
    /// makes the graph keep the memory after the drop.
    pub fn use_on(&self, stream: &Stream<B>) -> Result<()> {
        let timeline = &stream.link.lane.timeline;
        stream.link.check_usable(&self.home.shared)?;
        if let Some((graph, capture)) = self.home.shared.graph_on(timeline)? {
            self.extras().claims.declare(&graph, capture);
        }
        if !Arc::ptr_eq(timeline, &self.home.lane.timeline) {
            let others = &mut self.extras().other_streams;
            if !others.iter().any(|known| Arc::ptr_eq(known, timeline)) {
                others.push(Arc::clone(timeline));
                if let Some(recorder) = &self.home.shared.recorder {
                    recorder.used(self.address(), timeline.serial);
                }
            }
        }
        Ok(())
    }

    pub(super) fn extras(&self) -> MutexGuard<'_, Extras<B>> {
        self.extras.get_or_init(Box::default).lock()
    }

    /// Something from the extras, without making any.
    pub(super) fn extra<T>(&self, get: impl FnOnce(&Extras<B>) -> Option<T>) -> Option<T> {
        get(&self.extras.get()?.lock())
    }

    /// Every stream that may have used it.
    pub(super) fn streams(&self) -> Vec<Arc<Timeline<B>>> {
        let others = self.extra(|extras| Some(extras.other_streams.clone()));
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
    fn drop_slowly(&mut self) {
        if self.home.shared.driver.is_in_child() {
            return;
        }
        // A reference of its own, so that the link is let go of even if a backing panics below.
        let link = self.home.link();
        let Link { lane, shared, .. } = &*link;
        let cache = lane.cache.lock();
        // SAFETY: `cache` is the link's lane. `link` keeps the link for the uses below, and no
        // buffer is dropped twice.
        drop(unsafe { self.home.leave(&cache) });
        drop(cache);
        if self.extras.get().is_some()
            || lane.fence_at_drop
            || shared.driver.properties.host_visible
            || shared.driver.has_detour()
        {
            self.drop_by_detour();
        } else if let Some(page) = self.take_page() {
            shared.put(lane, page, Place::Buffer(self.len));
        }
        if shared.watches_drops() {
            shared.after_drop(self.len);
        }
    }

    fn drop_by_detour(&mut self) {
        let extras = self.extras.take().map(|mut extras| std::mem::take(extras.get_mut()));
        let Extras {
            other_streams,
            advice,
            mut claims,
            wait_for_graphs,
            has_unscoped_graph,
            guarded,
        } = extras.unwrap_or_default();
        self.withdraw_at_drop(&advice);
        let Some(mut page) = self.take_page() else { return };
        let Link { lane, shared, .. } = &*self.home;
        shared.recorder.iter().for_each(|recorder| recorder.freed(page.address));
        shared.add_open_claims(&mut claims, lane, &other_streams);
        let wait = wait_for_graphs.filter(|_| has_unscoped_graph);
        let unfinished = wait.filter(|wait| shared.wait_for_graphs(*wait).is_err());
        let marks = Marks::now(&other_streams);
        if let Some(tracker) = &shared.tracker {
            let entry = tracker.leave(page.address);
            if guarded {
                let is_settled = claims.is_empty() && unfinished.is_none();
                page = shared.remove_guards(page, entry.filter(|_| is_settled), lane, &marks);
            }
        }
        if unfinished.is_none() && claims.is_empty() {
            return shared.put_fenced(lane, page, self.len, marks);
        }
        let (kept, from) =
            (Parked { page, home: Arc::clone(lane), marks }, Place::Buffer(self.len));
        match unfinished {
            Some(wait) => shared.strand(kept, from, claims, wait),
            None => shared.keep_for_graphs(kept, from, claims),
        }
    }
}

impl<B: Backing> Drop for Buffer<B> {
    #[inline(never)]
    fn drop(&mut self) {
        let Link { lane, shared, has_plain_drops, .. } = &*self.home;
        let (lane, shared) = (&**lane, &**shared);
        // The guard ends with its scope, and is never an argument: its lock may be freed at once.
        let _last_reference = if *has_plain_drops
            && self.extras.get().is_none()
            && let Some(page) = &self.page
            && let Some(mut cache) = shared.enter_at_once(lane)
            // Read under the lock: a closing pool then finds the page, or is seen to be closed.
            && !shared.closed.load(Ordering::Relaxed)
        {
            let page = Page { epoch: lane.timeline.now(), used: true, ..*page };
            shared.put_in(&mut cache, page, Place::Buffer(self.len));
            // SAFETY: `cache` is the link's lane, and unlocking it is the last use of either.
            unsafe { self.home.leave(&cache) }
        } else {
            return self.drop_slowly();
        };
    }
}

impl<B: Backing> fmt::Debug for Buffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.address())
    }
}
