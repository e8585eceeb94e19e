//! Which allocators are compared, and running them.

use std::path::PathBuf;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use pagepool::trace::Trace;
use pagepool::trace::measure::{self, Allocator, AsRecorded, Timing};
use pagepool::{Config, Source};

use super::ROOMY;
use super::evidence::Evidence;
use super::prediction::Prediction;
use super::results::{
    AS_RECORDED, Comparison, Outcome, RECORDED_SETTINGS, Row, Section, is_from_recording,
};
use super::verdict::Verdict;
use crate::input::config::read_file;
use crate::input::device::OpenDevice;
use crate::input::traces::Workload;
use crate::output::progress::Progress;
use crate::{CliError, parallel};

/// Settings that get a row beside the presets. `source=arena` needs none, as it is the default.
const VARIANTS: [&str; 2] = ["source=direct", "move_chunks=false"];
const DRIVER_ROWS: [(&str, Allocator); 2] =
    [("no pooling", Allocator::NoPooling), ("cuMemAllocAsync", Allocator::DriverPool)];

/// One of our pools.
pub struct Contender {
    name: String,
    /// A list or a document, to apply over the settings of each trace.
    settings: String,
}

pub fn contenders(files: &[PathBuf]) -> Result<Vec<Contender>, CliError> {
    let presets = Config::presets().map(|name| (name, format!("preset={name}")));
    let lists = presets.chain(VARIANTS.map(|settings| (settings, settings.into())));
    let mut all: Vec<_> =
        lists.map(|(name, settings)| Contender { name: name.into(), settings }).collect();
    for path in files {
        let mut name = path.display().to_string();
        // Lengthen the file's path until it differs from the name of every other row.
        while all.iter().any(|row| row.name == name)
            || DRIVER_ROWS.iter().any(|row| row.0 == name)
            || is_from_recording(&name)
        {
            name.insert_str(0, if path.is_absolute() { "/." } else { "./" });
        }
        all.push(Contender { name, settings: read_file(path)? });
    }
    Ok(all)
}

pub fn measure(
    workloads: Vec<Workload>,
    contenders: &[Contender],
    device: &OpenDevice,
    progress: &Progress,
) -> Result<Comparison, CliError> {
    let (count, mut sections) = (workloads.len(), Vec::new());
    for (index, workload) in workloads.into_iter().enumerate() {
        let trace = format!("{} ({} of {count})", workload.name, index + 1);
        let tell = |stage: String| progress.set(format!("{trace}: {stage}"));
        sections.push(section(workload, contenders, device, tell)?);
    }
    let simulated = matches!(device, OpenDevice::Sim(_));
    Ok(Comparison { device: device.properties().name, simulated, sections })
}

/// The rows to run. The first has the trace's own settings.
fn allocators<'a>(
    workload: &Workload,
    contenders: &'a [Contender],
    device: &OpenDevice,
) -> Result<Vec<(&'a str, Allocator)>, CliError> {
    let mut pools = Vec::new();
    for Contender { name, settings } in contenders {
        let mut config = workload.settings.clone();
        config.apply_text(settings).map_err(CliError::input)?;
        // A direct pool cannot spill, so it does not inherit that from the recorded run.
        if config.source == Source::Direct && config.spill == workload.settings.spill {
            config.spill = Config::default().spill;
        }
        pools.push((name.as_str(), config));
    }
    if pools[0].1 != workload.settings {
        pools.insert(0, (RECORDED_SETTINGS, workload.settings.clone()));
    }
    let pools = pools.into_iter().map(|(name, config)| (name, Allocator::Pool(Box::new(config))));
    let exists = |(_, allocator): &(_, Allocator)| {
        !matches!((device, allocator), (OpenDevice::Sim(_), Allocator::DriverPool))
    };
    Ok(pools.chain(DRIVER_ROWS).filter(exists).collect())
}

fn section(
    workload: Workload,
    contenders: &[Contender],
    device: &OpenDevice,
    tell: impl Fn(String) + Sync,
) -> Result<Section, CliError> {
    let (trace, allocators) = (&workload.trace, allocators(&workload, contenders, device)?);
    // These runs are timed, so they go one at a time.
    let run = |allocator: &Allocator, trace: &Trace| match device {
        OpenDevice::Sim(_) => allocator.on_sim(trace, device.properties().capacity),
        OpenDevice::Cuda(device) => allocator.on_cuda(trace, device),
    };
    let (mut runs, count) = (Vec::new(), allocators.len());
    for row @ (name, allocator) in &allocators {
        tell(format!("replaying {name}, row {} of {count}", runs.len() + 1));
        let outcome = run(allocator, trace);
        let again = |longer: &_| run(allocator, longer).ok().as_ref().map(Timing::from);
        let cost = outcome.as_ref().ok().and_then(|first| workload.basis.cost(first.into(), again));
        runs.push((row, outcome, cost));
    }
    let begun = AtomicUsize::new(1);
    let mut rows =
        parallel::map(slice::from_ref(&workload), &runs, |((name, allocator), outcome, cost)| {
            let number = begun.fetch_add(1, Ordering::Relaxed);
            tell(format!("finding the smallest device, row {number} of {count}"));
            let reserved = outcome.as_ref().ok().map(|run| run.peak_reserved);
            let smallest_device = measure::smallest_device(trace, allocator, reserved);
            Row {
                name: (*name).into(),
                outcome: outcome.clone().into(),
                cost: *cost,
                smallest_device,
            }
        });

    tell("replaying for the verdict".into());
    // A replay on a GPU runs no kernels, and so leaves no time for the moves of a live run.
    let replay = match device {
        OpenDevice::Sim(_) => runs[0].1.clone(),
        OpenDevice::Cuda(_) => allocators[0].1.on_sim(trace, ROOMY),
    };
    let prediction = replay.map(|run| Prediction::new(&workload, run));
    let recorded = AsRecorded::of(trace);
    let run = prediction.as_ref().ok().map(|prediction| &prediction.run);
    let evidence = Evidence::of(&workload, recorded.as_ref(), run);
    let verdict =
        Verdict::new(&workload, recorded.as_ref(), &evidence, &prediction, rows[0].smallest_device);
    let row = |recorded| Row {
        name: AS_RECORDED.into(),
        outcome: Outcome::Recorded(recorded),
        cost: None,
        smallest_device: None,
    };
    // Beside the replays, any other peak would suggest a gain that the file does not support.
    rows.splice(..0, recorded.filter(|_| matches!(evidence, Evidence::Whole)).map(row));
    Ok(Section { workload, verdict, rows })
}
