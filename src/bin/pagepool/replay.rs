//! `pagepool replay`.

use std::path::PathBuf;

use clap::Args;
use pagepool::Error;
use pagepool::trace::measure::{SteadyBasis, Timing, recorded_settings};
use pagepool::trace::{Replay, ReplayError, Report};
use serde_json::json;

use crate::CliError;
use crate::input::config::ConfigArgs;
use crate::input::device::{DeviceArgs, OpenDevice};
use crate::input::traces::ReadArgs;
use crate::output::text::{microseconds, note, paragraph};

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
    let device = arguments.target.open()?;
    if let OpenDevice::Cuda(device) = &device
        && !device.choice().reasons.is_empty()
    {
        note(format_args!("note: {}", device.choice()));
    }
    let run = |replay: Replay<'_>| match &device {
        OpenDevice::Sim(device) => replay.on_sim(device),
        OpenDevice::Cuda(device) => replay.on_cuda(device),
    };
    let report = run(Replay::new(&trace, &config).verify(arguments.verify));
    let mut report = report.map_err(|error| match error {
        ReplayError::Pool(Error::Config(error)) => CliError::input(error),
        error => CliError::run(format!("{}: {error}", arguments.trace.display())),
    })?;
    let basis = SteadyBasis::of(&trace);
    let again = |longer: &_| run(Replay::new(longer, &config)).ok().as_ref().map(Timing::from);
    let cost = basis.cost(Timing::from(&report), again);
    report.warm_up_driver_time = cost.map(|cost| cost.warm_up);
    report.steady_driver_time = cost.map_or(report.steady_driver_time, |cost| cost.steady);
    if arguments.json {
        return Ok(format!("{:#}", to_json(&report, &basis)));
    }
    let mut text = format!("{report}\n\n");
    let notes = basis.note().into_iter();
    let notes = notes.chain(basis.note_on(report.stats.total.reserved.peak, cost));
    text.extend(notes.map(|note| paragraph(&note, "")));
    Ok(if arguments.buckets { format!("{}\n\n{}", text.trim_end(), report.stats) } else { text })
}

/// Scripts depend on these keys: add to them, but rename none.
fn to_json(report: &Report, basis: &SteadyBasis) -> serde_json::Value {
    let (stats, usage) = (&report.stats, &report.stats.total);
    let warm_up = report.warm_up_driver_time;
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
        "driver_us": microseconds(report.driver_time),
        "warm_up_driver_us": warm_up.map(microseconds),
        "steady_driver_us_per_step": warm_up.map(|_| microseconds(report.steady_driver_time)),
        "steady_basis": basis.key(),
        "ns_per_op": (report.ns_per_op * 10.0).round() / 10.0,
        "stream_waits": stats.stream_waits,
        "host_waits": stats.host_waits,
        "sweeps": stats.sweeps,
        "verified": report.verified,
    })
}
