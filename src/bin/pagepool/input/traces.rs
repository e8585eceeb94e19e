//! The options that name traces, snapshots or logs, and say how to read them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use pagepool::Config;
use pagepool::trace::Trace;
use pagepool::trace::measure::{Outline, SteadyBasis, recorded_settings};

use crate::CliError;
use crate::output::progress::Progress;
use crate::output::text;

#[derive(Args)]
pub struct ReadArgs {
    /// The device to take from a file of PyTorch's [default: the one with the most allocations]
    #[arg(long, value_name = "N")]
    snapshot_device: Option<usize>,
}

impl ReadArgs {
    /// Reads the file, and prints the reader's notes on standard error.
    pub fn open(&self, path: &Path) -> Result<Trace, CliError> {
        let trace = match self.snapshot_device {
            Some(device) => Trace::open_snapshot(path, device),
            None => Trace::open(path),
        };
        let trace = trace.map_err(CliError::input)?;
        for note in notes(&trace) {
            text::note(format_args!("note: {}: {note}", path.display()));
        }
        Ok(trace)
    }
}

/// What the reader assumed or left out, and the settings that every replay starts from.
pub fn notes(trace: &Trace) -> Vec<String> {
    let settings = recorded_settings(trace).list_of_changes_from(&Config::default());
    let shown = settings.split(", ").map(with_rounded_size).collect::<Vec<_>>().join(", ");
    let settings = (!settings.is_empty()).then(|| format!("its replays start from {shown}"));
    trace.notes().iter().cloned().chain(settings).collect()
}

/// A recording has a share of the device, such as `limit=90%`, as an odd number of bytes.
fn with_rounded_size(setting: &str) -> String {
    let rounded = setting.split_once('=').and_then(|(key, value)| {
        let bytes = value.parse().ok().filter(|bytes| *bytes >= 1 << 20)?;
        Some(format!("{key}={}", text::size(bytes).replace(' ', "")))
    });
    // Only a setting that is a size takes the unit.
    rounded.filter(|rounded| rounded.parse::<Config>().is_ok()).unwrap_or_else(|| setting.into())
}

#[derive(Args)]
pub struct TraceArgs {
    /// One or more traces, PyTorch snapshots or profiler traces, or RMM logs, gzipped or not
    #[arg(required = true, value_name = "TRACE")]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    input: ReadArgs,
}

pub struct Workload {
    /// The file's name without the usual endings, or its path if another has that name too.
    pub name: String,
    pub trace: Trace,
    pub outline: Outline,
    pub basis: SteadyBasis,
    /// Those that it ran with, or would have. Any others are applied over them.
    pub settings: Config,
}

impl TraceArgs {
    pub fn open(&self, progress: &Progress) -> Result<Vec<Workload>, CliError> {
        let names: Vec<_> = self.paths.iter().map(|path| short_name(path)).collect();
        let open = |(path, name): (&PathBuf, &String)| {
            progress.set(format!("reading {}", path.display()));
            let trace = self.input.open(path)?;
            let is_unique = names.iter().filter(|other| *other == name).count() == 1;
            let name = if is_unique { name.clone() } else { path.display().to_string() };
            Ok(Workload {
                name,
                outline: Outline::of(&trace),
                basis: SteadyBasis::of(&trace),
                settings: recorded_settings(&trace),
                trace,
            })
        };
        self.paths.iter().zip(&names).map(open).collect()
    }
}

fn short_name(path: &Path) -> String {
    let file = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
    let name = file.trim_end_matches(".gz").trim_end_matches(".trace");
    if name.is_empty() { file.into() } else { name.into() }
}

impl Workload {
    /// `bytes` as a multiple of the peak of live bytes; `None` if nothing is ever live.
    pub fn over_live(&self, bytes: usize) -> Option<f64> {
        (self.outline.peak_live > 0).then(|| bytes as f64 / self.outline.peak_live as f64)
    }

    /// `None` if the trace has no steps, or gives no time for them.
    pub fn step_time(&self) -> Option<Duration> {
        self.trace.step_time().filter(|_| self.has_steps())
    }

    pub fn has_steps(&self) -> bool {
        self.outline.steps > 0
    }

    pub fn share_of_step(&self, time: Duration) -> Option<f64> {
        self.step_time().map(|step| time.div_duration_f64(step))
    }
}
