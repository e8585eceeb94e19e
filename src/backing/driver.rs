//! A pool's way to its backing: every call that costs is counted and timed here.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::backing::watchers::Watchers;
use crate::backing::{Backing, BackingError, Properties, Result, StreamOrder};
use crate::sync::{AtomicU64, Ordering, Process};

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// How often something was done, and how long that took in all.
#[derive(Default)]
pub(crate) struct TimedCounter {
    count: Counter,
    nanoseconds: Counter,
}

impl TimedCounter {
    pub fn add(&self, count: u64, time: Duration) {
        self.count.add(count);
        self.nanoseconds.add(time.as_nanos() as u64);
    }

    pub fn get(&self) -> (u64, Duration) {
        (self.count.get(), Duration::from_nanos(self.nanoseconds.get()))
    }
}

pub(crate) struct Driver<B> {
    pub backing: B,
    pub properties: Properties,
    /// How many reasons there are to keep hits and drops off the fast path: a lost device, each
    /// capture, each registered page, a pool above its limit or in the driver's margin, and
    /// settings that add work to each buffer.
    pub slow_path_reasons: Counter,
    process: Process,
    opened: Instant,
    lost: OnceLock<BackingError>,
    pub counts: CallCounts,
    pub watchers: Watchers,
}

/// Aligned, so that counting does not disturb what every hit reads.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct CallCounts {
    pub fences: Counter,
    pub stream_waits: Counter,
    pub host_waits: Counter,
    /// The waits with a time limit that ended in time, one for each fence.
    pub bounded_waits: TimedCounter,
    /// The chunks that the arena has mapped, timed by the backing's clock with the making of new ones.
    pub mappings: TimedCounter,
    nanoseconds: Counter,
}

impl CallCounts {
    /// The time in memory calls and host waits.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.get())
    }
}

impl<B: Backing> Driver<B> {
    pub fn new(backing: B) -> Result<Self> {
        let properties = backing.properties();
        properties.validate()?;
        if properties.lost_at_fork {
            // A child's new pool on its parent's backing would take itself for the owner.
            backing.check_not_lost()?;
        }
        Ok(Self {
            backing,
            process: if properties.lost_at_fork { Process::current() } else { Process::ANY },
            properties,
            slow_path_reasons: Counter::default(),
            opened: Instant::now(),
            lost: OnceLock::new(),
            counts: CallCounts::default(),
            watchers: Watchers::default(),
        })
    }

    #[inline]
    pub fn needs_slow_path(&self) -> bool {
        self.slow_path_reasons.get() > 0 || self.is_in_child()
    }

    /// In a forked child no lock may be taken: the thread that held it at the fork is not here.
    #[inline]
    pub fn is_in_child(&self) -> bool {
        self.process.is_ancestor()
    }

    /// Fails once the device is lost.
    pub fn check(&self) -> Result<()> {
        if self.is_in_child() {
            return Err(BackingError::forked());
        }
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// Makes a call of the backing, unless the device is lost.
    pub fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        call().inspect_err(|error| {
            if matches!(error, BackingError::Lost(_)) {
                self.lose(error.clone());
            }
        })
    }

    /// Fails every later call with `error`.
    pub fn lose(&self, error: BackingError) {
        if self.lost.set(error).is_ok() {
            self.slow_path_reasons.add(1);
        }
    }

    /// The time by the backing's clock, so that a replay decides as the live run did, or else by
    /// the host's.
    pub fn now(&self) -> Duration {
        self.backing.clock().unwrap_or_else(|| self.opened.elapsed())
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.timed(|| self.backing.free_bytes())
    }

    /// The stream-ordered calls; never for host-visible memory, as no stream holds the CPU back.
    pub fn stream_order(&self) -> Option<&dyn StreamOrder<B::Stream>> {
        self.backing.stream_order().filter(|_| !self.properties.host_visible)
    }

    /// Whether a free costs no wait once the work on that memory has passed.
    pub fn frees_without_blocking(&self) -> bool {
        self.backing.stream_order().is_some() && !self.properties.free_waits
    }

    /// Runs a memory call or a host wait on the driver's clock.
    pub fn timed<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = self.call(call);
        self.counts.nanoseconds.add(start.elapsed().as_nanos() as u64);
        result
    }

    /// Runs a call that blocks on the device.
    pub fn host_wait(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.timed(wait).inspect(|()| self.counts.host_waits.add(1))
    }
}
