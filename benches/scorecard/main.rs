//! The default config beside simple fixed ones, on the simulated device, for the bundled traces and
//! for made-up families of workloads.

mod families;
mod random;
mod score;
mod script;
mod table;
mod workload;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use rayon::prelude::*;

use self::score::Score;
use self::workload::Workload;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Scores the default config on the bundled traces and on made-up families of workloads.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench scorecard --")]
struct Arguments {
    /// Keep only the rows whose name contains one of these words
    words: Vec<String>,
    /// The seed of the families
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Only write the families' traces, as DIR/NAME.trace
    #[arg(long, value_name = "DIR")]
    write: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    // `cargo test` leaves this flag out, and may pass others that are meant for a test harness.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        eprintln!("The scorecard runs only under `cargo bench`, or with `--bench`.");
        return ExitCode::SUCCESS;
    }
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { words, seed, write, .. }: &Arguments) -> Result<()> {
    let mut workloads = if write.is_some() { Vec::new() } else { Workload::bundled()? };
    workloads.extend(Workload::made_up(*seed));
    if !words.is_empty() {
        workloads.retain(|workload| words.iter().any(|word| workload.name.contains(word)));
    }
    if workloads.is_empty() {
        return Err(format!("no name contains {}", words.join(" or ")).into());
    }
    match write {
        Some(folder) => write_traces(&workloads, folder)
            .map_err(|error| format!("{}: {error}", folder.display()).into()),
        None => print_scores(&workloads),
    }
}

fn write_traces(workloads: &[Workload], folder: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    for Workload { name, text } in workloads {
        fs::write(folder.join(format!("{name}.trace")), text)?;
    }
    Ok(())
}

fn print_scores(workloads: &[Workload]) -> Result<()> {
    let scores = workloads.par_iter().map(|workload| {
        Score::of(workload).map_err(|error| format!("{}: {error}", workload.name).into())
    });
    table::print(&scores.collect::<Result<Vec<_>>>()?);
    Ok(())
}
