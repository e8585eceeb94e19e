//! The arena as a source of pages: when to wait, move or grow, and the books for it.

use std::time::{Duration, Instant};

use super::books::Place;
use super::bucket::Page;
use super::lane::{Cache, Lane};
use super::layout::Request;
use super::miss::Served;
use super::shared::Shared;
use super::slow::Slow;
use crate::arena::{Asker, Cut, Held, Outcome, Owners, Search, Tally, Terms, Work};
use crate::backing::{Backing, BackingError};
use crate::sync::Arc;

/// About as long as the driver takes to map a few hundred MiB.
const POLL_TIME: Duration = Duration::from_millis(1);

impl<B: Backing> Shared<B> {
    /// A page of `size` from the stream's own free ranges. Like a hit in a bucket, it needs no slow
    /// lock.
    #[inline(always)]
    pub fn carve(&self, cache: &mut Held<Cache>, request: Request, size: usize) -> Option<Page> {
        let page = self.page_of(cache.ranges.take(size)?, size, request);
        cache.books.hit(&page, Place::Arena, request.bytes);
        Some(page)
    }

    #[inline(always)]
    fn page_of(&self, cut: Cut, size: usize, request: Request) -> Page {
        Page { block: Some(cut.block), ..self.new_page(cut.address, size, request.bucket) }
    }

    /// Returns a page of the arena to it. The page's epoch must refer to the lane of `cache`.
    #[inline(always)]
    pub fn uncarve(&self, cache: &mut Held<Cache>, page: Page, from: Place) {
        if let Some(block) = page.block {
            cache.books.shift(&page, from, Place::Arena);
            cache.ranges.take_back(block, page.epoch, page.used);
        }
    }

    /// Takes a page out of its lane's part of the arena, if there is one.
    pub fn detach(&self, lane: &Lane<B>, mut page: Page) -> Page {
        if let (Some(arena), Some(holding)) = (&self.arena, &lane.holding)
            && let Some(block) = page.block.take()
        {
            arena.detach(holding, block);
        }
        page
    }

    /// Makes a detached page one of `lane`'s.
    pub fn attach(&self, lane: &Lane<B>, page: Page) -> Page {
        let both = self.arena.as_ref().zip(lane.holding.as_ref());
        let block = both.map(|(arena, holding)| arena.attach(holding, page.address, page.size));
        Page { block, ..page }
    }
}

