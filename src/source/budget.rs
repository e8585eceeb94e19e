//! The waste budget: how much the pool likes to reserve. Unlike the ceiling, it may be passed.

use crate::config::{Config, CrossStream, WasteBudget};

/// The waste that `auto` allows under contention. Threads that are out of step peak at different
/// times, so memory of their own adds up to far more than their common peak.
const CONTENDED_WASTE: f64 = 1.0;

pub(crate) struct Budget {
    /// Shares of the recent peak of live bytes; infinite for no budget.
    max_waste: f64,
    max_contended_waste: f64,
    /// Whether the user has left `max_waste` to the pool.
    pub is_auto: bool,
    /// The budget's floor: the bytes that a direct pool may keep idle, or an arena may reserve.
    pub idle_allowance: usize,
    /// What to do when the budget is spent.
    pub cross_stream: CrossStream,
}

impl Budget {
    /// `auto` is the source's own choice of `max_waste`, as a share.
    pub fn new(config: &Config, capacity: usize, auto: f64) -> Self {
        let share = match config.max_waste {
            WasteBudget::Auto => None,
            WasteBudget::Unlimited => Some(f64::INFINITY),
            WasteBudget::Percent(percent) => Some(percent / 100.0),
        };
        Self {
            max_waste: share.unwrap_or(auto),
            max_contended_waste: share.unwrap_or(CONTENDED_WASTE),
            is_auto: share.is_none(),
            idle_allowance: config.idle_allowance.of(capacity),
            cross_stream: config.cross_stream,
        }
    }

    /// The bytes that the pool may reserve, for a `peak` of live bytes above zero.
    pub fn for_peak(&self, peak: usize) -> usize {
        (peak as f64 * (1.0 + self.max_waste)) as usize
    }

    /// The same while threads queue for the source lock.
    pub fn under_contention(&self, peak: usize) -> usize {
        (peak as f64 * (1.0 + self.max_contended_waste)) as usize
    }

    pub fn may_wait(&self) -> bool {
        self.cross_stream == CrossStream::Wait
    }
}
