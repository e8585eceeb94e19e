//! Trading idle chunks of the wrong size: they go back to the driver, and growth replaces them.
//!
//! Chunks that are too large could strand more than the device has room for. Chunks that are too
//! small, as those from a program's first steps may be, take many calls to move. Without trades the
//! governor could answer that only by growing the pool.
//!
//! With `move_chunks=false` nothing is traded.

use std::ops::Range;
use std::time::Duration;

use super::Arena;
use super::plan;
use super::shrink::Scope;
use super::terms::Terms;
use super::time_slice::TimeSlice;
use crate::backing::{Backing, Result, log_failure};
use crate::heap::{Block, Zone, ZoneKind};
use crate::policy::Spent;
use crate::source::{Env, PageSource};

/// What the governor is told that a trade's time was spent on.
pub(super) type Charge = fn(Duration) -> Spent;

impl<B: Backing> Arena<B> {
    /// Trades all the idle chunks of `zones` that are larger than `size`, for the sake of fit.
    pub(super) fn trade_large(&mut self, env: Env<'_, B>, zones: &[Zone], size: usize) {
        self.trade(env, Spent::Moving, Scope::LargeBlocks(zones, size), |chunk| chunk.len() > size);
    }

    /// The same for those of one free block. It says whether there were any.
    pub(super) fn trade_large_in(&mut self, env: Env<'_, B>, block: &Block, size: usize) -> bool {
        let scope = Scope::LargeBlocks(&[block.zone], size);
        let Range { start, end } = block.range();
        self.trade(env, Spent::Moving, scope, |chunk| {
            chunk.len() > size && start <= chunk.start && chunk.end <= end
        })
    }

    /// Trades idle chunks that are not worth moving, for the sake of time. They stay reserved until
    /// their work has passed, so no more than the allowance is leaving at a time.
    pub(super) fn trade_small(&mut self, env: Env<'_, B>, terms: &Terms) {
        let (least, unit) = (terms.sizes.worth_moving, self.range.unit);
        if least <= unit || terms.zone.kind() != ZoneKind::Large || !terms.may_move {
            return;
        }
        let mut left = terms.allowance.saturating_sub(self.leaving_bytes());
        let scope = Scope::LargeBlocks(&[terms.zone], unit);
        self.trade(env, Spent::Enlarging, scope, |chunk| {
            let goes = chunk.len() < least && left > 0;
            left = left.saturating_sub(if goes { chunk.len() } else { 0 });
            goes
        });
    }

    fn trade(
        &mut self,
        env: Env<'_, B>,
        charge: Charge,
        scope: Scope<'_>,
        goes: impl FnMut(&Range<usize>) -> bool,
    ) -> bool {
        let mut has_found = false;
        self.unplace(env, scope, |chunks, spans, _| {
            let idle = plan::free_runs(spans).flat_map(|run| chunks.within(run));
            let chosen: Vec<_> = idle.map(|(addresses, _)| addresses).filter(goes).collect();
            has_found = !chosen.is_empty();
            chosen
        });
        if has_found {
            self.trading = Some(charge);
            self.chunks.ledger.report_to(env.streams, None);
            log_failure(self.chunks.stale_users().fence(env.driver));
        }
        has_found
    }

    /// The second half of earlier moves and trades, as far as their work has passed: the old
    /// addresses become gaps, and traded chunks are released before their successors are made.
    pub(super) fn finish_moves(&mut self, env: Env<'_, B>) -> Result<()> {
        if self.trading.is_none() && !self.chunks.has_stale() {
            return Ok(());
        }
        let start = env.driver.backing.clock();
        let charge = self.trading.unwrap_or(Spent::Moving);
        if self.trading.is_some() {
            self.release_unplaced(env, TimeSlice::ENDLESS)?;
            self.trading.take_if(|_| self.chunks.leaving_device().next().is_none());
        } else {
            self.unmap_passed(env.driver, TimeSlice::start(env.driver))?;
        }
        if let Some((start, end)) = start.zip(env.driver.backing.clock()) {
            env.budget.note(env.driver, charge(end.saturating_sub(start)));
        }
        Ok(())
    }
}
