//! A trace as every allocator gets it: allocations and frees, with no uses and no ends of steps.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use flate2::read::GzDecoder;

use crate::Result;

#[derive(Clone, Copy)]
pub struct Event {
    /// Zero for a free.
    pub bytes: usize,
    /// Where the replay keeps the buffer. Slots are used again, which keeps its own memory small.
    pub slot: u32,
    pub stream: u32,
}

#[derive(Default)]
pub struct Events {
    pub name: String,
    pub all: Vec<Event>,
    pub slots: usize,
    pub streams: usize,
    pub peak_live: usize,
}

impl Events {
    /// Reads a trace in pagepool's text format, gzipped or not.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let text: Box<dyn BufRead> = if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            Box::new(BufReader::new(GzDecoder::new(file)))
        } else {
            Box::new(file)
        };
        let name = path.file_prefix().unwrap_or_default().to_string_lossy().into();
        let mut events = Self { name, ..Self::default() };
        let (mut live, mut streams) = (HashMap::new(), HashMap::new());
        let (mut spare_slots, mut live_bytes) = (Vec::new(), 0_usize);
        for line in text.lines() {
            match line?.split_whitespace().collect::<Vec<_>>()[..] {
                ["a", id, bytes, stream] if bytes != "0" => {
                    let (bytes, next) = (bytes.parse()?, streams.len() as u32);
                    let stream = *streams.entry(stream.to_owned()).or_insert(next);
                    let slot = spare_slots.pop().unwrap_or(live.len() as u32);
                    let event = Event { bytes, slot, stream };
                    if live.insert(id.to_owned(), event).is_some() {
                        return Err(format!("buffer {id} is allocated twice").into());
                    }
                    live_bytes = live_bytes.checked_add(bytes).ok_or("the sizes overflow")?;
                    events.peak_live = events.peak_live.max(live_bytes);
                    events.slots = events.slots.max(live.len());
                    events.all.push(event);
                }
                ["f", id] => {
                    let Some(event) = live.remove(id) else { continue };
                    live_bytes -= event.bytes;
                    spare_slots.push(event.slot);
                    events.all.push(Event { bytes: 0, ..event });
                }
                _ => {}
            }
        }
        events.streams = streams.len();
        if events.all.is_empty() {
            Err("no allocations in the text format".into())
        } else {
            Ok(events)
        }
    }
}
