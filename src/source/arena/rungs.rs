//! What each rung of the ladder means for the arena: the terms of one [`Attempt`].

use std::time::{Duration, Instant};

use super::Arena;
use super::attempt::Attempt;
use super::pace::TimeSlice;
use super::scan::LARGEST;
use super::terms::Terms;
use crate::backing::{Backing, Result};
use crate::cache::Page;
use crate::heap::{Cut, Zone};
use crate::source::{Borrow, Effort, Miss, Outcome, PageSource, Rung};
use crate::stats::{Count, Place};
use crate::stream::DroppedPage;

/// About as long as the driver takes to map a few hundred MiB.
const POLL_TIME: Duration = Duration::from_millis(1);

impl<B: Backing> Arena<B> {
    pub(super) fn attempt_rung(&mut self, rung: Rung, miss: &Miss<'_, B>) -> Result<Outcome> {
        let (env, len, zone) = (miss.env, miss.page_size, Zone::of(miss.page_size));
        let mut map = self.map.lock();
        map.admit(&env.streams.common.cache);
        map.admit(&miss.stream.cache);
        drop(map);
        let (borrow, terms) = match rung {
            Rung::GrowApart => {
                let most = miss.room_apart().min(env.headroom()?);
                (Borrow::Never, Terms { most, moves: 0, ..self.budget_terms(miss, most)? })
            }
            Rung::Reuse => {
                (self.lacks_addresses, self.host_is_full) = (false, false);
                let cut = self.take_one_block(miss)?;
                return Ok(cut.map_or(Outcome::NotServed, |cut| self.make_page(miss, cut, len)));
            }
            Rung::Grow => {
                let terms = self.prepare_to_grow(miss)?;
                // Among many holes, a scan costs more than a wait that is likely to serve.
                if terms.most < len
                    && self.spans.len() >= LARGEST
                    && (self.has_busy_fit || env.pending.bytes() >= len)
                {
                    return Ok(Outcome::NeedsMore(len));
                }
                (Borrow::IfPassed, terms)
            }
            Rung::Wait(bytes) | Rung::Poll(bytes) if !env.streams.has_several() => {
                return Ok(Outcome::NeedsMore(bytes));
            }
            Rung::Wait(bytes) => {
                let headroom = env.headroom()?;
                let terms = self.budget_terms(miss, headroom)?;
                adopt_pending(miss, len.min(*terms.chunk_sizes.end()))?;
                // A wait is worth it only if fewer new chunks are needed than without it.
                (Borrow::AfterWait, Terms { most: (bytes - 1).min(headroom), ..terms })
            }
            Rung::Poll(bytes) => return poll_others(miss).map(|()| Outcome::NeedsMore(bytes)),
            Rung::GrowPastBudget(_) => {
                let most = env.headroom()?;
                (Borrow::IfPassed, Terms { most, ..self.budget_terms(miss, most)? })
            }
            Rung::Squeeze => {
                self.device_room = None;
                return adopt_pending(miss, 0).and_then(|()| self.smallest_page(miss, zone));
            }
            Rung::LastResort => return self.last_resort(miss, zone),
            Rung::Spill => return self.spill(miss),
        };
        let wanted = terms.trades.then_some(*terms.chunk_sizes.start());
        let outcome = Attempt { arena: self, miss, zone, len, borrow, terms }.run()?;
        if let (Outcome::Served(_), Some(size)) = (&outcome, wanted) {
            self.trade(env, size, miss.raises_peak());
        }
        Ok(outcome)
    }

    /// Frees the pages and addresses that a plan could use, and gives its terms.
    fn prepare_to_grow(&mut self, miss: &Miss<'_, B>) -> Result<Terms> {
        let (env, slice) = (miss.env, TimeSlice::start(miss.env.driver));
        if self.pace.is_busy() {
            // What was traded must go before its successors come.
            self.release_unplaced(env, slice)?;
        } else {
            self.unmap_passed(env.driver, slice)?;
        }
        let terms = self.budget_terms(miss, env.headroom()?)?;
        // Idle pages keep their streams active, which crowds others out of the sample.
        if terms.empties_buckets || env.streams.aggregator.active.is_crowded() {
            self.empty_buckets(env, miss.streams(), usize::MAX, None);
        }
        Ok(terms)
    }

    /// Makes a page of a block. It is counted before its new chunks and in the same step, or they
    /// would count as cached for a moment, and raise that peak.
    pub(super) fn make_page(&mut self, miss: &Miss<'_, B>, cut: Cut, len: usize) -> Outcome {
        let &Miss { env, stream, request, .. } = miss;
        let served = if self.chunks.has_mapped() { Count::Misses } else { Count::Hits };
        // The block's last drop must be counted first, and may be that of a racing thread.
        env.streams.recent_totals(|totals| {
            let mut cache = stream.cache.lock();
            let page = cache.begin_in(cut, len, request, served);
            totals.absorb(&mut cache.counters);
            self.chunks.report(totals, Some(request.bucket));
            Outcome::Served(page)
        })
    }

    /// An attempt on [frugal terms](Self::frugal_terms), which also waits for other streams.
    #[cold]
    fn smallest_page(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Outcome> {
        self.empty_buckets(miss.env, miss.env.streams.active(), usize::MAX, None);
        let terms = self.frugal_terms(miss, zone)?;
        let (len, borrow) = (miss.request.size, Borrow::AfterWait);
        Attempt { arena: self, miss, zone, len, borrow, terms }.run()
    }

    #[cold]
    fn last_resort(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Outcome> {
        if let served @ Outcome::Served(_) = self.smallest_page(miss, zone)? {
            return Ok(served);
        }
        // Chunks that fit no gap, or may not move, can still be traded for new ones. Failing that,
        // another zone may have a hole that fits.
        self.release_idle(miss.env, usize::MAX, Effort::Thorough)?;
        let others = Zone::ALL.into_iter().filter(|other| ![zone, Zone::Spill].contains(other));
        for zone in [zone].into_iter().chain(others) {
            if let served @ Outcome::Served(_) = self.smallest_page(miss, zone)? {
                return Ok(served);
            }
        }
        Ok(Outcome::NotServed)
    }
}

/// Gives the other streams a moment to finish. Even an idle one looks busy at first, as a new fence
/// takes some microseconds to pass.
fn poll_others<B: Backing>(&Miss { env, stream, .. }: &Miss<'_, B>) -> Result<()> {
    // Only work that holds memory back: a fence on any other would be for nothing.
    let mut work = env.pending.users();
    for other in env.streams.sample().iter().filter(|other| other.serial() != stream.serial()) {
        work.add(&other.users, other.cache.lock().idle_blocks().latest);
    }
    let start = Instant::now();
    loop {
        work.poll(env.driver)?;
        if work.are_before(&stream.timeline) || start.elapsed() > POLL_TIME {
            return env.pending.poll(env.driver);
        }
    }
}

/// Makes the stream wait, on the device, for the work on the pending pages, and frees them into its
/// heap. It does nothing if they come to fewer than `least` bytes.
fn adopt_pending<B: Backing>(miss: &Miss<'_, B>, least: usize) -> Result<()> {
    let &Miss { env, stream, .. } = miss;
    // The CPU may touch host-visible memory at once, and a wait on the device would not stop it.
    if env.pending.bytes() < least || env.driver.properties.host_visible {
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
