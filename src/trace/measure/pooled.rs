//! A replay through one of our pools, watched for where its memory goes.

use std::time::Duration;

use super::outline::LiveBytes;
use super::over_time::MemoryOverTime;
use super::{Profile, Waste};
use crate::trace::replay::device::ReplayDevice;
use crate::trace::{Replay, ReplayError, Trace};
use crate::{Config, Stats};

pub(super) fn run<D: ReplayDevice>(
    trace: &Trace,
    config: &Config,
    device: &D,
    room: usize,
) -> Result<Profile, ReplayError> {
    let (mut live, mut history) = (LiveBytes::new(trace), MemoryOverTime::new(trace));
    let (mut driver_time, mut reserved, mut peak) = (Duration::ZERO, 0, 0);
    let mut waste = Waste::default();
    let report = Replay::new(trace, config).run(device, |event, pool| {
        let (mut highest, now) = (reserved, device.driver_time(pool));
        // Reading the statistics is slow, and reserved bytes change only with a driver call.
        if now != driver_time {
            let level = pool.stats().total.reserved;
            // A peak may come and go within one call.
            highest = if level.peak > peak { level.peak } else { level.now };
            (driver_time, reserved, peak) = (now, level.now, level.peak);
        }
        if history.push(live.after(event), highest) {
            waste = split(&pool.stats(), highest);
        }
    })?;
    let (stats, usage) = (&report.stats, &report.stats.total);
    Ok(Profile {
        peak_reserved: usage.reserved.peak,
        waste: Some(waste),
        room,
        driver_calls: usage.driver_allocations + usage.driver_frees + stats.chunk_moves,
        driver_time,
        steady_driver_time: report.steady_driver_time,
        misses: usage.misses,
        waits: Some((stats.stream_waits, stats.host_waits)),
        ns_per_op: Some(report.ns_per_op),
        history: history.slices,
        stats: Some(report.stats),
    })
}

/// Divides the reserved bytes by their use. Bytes that were reserved at the `highest` point of the
/// last call, and have been released since, count as pending.
fn split(stats: &Stats, highest: usize) -> Waste {
    let usage = &stats.total;
    let idle_pages = stats.buckets.iter().map(|bucket| bucket.usage.cached.now).sum();
    let known = usage.live.now + usage.cached.now + usage.pending.now;
    Waste {
        live: usage.live.now,
        rounding: usage.reserved.now.saturating_sub(known),
        idle_pages,
        chunk_edges: usage.cached.now.saturating_sub(idle_pages),
        pending: usage.pending.now + highest.saturating_sub(usage.reserved.now),
    }
}
