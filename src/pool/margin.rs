//! The margin: device memory that is left free for what the driver allocates unseen.
//!
//! Live buffers may take it, so that it costs no job its fit. The pool then owes it back, and
//! while it does, drops take the slow path and release what they make idle.
//!
//! Giving it back may take the share `MARGIN_TIME` of the time, on an account apart from the
//! budget's.

use std::time::Instant;

use super::{Core, SourceLock};
use crate::backing::{Backing, Result, log_failure};
use crate::policy::tuning::{INSTALMENTS, MARGIN_TIME};
use crate::policy::{Governor, Spent};
use crate::sync::{AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct Margin {
    /// The bytes to give back. It changes only under the source lock.
    owed: AtomicU64,
    /// The bytes that have been dropped since a drop last gave any back.
    dropped: AtomicU64,
}

impl Margin {
    fn owed(&self) -> usize {
        self.owed.load(Ordering::Relaxed) as usize
    }
}

/// Follows a drop of `bytes` that did not take the fast path.
pub(super) fn after_drop<B: Backing>(core: &Core<B>, bytes: usize) {
    let (margin, owed) = (&core.margin, core.margin.owed());
    if owed > 0
        && margin.dropped.fetch_add(bytes as u64, Ordering::Relaxed) as usize + bytes
            >= (owed / INSTALMENTS).max(core.driver.properties.granule)
        && let Some(mut lock) = SourceLock::try_new(core)
    {
        margin.dropped.store(0, Ordering::Relaxed);
        log_failure(lock.repay_margin());
    }
}

impl<B: Backing> SourceLock<'_, B> {
    /// Follows a miss, before which the pool had `reserved` bytes.
    pub fn note_growth_from(&mut self, reserved: usize) {
        if self.has_margin() && self.env.streams.reserved() > reserved {
            log_failure(self.lacking().map(|bytes| self.owe(bytes)));
        }
    }

    /// Follows a request that has run out. The program may now drop much, and then do anything.
    pub fn restore_margin_after_refusal(&mut self) {
        if self.has_margin() {
            self.state.margin_time = Governor::new(MARGIN_TIME);
            let noted = self.lacking().map(|bytes| self.owe(bytes));
            log_failure(noted.and_then(|()| self.repay_margin()));
        }
    }

    /// Releases idle memory towards what is owed, if there is time for that. A job that needs the
    /// margin in each step would otherwise give it back in each step.
    pub fn repay_margin(&mut self) -> Result<()> {
        let (driver, owed) = (self.env.driver, self.core.margin.owed());
        if owed == 0 || self.state.margin_time.at(driver.now()).is_in_debt() {
            return Ok(());
        }
        let (start, before) = (Instant::now(), self.env.streams.reserved());
        let trimmed = self.trim_finished_to(before.saturating_sub(owed));
        self.state.margin_time =
            self.state.margin_time.at(driver.now()).after(Spent::Moving(start.elapsed()));
        // What another library takes meanwhile is not the pool's to make up for.
        let left = owed.saturating_sub(before.saturating_sub(self.env.streams.reserved()));
        self.owe(left.min(self.lacking()?));
        trimmed
    }

    /// Not where a release has to wait for the whole device, as a drop must never do.
    fn has_margin(&self) -> bool {
        self.env.driver.properties.margin > 0 && !self.env.streams.needs_device_waits()
    }

    /// What the margin lacks, as far as the pool has any.
    fn lacking(&self) -> Result<usize> {
        let driver = self.env.driver;
        let lacking = driver.properties.margin.saturating_sub(driver.free_bytes()?);
        Ok(lacking.min(self.env.streams.reserved()))
    }

    fn owe(&mut self, bytes: usize) {
        let reasons = &self.env.driver.slow_path_reasons;
        match (self.core.margin.owed.swap(bytes as u64, Ordering::Relaxed), bytes) {
            (0, 1..) => reasons.add(1),
            (1.., 0) => reasons.subtract(1),
            _ => {}
        }
    }
}
