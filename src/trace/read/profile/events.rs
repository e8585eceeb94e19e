//! The events of a profiler trace that a replay needs: those of GPU memory, and steps.

use std::fmt;
use std::io::Read;

use serde_core::de::{
    DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::error::Category;

use super::fields::{Args, Fields, Name};
use crate::trace::read::json::{self, Piece};
use crate::trace::read::room::{LiveCount, try_push};

/// PyTorch's numbers for CUDA and HIP among its types of device. A build for ROCm gives either.
const GPU_TYPES: [i64; 2] = [1, 6];

pub(super) struct MemoryEvent {
    /// In nanoseconds. Events at one time are in the order of `index`.
    pub time: i64,
    pub index: u32,
    pub device: u16,
    pub address: u64,
    /// Below zero for a free.
    pub bytes: i64,
    /// The allocator's own counts after the event.
    pub total_allocated: Option<u64>,
    pub total_reserved: Option<u64>,
}

/// A start and an end, in nanoseconds.
pub(super) type Span = (i64, i64);

#[derive(Default)]
pub(super) struct Events {
    pub memory: Vec<MemoryEvent>,
    /// The device of each request that failed.
    pub failures: Vec<u16>,
    pub profiler_steps: Vec<Span>,
    pub optimiser_steps: Vec<Span>,
    pub has_other_memory: bool,
    /// The steps that lack a start or a length.
    pub unreadable_steps: usize,
    live: LiveCount,
}

pub(super) fn read(input: impl Read, most: usize) -> Result<Events, String> {
    let (mut events, piece) = (Events::default(), &Piece::new("an event"));
    json::read(input, piece, EventList { events: &mut events, most, piece }).map_err(|error| {
        format!("cannot read it as a profiler trace: {error}{}", advice(&error))
    })?;
    Ok(events)
}

fn advice(error: &serde_json::Error) -> &'static str {
    match error.classify() {
        Category::Syntax => {
            "; the usual cause is that PyTorch's profiler does not escape quotes and backslashes in \
             names, so record again with with_stack=False, and with no quotes in the labels of \
             record_function"
        }
        Category::Eof => "; the file is cut short, so let export_chrome_trace finish",
        Category::Data | Category::Io => "",
    }
}

impl Events {
    fn count(&self) -> usize {
        let steps = self.profiler_steps.len() + self.optimiser_steps.len();
        self.memory.len() + self.failures.len() + steps
    }

    fn add(&mut self, fields: &Fields) -> Result<(), String> {
        let Fields { name: Name(name), category: Name(category), time, duration, args } = fields;
        let is_on_gpu = args.device_type.whole().is_some_and(|kind| GPU_TYPES.contains(&kind));
        let steps = match &name[..] {
            b"[memory]" if is_on_gpu => {
                let event = memory_event(fields)?;
                match event.bytes {
                    1.. => self.live.allocated()?,
                    _ => self.live.freed(),
                }
                return try_push(&mut self.memory, event);
            }
            b"[memory]" => {
                args.device_type.whole::<i64>().ok_or_else(|| lacks("Device Type"))?;
                self.has_other_memory = true;
                return Ok(());
            }
            b"[OutOfMemory]" if is_on_gpu => return try_push(&mut self.failures, device(args)?),
            // Each annotation is there again, with the times of its kernels.
            _ if category.starts_with(b"gpu_") => return Ok(()),
            _ if name.starts_with(b"ProfilerStep#") => &mut self.profiler_steps,
            _ if name.starts_with(b"Optimizer.step#") => &mut self.optimiser_steps,
            _ => return Ok(()),
        };
        match time.nanoseconds().zip(duration.nanoseconds()) {
            Some((start, length @ 0..)) => try_push(steps, (start, start.saturating_add(length))),
            _ => {
                self.unreadable_steps += 1;
                Ok(())
            }
        }
    }
}

fn lacks(key: &str) -> String {
    format!("a memory event has no number as its `{key}`")
}

fn device(args: &Args) -> Result<u16, String> {
    args.device.whole().ok_or_else(|| lacks("Device Id"))
}

fn memory_event(Fields { time, args, .. }: &Fields) -> Result<MemoryEvent, String> {
    let too_old = || lacks("Addr") + "; record it with PyTorch 1.10 or later";
    Ok(MemoryEvent {
        time: time.nanoseconds().ok_or_else(|| lacks("ts"))?,
        index: args.index.whole().unwrap_or(0),
        device: device(args)?,
        address: args.address.whole().ok_or_else(too_old)?,
        bytes: args.bytes.whole().ok_or_else(|| lacks("Bytes"))?,
        total_allocated: args.total_allocated.whole(),
        total_reserved: args.total_reserved.whole(),
    })
}

/// Reads a list of events, or an object that has one as its `traceEvents`.
struct EventList<'a> {
    events: &'a mut Events,
    most: usize,
    piece: &'a Piece,
}

impl<'de> DeserializeSeed<'de> for EventList<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for EventList<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(fields) = items.next_element()? {
            self.piece.start_next();
            self.events.add(&fields).map_err(Error::custom)?;
            if self.events.count() > self.most {
                return Err(Error::custom(format!(
                    "it may have at most {} events of memory and steps; profile fewer steps",
                    self.most
                )));
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(Name(key)) = items.next_key()? {
            self.piece.start_next();
            if key[..] == *b"traceEvents" {
                items.next_value_seed(EventList { events: self.events, ..self })?;
            } else {
                items.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
