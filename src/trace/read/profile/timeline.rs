//! One device's memory events to a trace.
//!
//! The profiler sees only the threads that it follows, and only while it is active. So unlike a
//! snapshot's, a valid history has gaps, and they are mended here.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;

use super::clock;
use super::events::{Events, MemoryEvent, Span};
use crate::size::rounded;
use crate::trace::Trace;
use crate::trace::read::counted;
use crate::trace::read::foreign::with_formats;
use crate::trace::read::history::{Allocation, Change, History};
use crate::trace::read::pytorch::{self, DeviceUse};
use crate::trace::read::room::MakeRoom;

const HOW_TO_RECORD: &str = "pass profile_memory=True to torch.profiler.profile";
/// The made-up address of the buffer that stands for all that no event mentions.
const UNSEEN: u64 = u64::MAX;

pub(super) fn to_trace(mut events: Events, wanted: Option<usize>) -> Result<Trace, String> {
    let (device, mut notes) = choose_device(&events, wanted)?;
    let is_ours = |other: u16| usize::from(other) == device;
    // Empty buffers have no address to tell them apart by.
    events.memory.retain(|event| is_ours(event.device) && event.bytes != 0);
    notes.extend(clock::sort(&mut events)?);
    if let count @ 1.. = events.unreadable_steps {
        notes.push(format!("left out {} with no number as `ts` or `dur`", counted(count, "step")));
    }
    let (step_ends, step_time, noun) = steps(&mut events);

    let mut mender = Mender::default();
    mender.history.failed_requests = events.failures.iter().filter(|on| is_ours(**on)).count();
    mender.history.reserved_at_start = events.memory.first().and_then(|first| first.total_reserved);
    let mut ends = step_ends.iter().peekable();
    for event in &events.memory {
        while ends.next_if(|end| **end < event.time).is_some() {
            mender.history.push(0, Change::EndStep)?;
        }
        mender.add(event)?;
    }
    ends.try_for_each(|_| mender.history.push(0, Change::EndStep))?;

    let mut trace = mender.finish(events.memory.first())?;
    trace.step_time = step_time;
    pytorch::finish(&mut trace, notes, step_ends.len(), noun);
    Ok(trace)
}

fn choose_device(events: &Events, wanted: Option<usize>) -> Result<(usize, Vec<String>), String> {
    let mut devices = BTreeMap::new();
    let mentions = events.memory.iter().map(|event| (event.device, Some(event.bytes)));
    for (number, bytes) in mentions.chain(events.failures.iter().map(|device| (*device, None))) {
        let new = DeviceUse { number: number.into(), ..DeviceUse::default() };
        let device = devices.entry(number).or_insert(new);
        device.allocations += usize::from(bytes > Some(0));
        device.has_history |= bytes.is_some_and(|bytes| bytes != 0);
        device.ran_out |= bytes.is_none();
    }
    let devices: Vec<_> = devices.into_values().collect();
    pytorch::choose_device(&devices, wanted, "profiler trace").unwrap_or_else(|| {
        Err(match events.has_other_memory {
            true => "the profiler trace has memory events, but none of a CUDA device".into(),
            false => {
                with_formats(&format!("the profiler trace has no memory events; {HOW_TO_RECORD}"))
            }
        })
    })
}

/// The ends of steps in order, the time of a step, and their kind. The profiler's own are the
/// better, since a step may have several optimisers or none.
fn steps(events: &mut Events) -> (Vec<i64>, Option<Duration>, &'static str) {
    let length = |(start, end): &Span| Duration::from_nanos(end.abs_diff(*start));
    let ends = |spans: &mut Vec<Span>| {
        spans.sort_unstable_by_key(|(_, end)| *end);
        spans.iter().map(|(_, end)| *end).collect::<Vec<_>>()
    };
    // A profiler that stops just after `step` leaves one more step, with nothing in it.
    let last = events.memory.iter().rfind(|event| event.bytes > 0).map(|event| event.time);
    events.profiler_steps.retain(|(start, _)| Some(*start) <= last);
    if events.profiler_steps.is_empty() {
        let ends = ends(&mut events.optimiser_steps);
        let time = pytorch::median_gap(ends.iter().map(|end| length(&(ends[0], *end))));
        return (ends, time, "optimiser step");
    }
    let time = pytorch::median(events.profiler_steps.iter().map(length).collect());
    (ends(&mut events.profiler_steps), time, "profiler step")
}

