//! Checks events, and numbers their buffers and streams densely.

use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::room::{LiveCount, MakeRoom, try_push};
use crate::trace::recorded::RecordedRun;
use crate::trace::{Event, Trace};

pub(super) const MAX_STREAMS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Builder {
    events: Vec<Event>,
    /// The slot of each live id.
    live: HashMap<u64, u32>,
    count: LiveCount,
    free_slots: Vec<u32>,
    streams: HashMap<u64, u16>,
    max_streams: usize,
    steps: usize,
    /// Where the steps end, among the events since the device's last progress.
    step_ends: Vec<usize>,
    pub recorded: RecordedRun,
}

impl Builder {
    pub fn new(max_streams: usize) -> Self {
        Self { max_streams, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn allocate(&mut self, id: u64, bytes: u64, stream: u64) -> Result<(), String> {
        let stream = self.stream(stream)?;
        self.count.allocated()?;
        self.live.make_room(1)?;
        let slots = self.live.len();
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("buffer {id} is allocated again while it is live"));
        };
        let slot = *entry.insert(self.free_slots.pop().unwrap_or(slots as u32));
        try_push(&mut self.events, Event::Allocate { slot, stream, bytes: bytes as usize })
    }

    pub fn use_on(&mut self, id: u64, stream: u64) -> Result<(), String> {
        let slot = *self.live.get(&id).ok_or_else(|| not_live(id))?;
        let stream = self.stream(stream)?;
        try_push(&mut self.events, Event::Use { slot, stream })
    }

    pub fn free(&mut self, id: u64) -> Result<(), String> {
        let slot = self.live.remove(&id).ok_or_else(|| not_live(id))?;
        self.count.freed();
        try_push(&mut self.free_slots, slot)?;
        try_push(&mut self.events, Event::Free { slot })
    }

    pub fn end_step(&mut self) -> Result<(), String> {
        self.steps += 1;
        try_push(&mut self.step_ends, self.events.len())?;
        try_push(&mut self.events, Event::Step { is_synchronised: true })
    }

    /// The device is this many steps behind, and so was not synchronised at their ends.
    pub fn behind(&mut self, steps: u32) -> Result<(), String> {
        if self.steps == 0 {
            return Ok(());
        }
        for end in self.step_ends.drain(..).rev().take(steps as usize) {
            self.events[end] = Event::Step { is_synchronised: false };
        }
        try_push(&mut self.events, Event::Progress { behind: steps })
    }

    /// The pool waited `count` times in this step, for `time` in all. Only a step's first counts.
    pub fn waited(&mut self, count: u32, time: Duration) -> Result<(), String> {
        let waits = &mut self.recorded.waits;
        if count == 0 || waits.last().is_some_and(|(step, ..)| *step == self.steps) {
            return Ok(());
        }
        try_push(waits, (self.steps, count, time / count))
    }

    /// The pool mapped `count` more chunks, in this time.
    pub fn mapped(&mut self, count: u64, microseconds: u64) {
        let (all, time) = self.recorded.mappings;
        self.recorded.mappings = (all.saturating_add(count), time.saturating_add(microseconds));
    }

    /// The run's own allocator has this much from the next event on.
    pub fn reserved(&mut self, bytes: u64) -> Result<(), String> {
        let levels = &mut self.recorded.reserved;
        if levels.last().is_some_and(|(_, last)| *last == bytes as usize) {
            return Ok(());
        }
        try_push(levels, (self.events.len(), bytes as usize))
    }

    pub fn finish(self) -> Result<Trace, String> {
        // The events may have taken the room since the peak.
        self.count.check_room()?;
        let Self { events, live, free_slots, streams, recorded, .. } = self;
        let (slots, streams) = (live.len() + free_slots.len(), streams.len());
        Ok(Trace { events, slots, streams, step_time: None, notes: Vec::new(), recorded })
    }

    fn stream(&mut self, name: u64) -> Result<u16, String> {
        let next = self.streams.len();
        match self.streams.entry(name) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) if next < self.max_streams => Ok(*new.insert(next as u16)),
            Entry::Vacant(_) => Err(format!("a trace may have at most {next} streams")),
        }
    }
}

fn not_live(id: u64) -> String {
    format!("buffer {id} is not live: it was never allocated, or is already freed")
}
