//! From a request to a buffer.
//!
//! The fast path is a hit and nothing else. The slow path sees to the settings and captures that
//! add work, gets a page from [`find_page`], and calls the reclaim hook if there is none.
//!
//! The fast path keeps its lock and its bounds checks, as doing without them would save little.

use super::buffer::StreamRef;
use super::miss::find_page;
use super::stream::StreamInner;
use super::{Buffer, Pool, SourceLock, Stream, regions, spill, yielding};
use crate::backing::{Backing, Location};
use crate::cache::Request;
use crate::error::{Error, Result};
use crate::graph::{Claims, Fit, InCapture};
use crate::inspect::Caller;
use crate::stats::Place;
use crate::sync::this_thread;

impl<B: Backing> Pool<B> {
    /// `bytes` of uninitialised memory for work on `stream`. Zero bytes give an empty buffer.
    ///
    /// Before it reports [`Error::OutOfMemory`] the pool releases idle memory, waits for pending
    /// memory, and calls the [reclaim hook](Self::set_reclaim_hook). A request that is larger
    /// than the device or [`Config::limit`](crate::Config::limit), plus `spill`, fails at once.
    #[inline]
    #[track_caller]
    pub fn allocate(&self, bytes: usize, stream: &Stream<B>) -> Result<Buffer<B>> {
        // Returning the slow path's result as it is would send a hit's through memory too.
        let buffer = match self.allocate_fast(bytes, stream) {
            Some(buffer) => buffer,
            None => self.allocate_slow(bytes, stream, std::panic::Location::caller())?,
        };
        Ok(buffer)
    }

    #[inline(always)]
    pub(crate) fn allocate_fast(&self, bytes: usize, stream: &Stream<B>) -> Option<Buffer<B>> {
        let (StreamInner { cache, core, max_fast_request, thread, .. }, ours) =
            (&*stream.inner, self.core());
        // Zero bytes wrap around, so one comparison also sends empty buffers to the slow path.
        if !std::ptr::eq(&**core, ours)
            || bytes.wrapping_sub(1) >= *max_fast_request
            || ours.driver.needs_slow_path()
            || thread.is_some_and(|thread| thread != this_thread())
        {
            return None;
        }
        let request = ours.streams.policy.classes.request(bytes);
        let mut cache = cache.try_enter()?;
        let page = cache.hit(request)?;
        // SAFETY: `cache` is this stream's.
        let home = unsafe { StreamRef::under_lock(&stream.inner, &cache) };
        Some(Buffer::new(home, Some(page), bytes))
    }

    #[cold]
    #[inline(never)]
    fn allocate_slow(&self, bytes: usize, stream: &Stream<B>, caller: Caller) -> Result<Buffer<B>> {
        let core = self.core();
        stream.check(core)?;
        if bytes == 0 {
            return Ok(Buffer::new(StreamRef::new(stream), None, 0));
        }
        core.release_gone_graphs();
        core.recording.iter().for_each(|recording| recording.follow_device(&core.driver));
        if core.ceiling.is_exceeded() {
            SourceLock::new(core).enforce_limit()?;
        }
        spill::release_after_spike(core, bytes);
        core.tracker.as_ref().map_or(Ok(()), |tracker| tracker.report())?;
        let buffer = match core.scopes.capture_on(&core.driver, stream.timeline())? {
            Some(capture) => self.allocate_for_graph(bytes, stream, &capture)?,
            None => self.allocate_for_stream(bytes, stream)?,
        };
        let region = stream.inner.region.id;
        if let Some(tracker) = &core.tracker {
            let is_guarded = buffer.extra(|extras| extras.guards).is_some();
            tracker.add(buffer.address(), bytes, is_guarded.then_some(region), caller);
        }
        if let Some(recording) = &core.recording {
            recording.writer.allocated(buffer.address(), bytes, stream.timeline().serial, region);
        }
        if core.config.prefetch {
            buffer.prefetch(Location::Device, stream)?;
        }
        Ok(buffer)
    }

