//! `pagepool tune`.

mod goal;
mod report;
mod search;
mod space;
mod trial;

use std::path::PathBuf;

use clap::Args;
use pagepool::Size;

use self::goal::{Aim, Allowance, Goal};
use self::search::Tuner;
use self::space::SearchSpace;
use self::trial::TrialRunner;
use crate::CliError;
use crate::input::config::{join_keys, note_ignored_variable};
use crate::input::device::{DeviceArgs, DeviceChoice};
use crate::input::traces::TraceArgs;
use crate::output::file::{OutputFile, Replace};
use crate::output::progress::Progress;
use crate::output::text::{note, printable};

pub const METHOD: &str = "\
If the run's settings meet the aim, no trace does worse than with them or has more host waits. If
they do not, the result may give up memory for time, or time for memory. With --max-memory the file
gets that size as its limit, unless the smaller chunks of a limited pool would cost time.

The search changes source and cross_stream only if nothing else fits, since their other values can
block the host or let memory grow with the host's lead. It never turns move_chunks back on.

Several traces get one set of changes. Each must keep to the bound, and the search lowers the
geometric mean of their memory, or the sum of their driver times, each as a share of its allowance.

The work is counted, not timed, so the result is the same on any machine. Stream waits and the speed
of a hit are not scored. The result suits the trace, so record a typical run, and check the file on
a GPU with compare --config.";

#[derive(Args)]
pub struct TuneArgs {
    #[command(flatten)]
    traces: TraceArgs,
    /// The TOML file to write; it gets only the keys that changed
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// Find the least memory within this driver time a step, such as 2% or 500us [default: 1%, or
    /// what it took before if that is more; if the settings do not fit, the least time that does]
    #[arg(long, value_name = "SHARE|TIME", value_parser = Allowance::parse)]
    max_driver_time: Option<Allowance>,
    /// Find the least driver time within this memory instead
    #[arg(long, value_name = "SIZE", conflicts_with = "max_driver_time")]
    max_memory: Option<Size>,
    /// Hold one key at a value, such as move_chunks=false
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The capacity of the simulated device [default: 80GiB]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<Size>,
}

pub fn run(arguments: &TuneArgs) -> Result<String, CliError> {
    note_ignored_variable();
    let held = join_keys(&arguments.set)?;
    let replace = if arguments.force { Replace::Anything } else { Replace::Nothing };
    let file = OutputFile::check(&arguments.out, &arguments.traces.paths, replace)?;
    let capacity =
        DeviceArgs::plain(DeviceChoice::Sim, arguments.device_memory).open()?.properties().capacity;
    let progress = Progress::start();
    let workloads = arguments.traces.open(&progress)?;
    let aim = match arguments.max_memory {
        Some(size) => Aim::LeastTime { memory: size.of(capacity) },
        None => Aim::LeastMemory { allowance: arguments.max_driver_time },
    };
    aim.check(&workloads, capacity)?;

    let mut runner = TrialRunner::new(&workloads, capacity);
    let mut base = workloads[0].settings.clone();
    base.apply_list(&held).map_err(CliError::input)?;
    let space = SearchSpace::new(base.clone(), held, aim.limit());
    progress.set("replaying the settings before the search".into());
    let [before, start] = [&base, &space.start()].map(|config| runner.run_one(config));
    let aim = match aim {
        // The default allowance is no reason to leave the user with nothing that runs.
        Aim::LeastMemory { allowance: None } if !before.fits() => {
            Aim::Fit { capacity: base.limit.map_or(capacity, |it| it.of(capacity).min(capacity)) }
        }
        aim => aim,
    };
    let goal = Goal::new(aim, &workloads, &before, &start);
    let after = Tuner::new(&mut runner, &space, &goal, before.clone(), &progress).run();
    drop(progress);
    goal.check(&after)?;

    let summary = report::summary(&workloads, &goal, &before, &after);
    // A search takes a while, so its result should not go with a full disk.
    file.write(&report::document(&workloads, &goal, &after)).inspect_err(|_| {
        note(format!("the settings found: {}", report::changes(&workloads, &after)));
    })?;
    Ok(format!("{summary}\nWrote {}.", printable(&arguments.out.display().to_string())))
}
