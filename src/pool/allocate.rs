//! From a request to a buffer: a hit, a miss, or a detour.

use std::panic::Location as Caller;

use super::bucket::Page;
use super::home::Home;
use super::lane::Lane;
use super::layout::Request;
use super::shared::{Lookup, Shared};
use super::stream::Link;
use super::{Buffer, Pool, Stream};
use crate::backing::{Backing, Location};
use crate::error::{Error, Result};
use crate::sync::{Arc, Ordering};

impl<B: Backing> Pool<B> {
    /// `bytes` of uninitialised memory for work on `stream`. Zero bytes give an empty buffer.
    ///
    /// Before it reports [`Error::OutOfMemory`] the pool releases idle memory, waits for pending
    /// memory, and calls the [reclaim hook](Self::set_reclaim_hook).
    #[inline]
    #[track_caller]
    pub fn allocate(&self, bytes: usize, stream: &Stream<B>) -> Result<Buffer<B>> {
        // Returning the slow way's result as it is would make the fast way go through memory too.
        let buffer = match self.allocate_at_once(bytes, stream) {
            Some(buffer) => buffer,
            None => self.allocate_slowly(bytes, stream, Caller::caller())?,
        };
        Ok(buffer)
    }

    #[inline(always)]
    fn allocate_at_once(&self, bytes: usize, stream: &Stream<B>) -> Option<Buffer<B>> {
        let Link { lane, shared, max_plain_request, .. } = &*stream.link;
        let shared = Some(&**shared).filter(|shared| std::ptr::eq(*shared, &*self.owner.shared))?;
        if bytes.wrapping_sub(1) >= *max_plain_request {
            return None;
        }
        let request = shared.policy.layout.request(bytes);
        let mut cache = shared.enter_at_once(lane)?;
        let page = shared.hit(&mut cache, request)?;
        // SAFETY: `cache` is this link's lane.
        let home = unsafe { Home::enter(&stream.link, &cache) };
        Some(Buffer::at(home, Some(page), bytes))
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        &self,
        bytes: usize,
        stream: &Stream<B>,
        caller: &'static Caller<'static>,
    ) -> Result<Buffer<B>> {
        stream.link.check(&self.owner.shared)?;
        let Link { lane, shared, .. } = &*stream.link;
        if bytes == 0 {
            return Ok(Buffer::new(None, 0, stream));
        }
        if shared.over_limit.load(Ordering::Relaxed) {
            shared.slow().shrink_to_limit()?;
        }
        let tracker = shared.tracker.as_ref();
        tracker.map_or(Ok(()), |tracker| tracker.report())?;
        let buffer = match (shared.capture_on(&lane.timeline)?, tracker.and_then(|t| t.front)) {
            (Some(capture), _) => {
                self.allocate_for_graph(&capture, self.request(bytes, 0)?, stream)?
            }
            (None, Some(front)) => self.allocate_guarded(bytes, front, stream)?,
            (None, None) => {
                Buffer::new(Some(self.page_for(lane, self.request(bytes, 0)?)?), bytes, stream)
            }
        };
        if let Some(tracker) = tracker {
            tracker.enter(&buffer, caller);
        }
        if let Some(recorder) = &shared.recorder {
            recorder.allocated(buffer.address(), bytes, lane.serial);
        }
        if shared.policy.prefetch {
            buffer.prefetch(Location::Device, stream)?;
        }
        Ok(buffer)
    }

    /// The request for a page with `extra` bytes that do not count as live.
    pub(super) fn request(&self, bytes: usize, extra: usize) -> Result<Request> {
        let shared = &self.owner.shared;
        match bytes.checked_add(extra).filter(|all| *all <= shared.policy.max_request) {
            Some(all) => Ok(Request { bytes, ..shared.policy.layout.request(all) }),
            None => Err(Error::OutOfMemory(Box::new(shared.out_of_memory(bytes)))),
        }
    }

    pub(super) fn page_for(&self, lane: &Arc<Lane<B>>, request: Request) -> Result<Page> {
        self.or_reclaim(request, || self.owner.shared.find_page(lane, request))
    }

    /// Repeats `attempt` for as long as it finds no room and the reclaim hook helps.
    pub(super) fn or_reclaim(
        &self,
        request: Request,
        mut attempt: impl FnMut() -> Result<Option<Page>>,
    ) -> Result<Page> {
        let (shared, mut round, mut hook_helps) = (&self.owner.shared, 0, true);
        loop {
            if let Some(page) = attempt()? {
                return Ok(page);
            }
            let shortage = shared.slow().shortage(request.bytes);
            // Even a hook that found nothing earns one more try: on another thread it may just
            // have freed everything.
            let answer = hook_helps.then(|| self.owner.reclaim.run(&shortage, round)).flatten();
            let Some(helped) = answer else {
                tracing::warn!("{shortage}");
                shared.recorder.iter().for_each(|recorder| recorder.refused(request.bytes));
                return Err(Error::OutOfMemory(Box::new(shortage)));
            };
            (round, hook_helps) = (round + 1, helped);
        }
    }
}

impl<B: Backing> Shared<B> {
    /// A page by any means but the reclaim hook.
    pub fn find_page(&self, lane: &Arc<Lane<B>>, request: Request) -> Result<Option<Page>> {
        loop {
            match self.look_up(lane, request) {
                Lookup::Hit(page) => return Ok(Some(page)),
                Lookup::Tick => self.tick(lane)?,
                Lookup::Miss => break,
            }
        }
        if self.driver.properties.host_visible
            && let Some(page) = self.reuse_pending(lane, request)?
        {
            return Ok(Some(page));
        }
        let page = self.slow_for_miss().serve(lane, request)?;
        self.keep_within_reach(lane);
        Ok(page)
    }
}
