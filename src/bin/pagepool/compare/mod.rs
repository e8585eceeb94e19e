//! `pagepool compare`.

mod evidence;
mod json;
mod page;
mod prediction;
mod results;
mod rows;
mod tables;
mod terminal;
mod verdict;

use std::path::PathBuf;

use clap::Args;
use pagepool::Size;

use self::results::Comparison;
use crate::input::config::note_ignored_variable;
use crate::input::device::{DeviceArgs, DeviceChoice, OpenDevice, parse_choice};
use crate::input::traces::TraceArgs;
use crate::output::file::{OutputFile, Replace};
use crate::output::progress::Progress;
use crate::{CliError, print};

/// The simulated device's default capacity. It is large, since a pool that runs short of memory
/// gives up idle pages, and would seem leaner than it is.
const ROOMY: usize = 1 << 40;

pub const METHOD: &str = "\
The verdict is about memory, and says nothing of speed. It always comes from the simulated device,
since a replay on a GPU runs no kernels and so leaves no time to move memory. A trace that has a
step time and moves chunks is replayed nine times, with 0.8 to 1.2 times its max_move_time. If the
peaks differ by over 5%, the prediction is their median.

Only pagepool's own recordings say how long a mapping took. Other files are replayed at an idle
device's speed, so a program whose mappings are slower reserves more than predicted.

On a GPU each row may use 31/32 of the free memory. The row `no pooling` reads cuMemGetInfo, so other
processes disturb it. The row `cuMemAllocAsync` is a new pool with no release threshold.

The smallest device is found to about 0.1%. A trace can fit one size and fail on a larger one, so
leave a margin.";

#[derive(Args)]
pub struct CompareArgs {
    #[command(flatten)]
    traces: TraceArgs,
    /// Where to run; auto takes the first GPU, or the simulated device if there is none
    #[arg(long, value_name = "auto|sim|cuda[:N]", default_value = "auto")]
    #[arg(value_parser = parse_choice)]
    device: DeviceChoice,
    /// The capacity of the simulated device, which auto then takes [default: 1TiB]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<Size>,
    /// Add a row for the settings in a TOML file; repeat it for more rows
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Also write it all, with plots, as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Let --html replace a file that is not a page of an earlier run
    #[arg(long, requires = "html")]
    force: bool,
}

pub fn run(arguments: &CompareArgs) -> Result<(), CliError> {
    note_ignored_variable();
    let contenders = rows::contenders(&arguments.config)?;
    let replace =
        if arguments.force { Replace::Anything } else { Replace::StartingWith(page::START) };
    let inputs = || arguments.traces.paths.iter().chain(&arguments.config);
    let check = |path| OutputFile::check(path, inputs(), replace);
    let page_file = arguments.html.as_deref().map(check).transpose()?;
    let progress = Progress::start();
    let workloads = arguments.traces.open(&progress)?;
    let comparison = rows::measure(workloads, &contenders, &open_device(arguments)?, &progress)?;
    drop(progress);

    // Each output is tried, so that a failure of one does not lose the other.
    let written = page_file.map_or(Ok(()), |file| file.write(&page::render(&comparison)));
    print(&if arguments.json { json::render(&comparison) } else { terminal::render(&comparison) })?;
    written.and(check_for_failures(&comparison))
}

fn open_device(arguments: &CompareArgs) -> Result<OpenDevice, CliError> {
    if let (DeviceChoice::Cuda(_), Some(_)) = (arguments.device, arguments.device_memory) {
        let problem =
            "--device-memory sizes the simulated device; on a GPU put `limit` in a config";
        return Err(CliError::input(problem));
    }
    match DeviceArgs::plain(arguments.device, arguments.device_memory).open()? {
        OpenDevice::Sim(_) if arguments.device_memory.is_none() => {
            DeviceArgs::plain(DeviceChoice::Sim, Some(Size::Bytes(ROOMY))).open()
        }
        device => Ok(device),
    }
}

/// Running out of memory is a result. Anything else that stops a row is an error.
fn check_for_failures(comparison: &Comparison) -> Result<(), CliError> {
    for section in &comparison.sections {
        if let Some(row) = section.rows.iter().find(|row| row.status() == "failed") {
            let (trace, why) = (&section.workload.name, row.error().unwrap_or_default());
            return Err(CliError::run(format!("{trace}: {}: {why}", row.name)));
        }
    }
    Ok(())
}
