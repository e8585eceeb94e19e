//! Sweeps, which age idle memory out, and the clocks that start them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::books::Place;
use super::bucket::Bucket;
use super::lane::{Cache, Lane};
use super::shared::Shared;
use super::slow::Slow;
use crate::backing::{Backing, BackingError, log_failure};
use crate::error::{Error, Result};
use crate::sync::Arc;
use crate::timeline::Epoch;

/// The most allocations that a lane makes between two looks at the shared clock.
const TICK: u64 = 1024;

impl<B: Backing> Shared<B> {
    /// Reports a lane's allocations, and does the upkeep that is due.
    #[cold]
    pub fn tick(&self, lane: &Lane<B>) -> Result<()> {
        let period = self.policy.sweep_period;
        // Neither lock is waited for: whoever has one, or the next tick, sees to what is due.
        let mut elapsed = self.ledger.report(lane);
        if let Some(count) = elapsed
            && let Some(mut slow) = self.try_slow()
        {
            // Another thread may have swept since.
            let is_due = count >= period && self.ledger.open().allocations_since_sweep() >= period;
            log_failure(if is_due { slow.sweep() } else { slow.tidy() });
            elapsed = Some(if count >= period { 0 } else { count });
        }
        let left = elapsed.and_then(|count| period.checked_sub(count));
        let left = left.filter(|left| *left > 0).unwrap_or(TICK);
        let mut cache = lane.cache.lock();
        if lane.timeline.is_retired() {
            return Err(Error::RetiredStream);
        }
        cache.until_tick = left.min(TICK);
        Ok(())
    }

    fn until_timed_sweep(&self) -> Duration {
        self.policy.sweep_interval.saturating_sub(self.ledger.open().last_sweep.elapsed())
    }

    pub fn is_timed_sweep_due(&self) -> bool {
        self.until_timed_sweep().is_zero()
    }
}

impl<B: Backing> Slow<'_, B> {
    /// Moves along whatever was waiting for a fence.
    fn tidy(&mut self) -> Result<(), BackingError> {
        self.settle()?;
        self.with_arena(|work| work.release_passed())?;
        if self.driver.frees_without_blocking() {
            self.free_condemned_in_time()?;
        }
        self.enforce_cap()
    }

    pub fn sweep(&mut self) -> Result<(), BackingError> {
        self.totals().start_sweep_period();
        self.state.crowd.start_sweep_period();
        let tidied = self.rescue_stranded().and(self.tidy());
        let mut swept = 0;
        for lane in self.lane_list() {
            let mut expired = Vec::new();
            for bucket in &mut lane.cache.lock().buckets {
                bucket.sweep(self.policy.suspect_threshold, &mut expired);
            }
            let mut totals = self.ledger.open();
            for page in &expired {
                totals.books.count(page.bucket, |account| &mut account.swept);
            }
            drop(totals);
            swept += expired.len();
            self.give_up(&lane, expired);
        }
        tracing::debug!(pages = swept, "sweep");
        let threshold = self.policy.suspect_threshold;
        let freed = self.free_condemned_in_time().and(self.with_arena(|work| {
            work.sweep(threshold);
            work.release_passed()
        }));
        let freed = freed.and(self.release_queued_frees(false));
        self.forget_unused_streams();
        tidied.and(freed)
    }

    /// Lets go of the streams that the user has let go of, once they hold no memory.
    pub fn forget_unused_streams(&self) {
        let has_graphs = self.graphs.get() > 0;
        // A graph's release waits for the streams that the pool knows.
        let launches = |cache: &Cache| if has_graphs { cache.last_work } else { Some(Epoch::PAST) };
        // First, so that no driver call is made under the lock of the list.
        let unused = self.lanes.lock().unused();
        for lane in unused {
            let mut cache = lane.cache.lock();
            let mut work = launches(&cache).unwrap_or(Epoch::PAST);
            if lane.holding.is_some() {
                // No other stream borrows from these buckets, so the pages would only lie idle.
                let pages: Vec<_> = cache.buckets.iter_mut().flat_map(Bucket::drain).collect();
                pages.into_iter().for_each(|page| self.uncarve(&mut cache, page, Place::Idle));
                work = work.max(cache.ranges.latest());
            }
            drop(cache);
            log_failure(lane.timeline.has_passed(&self.driver, work));
        }
        let holds_memory = |lane: &Lane<B>| {
            let mut cache = lane.cache.lock();
            if cache.has_pages()
                || launches(&cache).is_none_or(|work| work > lane.timeline.passed())
            {
                return true;
            }
            drop(cache);
            let both = self.arena.as_ref().zip(lane.holding.as_ref());
            both.is_some_and(|(arena, holding)| !arena.forget(holding, &lane.timeline))
        };
        let gone = self.lanes.lock().prune(holds_memory);
        for lane in gone {
            self.ledger.open().collect(&lane);
        }
    }
}

/// The thread that sweeps by time. Dropping this stops it.
pub(super) struct SweepThread {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl SweepThread {
    pub fn start<B: Backing>(shared: Arc<Shared<B>>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let run = move || {
            while stopped.recv_timeout(shared.until_timed_sweep()) == Err(RecvTimeoutError::Timeout)
            {
                if shared.is_timed_sweep_due() {
                    log_failure(shared.slow().sweep());
                }
            }
        };
        let thread = thread::Builder::new().name("pagepool-sweep".into()).spawn(run);
        Ok(Self { stop, thread: Some(thread.map_err(Error::Thread)?) })
    }
}

impl Drop for SweepThread {
    fn drop(&mut self) {
        // Either fails only if a backing panicked on the thread, which has then reported it.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
