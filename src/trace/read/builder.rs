//! Checks events, and numbers their buffers and streams densely.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use slab::Slab;

use crate::trace::{Event, Trace};

pub(super) const MAX_STREAMS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Builder {
    events: Vec<Event>,
    /// The slot of each live id.
    live: HashMap<u64, u32>,
    slots: Slab<()>,
    most_slots: usize,
    streams: HashMap<u64, u16>,
    max_streams: usize,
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
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("buffer {id} is allocated again while it is live"));
        };
        let slot = self.slots.insert(());
        self.most_slots = self.most_slots.max(slot + 1);
        let slot = *entry.insert(slot as u32);
        self.events.push(Event::Allocate { slot, stream, bytes: bytes as usize });
        Ok(())
    }

    pub fn use_on(&mut self, id: u64, stream: u64) -> Result<(), String> {
        let slot = *self.live.get(&id).ok_or_else(|| not_live(id))?;
        let stream = self.stream(stream)?;
        self.events.push(Event::Use { slot, stream });
        Ok(())
    }

    pub fn free(&mut self, id: u64) -> Result<(), String> {
        let slot = self.live.remove(&id).ok_or_else(|| not_live(id))?;
        self.slots.remove(slot as usize);
        self.events.push(Event::Free { slot });
        Ok(())
    }

    pub fn end_step(&mut self) {
        self.events.push(Event::Step);
    }

    pub fn finish(self) -> Trace {
        let Self { events, most_slots: slots, streams, .. } = self;
        Trace { events, slots, streams: streams.len(), step_time: None, notes: Vec::new() }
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
