//! Which allocators are compared, and running them.

use std::path::PathBuf;

use pagepool::Config;
use pagepool::trace::measure::{self, Allocator};

use super::results::{Comparison, Row, Section};
use crate::input::config::apply_file;
use crate::input::device::OpenDevice;
use crate::input::traces::Workload;
use crate::output::text::note;
use crate::{CliError, parallel};

/// Settings that get a row beside the presets. `source=arena` needs none, as it is the default.
const VARIANTS: [&str; 2] = ["source=direct", "move_chunks=false"];
const DRIVER_ROWS: [(&str, Allocator); 2] =
    [("no pooling", Allocator::NoPooling), ("cuMemAllocAsync", Allocator::DriverPool)];

pub struct Contender {
    name: String,
    allocator: Allocator,
}

pub fn contenders(files: &[PathBuf]) -> Result<Vec<Contender>, CliError> {
    let pool = |name, config| Contender { name, allocator: Allocator::Pool(Box::new(config)) };
    let mut all = Vec::new();
    let presets = Config::presets().map(|name| (name, format!("preset={name}")));
    for (name, settings) in presets.chain(VARIANTS.map(|settings| (settings, settings.into()))) {
        let mut config = Config::default();
        config.apply_list(&settings).map_err(CliError::run)?;
        all.push(pool(name.into(), config));
    }
    for path in files {
        let (mut config, mut name) = (Config::default(), path.display().to_string());
        apply_file(&mut config, path)?;
        // Lengthen the file's path until it differs from the name of every other row.
        while all.iter().any(|row| row.name == name) || DRIVER_ROWS.iter().any(|row| row.0 == name)
        {
            name.insert_str(0, if path.is_absolute() { "/." } else { "./" });
        }
        all.push(pool(name, config));
    }
    all.extend(DRIVER_ROWS.map(|(name, allocator)| Contender { name: name.into(), allocator }));
    Ok(all)
}

pub fn measure(
    workloads: Vec<Workload>,
    mut contenders: Vec<Contender>,
    device: &OpenDevice,
) -> Comparison {
    let (properties, simulated) = (device.properties(), matches!(device, OpenDevice::Sim(_)));
    contenders.retain(|row| !(simulated && matches!(row.allocator, Allocator::DriverPool)));
    let count = workloads.len();
    let section = |(index, workload): (usize, Workload)| {
        note(format!("comparing on {} ({} of {count})", workload.name, index + 1));
        let trace = &workload.trace;
        // These runs are timed, so they go one at a time.
        let run = |row: &Contender| match device {
            OpenDevice::Sim(_) => row.allocator.on_sim(trace, properties.capacity),
            OpenDevice::Cuda(device) => row.allocator.on_cuda(trace, device),
        };
        let runs: Vec<_> = contenders.iter().map(|row| (row, run(row))).collect();
        let rows = parallel::map(&runs, |(Contender { name, allocator }, outcome)| {
            let reserved = outcome.as_ref().ok().map(|run| run.peak_reserved);
            let smallest_device = measure::smallest_device(trace, allocator, reserved);
            Row { name: name.clone(), outcome: outcome.clone(), smallest_device }
        });
        Section { workload, rows }
    };
    let sections = workloads.into_iter().enumerate().map(section).collect();
    Comparison { device: properties.name, simulated, sections }
}
