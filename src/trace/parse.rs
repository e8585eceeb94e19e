//! Lines to events.

use std::io::Read;
use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use slab::Slab;

use super::lines::Lines;
use super::{Event, Trace};

/// They keep a wrong or runaway file from taking all memory or time.
pub(super) struct Limits {
    line_bytes: usize,
    /// Comments and blank lines count too, so this bounds events and time alike.
    lines: u64,
    text_bytes: u64,
    streams: usize,
}

pub(super) const LIMITS: Limits =
    Limits { line_bytes: 1 << 16, lines: 100_000_000, text_bytes: 4 << 30, streams: 1 << 16 };

#[derive(Default)]
struct Parser {
    events: Vec<Event>,
    /// The slot of each live id.
    live: HashMap<u64, u32>,
    slots: Slab<()>,
    most_slots: usize,
    streams: HashMap<u64, u16>,
    step_time: Option<Duration>,
}

/// The error is a line number, if it has one, and a message.
pub(super) fn parse(input: impl Read, limits: &Limits) -> Result<Trace, (Option<u64>, String)> {
    let mut lines = Lines::new(input, limits.line_bytes).map_err(|e| (None, e.to_string()))?;
    let mut parser = Parser::default();
    for number in 1.. {
        let at = |problem| (Some(number), problem);
        let line = match lines.next() {
            Ok(Some(line)) => line,
            Ok(None) => break,
            Err(error) => return Err(at(format!("cannot read on: {error}"))),
        };
        if number > limits.lines {
            return Err(at(format!("a trace may have at most {} events or lines", limits.lines)));
        }
        parser.line(line, limits).map_err(at)?;
        if lines.consumed > limits.text_bytes {
            return Err(at(format!(
                "a trace may have at most {} bytes of text",
                limits.text_bytes
            )));
        }
    }
    let Parser { events, most_slots, streams, step_time, .. } = parser;
    if events.is_empty() {
        return Err((None, "the trace has no events".into()));
    }
    Ok(Trace { events, slots: most_slots, streams: streams.len(), step_time })
}

impl Parser {
    fn line(&mut self, line: &[u8], limits: &Limits) -> Result<(), String> {
        let (text, comment) =
            line.split_at(line.iter().position(|b| *b == b'#').unwrap_or(line.len()));
        if self.step_time.is_none() && self.events.is_empty() {
            self.step_time = step_time(&String::from_utf8_lossy(comment));
        }
        let text = str::from_utf8(text).map_err(|_| "this is not text; is the file a trace?")?;
        let mut words = text.split_whitespace();
        let event = match words.next() {
            None => return Ok(()),
            Some("a" | "A") => {
                let [id, bytes, stream] = numbers(words, "a", ["ID", "BYTES", "STREAM"])?;
                let stream = self.stream(stream, limits)?;
                Event::Allocate { slot: self.claim(id)?, stream, bytes: bytes as usize }
            }
            Some("u" | "U") => {
                let [id, stream] = numbers(words, "u", ["ID", "STREAM"])?;
                let slot = *self.live.get(&id).ok_or_else(|| not_live(id))?;
                Event::Use { slot, stream: self.stream(stream, limits)? }
            }
            Some("f" | "F") => {
                let [id] = numbers(words, "f", ["ID"])?;
                let slot = self.live.remove(&id).ok_or_else(|| not_live(id))?;
                self.slots.remove(slot as usize);
                Event::Free { slot }
            }
            Some("s" | "S") => numbers(words, "s", []).map(|[]| Event::Step)?,
            Some(other) => {
                return Err(format!(
                    "unknown event {}; a line starts with a, u, f, s or #",
                    quoted(other)
                ));
            }
        };
        self.events.push(event);
        Ok(())
    }

    fn claim(&mut self, id: u64) -> Result<u32, String> {
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(format!("buffer {id} is allocated again while it is live"));
        };
        let slot = self.slots.insert(());
        self.most_slots = self.most_slots.max(slot + 1);
        Ok(*entry.insert(slot as u32))
    }

    fn stream(&mut self, name: u64, limits: &Limits) -> Result<u16, String> {
        let next = self.streams.len();
        match self.streams.entry(name) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) if next < limits.streams => Ok(*new.insert(next as u16)),
            Entry::Vacant(_) => Err(format!("a trace may have at most {next} streams")),
        }
    }
}

fn not_live(id: u64) -> String {
    format!("buffer {id} is not live: it was never allocated, or is already freed")
}

/// Safe to print, whatever the file held.
fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}

/// The rest of a line, which must be exactly these numbers.
fn numbers<'a, const N: usize>(
    mut words: impl Iterator<Item = &'a str>,
    event: &str,
    names: [&str; N],
) -> Result<[u64; N], String> {
    let form = || format!("the form is `{}`", [&[event], &names[..]].concat().join(" "));
    let mut values = [0; N];
    for (value, name) in values.iter_mut().zip(names) {
        let word = words.next().ok_or_else(|| format!("{name} is missing; {}", form()))?;
        *value = word.parse().map_err(|_| {
            format!("{name} must be a whole number from 0 to 2^64 - 1, not {}", quoted(word))
        })?;
    }
    match words.next() {
        Some(extra) => Err(format!("unexpected {}; {}", quoted(extra), form())),
        None => Ok(values),
    }
}

fn step_time(comment: &str) -> Option<Duration> {
    let comment = comment.to_lowercase().split_whitespace().collect::<String>();
    let milliseconds: f64 = comment.split_once("medianstep")?.1.split_once("ms")?.0.parse().ok()?;
    Duration::try_from_secs_f64(milliseconds / 1e3).ok().filter(|time| !time.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_stops_an_endless_input() {
        let limits = Limits { line_bytes: 100, lines: 50, text_bytes: 1000, streams: 2 };
        let refusal = |input: &mut dyn Read| parse(input, &limits).unwrap_err();
        let refused = |line, problem: &str| (Some(line), problem.to_string());

        assert_eq!(
            refusal(&mut std::io::repeat(b'#')),
            refused(1, "cannot read on: the line is longer than 100 bytes")
        );
        assert_eq!(
            refusal(&mut std::io::repeat(b'\n')),
            refused(51, "a trace may have at most 50 events or lines")
        );
        assert_eq!(
            refusal(&mut format!("{:99}\n", "#").repeat(20).as_bytes()),
            refused(11, "a trace may have at most 1000 bytes of text")
        );
        assert_eq!(
            refusal(&mut "a 1 1 7\na 2 1 8\nu 1 8\nu 1 9".as_bytes()),
            refused(4, "a trace may have at most 2 streams")
        );
    }
}
