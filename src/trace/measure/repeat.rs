//! Lengthens a short recording by repeating its steps.
//!
//! The *round* that repeats is every step but the first, which may set the program up. Of a single
//! step it is all from the first free on. Between two rounds the live buffers are put back as they
//! were at the round's start. So a buffer that outlives the round stays in its place, and the live
//! bytes follow the recording's in every round.

use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

use super::outline::{LiveBytes, Outline};
use super::steady::Unsteady;
use crate::trace::host_room::has_room;
use crate::trace::{Event, Trace};

/// The steps of the longer trace, unless that would take more events than `EVENTS`.
const STEPS: usize = 100;
const EVENTS: usize = 500_000;
/// A program is growing if the round leaves more than one part in this many of the peak live, and
/// some of that in its second half. Growth in the first half alone is set-up.
const PARTS_OF_PEAK: usize = 100;

fn is_step(event: &Event) -> bool {
    matches!(event, Event::Step { .. })
}

fn requests(events: &[Event]) -> impl Iterator<Item = Request> {
    events.iter().filter_map(|event| match *event {
        Event::Allocate { bytes, stream, .. } => Some((bytes, stream)),
        _ => None,
    })
}

/// Whether more of its allocations follow its last step than lie in the round.
pub(super) fn is_mostly_unmarked(trace: &Trace) -> bool {
    let counts: Vec<_> = trace.events.split(is_step).map(|step| requests(step).count()).collect();
    match &counts[..] {
        [only, after] => after > only,
        [_, round @ .., after] => *after > round.iter().sum(),
        _ => false,
    }
}

/// Whether repeats would be cheap, much longer, and just what the program does: every step but the
/// first makes the same requests.
pub(super) fn is_short_cycle(trace: &Trace) -> bool {
    let parts: Vec<_> = trace.events.split(is_step).collect();
    let [_, second, later @ .., _] = &parts[..] else { return false };
    parts.len() <= STEPS / 2
        && trace.events.len() <= EVENTS / 4
        && later.iter().all(|step| requests(step).eq(requests(second)))
}

/// The second half of the result's steps is a whole number of rounds, and has none of the first.
pub(super) fn repeat(trace: &Trace) -> Result<Trace, Unsteady> {
    let ends: Vec<_> = (1..=trace.events.len()).filter(|n| is_step(&trace.events[n - 1])).collect();
    let end = *ends.last().ok_or(Unsteady::NoSteps)?;
    let first_free = trace.events[..end].iter().position(|e| matches!(e, Event::Free { .. }));
    let start = if ends.len() > 1 { ends[0] } else { first_free.unwrap_or(0) };
    let (opening, round) = (&trace.events[..start], &trace.events[start..end]);
    if let Some(bytes) = growth(trace, opening, round) {
        return Err(Unsteady::Growing(bytes));
    }

    let in_round = (ends.len() - 1).max(1);
    let rounds_in_half = (STEPS.div_ceil(2 * in_round)).min(EVENTS / (2 * round.len())).max(2);
    let steps = 2 * rounds_in_half * in_round;
    let mut longer = Writer { names: vec![0; trace.slots], ..Writer::default() };
    let turnover = Turnover::of(opening, round);
    let each = round.len() + turnover.gone.len() + turnover.new.len();
    let events = opening.len() + 2 * rounds_in_half * each;
    if !has_room(1, events * size_of::<Event>()) || longer.events.try_reserve_exact(events).is_err()
    {
        return Err(Unsteady::TooLarge);
    }
    opening.iter().for_each(|event| longer.push(*event));
    for _ in 0..2 * rounds_in_half {
        round.iter().for_each(|event| longer.push(*event));
        longer.rewind(&turnover);
    }
    let mut marks = longer.events.iter().enumerate().filter(|(_, event)| is_step(event));
    let last = marks.nth(steps - 1).map_or(0, |(index, _)| index);
    longer.events.truncate(last + 1);

    let mut recorded = trace.recorded.clone();
    let skipped = ends.len() - in_round;
    let waits_in = |step: usize| {
        let original = step.checked_sub(skipped).map_or(step, |later| skipped + later % in_round);
        let (_, count, each) = trace.recorded.waits.iter().find(|wait| wait.0 == original)?;
        Some((step, *count, *each))
    };
    recorded.waits = (0..steps).filter_map(waits_in).collect();
    let Writer { events, slots, .. } = longer;
    Ok(Trace { events, slots, recorded, notes: Vec::new(), ..*trace })
}

