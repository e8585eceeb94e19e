//! `pagepool replay`.

use std::path::PathBuf;

use clap::Args;
use pagepool::Error;
use pagepool::trace::measure::recorded_settings;
use pagepool::trace::{Replay, ReplayError, Report};
use serde_json::json;

use crate::CliError;
use crate::input::config::ConfigArgs;
use crate::input::device::{DeviceArgs, OpenDevice};
use crate::input::traces::ReadArgs;
use crate::output::text::{microseconds, note};

#[derive(Args)]
pub struct ReplayArgs {
    /// A trace, a PyTorch snapshot or profiler trace, or an RMM log, gzipped or not
    trace: PathBuf,
    #[command(flatten)]
    input: ReadArgs,
    #[command(flatten)]
    target: DeviceArgs,
    #[command(flatten)]
    settings: ConfigArgs,
    /// On a GPU, fill every buffer and check it before its free
    #[arg(long)]
    verify: bool,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Add the table of buckets to the summary
    #[arg(long, conflicts_with = "json")]
    buckets: bool,
}

pub fn run(arguments: &ReplayArgs) -> Result<String, CliError> {
    let trace = arguments.input.open(&arguments.trace)?;
    let config = arguments.settings.over(recorded_settings(&trace))?;
    let replay = Replay::new(&trace, &config).verify(arguments.verify);
    let report = match arguments.target.open()? {
        OpenDevice::Sim(device) => replay.on_sim(&device),
        OpenDevice::Cuda(device) => {
            if !device.choice().reasons.is_empty() {
                note(format_args!("note: {}", device.choice()));
            }
            replay.on_cuda(&device)
        }
    };
    let report = report.map_err(|error| match error {
        ReplayError::Pool(Error::Config(error)) => CliError::input(error),
        error => CliError::run(format!("{}: {error}", arguments.trace.display())),
    })?;
    Ok(match arguments {
        ReplayArgs { json: true, .. } => format!("{:#}", to_json(&report)),
        ReplayArgs { buckets: true, .. } => format!("{report}\n\n{}", report.stats),
        _ => report.to_string(),
    })
}

/// Scripts depend on these keys: add to them, but rename none.
fn to_json(report: &Report) -> serde_json::Value {
    let (stats, usage) = (&report.stats, &report.stats.total);
    json!({
        "device": report.device,
        "memory": report.memory.to_string(),
        "source": stats.source.to_string(),
        "allocations": report.allocations,
        "steps": report.steps,
        "peak_live_bytes": usage.live.peak,
        "peak_reserved_bytes": usage.reserved.peak,
        "final_reserved_bytes": usage.reserved.now,
        "peak_spilled_bytes": stats.spilled.peak,
        "final_spilled_bytes": stats.spilled.now,
        "observed_peak_bytes": report.observed_peak_bytes,
        "misses": usage.misses,
        "driver_allocations": usage.driver_allocations,
        "driver_frees": usage.driver_frees,
        "chunk_moves": stats.chunk_moves,
        "steady_driver_us_per_step": microseconds(report.steady_driver_time),
        "ns_per_op": (report.ns_per_op * 10.0).round() / 10.0,
        "stream_waits": stats.stream_waits,
        "host_waits": stats.host_waits,
        "sweeps": stats.sweeps,
        "verified": report.verified,
    })
}
