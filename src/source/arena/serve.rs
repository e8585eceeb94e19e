//! How the arena serves a miss, from the cheapest way down to the dearest.

use super::Arena;
use super::attempt::{Attempt, Tried};
use super::terms::Terms;
use crate::backing::{Backing, Result};
use crate::cache::Page;
use crate::heap::{Cut, Zone, ZoneKind};
use crate::policy::tuning::HOLES_AT_ONCE;
use crate::source::{Borrow, Effort, Held, Miss, Outcome, PageSource};
use crate::stats::{Count, Place};
use crate::stream::{DroppedPage, StreamState};

impl<B: Backing> Arena<B> {
    pub(super) fn serve_miss(&mut self, miss: &Miss<'_, B>) -> Result<Outcome<B>> {
        let env = miss.env;
        self.begin(miss);
        // A free block, of this stream or of one that has finished with it.
        if let Some(outcome) = self.take_free_block(miss)? {
            return Ok(outcome);
        }
        self.finish_moves(env)?;
        let terms = self.budget_terms(miss)?;
        // Idle pages also keep their streams active, which crowds others out of the sample.
        if terms.empties_buckets || env.streams.aggregator.active.is_crowded() {
            self.empty_buckets(env, miss.streams(), usize::MAX, None);
        }
        // Among many holes a wait comes before moves. It frees blocks that fit, and strands
        // nothing, where moves would take driver time and cut the holes up further.
        if terms.most < terms.len
            && self.has_many_holes(miss)
            && let Some(holder) = env.throttle.choose(miss, terms.len, self.leaving(miss, &terms))
        {
            return Ok(Outcome::WaitFor(holder));
        }
        // New chunks as far as the budget goes, and idle ones moved for the rest.
        let excess = match self.attempt(miss, &terms)? {
            Tried::Served(page) => return Ok(Outcome::Served(page)),
            Tried::NeedsMore(bytes) => bytes,
            Tried::NoRoom => terms.len,
        };
        // Idle chunks that are too large to use make way for new ones.
        if terms.may_move && miss.may_wait {
            self.trade_large(env, &terms.donor_zones, terms.sizes.tolerated);
            self.finish_moves(env)?;
        }
        // A wait for queued work that holds memory.
        if let Some(holder) = env.throttle.choose(miss, excess, self.leaving(miss, &terms)) {
            return Ok(Outcome::WaitFor(holder));
        }
        // New chunks past the budget.
        let terms = Terms { preferred: 0, most: env.headroom()?, ..terms };
        if let Some(page) = self.attempt(miss, &terms)?.page() {
            return Ok(Outcome::Served(page));
        }
        // Memory has run out, so the stream waits on the device for whatever is idle or pending.
        self.device_room = None;
        adopt_pending(miss)?;
        Ok(self.smallest_page(miss, miss.zone())?.into())
    }

    /// New chunks within the budget, and nothing of other streams'.
    pub(super) fn grow_alone(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        self.begin(miss);
        let terms = self.budget_terms(miss)?;
        if terms.most < miss.page_size {
            return Ok(None);
        }
        Ok(self.attempt(miss, &Terms { borrow: Borrow::Never, may_move: false, ..terms })?.page())
    }

    /// Uses the pages that were pending, and then trades all idle chunks for new ones.
    #[cold]
    pub(super) fn give_up_all(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        let zone = miss.zone();
        if let Some(page) = self.smallest_page(miss, zone)? {
            return Ok(Some(page));
        }
        // Some chunks fit no gap, or may not move. Failing that, another zone may have a hole.
        self.release_idle(miss.env, usize::MAX, Effort::Thorough)?;
        let others = Zone::all_of(zone.region()).into_iter();
        let others = others.filter(|other| *other != zone && other.kind() != ZoneKind::Spill);
        for zone in [zone].into_iter().chain(others) {
            if let Some(page) = self.smallest_page(miss, zone)? {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    fn begin(&mut self, miss: &Miss<'_, B>) {
        self.lacks_addresses = false;
        self.host_is_full = false;
        let mut map = self.map.lock();
        map.admit(&miss.env.streams.common.cache);
        map.admit(&miss.stream.cache);
    }

    /// Whether the stream's heap or the common one has many free blocks that could hold a chunk.
    fn has_many_holes(&self, miss: &Miss<'_, B>) -> bool {
        let zone = Zone::new(miss.request.region, ZoneKind::Large);
        let holes = |of: &StreamState<B>| {
            let cache = of.cache.lock();
            let heap = cache.heap.iter();
            let blocks = heap.flat_map(|heap| heap.largest_free_blocks(zone, self.range.unit));
            blocks.take(HOLES_AT_ONCE).count()
        };
        holes(miss.stream) + holes(&miss.env.streams.common) >= HOLES_AT_ONCE
    }

    /// The chunks on their way back to the driver that a miss cannot map until some work has passed.
    fn leaving(&self, miss: &Miss<'_, B>, terms: &Terms) -> Held<B> {
        let mut held = self.chunks.leaving_device().filter(|(chunk, users)| {
            let is_usable = chunk.size <= terms.sizes.tolerated;
            self.may_move && !(is_usable && users.are_before(&miss.stream.timeline))
        });
        let Some((first, users)) = held.next() else { return Held::default() };
        (first.size + held.map(|(chunk, _)| chunk.size).sum::<usize>(), users.clone())
    }

    pub(super) fn attempt(&mut self, miss: &Miss<'_, B>, terms: &Terms) -> Result<Tried> {
        let tried = Attempt { arena: self, miss, terms }.run()?;
        if matches!(tried, Tried::Served(_)) {
            self.trade_small(miss.env, terms);
        }
        Ok(tried)
    }

    /// Makes a page of a block. It is counted before its new chunks and in the same step, or they
    /// would count as cached for a moment, and raise that peak.
    pub(super) fn make_page(&mut self, miss: &Miss<'_, B>, cut: Cut, len: usize) -> Page {
        let &Miss { env, stream, request, .. } = miss;
        let served = if self.chunks.ledger.has_mapped() { Count::Misses } else { Count::Hits };
        // The block's last drop must be counted first, and may be that of a racing thread.
        env.streams.recent_totals(|totals| {
            let mut cache = stream.cache.lock();
            let page = cache.begin_in(cut, len, request, served);
            totals.absorb(&mut cache.counters);
            self.chunks.ledger.report(totals, Some(request.bucket));
            page
        })
    }

    /// An attempt on [frugal terms](Self::frugal_terms).
    #[cold]
    fn smallest_page(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Option<Page>> {
        self.empty_buckets(miss.env, miss.env.streams.active(), usize::MAX, None);
        let terms = self.frugal_terms(miss, zone)?;
        Ok(self.attempt(miss, &terms)?.page())
    }
}

/// Makes the stream wait, on the device, for the work on the pending pages, and frees them into its
/// heap.
fn adopt_pending<B: Backing>(miss: &Miss<'_, B>) -> Result<()> {
    let &Miss { env, stream, .. } = miss;
    // The CPU may touch host-visible memory at once, and a wait on the device would not stop it.
    if env.driver.properties.host_visible {
        return Ok(());
    }
    let users = env.pending.users();
    users.order_reachable_before(env.driver, &stream.timeline)?;
    let awaited = users.awaited_by(&stream.timeline);
    for DroppedPage { page, home, .. } in env.pending.take_covered_by(&awaited) {
        let page = env.pages.attach(stream, env.pages.detach(&home, page));
        let page = Page { epoch: stream.users.now(), ..page };
        stream.cache.enter().free_to_heap(page, Place::Pending);
    }
    Ok(())
}
