//! Timing calls that take about as long as reading the clock.

use std::time::{Duration, Instant};

/// Times the pool's calls one by one, leaving out the replay's own work between them.
pub(crate) struct Stopwatch {
    total: Duration,
    calls: u64,
    /// The time measured for an empty call. It is about that of a cache hit, so it is subtracted.
    overhead_ns: f64,
}

impl Stopwatch {
    pub fn new() -> Self {
        let blank = || Self { total: Duration::ZERO, calls: 0, overhead_ns: 0.0 };
        let idle_run = |_| {
            let mut stopwatch = blank();
            (0..500).for_each(|_| stopwatch.time(|| ()));
            stopwatch.mean_nanoseconds()
        };
        // Take the lowest of several runs: too high an overhead would make the pool seem faster.
        Self { overhead_ns: (0..8).map(idle_run).fold(f64::INFINITY, f64::min), ..blank() }
    }

    pub fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.total += start.elapsed();
        self.calls += 1;
        result
    }

    #[cfg(feature = "cli")]
    pub fn total(&self) -> Duration {
        self.total
    }

    pub fn mean_nanoseconds(&self) -> f64 {
        (self.total.as_nanos() as f64 / self.calls.max(1) as f64 - self.overhead_ns).max(0.0)
    }
}
