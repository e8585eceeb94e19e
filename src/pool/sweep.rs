//! Sweeps, which raise the suspicion of idle memory and release what has become too suspect, and
//! the two clocks that start them: the count of allocations, and time.
//!
//! The count is the main clock because it makes a replay repeatable. Sweeps lower what a pool keeps
//! after a busy phase; they are not what keeps its peak low.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Core, SourceLock};
use crate::backing::{Backing, BackingError, log_failure};
use crate::cache::Aging;
use crate::error::{Error, Result};
use crate::policy::tuning::UPKEEP_EVERY;
use crate::stats::Count;
use crate::stream::StreamState;
use crate::sync::Arc;
use crate::timeline::{Epoch, Marks};

/// What has started a sweep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Clock {
    /// The count of allocations. Only these sweeps spare what the program keeps coming back for.
    Allocations,
    /// The user, or time.
    Caller,
}

/// Reports a stream's allocations, and sweeps if a sweep period is over. Otherwise it only moves
/// along what was waiting for a fence. It fails if the stream is retired.
#[cold]
pub(super) fn upkeep<B: Backing>(core: &Core<B>, stream: &StreamState<B>) -> Result<()> {
    let period = core.config.sweep_period.unwrap_or(u64::MAX);
    // Neither lock is waited for: whoever has one, or the next upkeep, sees to what is due.
    let mut elapsed = stream.cache.report_allocations();
    if let Some(count) = elapsed
        && let Some(mut lock) = SourceLock::try_new(core)
    {
        // Asked again, as another thread may have swept since.
        let is_due = count >= period
            && core.streams.aggregator.with(|totals| totals.allocations_since_sweep()) >= period;
        log_failure(if is_due { lock.sweep(Clock::Allocations) } else { lock.catch_up() });
        elapsed = Some(if count >= period { 0 } else { count });
    }
    let left = elapsed.and_then(|count| period.checked_sub(count)).filter(|left| *left > 0);
    let mut cache = stream.cache.lock();
    if stream.timeline.is_retired() {
        return Err(Error::RetiredStream);
    }
    cache.until_upkeep = left.map_or(UPKEEP_EVERY, |left| left.min(UPKEEP_EVERY));
    Ok(())
}

/// The time until `sweep_interval` has gone by without a sweep.
pub(super) fn until_due<B: Backing>(core: &Core<B>) -> Duration {
    let since = core.streams.aggregator.with(|totals| totals.time_since_sweep());
    core.config.sweep_interval.saturating_sub(since)
}

/// Sweeps if it is time to, and gives the time until it next will be.
pub(super) fn by_time<B: Backing>(core: &Core<B>) -> Duration {
    if until_due(core).is_zero() {
        core.release_gone_graphs();
        log_failure(SourceLock::new(core).sweep(Clock::Caller));
    }
    until_due(core)
}

impl<B: Backing> SourceLock<'_, B> {
    /// Moves along whatever was waiting for a fence.
    fn catch_up(&mut self) -> Result<(), BackingError> {
        self.env.poll_pending()?;
        self.state.source.release_passed(self.env)?;
        self.repay_margin()?;
        self.enforce_cap()
    }

    /// A failed driver call does not end the sweep. The first is reported at its end.
    pub fn sweep(&mut self, clock: Clock) -> Result<(), BackingError> {
        let is_counted = clock == Clock::Allocations;
        let peak = self.env.streams.totals(|totals| totals.start_sweep_period());
        let threshold = self.env.streams.policy.suspect_threshold;
        let mut aging = Aging { threshold, spared: 0 };
        if is_counted {
            self.state.peaks.push(peak);
            aging.spared = self.state.peaks.swing();
        }
        self.env.throttle.forget_passed();
        let caught_up = self.core.unscoped.retry_wait(self.env).and(self.catch_up());
        let mut swept = 0;
        for stream in self.env.streams.active() {
            let expired = stream.cache.lock().sweep(&mut aging);
            swept += expired.len();
            stream.cache.visit(|cache| {
                for page in expired {
                    cache.counters.rows(page.bucket).count(Count::Swept);
                    self.state.source.take_back(page, cache, self.env.streams.last_users(&stream));
                }
            });
        }
        tracing::debug!(pages = swept, "sweep");
        let released = self.state.source.sweep(self.env, &mut aging, is_counted);
        self.forget_unused_streams();
        self.core.prune_registered();
        caught_up.and(released)
    }

    /// Lets go of the streams that the user has let go of, once they hold no memory.
    pub fn forget_unused_streams(&mut self) {
        let (env, source) = (self.env, &mut self.state.source);
        // A graph's release waits for the streams that the pool knows. So while there are graphs, a
        // stream stays until its last work, which may launch one, has passed.
        let has_graphs = self.core.graphs.get() > 0;
        let launches = |stream: &StreamState<B>| {
            if has_graphs { stream.last_work() } else { Some(Epoch::PAST) }
        };
        // The driver is asked first, so that no call is made under the lock of the list.
        for stream in env.streams.unused() {
            let mut work = Marks::one(&stream.users, source.wind_down(&stream));
            work.add(&stream.timeline, launches(&stream).unwrap_or(Epoch::PAST));
            log_failure(work.poll(env.driver));
        }
        env.streams.prune(|stream| {
            let has_pages = stream.cache.lock().has_pages();
            !has_pages
                && launches(stream).is_some_and(|work| work <= stream.timeline.passed())
                && source.forget(env, stream)
        });
    }
}

/// The thread that sweeps by time. Dropping this stops it.
pub(super) struct SweepThread {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl SweepThread {
    pub fn start<B: Backing>(core: Arc<Core<B>>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let run =
            move || while stopped.recv_timeout(by_time(&core)) == Err(RecvTimeoutError::Timeout) {};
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
