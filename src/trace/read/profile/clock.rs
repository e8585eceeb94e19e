//! Puts a device's events in order. The file has them thread by thread, so that takes their times,
//! which the profiler sometimes loses: it then writes 0, often from the middle of a run on.

use super::events::{Events, MemoryEvent};
use crate::trace::read::counted;

/// A minute, in nanoseconds. The profiler's clock starts long before the run, but a tool may have
/// moved the times so that they start at 0, and others then follow within this.
const NEAR_ZERO: i64 = 60_000_000_000;

const ADVICE: &str = "profile fewer steps, or record a memory snapshot instead";

/// Sorts the memory events, and gives a note if times were lost.
pub(super) fn sort(events: &mut Events) -> Result<Option<String>, String> {
    let place = |event: &MemoryEvent| (event.time, event.index);
    let lost = lost_times(events);
    if lost == 0 {
        events.memory.sort_by_key(place);
        return Ok(None);
    }
    // The best guess is that each came just after the one before it in the file. That is wrong where
    // threads took turns, which the allocator's running total shows.
    let mut last = (0, 0);
    for event in &mut events.memory {
        if event.time == 0 {
            (event.time, event.index) = last;
        }
        last = place(event);
    }
    events.memory.sort_by_key(place);
    let cause = format!("the profiler lost the time of {} and wrote 0", counted(lost, "event"));
    if events.memory.array_windows().any(|[first, second]| contradict(first, second)) {
        return Err(format!("{cause}, so the order of the allocations is unknown; {ADVICE}"));
    }
    events.profiler_steps.clear();
    events.optimiser_steps.clear();
    Ok(Some(format!("{cause}, so the file's order is used and steps are left out; {ADVICE}")))
}

/// How many memory events and steps have a time of 0 that cannot be real.
fn lost_times(events: &Events) -> usize {
    let memory = events.memory.iter().map(|event| event.time);
    let steps = events.profiler_steps.iter().chain(&events.optimiser_steps);
    let times = memory.clone().chain(steps.map(|(start, _)| *start));
    let starts_at_zero = times.clone().any(|time| (1..NEAR_ZERO).contains(&time))
        && (memory.clone().filter(|time| *time == 0).count() <= 1
            || memory.skip_while(|time| *time == 0).all(|time| time != 0));
    if starts_at_zero { 0 } else { times.filter(|time| *time == 0).count() }
}

/// Whether the allocator's totals rule out that `second` came right after `first`.
fn contradict(first: &MemoryEvent, second: &MemoryEvent) -> bool {
    let totals = first.total_allocated.zip(second.total_allocated);
    totals.is_some_and(|(before, after)| before.checked_add_signed(second.bytes) != Some(after))
}
