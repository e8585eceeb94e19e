//! The pool's part in spilling: it counts and warns, and has idle host memory given back promptly.
//!
//! Hits make no driver call, so they are kept off the fast path for as long as anything is spilled.

use std::io::Write;

use tracing::subscriber::NoSubscriber;

use super::{Core, SourceLock};
use crate::backing::{Backing, log_failure};
use crate::size::rounded;
use crate::source::Effort;
use crate::sync::Ordering;

impl<B: Backing> SourceLock<'_, B> {
    /// Follows each try to spill a request of `bytes`. One that fails may leave host chunks too.
    pub fn note_spill(&mut self, bytes: usize, is_served: bool) {
        let spills = self.env.streams.aggregator.with(|totals| {
            totals.spills += u64::from(is_served);
            totals.spills
        });
        if is_served && spills == 1 {
            warn(bytes);
        }
        if !self.core.has_spilled.swap(true, Ordering::Relaxed) {
            self.env.driver.slow_path_reasons.add(1);
        }
    }
}

/// A program that suddenly runs many times slower must be told why, even if it keeps no log.
fn warn(bytes: usize) {
    let text = format!(
        "no room for {} on the device, so host memory stands in, as `spill` allows; work on it is \
         many times slower",
        rounded(bytes)
    );
    if tracing::dispatcher::get_default(|log| log.is::<NoSubscriber>()) {
        _ = writeln!(std::io::stderr(), "pagepool: warning: {text}");
    }
    tracing::warn!("{text}");
}

/// Precedes each request on the slow path. Host memory is slow to get, so what is idle is kept for
/// as long as the spike lasts: while the live bytes are more than the pool has on the device.
pub(super) fn release_after_spike<B: Backing>(core: &Core<B>, request: usize) {
    if core.has_spilled.load(Ordering::Relaxed)
        && let Some(mut lock) = SourceLock::try_new(core)
    {
        let usage = core.streams.recent_totals(|totals| totals.usage());
        if usage.live.now.saturating_add(request) <= usage.reserved.now {
            log_failure(lock.state.source.release_spilled(lock.env, Effort::Background));
        }
        let is_over = core.streams.aggregator.with(|totals| totals.spilled.level().now == 0);
        if is_over && core.has_spilled.swap(false, Ordering::Relaxed) {
            core.driver.slow_path_reasons.subtract(1);
        }
    }
}
