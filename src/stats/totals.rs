//! The counts of a whole pool, and the clock of its sweeps.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{BucketStats, Bytes, Count, Counters, Footprints, Gauge, Stats, Usage};
use crate::backing::CallCounts;
use crate::config::Source;
use crate::policy::tuning::STREAMS_AT_ONCE;

pub(crate) struct Totals {
    /// Live bytes must come by [`absorb`](Self::absorb), so that `in_use` follows them.
    pub counters: Counters,
    pub chunk_moves: u64,
    pub spilled: Gauge,
    pub spills: u64,
    pub footprints: Footprints,
    kept_for_graphs: Gauge,
    /// Live bytes and those kept for graphs. Their peak is since the last sweep, for the budget.
    in_use: Gauge,
    /// The same bytes, with their peak since the last rebalancing.
    demand: Gauge,
    sweeps: u64,
    last_sweep: LastSweep,
    /// The streams that have allocated at the same instant as another, since the last sweep. Without
    /// a bound, streams that come and go could put a sweep off for ever.
    racers: SmallVec<[usize; STREAMS_AT_ONCE]>,
}

struct LastSweep {
    time: Instant,
    allocations: u64,
    /// The peak of bytes in use in the sweep period that it ended.
    peak: usize,
}

impl Totals {
    pub fn new() -> Self {
        Self {
            counters: Counters::default(),
            chunk_moves: 0,
            spilled: Gauge::default(),
            spills: 0,
            footprints: Footprints::default(),
            kept_for_graphs: Gauge::default(),
            in_use: Gauge::default(),
            demand: Gauge::default(),
            sweeps: 0,
            last_sweep: LastSweep { time: Instant::now(), allocations: 0, peak: 0 },
            racers: SmallVec::new(),
        }
    }

    /// Takes in a stream's changes, and clears them.
    pub fn absorb(&mut self, changes: &mut Counters) {
        self.in_use.absorb(*changes.total.gauge(Bytes::Live));
        self.demand.absorb(*changes.total.gauge(Bytes::Live));
        self.counters.absorb(changes);
    }

    /// Takes in only the number of a stream's allocations, which is all that the sweep clock needs.
    /// Clearing its gauges too would slow its next hits down, as each would pass a peak.
    pub fn absorb_allocations(&mut self, changes: &mut Counters) {
        for count in [Count::Hits, Count::Misses] {
            *self.counters.total.count(count) += std::mem::take(changes.total.count(count));
        }
    }

    pub fn give_to_graph(&mut self, bytes: usize) {
        self.kept_for_graphs.raise(bytes);
        self.in_use.raise(bytes);
        self.demand.raise(bytes);
    }

    pub fn take_from_graph(&mut self, bytes: usize) {
        self.kept_for_graphs.lower(bytes);
        self.in_use.lower(bytes);
        self.demand.lower(bytes);
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.counters.total.usage()
    }

    pub fn kept_for_graphs(&self) -> usize {
        self.kept_for_graphs.level().now
    }

    pub fn spilled_bytes(&self) -> usize {
        self.spilled.level().now
    }

    /// What the pool has besides its reserved bytes: those that are spilled or paused.
    pub fn bytes_elsewhere(&self) -> usize {
        self.spilled_bytes() + self.footprints.paused()
    }

    /// What holds pages for the long run: the reserved bytes, and those that the program has put
    /// elsewhere. Live bytes below this leave some of it idle.
    pub fn held_bytes(&self) -> usize {
        self.usage().reserved.now + self.footprints.away()
    }

    /// The peak of bytes in use since the last call.
    pub fn take_peak_demand(&mut self) -> usize {
        let peak = self.demand.level().peak;
        self.demand.reset_peak();
        peak
    }

    pub fn reset_peaks(&mut self) {
        self.counters.reset_peaks();
        self.kept_for_graphs.reset_peak();
        self.spilled.reset_peak();
    }

    /// The peak of bytes in use over this sweep period and the last, were `bytes` more live now.
    pub fn recent_peak_with(&self, bytes: usize) -> usize {
        let in_use = self.in_use.level();
        (in_use.now + bytes).max(in_use.peak).max(self.last_sweep.peak)
    }

    pub fn allocations(&self) -> u64 {
        self.usage().hits + self.usage().misses
    }

    /// Notes a stream that races with others, by any number that tells it apart.
    pub fn note_racer(&mut self, stream: usize) {
        if self.racers.len() < STREAMS_AT_ONCE && !self.racers.contains(&stream) {
            self.racers.push(stream);
        }
    }

    /// The allocations since the last sweep, for each stream that races with others. A period must
    /// span a training step of each, or a sweep would take pages that they still need.
    pub fn allocations_since_sweep(&self) -> u64 {
        (self.allocations() - self.last_sweep.allocations) / self.racers.len().max(1) as u64
    }

    pub fn time_since_sweep(&self) -> Duration {
        self.last_sweep.time.elapsed()
    }

    /// Gives the peak of bytes in use in the period that ends.
    pub fn start_sweep_period(&mut self) -> usize {
        let (allocations, peak) = (self.allocations(), self.in_use.level().peak);
        self.last_sweep = LastSweep { time: Instant::now(), allocations, peak };
        self.sweeps += 1;
        self.racers.clear();
        self.in_use.reset_peak();
        peak
    }

    /// A snapshot for users. `top` gives the largest size of a bucket.
    pub fn stats(&self, source: Source, top: impl Fn(usize) -> usize, calls: &CallCounts) -> Stats {
        let rows = self.counters.buckets().iter().map(|row| row.usage()).enumerate();
        // A graph may leave pieces in a bucket that has had no request.
        let used =
            rows.filter(|(_, usage)| usage.hits + usage.misses > 0 || usage.reserved.now > 0);
        let buckets = used.map(|(index, usage)| BucketStats { max_bytes: top(index), usage });
        Stats {
            source,
            total: self.usage(),
            buckets: buckets.collect(),
            kept_for_graphs: self.kept_for_graphs.level(),
            registered: 0,
            spilled: self.spilled.level(),
            spills: self.spills,
            paused: self.footprints.paused(),
            backups: self.footprints.backups(),
            regions: Vec::new(),
            sweeps: self.sweeps,
            chunk_moves: self.chunk_moves,
            fences: calls.fences.get(),
            stream_waits: calls.stream_waits.get(),
            host_waits: calls.host_waits.get(),
            driver_time: calls.time(),
        }
    }
}
