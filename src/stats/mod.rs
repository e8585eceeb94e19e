//! Statistics: the snapshot that users read, and the counters behind it.

mod counters;
mod gauge;
mod live_buffer;
mod regions;
mod totals;

use std::fmt;
use std::time::Duration;

pub(crate) use self::counters::{Bytes, Count, Counters, Place};
use self::gauge::Gauge;
pub use self::live_buffer::{Holder, LiveBuffer};
pub use self::regions::RegionStats;
pub(crate) use self::regions::{Footprint, Footprints};
pub(crate) use self::totals::Totals;
use crate::config::Source;
use crate::size::rounded;

/// A snapshot of a pool. It prints as a table, and with the `serde` feature it serialises.
///
/// Current figures are exact. So are peaks, except that streams on which several threads allocate
/// at the same instant report in batches, and a peak reached between two batches is an estimate.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The source in use; never [`Source::Auto`].
    pub source: Source,
    /// The whole pool.
    pub total: Usage,
    /// The buckets that have had a request, smallest first.
    pub buckets: Vec<BucketStats>,
    /// Reserved bytes that no buffer has, but that a [`GraphMemory`](crate::GraphMemory) keeps.
    pub kept_for_graphs: Level,
    /// The bytes of the pages that other libraries have asked the driver about, live or idle. They
    /// stay where they are until a trim, a lowered limit, or until the pool runs out.
    pub registered: usize,
    /// Host memory that stands in for the device's, by [`Config::spill`](crate::Config::spill). It
    /// is not part of the reserved bytes.
    pub spilled: Level,
    /// Requests that the device had no room for, and that were served by spilling.
    pub spills: u64,
    /// The bytes that pauses have given to the device, and that resumes have to take again. They
    /// are not reserved, but the buffers there still count as live, and the rest as cached.
    pub paused: usize,
    /// The host memory that holds the contents of paused buffers, or is kept for the next pause.
    pub backups: usize,
    /// The regions that have a name, oldest first.
    pub regions: Vec<RegionStats>,
    /// Sweeps run.
    pub sweeps: u64,
    /// Times the arena mapped a chunk at a new address.
    pub chunk_moves: u64,
    /// Fences recorded.
    pub fences: u64,
    /// Times the pool made one stream wait for another, on the device.
    pub stream_waits: u64,
    /// Times the pool blocked the host on the device. A batch of frees counts as one, since
    /// `cuMemFree` waits for all queued work.
    pub host_waits: u64,
    /// Wall time in the driver's memory calls and in host waits.
    pub driver_time: Duration,
}

/// The figures of one bucket.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BucketStats {
    /// The largest size that the bucket serves. It takes the sizes above the bucket before it.
    pub max_bytes: usize,
    /// Its figures. Memory that no page covers, such as the driver's rounding of small
    /// allocations, is in the pool's total only.
    pub usage: Usage,
}

/// Where memory is, and how requests were served.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Bytes asked for by buffers that have not been dropped, before any rounding.
    pub live: Level,
    /// Bytes taken from the driver, its rounding included.
    pub reserved: Level,
    /// Reserved bytes that are idle.
    pub cached: Level,
    /// Reserved bytes that wait for the device before they can be reused or released.
    pub pending: Level,
    /// Requests served from memory that the pool had, on any stream. Empty buffers are not counted.
    pub hits: u64,
    /// Requests for which the driver had to allocate or map memory.
    pub misses: u64,
    /// Pieces of memory taken from the driver.
    pub driver_allocations: u64,
    /// Pieces of memory given back to the driver.
    pub driver_frees: u64,
    /// Pieces of memory that sweeps gave up.
    pub swept: u64,
}

/// A number of bytes and its highest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Level {
    /// The value at the snapshot.
    pub now: usize,
    /// The highest value since the pool was made, or its peaks were reset.
    pub peak: usize,
}

impl Usage {
    fn row(&self, f: &mut fmt::Formatter<'_>, label: &str) -> fmt::Result {
        write!(f, "{label:>12}")?;
        for level in [self.live, self.reserved, self.cached, self.pending] {
            write!(f, " {:>11} {:>11}", rounded(level.now), rounded(level.peak))?;
        }
        let counts =
            [self.hits, self.misses, self.driver_allocations, self.driver_frees, self.swept];
        counts.iter().try_for_each(|count| write!(f, " {count:>8}"))?;
        writeln!(f)
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12}", "bucket up to")?;
        for name in ["live", "reserved", "cached", "pending"] {
            write!(f, " {name:>11} {:>11}", "peak")?;
        }
        for name in ["hits", "misses", "allocs", "frees", "swept"] {
            write!(f, " {name:>8}")?;
        }
        writeln!(f)?;
        for bucket in &self.buckets {
            bucket.usage.row(f, &rounded(bucket.max_bytes))?;
        }
        self.total.row(f, "total")?;
        if self.kept_for_graphs.peak > 0 {
            let Level { now, peak } = self.kept_for_graphs;
            writeln!(f, "graphs keep {} besides, peak {}", rounded(now), rounded(peak))?;
        }
        if self.registered > 0 {
            writeln!(f, "other libraries have registered {}", rounded(self.registered))?;
        }
        if self.spills > 0 {
            let (now, peak) = (rounded(self.spilled.now), rounded(self.spilled.peak));
            writeln!(f, "{} requests spilled; {now} on the host, peak {peak}", self.spills)?;
        }
        if self.paused + self.backups > 0 {
            let (paused, backups) = (rounded(self.paused), rounded(self.backups));
            writeln!(f, "{paused} paused, with {backups} of backups on the host")?;
        }
        self.regions.iter().try_for_each(|region| writeln!(f, "{region}"))?;
        write!(
            f,
            "source {}, {} sweeps, {} chunk moves, {} fences, {} stream waits, {} host waits, {:.1?} in the driver",
            self.source,
            self.sweeps,
            self.chunk_moves,
            self.fences,
            self.stream_waits,
            self.host_waits,
            self.driver_time,
        )
    }
}
