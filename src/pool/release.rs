//! Giving memory back on demand: for a trim, a lowered limit, `max_cached`, or a closed pool.

use std::time::Duration;

use super::{Core, SourceLock};
use crate::backing::{Backing, Result, log_failure};
use crate::policy::tuning::{HOLES_AT_ONCE, INSTALMENTS};
use crate::source::Effort;
use crate::sync::Ordering;
use crate::timeline::{Marks, Waited};

const FENCE_PATIENCE: Duration = Duration::from_millis(10);

/// Follows a drop of `bytes` that did not take the fast path. It releases memory if the pool is
/// closed, or above `max_cached`.
///
/// The page is back by now, so a pool that is closing either finds it or is seen here to be closed.
pub(super) fn after_drop<B: Backing>(core: &Core<B>, bytes: usize) {
    let closed = core.closed.load(Ordering::Relaxed);
    if !closed && core.max_cached.is_none_or(|cap| core.streams.usage().cached.now <= cap) {
        return;
    }
    // An open pool looks at its cap again at a later drop or in upkeep, so it need not wait.
    let lock = if closed { Some(SourceLock::new(core)) } else { SourceLock::try_new(core) };
    let Some(mut lock) = lock else { return };
    lock.state.until_search = lock.state.until_search.saturating_sub(bytes);
    if lock.state.until_search > 0 {
        return;
    }
    log_failure(if closed { lock.trim_to(0, Effort::Quick) } else { lock.enforce_cap() });
    // An arena with many small free blocks can stay over its cap with no chunk to release, and would
    // look through them all at every drop.
    if lock.state.source.search_cost() >= HOLES_AT_ONCE {
        lock.state.until_search = core.config.chunk_size;
    }
}

impl<B: Backing> SourceLock<'_, B> {
    /// Releases memory until at most `target` bytes are reserved, or all that is left is in use.
    pub fn trim_to(&mut self, target: usize, effort: Effort) -> Result<()> {
        self.env.poll_pending()?;
        self.trim_idle_to(target, effort)?;
        if self.is_above(target) {
            self.core.wait_for_pending()?;
            self.trim_idle_to(target, effort)?;
        }
        self.state.source.release_spilled(self.env, effort)?;
        self.state.source.finish_trim(self.env)?;
        self.forget_unused_streams();
        self.core.prune_registered();
        Ok(())
    }

    /// Spilled and paused memory is not reserved, and what is idle of it goes whatever the target.
    fn is_above(&self, target: usize) -> bool {
        let elsewhere = self.env.streams.aggregator.with(|totals| totals.bytes_elsewhere());
        self.env.streams.reserved() > target || elsewhere > 0
    }

    /// A thorough trim that goes on to the idle registered pages, if the rest is not enough.
    pub fn trim_all_to(&mut self, target: usize) -> Result<()> {
        self.trim_to(target, Effort::Thorough)?;
        if self.is_above(target) && self.core.release_registered() {
            self.trim_to(target, Effort::Thorough)?;
        }
        Ok(())
    }

    /// Releases what it can without waiting for the device's work.
    pub fn trim_finished_to(&mut self, target: usize) -> Result<()> {
        if self.env.streams.reserved() <= target {
            return Ok(());
        }
        // On an older driver only a wait for the context shows that undeclared use has ended.
        if self.env.streams.needs_device_waits() {
            return self.trim_to(target, Effort::Quick);
        }
        // Even an idle device takes a moment to pass a fence.
        self.wait_for_drops(FENCE_PATIENCE)?;
        self.trim_idle_to(target, Effort::Background)?;
        self.state.source.release_spilled(self.env, Effort::Background)
    }

    /// Waits for the work on what has been dropped so far, for as long as it makes progress.
    pub(super) fn wait_for_drops(&mut self, patience: Duration) -> Result<Waited> {
        let env = self.env;
        env.take_batches();
        let mut work = env.pending.marks();
        work.merge(&env.streams.sampled_work());
        // Only a new fence can show that work has ended.
        work.fence(env.driver)?;
        let waited = work.wait_within(env.driver, patience, &mut Marks::default())?;
        env.poll_pending().map(|()| waited)
    }

    pub(super) fn trim_idle_to(&mut self, target: usize, effort: Effort) -> Result<()> {
        // Small pages give nothing back until their whole granule is free, so one round may fall
        // short. Rounds that double bound the work, even while other threads keep dropping pages.
        for round in 0..usize::BITS {
            let usage = self.env.streams.usage();
            let excess = usage.reserved.now.saturating_sub(target);
            let bytes = excess.saturating_mul(1 << round);
            self.state.source.release_idle(self.env, bytes, effort)?;
            if excess == 0 || bytes >= usage.cached.now {
                break;
            }
        }
        Ok(())
    }

    /// Brings reserved bytes down to the limit, as far as live buffers allow.
    pub fn enforce_limit(&mut self) -> Result<()> {
        let env = self.env;
        let exceeded = env.ceiling.limit().filter(|limit| env.streams.reserved() > *limit);
        let trimmed = exceeded.map_or(Ok(()), |limit| self.trim_all_to(limit));
        env.ceiling.note_shrunk_to(env.streams.reserved(), env.driver);
        trimmed
    }

    /// Brings cached bytes under `max_cached`.
    pub fn enforce_cap(&mut self) -> Result<()> {
        let Some(cap) = self.core.max_cached else { return Ok(()) };
        let excess = || self.env.streams.usage().cached.now.saturating_sub(cap);
        if excess() > 0 {
            self.state.source.release_spilled(self.env, Effort::Background)?;
        }
        match excess() {
            0 => Ok(()),
            // A little more than it must, so that frees come in batches.
            excess => self.state.source.release_idle(
                self.env,
                excess + cap / INSTALMENTS,
                Effort::Background,
            ),
        }
    }
}
