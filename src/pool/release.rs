//! Giving memory back on demand: for the budget, a trim, the cap on cached bytes, or a closing
//! pool.

use std::cmp::Reverse;

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::slow::Slow;
use crate::arena::{Search, Workshop};
use crate::backing::{Backing, BackingError, log_failure};
use crate::size::MIB;
use crate::sync::Ordering;

/// A pause in the searches that drops start. An arena with many holes can stay over its cap with
/// nothing to release, and would otherwise look through them all at every drop.
#[derive(Default)]
pub(super) struct Rest {
    drops: usize,
    /// It ends early once this much has been dropped.
    bytes: usize,
}

impl<B: Backing> Slow<'_, B> {
    /// Gives pages taken out of a lane's buckets back to their source, as far as that needs no
    /// driver call.
    pub fn give_up(&mut self, lane: &Lane<B>, pages: Vec<Page>) {
        if self.arena.is_some() {
            let mut totals = self.ledger.open();
            let mut cache = lane.cache.lock();
            pages.into_iter().for_each(|page| self.uncarve(&mut cache, page, Place::Idle));
            return totals.absorb(&mut cache.books);
        }
        let mut totals = self.shared.ledger.open();
        pages.iter().for_each(|page| totals.books.shift(page, Place::Idle, Place::Pending));
        self.state.direct.condemn(pages, &lane.timeline);
    }

    /// Gives up idle pages of `bytes` in all, or as many as there are, but for those that could
    /// serve `sparing`.
    pub fn give_up_idle(&mut self, mut bytes: usize, sparing: Option<Request>) {
        let lanes = self.lane_list();
        let mut shelves = Vec::new();
        for lane in lanes.iter().filter(|lane| lane.cache.lock().has_pages()) {
            for (index, bucket) in (0..).zip(&lane.cache.lock().buckets) {
                let serves = |size| sparing.is_some_and(|r| r.bucket == index && size >= r.size);
                let stock = bucket.stock().filter(|stock| !serves(stock.size));
                shelves.extend(stock.map(|stock| (lane, index, stock)));
            }
        }
        // Packed pages seldom free a block, so they go last. Of the rest the most suspect are least
        // likely to be missed, and large ones make room in the fewest calls.
        let packed = self.driver.properties.granule / 2;
        shelves
            .sort_by_key(|(.., stock)| Reverse((stock.size > packed, stock.suspicion, stock.size)));
        for (lane, bucket, stock) in shelves {
            if bytes == 0 {
                break;
            }
            let most = bytes.div_ceil(stock.size);
            let pages: Vec<_> = lane.cache.lock().bucket(bucket).drain_stock(stock, most).collect();
            bytes = bytes.saturating_sub(pages.len() * stock.size);
            self.give_up(lane, pages);
        }
    }

    /// Gives `bytes` of idle memory back to the driver, or as much as there is, and waits for the
    /// work on it.
    pub fn release_idle(
        &mut self,
        bytes: usize,
        sparing: Option<Request>,
        search: Search,
    ) -> Result<(), BackingError> {
        if self.arena.is_none() {
            self.give_up_idle(bytes, sparing);
            return self.free_condemned();
        }
        if bytes == 0 {
            return Ok(());
        }
        // Any small page may be what keeps a chunk from being idle.
        self.give_up_idle(usize::MAX, None);
        self.with_arena(|work| {
            work.lift_idle(bytes.saturating_sub(work.shop.tally().loose), search);
            work.release_all()
        })
    }

    /// Releases memory until at most `target` bytes are reserved, or all that is left is in use.
    pub fn trim_to(&mut self, target: usize, search: Search) -> Result<(), BackingError> {
        self.settle()?;
        self.trim_idle_to(target, search)?;
        if self.reserved() > target {
            self.wait_for_pending()?;
            self.trim_idle_to(target, search)?;
        }
        self.release_queued_frees(true)?;
        self.forget_unused_streams();
        Ok(())
    }

    fn trim_idle_to(&mut self, target: usize, search: Search) -> Result<(), BackingError> {
        // Small pages give nothing back until their whole block is free, so one round may fall
        // short. Rounds that double bound the work, even while other threads keep dropping pages.
        for round in 0..usize::BITS {
            let excess = self.reserved().saturating_sub(target);
            let cached = self.cached();
            let bytes = excess.saturating_mul(1 << round);
            self.release_idle(bytes, None, search)?;
            if excess == 0 || bytes >= cached {
                break;
            }
        }
        Ok(())
    }

    /// Brings cached bytes under `max_cached`.
    pub fn enforce_cap(&mut self) -> Result<(), BackingError> {
        let Some(cap) = self.policy.max_cached else { return Ok(()) };
        let cached = self.cached();
        if cached <= cap {
            return Ok(());
        }
        // A little more than it must, so that frees come in batches.
        let bytes = cached - cap + cap / 8;
        if self.arena.is_none() {
            self.give_up_idle(bytes, None);
            return self.free_condemned_in_time();
        }
        self.give_up_idle(usize::MAX, None);
        self.with_arena(|work| {
            work.lift_idle(bytes, Search::Quick);
            work.release_passed()
        })
    }
}

impl<B: Backing> Shared<B> {
    fn cached(&self) -> usize {
        self.totals().books.total.cached.level().now
    }

    #[cold]
    pub fn after_drop(&self, bytes: usize) {
        let closed = self.closed.load(Ordering::Relaxed);
        if !closed && self.policy.max_cached.is_none_or(|cap| self.cached() <= cap) {
            return;
        }
        // An open pool looks at its cap again at a later drop or tick, so it need not wait.
        let Some(mut slow) = (if closed { Some(self.slow()) } else { self.try_slow() }) else {
            return;
        };
        let rest = &mut slow.state.rest;
        if rest.drops > 0 && bytes < rest.bytes {
            *rest = Rest { drops: rest.drops - 1, bytes: rest.bytes - bytes };
            return;
        }
        log_failure(if closed { slow.trim_to(0, Search::Quick) } else { slow.enforce_cap() });
        let searched = slow.state.workshop.as_ref().map_or(0, Workshop::surveyed);
        slow.state.rest = Rest { drops: searched / 32, bytes: 128 * MIB };
    }

    /// Releases all that is not in use, now and at each later drop.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        log_failure(self.slow().trim_to(0, Search::Quick));
    }
}
