//! One device's entries to a trace: when buffers are freed, and where steps end.
//!
//! Buffers of graphs and other private pools become ordinary ones. The reserved bytes follow from the
//! entries on segments, and are wrong if `skip_actions` left any out.

use std::time::Duration;

use super::device::{Action, DeviceHistory, HOW_TO_RECORD, at_entry};
use crate::trace::Trace;
use crate::trace::read::history::{Change, History};
use crate::trace::read::{counted, pytorch};

const GAPS: &str = "the history has gaps; record it in one piece, without skip_actions";

pub(super) fn to_trace(device: DeviceHistory) -> Result<Trace, String> {
    let count = |is: fn(Action) -> bool| device.entries.iter().filter(|e| is(e.action)).count();
    // A snapshot does not say which other streams used a buffer. Only keeping it until its free is
    // complete stops a replay from reusing it sooner than the program could have. But
    // `skip_actions` may have left completions out.
    let has_completions = count(|action| matches!(action, Action::CompleteFree(_))) > 0
        || count(|action| matches!(action, Action::RequestFree(_))) <= device.pending_frees;
    let step_ends = steps_within(&device);

    let mut reserved = reserved_at_start(&device);
    let mut history = History::default();
    history.live_at_end = device.active.clone();
    history.reserved_at_start = reserved;
    let mut ends = step_ends.iter().peekable();
    for (index, entry) in (0..).zip(&device.entries) {
        while ends.next_if(|end| Some(**end) < entry.microseconds).is_some() {
            history.push(index, Change::EndStep)?;
        }
        let change = match entry.action {
            Action::Allocate(block) => Change::Allocate(block),
            Action::CompleteFree(block) => Change::Free(block),
            Action::RequestFree(block) if !has_completions => Change::Free(block),
            Action::Reserve(bytes) if let Some(level) = &mut reserved => {
                *level += bytes;
                Change::Reserved(*level)
            }
            Action::Release(bytes) if let Some(level) = &mut reserved => {
                *level -= bytes;
                Change::Reserved(*level)
            }
            _ => continue,
        };
        history.push(index, change)?;
    }
    ends.try_for_each(|_| history.push(0, Change::EndStep))?;
    history.failed_requests = count(|action| matches!(action, Action::Fail));
    let mut trace = history.to_trace(GAPS).map_err(|(index, problem)| match index {
        Some(index) => at_entry(device.number, index, &problem),
        None => problem,
    })?;

    trace.step_time = pytorch::median_gap(step_ends.iter().copied().map(Duration::from_micros));
    let notes = &mut trace.notes;
    if device.entries.len() == 1 {
        notes.push(format!(
            "the history has one entry, as with enabled=\"state\"; for all of them, {HOW_TO_RECORD}"
        ));
    }
    if let unknown @ 1.. = count(|action| matches!(action, Action::Unknown)) {
        notes.push(format!("left out {}", counted(unknown, "unknown action")));
    }
    pytorch::finish(&mut trace, device.notes.clone(), step_ends.len(), "optimiser step");
    Ok(trace)
}

/// The ends of steps that fall within the history. PyTorch keeps annotations apart from the
/// entries, so some may be older than the first entry.
fn steps_within(device: &DeviceHistory) -> &[u64] {
    let Some(start) = device.entries.first().and_then(|entry| entry.microseconds) else {
        return &[];
    };
    &device.step_ends[device.step_ends.partition_point(|end| *end < start)..]
}

/// PyTorch's reserved bytes before the first entry, found by undoing the history from the final
/// segments backwards. `None` if the two contradict each other, or nothing was ever reserved.
fn reserved_at_start(device: &DeviceHistory) -> Option<u64> {
    let mut reserved = u64::try_from(device.reserved?).ok()?;
    let mut peak = reserved;
    for entry in device.entries.iter().rev() {
        match entry.action {
            Action::Reserve(bytes) => reserved = reserved.checked_sub(bytes)?,
            Action::Release(bytes) => reserved = reserved.checked_add(bytes)?,
            _ => {}
        }
        peak = peak.max(reserved);
    }
    (peak > 0).then_some(reserved)
}