impl<B: Backing> Slow<'_, B> {
    /// Runs `job` on the arena, if there is one, and books what it did with chunks.
    pub fn with_arena(
        &mut self,
        job: impl FnOnce(&mut Work<'_, B>) -> Result<(), BackingError>,
    ) -> Result<(), BackingError> {
        let Some((outcome, before, after)) = self.work(job) else { return Ok(()) };
        if before != after {
            self.ledger.open().books.follow_arena(before, after, None);
        }
        outcome
    }

    fn work<T>(&mut self, job: impl FnOnce(&mut Work<'_, B>) -> T) -> Option<(T, Tally, Tally)> {
        let Self { shared, state } = self;
        let (arena, shop) = shared.arena.as_ref().zip(state.workshop.as_mut())?;
        let before = shop.tally();
        let owners = Owners(&|owner| shared.lanes.lock().timeline_of(owner));
        let outcome = job(&mut Work { arena, shop, driver: &shared.driver, owners });
        Some((outcome, before, shop.tally()))
    }

    /// A request for memory that is mapped already, and that takes no wait.
    fn asker<'a>(&self, lane: &'a Lane<B>, request: Request) -> Option<Asker<'a, B>> {
        Some(Asker {
            holding: lane.holding.as_ref()?,
            timeline: &lane.timeline,
            len: self.policy.new_page_size(&mut lane.cache.lock(), request),
            may_borrow: true,
            may_wait: false,
            may_move: self.policy.move_chunks,
            terms: None,
            max_growth: 0,
            suspicion: self.policy.first_suspicion(),
        })
    }

    /// Serves a request from the lane's own memory and up to `allowance` bytes of new chunks.
    pub fn carve_apart(
        &mut self,
        lane: &Arc<Lane<B>>,
        request: Request,
        allowance: usize,
        peak: usize,
    ) -> Served {
        let Some(asker) = self.asker(lane, request) else { return Ok(None) };
        let max_growth = allowance.min(self.headroom()?);
        let terms =
            Some(Terms { allowance, chunk_size: self.policy.chunk_size(peak), exact: false });
        let asker = Asker { may_borrow: false, may_move: false, terms, max_growth, ..asker };
        Ok(match self.attempt(lane, request, &asker)? {
            Outcome::Served(page) => Some(page),
            _ => None,
        })
    }

    /// Tries each way to serve a request, cheapest first.
    pub fn serve_from_arena(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        let Some(mut asker) = self.asker(lane, request) else { return Ok(None) };
        if let Outcome::Served(page) = self.attempt(lane, request, &asker)? {
            return Ok(Some(page));
        }

        // Idle small pages may be all that keeps two holes apart.
        self.give_up_idle(usize::MAX, None);
        self.with_arena(|work| work.unmap_passed())?;
        let peak = self.totals().recent_peak_with(request.bytes);
        let reserved = self.reserved();
        let headroom = self.headroom()?;
        let budget = self.policy.budget(peak).max(self.policy.idle_allowance);
        let allowance = budget.saturating_sub(reserved).min(headroom);
        let terms = Terms { allowance, chunk_size: self.policy.chunk_size(peak), exact: false };
        (asker.terms, asker.max_growth) = (Some(terms), allowance);
        let mut outcome = self.attempt(lane, request, &asker)?;

        // Past the budget. A wait is worth it only if it saves memory.
        if let Outcome::Lacks(growth) = outcome
            && self.policy.may_wait
            && self.lanes.lock().has_several()
        {
            self.adopt_pending(lane, terms.chunk_size.min(asker.len))?;
            let waiting = Asker { may_wait: true, max_growth: (growth - 1).min(headroom), ..asker };
            outcome = self.attempt(lane, request, &waiting)?;
        }
        if let Outcome::Lacks(_) = outcome {
            if self.policy.may_poll && self.lanes.lock().has_several() {
                self.poll_others(lane)?;
            }
            outcome = self.attempt(lane, request, &Asker { max_growth: headroom, ..asker })?;
        }
        match outcome {
            Outcome::Served(page) => Ok(Some(page)),
            _ => self.carve_under_pressure(lane, request, asker),
        }
    }

    /// Gives the other streams a moment to finish. Even an idle one looks busy at first, as a new
    /// fence takes some microseconds to pass.
    fn poll_others(&self, lane: &Lane<B>) -> Result<(), BackingError> {
        // Only work that holds memory back: a fence on any other would be for nothing.
        let mut work = self.pending.lock().users();
        for other in self.lane_list().iter().filter(|other| other.serial != lane.serial) {
            work.add(&other.timeline, other.cache.lock().ranges.latest());
        }
        let start = Instant::now();
        loop {
            work.poll(&self.driver)?;
            if work.are_behind(&lane.timeline) || start.elapsed() > POLL_TIME {
                return self.settle();
            }
        }
    }

    #[cold]
    fn carve_under_pressure(
        &mut self,
        lane: &Arc<Lane<B>>,
        request: Request,
        mut asker: Asker<'_, B>,
    ) -> Served {
        tracing::info!(bytes = request.bytes, "no room to grow; giving up cached memory");
        asker.terms = asker.terms.map(|terms| Terms { allowance: 0, exact: true, ..terms });
        (asker.len, asker.may_wait) = (request.size, true);
        for step in 0..3 {
            match step {
                0 => self.adopt_pending(lane, 0)?,
                1 => self.wait_for_pending()?,
                // Chunks that fit no gap, or may not move, can still be traded for new ones.
                _ => self.release_idle(usize::MAX, None, Search::Thorough)?,
            }
            self.give_up_idle(usize::MAX, None);
            asker.max_growth = self.headroom()?;
            if let Outcome::Served(page) = self.attempt(lane, request, &asker)? {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    fn attempt(
        &mut self,
        lane: &Arc<Lane<B>>,
        request: Request,
        asker: &Asker<'_, B>,
    ) -> Result<Outcome<Page>, BackingError> {
        let Some((outcome, before, after)) = self.work(|work| work.serve(asker)) else {
            return Ok(Outcome::Full);
        };
        let page = outcome.map(|outcome| match outcome {
            Outcome::Served(cut) => Outcome::Served(self.page_of(cut, asker.len, request)),
            Outcome::Lacks(growth) => Outcome::Lacks(growth),
            Outcome::Full => Outcome::Full,
        });
        // The page before its chunks and in one step, or they would count as cached for a moment.
        let mut totals = self.ledger.open();
        if let Ok(Outcome::Served(page)) = &page {
            let mapped = after.created > before.created || after.moved > before.moved;
            let books = &mut lane.cache.lock().books;
            books.shift(page, Place::Arena, Place::Buffer(request.bytes));
            books.count(
                page.bucket,
                |account| if mapped { &mut account.misses } else { &mut account.hits },
            );
            totals.absorb(books);
        }
        totals.books.follow_arena(before, after, Some(request.bucket));
        page
    }

    /// Makes `lane` wait, on the device, for the work on the pending pages, which then are its own.
    /// Fewer than `least` bytes are not worth it.
    fn adopt_pending(&mut self, lane: &Arc<Lane<B>>, least: usize) -> Result<(), BackingError> {
        let pending = self.pending.lock();
        let bytes: usize = pending.parked.iter().map(|parked| parked.page.size).sum();
        let users = pending.users();
        drop(pending);
        // A wait on the device does not hold the CPU back.
        if bytes < least || self.driver.properties.host_visible {
            return Ok(());
        }
        users.order_reachable(&self.driver, &lane.timeline)?;
        let awaited = users.awaited_by(&lane.timeline);
        let adopted = self.pending.lock().take_if(|parked| parked.is_covered_by(&awaited));
        self.ledger.turn_to(lane);
        for parked in adopted {
            let page = self.attach(lane, self.detach(&parked.home, parked.page));
            let page = Page { epoch: lane.timeline.now(), ..page };
            self.uncarve(&mut lane.cache.lock(), page, Place::Pending);
        }
        Ok(())
    }
}
