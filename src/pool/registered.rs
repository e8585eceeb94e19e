//! Registering a page for another library, and reusing it whole.

use super::Core;
use crate::backing::{Backing, Registration, Result};
use crate::cache::{Page, Request};
use crate::stats::Place;
use crate::stream::{DroppedPage, StreamState};
use crate::sync::Arc;
use crate::timeline::Epoch;

impl<B: Backing> Core<B> {
    /// `None` if the pool has no page at `address`.
    pub(super) fn register(&self, address: u64) -> Option<Arc<Registration>> {
        let page = self.pages.taken_page_at(address)?;
        let start = self.tracker.as_ref().and_then(|tracker| tracker.buffer_in(&page));
        Some(self.registry.register(&self.driver, page, start))
    }

    /// An idle registered page that fits. These come before any other memory. Otherwise a program
    /// that sends a new buffer in each step would register more and more of it.
    pub(super) fn reuse_registered(
        &self,
        stream: &StreamState<B>,
        request: Request,
    ) -> Result<Option<Page>> {
        if self.registry.bytes() == 0 {
            return Ok(None);
        }
        let is_own = |dropped: &DroppedPage<B>| dropped.home.serial() == stream.serial();
        let is_ready = |dropped: &DroppedPage<B>| {
            dropped.marks.have_passed()
                && (is_own(dropped) || dropped.page.epoch <= dropped.home.users.passed())
        };
        let mut found = self.registry.take(request, is_ready);
        if found.is_none() {
            self.registry.users_of_fits(request, stream).poll(&self.driver)?;
            found = self.registry.take(request, is_ready);
        }
        let Some(dropped) = found else { return Ok(None) };
        let page = if is_own(&dropped) {
            dropped.page
        } else {
            let page = self.pages.attach(stream, self.pages.detach(&dropped.home, dropped.page));
            Page { epoch: Epoch::PAST, ..page }
        };
        Ok(Some(stream.cache.enter().reuse(page, request, Place::Bucket)))
    }

    /// The request, for a [larger page](crate::stream::Registry::size_with_room) if need be.
    pub(super) fn with_room_to_grow(&self, request: Request) -> Request {
        match self.registry.size_with_room(request).min(self.ceiling.max_request) {
            size if size <= request.size => request,
            size => {
                let Request { size, bucket, .. } = self.streams.policy.classes.request(size);
                Request { size, bucket, ..request }
            }
        }
    }

    /// Follows each trim and sweep, which may have taken back a registered page that had no buffer.
    pub(super) fn prune_registered(&self) {
        self.registry
            .prune(&self.driver, |page| self.pages.taken_page_at(page.start) == Some(page));
    }

    /// Ends the registrations of idle pages, and says whether there were any. PyTorch's allocator
    /// does the like at `empty_cache` and when it runs out, and libraries count on no more.
    pub(super) fn release_registered(&self) -> bool {
        self.registry.release(&self.driver, &self.pending)
    }
}
