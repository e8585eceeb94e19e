//! The calls that look into a pool: statistics, lookups, live buffers, guards and the recording.

use std::ops::Range;

use super::{Core, Pool, SourceLock};
use crate::backing::{Backing, CallCounts, Change, OtherProcess};
use crate::config::ConfigError;
use crate::error::Result;
use crate::stats::{LiveBuffer, RegionStats, Stats, Totals};

impl<B: Backing> Pool<B> {
    /// The page that `address` lies in, if it is this pool's. It never waits for the driver, except
    /// behind [`check_guards`](Self::check_guards).
    ///
    /// A live buffer starts where its page does, and may be shorter. For memory that no buffer has,
    /// the answer is whatever piece of the pool lies there now, if any.
    pub fn page_at(&self, address: u64) -> Option<Range<u64>> {
        let core = Some(self.core()).filter(|core| !core.driver.is_in_child())?;
        let page = core.pages.page_at(address)?;
        let guarded = core.tracker.as_ref().and_then(|tracker| tracker.buffer_in(&page));
        Some(guarded.filter(|start| *start <= address).unwrap_or(page.start)..page.end)
    }

    /// The figures of the pool and of each bucket. It never waits for the driver.
    pub fn stats(&self) -> Stats {
        let Core { config, streams, driver, registry, .. } = self.core();
        let top = |bucket| streams.policy.classes.top(bucket);
        if driver.is_in_child() {
            return Totals::new().stats(config.source, top, &CallCounts::default());
        }
        self.core().release_gone_graphs();
        let regions = self.core().regions.named();
        streams.totals(|totals| Stats {
            registered: registry.bytes(),
            regions: regions.iter().map(|it| RegionStats::new(it, &totals.footprints)).collect(),
            ..totals.stats(config.source, top, &driver.counts)
        })
    }

    /// The other processes that have memory on the device, the largest first. On CUDA it takes the
    /// driver's management library, NVML, and without that there seem to be none.
    pub fn other_processes(&self) -> Vec<OtherProcess> {
        let others = self.backing().processes().filter(|_| !self.core().driver.is_in_child());
        others.map(|others| others.list()).unwrap_or_default()
    }

    /// How many graph captures are running or have a scope open, as far as the pool knows.
    #[inline]
    pub fn open_captures(&self) -> usize {
        let Core { scopes, driver, .. } = self.core();
        // Frameworks ask at each drop, and any capture is a reason for the slow path.
        if driver.needs_slow_path() && !driver.is_in_child() { scopes.captures() } else { 0 }
    }

    /// Tells `watcher` what memory the pool has now, and then of each change. It is called with
    /// the pool's locks held, so it must be quick, and must neither call the pool nor panic.
    #[doc(hidden)]
    pub fn watch(&self, watcher: impl Fn(Change) + Send + 'static) -> Result<()> {
        self.check()?;
        let SourceLock { env, state, .. } = &SourceLock::new(self.core());
        let reserved = Some(env.streams.reserved()).filter(|bytes| *bytes > 0);
        let placed = state.source.placed().into_iter().map(Change::Placed);
        reserved.map(Change::Reserved).into_iter().chain(placed).for_each(&watcher);
        env.driver.watchers.add(Box::new(watcher));
        Ok(())
    }

    /// The dropped pages that other streams' work still holds. It never waits for the device.
    #[doc(hidden)]
    pub fn pending_pages(&self) -> Result<Vec<Range<u64>>> {
        self.check()?;
        // Whoever has the lock is looking at them too.
        if let Some(lock) = SourceLock::try_new(self.core()) {
            lock.env.poll_pending()?;
        }
        Ok(self.core().pending.addresses())
    }

    /// Marks the end of a training step or a request in the [recording](crate::Config::record), and
    /// brings its file up to date. Without that setting it does nothing.
    ///
    /// It does not wait for the device: the recording notes when each step's work is seen to have
    /// finished. Once a write has failed the recording ends, and this gives
    /// [`Error::Recording`](crate::Error::Recording).
    pub fn end_step(&self) -> Result<()> {
        let Core { recording, driver, streams, .. } = self.core();
        let recording = recording.as_ref().filter(|_| !driver.is_in_child());
        let Some(recording) = recording else { return Ok(()) };
        let (timelines, are_all) = streams.timelines();
        recording.end_step(driver, &timelines, are_all)
    }

    /// Sets each peak in the stats to its current value.
    pub fn reset_peaks(&self) {
        if !self.core().driver.is_in_child() {
            self.core().streams.totals(|totals| totals.reset_peaks());
        }
    }

    /// [`Stats::driver_time`] alone, cheap enough to read after every allocation.
    #[cfg(feature = "trace")]
    pub(crate) fn driver_time(&self) -> std::time::Duration {
        self.core().driver.counts.time()
    }

    /// The buffers that have not been dropped, oldest first, without the empty ones. It is an error
    /// unless [`track_buffers`](crate::Config::track_buffers) is on.
    pub fn live_buffers(&self) -> Result<Vec<LiveBuffer>> {
        let off = || ConfigError::new("track_buffers", "is off, so the pool keeps no such list");
        let tracker = self.core().tracker.as_ref().ok_or_else(off)?;
        Ok(if self.core().driver.is_in_child() { Vec::new() } else { tracker.live_buffers() })
    }

    /// Waits for the pool's streams and checks the guard bytes of every unpaused buffer. It also
    /// reports what a drop has found, as the next allocation would. It is an error unless
    /// [`debug_memory`](crate::Config::debug_memory) is on.
    pub fn check_guards(&self) -> Result<()> {
        let core = self.core();
        let off = || ConfigError::new("debug_memory", "is off, so buffers have no guard bytes");
        let tracker = core.tracker.as_ref().filter(|t| t.guards.is_some()).ok_or_else(off)?;
        core.driver.check()?;
        tracker.report()?;
        core.streams.all_work().wait_for_reachable(&core.driver)?;
        let _swapping = core.regions.swapping.lock();
        tracker.check_live(&core.driver, &core.regions.paused())
    }
}
