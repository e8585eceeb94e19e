//! The pool's part in spilling: it counts and warns, and has idle host memory given back promptly.
//!
//! Hits make no driver call, so they are kept off the fast path for as long as anything is spilled
//! outside the regions.

use std::io::Write;
use std::sync::Once;

use tracing::subscriber::NoSubscriber;

use super::{Core, SourceLock};
use crate::backing::{Backing, log_failure};
use crate::policy::tuning::UPKEEP_EVERY;
use crate::size::rounded;
use crate::source::Effort;
use crate::sync::{AtomicBool, AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct Spike {
    /// Whether the pool may hold spilled memory. It changes only under the source lock.
    is_on: AtomicBool,
    since_spill: AtomicU64,
}

impl<B: Backing> SourceLock<'_, B> {
    /// Follows each try to spill a request of `bytes`. One that fails may leave host chunks too.
    pub fn note_spill(&mut self, bytes: usize, is_served: bool) {
        let (spills, held) = self.env.streams.aggregator.with(|totals| {
            totals.spills += u64::from(is_served);
            (totals.spills, totals.usage().reserved.now + totals.spilled_bytes())
        });
        self.state.demand.note_spill(held);
        if is_served && spills == 1 {
            warn(bytes);
        }
        self.core.spike.since_spill.store(0, Ordering::Relaxed);
        if !self.core.spike.is_on.swap(true, Ordering::Relaxed) {
            self.env.driver.slow_path_reasons.add(1);
        }
    }
}

/// A program that suddenly runs many times slower must be told why, even if it keeps no log. Once is
/// enough there, however many pools it has.
fn warn(bytes: usize) {
    static PRINTED: Once = Once::new();
    let text = format!(
        "no room for {} on the device, so host memory stands in, as `spill` allows; work on it is \
         many times slower",
        rounded(bytes)
    );
    if tracing::dispatcher::get_default(|log| log.is::<NoSubscriber>()) {
        PRINTED.call_once(|| _ = writeln!(std::io::stderr(), "pagepool: warning: {text}"));
    }
    tracing::warn!("{text}");
}

/// Precedes each request on the slow path. Host memory is slow to get, so what is idle is kept for
/// as long as the spike lasts: while the live bytes are more than the pool has on the device.
pub(super) fn release_after_spike<B: Backing>(core: &Core<B>, request: usize) {
    let Spike { is_on, since_spill } = &core.spike;
    if is_on.load(Ordering::Relaxed)
        && let count = since_spill.fetch_add(1, Ordering::Relaxed) + 1
        && (count.is_power_of_two() || count.is_multiple_of(UPKEEP_EVERY))
        && let Some(mut lock) = SourceLock::try_new(core)
    {
        let (live, held) = core.streams.recent_totals(|it| (it.usage().live.now, it.held_bytes()));
        if live.saturating_add(request) <= held || count >= UPKEEP_EVERY {
            log_failure(lock.state.source.release_spilled(lock.env, Effort::Background));
        }
        let is_over = core
            .streams
            .aggregator
            .with(|it| it.spilled_bytes() == it.footprints.spilled_in_regions());
        if is_over && is_on.swap(false, Ordering::Relaxed) {
            core.driver.slow_path_reasons.subtract(1);
        }
    }
}