    fn allocate_for_stream(&self, bytes: usize, stream: &Stream<B>) -> Result<Buffer<B>> {
        let (core, state) = (self.core(), &stream.inner.state);
        let guards = core.tracker.as_ref().and_then(|tracker| tracker.guards);
        let request =
            self.request(bytes, guards.map_or(0, |guards| guards.extra_bytes()), stream)?;
        let page = self.or_reclaim(bytes, true, |may_spill| {
            regions::check_not_paused(&stream.inner.region)?;
            if let Some(page) = core.reuse_registered(state, request)? {
                return Ok(Some(page));
            }
            find_page(core, state, core.with_room_to_grow(request), may_spill)
        })?;
        // Made first, so that the page goes back if the guards cannot be written.
        let mut buffer = Buffer::counted(stream, page, bytes);
        if let (Some(guards), Some(page)) = (guards, &mut buffer.page)
            // SAFETY: the request had the extra bytes, and the page is new to this stream.
            && unsafe { guards.add(&core.driver, stream.timeline(), page, bytes) }?
        {
            buffer.extras().guards = Some(guards);
        }
        Ok(buffer)
    }

    /// A capture gets a page that its graph keeps already if one fits closely, then one from the
    /// pool, and as a last resort any page of the graph's that is large enough.
    #[cold]
    fn allocate_for_graph(
        &self,
        bytes: usize,
        stream: &Stream<B>,
        InCapture { scope, id }: &InCapture<B>,
    ) -> Result<Buffer<B>> {
        let (core, state) = (self.core(), &stream.inner.state);
        let request = self.request(bytes, 0, stream)?;
        let reuse = |fit| {
            let page = scope.graph.take(core.env(), (state, *id), request, fit)?;
            Ok(page
                .inspect(|page| state.cache.count_move(page, Place::Graph, Place::Buffer(bytes))))
        };
        let page = self.or_reclaim(bytes, true, |may_spill| {
            regions::check_not_paused(&stream.inner.region)?;
            if let Some(page) = reuse(Fit::Close)? {
                return Ok(Some(page));
            }
            core.await_late_graphs(request.size);
            let supply = core.streams.for_graphs();
            if let Some(page) = find_page(core, &supply, request, may_spill)? {
                return Ok(Some(core.pages.detach(&supply, page)));
            }
            scope.graph.outside_work().wait_for_reachable(&core.driver)?;
            reuse(Fit::Any)
        })?;
        let buffer = Buffer::counted(stream, core.pages.attach(state, page), bytes);
        buffer.extras().claims = Claims::made_by(&scope.graph, *id);
        Ok(buffer)
    }

    /// The request for a page with `extra` bytes that do not count as live. One that is larger than
    /// the device or the config's limit is refused here, before anything is released for it.
    fn request(&self, bytes: usize, extra: usize, stream: &Stream<B>) -> Result<Request> {
        let (core, region) = (self.core(), stream.inner.region.id);
        match bytes.checked_add(extra).filter(|all| *all <= core.ceiling.max_request) {
            Some(all) => Ok(Request { bytes, region, ..core.streams.policy.classes.request(all) }),
            None => Err(Error::OutOfMemory(Box::new(core.out_of_memory(bytes)))),
        }
    }

    /// Repeats `find` for as long as it finds no room for `bytes` and the reclaim hook helps. Then,
    /// if it `can_spill` and the config allows that, it tells `find` to. The hook may do anything,
    /// even pause the request's region.
    #[inline(never)]
    pub(super) fn or_reclaim<T>(
        &self,
        bytes: usize,
        can_spill: bool,
        find: impl Fn(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        let (core, mut round, mut is_last_try) = (self.core(), 0, false);
        let (mut may_spill, mut has_asked) = (false, false);
        loop {
            if let Some(page) = find(may_spill)? {
                return Ok(page);
            }
            if core.settle_graphs()? {
                continue;
            }
            let mut report = SourceLock::new(core).out_of_memory(bytes);
            report.spill = report.spill.filter(|_| can_spill);
            if !std::mem::replace(&mut has_asked, true) && yielding::ask_others(core, &report)? {
                continue;
            }
            // After the others, as PyTorch's allocator might not have run out yet.
            if core.release_registered() {
                continue;
            }
            if !is_last_try && let Some(helped) = self.inner.reclaim.run(&report, round) {
                // Even a hook that found nothing earns one more try: on another thread it may just
                // have freed everything.
                (round, is_last_try) = (round + 1, !helped);
                continue;
            }
            if can_spill && core.ceiling.spill > 0 && !may_spill {
                (may_spill, is_last_try) = (true, true);
                continue;
            }
            let report = core.with_holders(report);
            tracing::warn!("{report}");
            SourceLock::new(core).restore_margin_after_refusal();
            core.recording.iter().for_each(|recording| recording.writer.refused(bytes));
            return Err(Error::OutOfMemory(Box::new(report)));
        }
    }
}
