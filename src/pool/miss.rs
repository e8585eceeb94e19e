//! What the pool does when a stream has no idle page for a request.

use super::books::Place;
use super::borrow::Wait;
use super::bucket::Page;
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::slow::Slow;
use crate::arena::Search;
use crate::backing::{Backing, BackingError};
use crate::sync::Arc;
use crate::timeline::Epoch;

/// Bounds the time that busy threads can keep a request trying that rounding dooms.
const MAX_TRIES: usize = 100;

/// `None` means that there is no room, whatever the pool gives up.
pub(super) type Served = Result<Option<Page>, BackingError>;

impl<B: Backing> Shared<B> {
    /// A page that is suspect until it is reused.
    #[inline]
    pub fn new_page(&self, address: u64, size: usize, bucket: u16) -> Page {
        let suspicion = self.policy.first_suspicion();
        Page { address, size, block: None, bucket, epoch: Epoch::PAST, suspicion, used: false }
    }
}

impl<B: Backing> Slow<'_, B> {
    pub fn serve(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        // Other threads take and drop pages meanwhile, so a try can find each page in the wrong
        // place at the wrong moment. Only one that nobody disturbed proves a lack of room.
        let mut seen = None;
        for _ in 0..MAX_TRIES {
            if let Some(page) = self.try_to_serve(lane, request)? {
                return Ok(Some(page));
            }
            let totals = self.totals();
            let (usage, kept) = (totals.books.total.usage(), totals.kept_for_graphs.level());
            drop(totals);
            let spare = self.spare_bytes(usage.live.now + kept.now)?;
            let activity = Some((usage.hits, usage.live.now));
            if spare < request.size || std::mem::replace(&mut seen, activity) == activity {
                break;
            }
        }
        Ok(None)
    }

    fn try_to_serve(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        self.settle()?;
        // Settling may have brought a page home.
        if let Some(page) = self.borrow_own(lane, request) {
            return Ok(Some(page));
        }
        match self.serve_apart(lane, request)? {
            None if self.arena.is_some() => self.serve_from_arena(lane, request),
            None => self.serve_directly(lane, request),
            page => Ok(page),
        }
    }

    /// Tries each way to serve a request, cheapest first.
    fn serve_directly(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        if let Some(page) = self.borrow(lane, request, Wait::No)? {
            return Ok(Some(page));
        }
        let mut size = self.policy.new_page_size(&mut lane.cache.lock(), request);
        let totals = self.totals();
        let usage = totals.books.total.usage();
        let budget = self.policy.budget(totals.recent_peak_with(request.bytes));
        drop(totals);
        let allowance = self.policy.idle_allowance;
        let spare = (usage.cached.now + usage.pending.now).saturating_sub(allowance);
        let excess = (usage.reserved.now + size).saturating_sub(budget).min(spare);
        if excess > 0 {
            if self.policy.may_wait
                && let Some(page) = self.borrow(lane, request, Wait::OnDevice)?
            {
                return Ok(Some(page));
            }
            tracing::debug!(excess, "over the waste budget");
            let leaving = self.state.direct.condemned_bytes();
            self.give_up_idle(excess.saturating_sub(leaving), Some(request));
            self.free_condemned_for(lane)?;
        }
        if self.reserved() + size > budget.saturating_add(allowance) {
            size = self.policy.layout.page_size(request.size);
        }
        match self.grow(lane, request, size)? {
            None => self.serve_under_pressure(lane, request),
            page => Ok(page),
        }
    }

    #[cold]
    fn serve_under_pressure(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        tracing::info!(bytes = request.bytes, "no room to grow; giving up cached memory");
        for (wait, bytes) in
            [(false, 0), (false, request.size), (false, usize::MAX), (true, usize::MAX)]
        {
            if wait {
                self.wait_for_pending()?;
            }
            self.release_idle(bytes, Some(request), Search::Thorough)?;
            if let Some(page) = self.borrow(lane, request, Wait::OnDevice)? {
                return Ok(Some(page));
            }
            if let Some(page) = self.grow(lane, request, request.size)? {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    pub fn grow(&mut self, lane: &Arc<Lane<B>>, request: Request, size: usize) -> Served {
        let Some(page) = self.allocate_page(lane, request.bucket, size)? else { return Ok(None) };
        let books = &mut self.enter(lane).books;
        books.shift(&page, Place::Driver, Place::Buffer(request.bytes));
        books.count(request.bucket, |account| &mut account.misses);
        Ok(Some(page))
    }
}
