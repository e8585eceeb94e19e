//! pagepool beside other allocators, on the same events in one run.
//! `docs/reference/figures.md` has the method.

mod cubecl;
mod cuda_peers;
mod events;
mod fit;
mod offset;
mod ours;
mod passes;
mod tables;

use std::path::PathBuf;
use std::process::ExitCode;

use pagepool::Backing;
use pagepool::backing::cuda::Cuda;
use pagepool::backing::sim::SimDevice;

use self::cubecl::CubeCl;
use self::events::Events;
use self::ours::Pagepool;
use self::passes::Contender;
use self::tables::Row;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: pagepool-peers cpu|gpu [--rounds N] [TRACE]...
       pagepool-peers fit [TRACE]...";

/// The allocators take turns in each, so that a slow spell of the machine hits them all.
const ROUNDS: usize = 5;

fn on_the_cpu() -> Result<Vec<Box<dyn Contender>>> {
    println!("No GPU: pagepool's driver is its simulated device.");
    Ok(vec![
        Box::new(Pagepool(SimDevice::default())),
        Box::new(CubeCl::Exclusive),
        Box::new(CubeCl::Adaptive),
        Box::new(offset::Offsets),
    ])
}

fn on_a_gpu() -> Result<Vec<Box<dyn Contender>>> {
    let device = Cuda::new(0)?;
    println!("{}", device.properties().name);
    let mut all: Vec<Box<dyn Contender>> = vec![Box::new(Pagepool(device))];
    for peer in cuda_peers::prepare(|_| true)? {
        all.push(Box::new(peer));
    }
    Ok(all)
}

fn open(mut paths: Vec<PathBuf>) -> Result<Vec<Events>> {
    if paths.is_empty() {
        for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../traces"))? {
            paths.push(entry?.path());
        }
        paths.sort();
    }
    let open = |path: &PathBuf| {
        Events::open(path).map_err(|error| format!("{}: {error}", path.display()).into())
    };
    paths.iter().map(open).collect()
}

fn run() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1).peekable();
    let start = match arguments.next().ok_or(USAGE)?.to_str() {
        Some("cpu") => on_the_cpu,
        Some("gpu") => on_a_gpu,
        Some("fit") => return fit::compare(&open(arguments.map(PathBuf::from).collect())?),
        _ => return Err(USAGE.into()),
    };
    let mut rounds = ROUNDS;
    if arguments.next_if(|word| word == "--rounds").is_some() {
        let number = arguments.next().and_then(|word| word.to_str()?.parse().ok());
        rounds = number.filter(|number| *number > 0).ok_or(USAGE)?;
    }
    let traces = open(arguments.map(PathBuf::from).collect())?;
    let mut contenders = start()?;
    let new_row = |name| Row { name, traces: traces.iter().map(|_| Vec::new()).collect() };
    let mut rows: Vec<_> = contenders.iter().map(|contender| new_row(contender.name())).collect();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (index, events) in traces.iter().enumerate() {
            for (contender, row) in contenders.iter_mut().zip(&mut rows) {
                let figures = passes::measure(contender.as_mut(), events)
                    .map_err(|error| format!("{} on {}: {error}", row.name, events.name))?;
                row.traces[index].push(figures);
            }
        }
    }
    tables::print(&traces.iter().map(|events| events.name.as_str()).collect::<Vec<_>>(), &rows);
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
