//! `pagepool doctor`.

use clap::ValueEnum;
use pagepool::BackingError;
use pagepool::backing::cuda::{DeviceInfo, System};
use pagepool::trace::measure::rounded;

use crate::CliError;
use crate::input::device::MemoryChoice;

const WITHOUT_A_GPU: &str = "Only the simulated device can be used (--device sim).";

pub fn run() -> Result<String, CliError> {
    let System { driver_version: (major, minor), devices, blindness, .. } = match System::probe() {
        Ok(system) => system,
        Err(BackingError::Unavailable(why)) => {
            return Ok(format!("There is {why}.\n{WITHOUT_A_GPU}"));
        }
        Err(error) => return Err(CliError::run(format!("the CUDA driver is broken: {error}"))),
    };
    let mut lines = vec![format!("The driver supports CUDA {major}.{minor}.")];
    lines.push(match blindness {
        None => "pagepool can see its calls.".into(),
        Some(why) => format!("pagepool cannot see its calls: {why}."),
    });
    if devices.is_empty() {
        lines.push(format!(
            "The driver sees no device; check CUDA_VISIBLE_DEVICES.\n{WITHOUT_A_GPU}"
        ));
    }
    for device in &devices {
        lines.push(format!("\ncuda:{} ({})", device.ordinal, device.name));
        let row = |(label, value)| format!("  {label:<27}{value}");
        lines.extend(capabilities(device).into_iter().map(row));
        lines.push(format!("\n{}", row(("asked for".into(), "gets".into()))));
        lines.extend(backings(device).into_iter().map(row));
    }
    Ok(lines.join("\n"))
}

fn capabilities(device: &DeviceInfo) -> Vec<(String, String)> {
    let yes_or_no = |holds| if holds { "yes" } else { "no" }.to_string();
    let (major, minor) = device.compute_capability;
    let rows = [
        ("PCI bus id", device.pci_bus_id.clone().unwrap_or_else(|| "none".into())),
        ("memory", rounded(device.memory)),
        ("compute capability", format!("{major}.{minor}")),
        ("mapping, for the arena", yes_or_no(device.mapping)),
        ("memory pools", yes_or_no(device.memory_pools)),
        ("reaches pinned memory", yes_or_no(device.host_mapping)),
        ("managed memory", yes_or_no(device.managed_memory)),
        ("concurrent managed access", yes_or_no(device.concurrent_managed_access)),
    ];
    rows.into_iter().map(|(label, value)| (label.into(), value)).collect()
}

fn backings(device: &DeviceInfo) -> Vec<(String, String)> {
    let mut rows = Vec::new();
    for (stream_ordered, suffix) in [(false, ""), (true, ", stream-ordered")] {
        for memory in MemoryChoice::value_variants() {
            let Some(name) = memory.to_possible_value() else { continue };
            let choice = memory.options().stream_ordered(stream_ordered).choose(device.ordinal);
            let value = choice.map_or_else(|error| error.to_string(), |choice| choice.to_string());
            rows.push((format!("{}{suffix}", name.get_name()), value));
        }
    }
    rows
}