#[derive(Default)]
struct Mender {
    history: History,
    /// The size of each buffer that an event has allocated and none has freed, by its address.
    live: BTreeMap<u64, u64>,
    /// The addresses that any event has had.
    seen: HashMap<u64, ()>,
    missing_frees: usize,
    missing_allocations: usize,
}

impl Mender {
    fn add(&mut self, event: &MemoryEvent) -> Result<(), String> {
        let (address, bytes) = (event.address, event.bytes.unsigned_abs());
        let block = Allocation { address, bytes, stream: 0 };
        event
            .total_reserved
            .iter()
            .try_for_each(|now| self.history.push(0, Change::Reserved(*now)))?;
        self.seen.make_room(1)?;
        let is_known = self.seen.insert(address, ()).is_some();
        if event.bytes > 0 {
            self.free_under(block)?;
            self.live.insert(address, bytes);
            return self.history.push(0, Change::Allocate(block));
        }
        if self.live.remove(&address).is_none() && is_known {
            self.missing_allocations += 1;
            return Ok(());
        }
        self.history.push(0, Change::Free(block))
    }

    /// Frees the buffers that `new` overlaps, since the allocator must have had them back.
    fn free_under(&mut self, new: Allocation) -> Result<(), String> {
        while let Some((&address, &bytes)) =
            self.live.range(..=new.address.saturating_add(new.bytes - 1)).next_back()
            && address.saturating_add(bytes - 1) >= new.address
        {
            self.live.remove(&address);
            self.missing_frees += 1;
            self.history.push(0, Change::Free(Allocation { address, bytes, stream: 0 }))?;
        }
        Ok(())
    }

    fn finish(mut self, first: Option<&MemoryEvent>) -> Result<Trace, String> {
        let unseen = self.unseen_bytes(first)?;
        let block = Allocation { address: UNSEEN, bytes: unseen, stream: 0 };
        self.history.live_at_end.extend((unseen > 0).then_some(block));
        let gaps = "the profiler trace contradicts itself";
        let mut trace = self.history.to_trace(gaps).map_err(|(_, problem)| problem)?;
        let notes = &mut trace.notes;
        if unseen > 0 {
            notes.push(format!(
                "one of those buffers stands for the {} that no event mentions",
                rounded(unseen as usize)
            ));
        }
        if first.is_some_and(|first| first.total_allocated.is_none()) {
            notes
                .push("it has no totals, so older buffers that it never frees are left out".into());
        }
        if self.missing_frees + self.missing_allocations > 0 {
            notes.push(format!(
                "the profiler missed events: assumed {}, and left out {} of unknown buffers",
                counted(self.missing_frees, "free"),
                counted(self.missing_allocations, "free"),
            ));
        }
        notes.push(
            "the profiler names no streams, so all is on one; its sizes are as PyTorch rounded them"
                .into(),
        );
        Ok(trace)
    }

    /// The bytes that were live at the start, by the allocator's count, and that no event frees.
    fn unseen_bytes(&self, first: Option<&MemoryEvent>) -> Result<u64, String> {
        let before = |first: &MemoryEvent| first.total_allocated?.checked_sub_signed(first.bytes);
        let (before, known) = (first.and_then(before).unwrap_or(0), self.history.live_at_start()?);
        Ok(known.iter().fold(before, |left, block| left.saturating_sub(block.bytes)))
    }
}