/// The bytes that the round adds, if the program is growing.
fn growth(trace: &Trace, opening: &[Event], round: &[Event]) -> Option<usize> {
    let mut live = LiveBytes::new(trace);
    let at_start = opening.iter().fold(0, |_, event| live.after(*event));
    let mut levels = vec![at_start];
    for event in round {
        let now = live.after(*event);
        levels.extend(is_step(event).then_some(now));
    }
    let (middle, at_end) = (levels[(levels.len() - 1) / 2], *levels.last()?);
    let least = Outline::of(trace).peak_live / PARTS_OF_PEAK;
    at_end.checked_sub(at_start).filter(|bytes| *bytes > least && at_end > middle)
}

/// A buffer's bytes and stream.
type Request = (usize, u16);

/// How a round changes the set of live buffers, by their slots in the recording.
struct Turnover {
    /// Live at its start, and freed in it.
    gone: Vec<(u32, Request)>,
    /// Allocated in it, and live at its end.
    new: BTreeMap<u32, Request>,
}

impl Turnover {
    fn of(opening: &[Event], round: &[Event]) -> Self {
        let (mut older, mut new, mut gone) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (index, event) in opening.iter().chain(round).enumerate() {
            let is_in_round = index >= opening.len();
            match *event {
                Event::Allocate { slot, stream, bytes } => {
                    if is_in_round { &mut new } else { &mut older }.insert(slot, (bytes, stream));
                }
                Event::Free { slot } if new.remove(&slot).is_none() => {
                    let request = older.remove(&slot).filter(|_| is_in_round);
                    gone.extend(request.map(|request| (slot, request)));
                }
                _ => {}
            }
        }
        gone.sort_unstable();
        Self { gone, new }
    }
}

/// Writes the recording's events with slots of its own, since a buffer may pass to another role.
#[derive(Default)]
struct Writer {
    events: Vec<Event>,
    live: Slab<()>,
    slots: usize,
    /// For each slot of the recording, that of its buffer here.
    names: Vec<u32>,
}

impl Writer {
    fn push(&mut self, mut event: Event) {
        match &mut event {
            Event::Allocate { slot, .. } => {
                self.names[*slot as usize] = self.live.insert(()) as u32;
                self.slots = self.slots.max(self.live.len());
                *slot = self.names[*slot as usize];
            }
            Event::Use { slot, .. } => *slot = self.names[*slot as usize],
            Event::Free { slot } => return self.free(self.names[*slot as usize]),
            Event::Step { .. } | Event::Progress { .. } => {}
        }
        self.events.push(event);
    }

    fn free(&mut self, slot: u32) {
        self.live.remove(slot as usize);
        self.events.push(Event::Free { slot });
    }

    /// A new buffer takes over from one of its size that is gone, as one step's gradients do from
    /// the last's. The other new ones are freed, and the other gone ones allocated again.
    fn rewind(&mut self, Turnover { gone, new }: &Turnover) {
        let mut spare: BTreeMap<Request, VecDeque<u32>> = BTreeMap::new();
        for (slot, request) in new {
            spare.entry(*request).or_default().push_back(self.names[*slot as usize]);
        }
        let mut missing = Vec::new();
        for &(slot, (bytes, stream)) in gone {
            match spare.get_mut(&(bytes, stream)).and_then(VecDeque::pop_front) {
                Some(name) => self.names[slot as usize] = name,
                None => missing.push(Event::Allocate { slot, stream, bytes }),
            }
        }
        spare.into_values().flatten().for_each(|name| self.free(name));
        missing.into_iter().for_each(|event| self.push(event));
    }
}
