//! What each rung of the ladder means for the arena: the terms of one [`Attempt`].

use std::time::{Duration, Instant};

use super::Arena;
use super::attempt::Attempt;
use super::policy::Growth;
use super::scan::LARGEST;
use crate::backing::{Backing, Result};
use crate::cache::Page;
use crate::heap::Cut;
use crate::source::{Borrow, Effort, Miss, Outcome, PageSource, Rung};
use crate::stats::{Count, Place};
use crate::stream::DroppedPage;

/// About as long as the driver takes to map a few hundred MiB.
const POLL_TIME: Duration = Duration::from_millis(1);
/// The bytes of stale mappings, for each byte of the peak, from which moves may have to stop.
const MAX_STALE: usize = 4;

impl<B: Backing> Arena<B> {
    pub(super) fn attempt_rung(&mut self, rung: Rung, miss: &Miss<'_, B>) -> Result<Outcome> {
        let (env, len) = (miss.env, miss.page_size);
        let mut map = self.map.lock();
        map.admit(&env.streams.common.cache);
        map.admit(&miss.stream.cache);
        drop(map);
        let (borrow, growth) = match rung {
            Rung::GrowApart => {
                let growth = self.policy.growth(miss.peak(), miss.room_apart());
                let most = growth.most.min(env.headroom()?);
                (Borrow::Never, Growth { most, may_move: false, ..growth })
            }
            Rung::Reuse => {
                let cut = self.take_one_block(miss)?;
                return Ok(cut.map_or(Outcome::NotServed, |cut| self.make_page(miss, cut, len)));
            }
            Rung::Grow => {
                // Idle small pages may be all that keeps two free blocks apart.
                self.empty_buckets(env, miss.streams(), usize::MAX, None);
                self.unmap_passed(env.driver)?;
                let growth = self.within_budget(miss, env.headroom()?);
                // Among many holes, a scan costs more than a wait that is likely to serve.
                if growth.most < len
                    && self.spans.len() >= LARGEST
                    && (self.has_busy_fit || env.pending.bytes() >= len)
                {
                    return Ok(Outcome::NeedsMore(len));
                }
                (Borrow::IfPassed, growth)
            }
            Rung::Wait(bytes) | Rung::Poll(bytes) if !env.streams.has_several() => {
                return Ok(Outcome::NeedsMore(bytes));
            }
            Rung::Wait(bytes) => {
                let headroom = env.headroom()?;
                let growth = self.within_budget(miss, headroom);
                adopt_pending(miss, growth.chunk_size.min(len))?;
                // A wait is worth it only if fewer new chunks are needed than without it.
                (Borrow::AfterWait, Growth { most: (bytes - 1).min(headroom), ..growth })
            }
            Rung::Poll(bytes) => return poll_others(miss).map(|()| Outcome::NeedsMore(bytes)),
            Rung::GrowPastBudget(_) => {
                let most = env.headroom()?;
                (Borrow::IfPassed, Growth { most, ..self.within_budget(miss, most) })
            }
            Rung::Squeeze => return adopt_pending(miss, 0).and_then(|()| self.smallest_page(miss)),
            Rung::LastResort => {
                if let Outcome::Served(page) = self.smallest_page(miss)? {
                    return Ok(Outcome::Served(page));
                }
                // Chunks that fit no gap, or may not move, can still be traded for new ones.
                self.release_idle(env, usize::MAX, Effort::Thorough)?;
                return self.smallest_page(miss);
            }
        };
        Attempt { arena: self, miss, len, borrow, growth }.run()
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

    /// New chunks while the waste budget lasts, and moves after that.
    fn within_budget(&self, miss: &Miss<'_, B>, headroom: usize) -> Growth {
        let (budget, reserved) = (miss.env.budget, miss.env.streams.reserved());
        let allowed = budget.for_peak(miss.peak()).max(budget.idle_allowance);
        let growth =
            self.policy.growth(miss.peak(), allowed.saturating_sub(reserved).min(headroom));
        // With undeclared use, one kernel that never ends keeps all stale mappings for good. More
        // moves would use up the addresses, and then have to wait for it.
        let is_stuck = miss.env.streams.context_for_all().is_some()
            && self.chunks.stale_bytes() > miss.peak().saturating_mul(MAX_STALE);
        Growth { may_move: growth.may_move && !is_stuck, ..growth }
    }

    /// An attempt that takes as little new memory as can be: it waits for other streams, moves
    /// every idle chunk that helps, and makes chunks no larger than what is lacking.
    #[cold]
    fn smallest_page(&mut self, miss: &Miss<'_, B>) -> Result<Outcome> {
        self.empty_buckets(miss.env, miss.env.streams.active(), usize::MAX, None);
        let most = miss.env.headroom()?;
        let growth = Growth { most, exact: true, ..self.policy.growth(miss.peak(), 0) };
        Attempt { arena: self, miss, len: miss.request.size, borrow: Borrow::AfterWait, growth }
            .run()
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
