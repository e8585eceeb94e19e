//! What PyTorch's snapshots and profiler traces have in common: several devices, steps by their
//! times, and the settings that pagepool would have there.

use std::time::Duration;

use super::counted;
use crate::config::Config;
use crate::size::rounded;
use crate::trace::Trace;

/// A note names this many devices at most.
const MAX_LISTED: usize = 16;

/// What a file has of one device.
#[derive(Clone, Copy, Default)]
pub(super) struct DeviceUse {
    pub number: usize,
    pub allocations: usize,
    /// Whether it has any allocation or free.
    pub has_history: bool,
    pub ran_out: bool,
}

/// The device to take, and notes on the others; `None` if no device has a history. `devices` are in
/// the order of their numbers, and `file` is the kind of file.
pub(super) fn choose_device(
    devices: &[DeviceUse],
    wanted: Option<usize>,
    file: &str,
) -> Option<Result<(usize, Vec<String>), String>> {
    let usable = || devices.iter().filter(|device| device.has_history);
    // In reverse, so that the lowest number wins a tie.
    let busiest = usable().rev().max_by_key(|device| device.allocations)?.number;
    let all = listed(usable().map(|DeviceUse { number, allocations, .. }| {
        format!("device {number} ({})", counted(*allocations, "allocation"))
    }));
    let (taken, mut notes) = (wanted.unwrap_or(busiest), Vec::new());
    if usable().all(|device| device.number != taken) {
        return Some(Err(format!("the {file} has no history for device {taken}, only for {all}")));
    }
    if wanted.is_none() && usable().count() > 1 {
        notes.push(format!(
            "took device {busiest}, the busiest of {all}; --snapshot-device N takes another"
        ));
    }
    let ran_out = || devices.iter().filter(|device| device.ran_out && device.number != taken);
    if ran_out().next().is_some() {
        let others = listed(ran_out().map(|device| format!("device {}", device.number)));
        let advice = ran_out().find(|device| device.has_history);
        let advice = advice.map(|device| format!("; try --snapshot-device {}", device.number));
        notes.push(format!(
            "{others} ran out of memory, but the figures are for device {taken}{}",
            advice.unwrap_or_default()
        ));
    }
    Some(Ok((taken, notes)))
}

fn listed(mut items: impl Iterator<Item = String>) -> String {
    let mut first: Vec<_> = items.by_ref().take(MAX_LISTED).collect();
    first.extend(items.next().map(|_| "and more".into()));
    first.join(", ")
}

/// The median of the gaps between `ends`, which are in order.
pub(super) fn median_gap(ends: impl Iterator<Item = Duration> + Clone) -> Option<Duration> {
    median(ends.clone().skip(1).zip(ends).map(|(later, earlier)| later - earlier).collect())
}

pub(super) fn median(mut times: Vec<Duration>) -> Option<Duration> {
    times.sort_unstable();
    times.get(times.len() / 2).copied().filter(|time| !time.is_zero())
}

/// Adds what holds for any file of PyTorch's. It has `steps` of the kind that `noun` names.
pub(super) fn finish(trace: &mut Trace, device_notes: Vec<String>, steps: usize, noun: &str) {
    trace.recorded.settings = Config::for_frameworks().list_of_changes_from(&Config::default());
    trace.notes.splice(..0, device_notes);
    if steps > 0 {
        let steps = counted(steps, noun);
        trace
            .notes
            .push(format!("found {steps}; the device is taken to be synchronised after each"));
    }
    let peak = trace.recorded.reserved.iter().map(|(_, bytes)| *bytes).max();
    trace.notes.extend(peak.map(|peak| format!("PyTorch reserved {} at most", rounded(peak))));
}
