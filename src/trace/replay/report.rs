//! The outcome of a replay.

use std::fmt;
use std::time::Duration;

use crate::Stats;
use crate::backing::MemoryKind;
use crate::size::rounded;

/// What a replay measured. It prints as a short summary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The name of the device.
    pub device: String,
    /// The kind of memory.
    pub memory: MemoryKind,
    /// The trace's allocations.
    pub allocations: u64,
    /// The trace's ends of steps.
    pub steps: usize,
    /// The pool after the trace's last line, before any clean-up.
    pub stats: Stats,
    /// The time in the driver's memory calls over the whole trace.
    pub driver_time: Duration,
    /// The mean time that a step spent in the driver's memory calls, over the second half of the
    /// steps: priced on the simulated device, timed on a GPU. A trace without steps counts as one.
    /// It includes warm-up unless [`warm_up_driver_time`](Self::warm_up_driver_time) is known.
    pub steady_driver_time: Duration,
    /// The driver time beyond the steady time for each step, which a run pays once. `None` if the
    /// trace has fewer than ten steps, since the two cannot then be told apart.
    pub warm_up_driver_time: Option<Duration>,
    /// See [`Trace::step_time`](crate::trace::Trace::step_time).
    pub recorded_step_time: Option<Duration>,
    /// The mean wall time of an allocation or a free, from a cold pool, driver calls included.
    pub ns_per_op: f64,
    /// For a GPU's device memory, the largest fall in the free memory that `cuMemGetInfo` reported.
    pub observed_peak_bytes: Option<usize>,
    /// Whether the replay was asked to [verify](super::Replay::verify), and so passed those checks.
    pub verified: bool,
    pub(super) contents_checked: bool,
}

impl Report {
    /// Peak reserved bytes over peak live bytes; `None` if nothing was ever live.
    pub fn reserved_over_live(&self) -> Option<f64> {
        let usage = &self.stats.total;
        (usage.live.peak > 0).then(|| usage.reserved.peak as f64 / usage.live.peak as f64)
    }

    /// The share of allocations that reached the driver.
    pub fn miss_rate(&self) -> f64 {
        self.stats.total.misses as f64 / self.allocations.max(1) as f64
    }

    /// The steady driver time as a share of the recorded step time.
    pub fn driver_share(&self) -> Option<f64> {
        let step = self.recorded_step_time.filter(|_| self.steps > 0);
        step.map(|step| self.steady_driver_time.div_duration_f64(step))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stats, usage) = (&self.stats, &self.stats.total);
        writeln!(f, "device          {}", self.device)?;
        writeln!(f, "memory          {}", self.memory)?;
        writeln!(f, "source          {}", stats.source)?;
        writeln!(f, "allocations     {} in {} steps", self.allocations, self.steps)?;
        writeln!(f, "peak live       {}", rounded(usage.live.peak))?;
        write!(f, "peak reserved   {}", rounded(usage.reserved.peak))?;
        if let Some(ratio) = self.reserved_over_live() {
            write!(f, ", {ratio:.3} times live")?;
        }
        if let Some(bytes) = self.observed_peak_bytes {
            write!(f, " (cuMemGetInfo saw {})", rounded(bytes))?;
        }
        writeln!(f, "\nfinal reserved  {}", rounded(usage.reserved.now))?;
        if stats.spills > 0 {
            let (peak, now) = (rounded(stats.spilled.peak), rounded(stats.spilled.now));
            writeln!(f, "spilled         {peak} at the peak, {now} at the end")?;
        }
        writeln!(
            f,
            "driver          {} allocations, {} frees and {} moves, for {:.2}% of requests",
            usage.driver_allocations,
            usage.driver_frees,
            stats.chunk_moves,
            100.0 * self.miss_rate()
        )?;
        write!(f, "driver time     ")?;
        if let Some(warm_up) = self.warm_up_driver_time {
            write!(
                f,
                "{warm_up:.1?} once to warm up, then {:.1?} a step",
                self.steady_driver_time
            )?;
            if let Some(share) = self.driver_share() {
                write!(f, " ({:.3}% of the recorded step)", 100.0 * share)?;
            }
        } else {
            write!(f, "{:.1?} in all, warm-up included", self.driver_time)?;
        }
        writeln!(
            f,
            "\nwaits           {} by streams, {} by the host",
            stats.stream_waits, stats.host_waits
        )?;
        write!(f, "time            {:.0} ns an operation, from cold", self.ns_per_op)?;
        match (self.verified, self.contents_checked) {
            (true, true) => write!(f, "\nverified        every buffer kept its contents"),
            (true, false) => {
                write!(f, "\nverified        no buffers overlapped, and no streams raced")
            }
            (false, _) => Ok(()),
        }
    }
}
