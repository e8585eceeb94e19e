//! Lines to events.

use std::io::Read;

use super::builder::{Builder, MAX_STREAMS};
use super::comments::Comments;
use super::foreign::with_formats;
use super::lines::{Lines, TextLimits};
use super::{Problem, quoted};
use crate::trace::Trace;

const LIMITS: TextLimits =
    TextLimits { line_bytes: 1 << 16, lines: 100_000_000, text_bytes: 4 << 30 };

pub(super) fn read(input: impl Read) -> Result<Trace, Problem> {
    parse(input, LIMITS, MAX_STREAMS)
}

fn parse(input: impl Read, limits: TextLimits, max_streams: usize) -> Result<Trace, Problem> {
    let mut lines = Lines::new(input, limits);
    let (mut builder, mut comments) = (Builder::new(max_streams), Comments::default());
    let mut add_lines = || {
        while let Some((number, line)) = lines.next()? {
            let at = |problem| (Some(number), problem);
            let (text, comment) =
                line.split_at(line.iter().position(|b| *b == b'#').unwrap_or(line.len()));
            if let [_, comment @ ..] = comment {
                comments
                    .add(&mut builder, &String::from_utf8_lossy(comment), number)
                    .map_err(at)?;
            }
            add_event(&mut builder, text).map_err(at)?;
        }
        Ok(())
    };
    // A file that fails before its first event is most likely no trace at all.
    add_lines().map_err(|(line, problem): Problem| {
        (line, if builder.is_empty() { with_formats(&problem) } else { problem })
    })?;
    if builder.is_empty() {
        return Err((None, "the trace has no events".into()));
    }
    let mut trace = builder.finish().map_err(|problem| (None, problem))?;
    comments.finish(&mut trace);
    Ok(trace)
}

fn add_event(builder: &mut Builder, text: &[u8]) -> Result<(), String> {
    let text = str::from_utf8(text).map_err(|_| "this is not UTF-8 text")?;
    // Traces that were joined may each have begun with a byte order mark.
    let mut words = text.trim_start_matches('\u{feff}').split_whitespace();
    match words.next() {
        None => Ok(()),
        Some("a" | "A") => {
            let [id, bytes, stream] = numbers(words, "a", ["ID", "BYTES", "STREAM"])?;
            builder.allocate(id, bytes, stream)
        }
        Some("u" | "U") => {
            let [id, stream] = numbers(words, "u", ["ID", "STREAM"])?;
            builder.use_on(id, stream)
        }
        Some("f" | "F") => numbers(words, "f", ["ID"]).and_then(|[id]| builder.free(id)),
        Some("s" | "S") => numbers(words, "s", []).and_then(|[]| builder.end_step()),
        Some(other) => {
            Err(format!("unknown event {}; a line starts with a, u, f, s or #", quoted(other)))
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_stops_an_endless_input() {
        let limits = TextLimits { line_bytes: 100, lines: 50, text_bytes: 1000 };
        let refusal = |input: &mut dyn Read| parse(b"s\n".chain(input), limits, 2).unwrap_err();
        let refused = |line, problem: &str| (Some(line), problem.to_string());

        assert_eq!(
            refusal(&mut std::io::repeat(b'#')),
            refused(2, "cannot read on: the line is longer than 100 B")
        );
        assert_eq!(
            refusal(&mut std::io::repeat(b'\n')),
            refused(51, "the file may have at most 50 lines")
        );
        assert_eq!(
            refusal(&mut format!("{:99}\n", "#").repeat(20).as_bytes()),
            refused(11, "the file may have at most 1000 B of text")
        );
        assert_eq!(
            refusal(&mut "a 1 1 7\na 2 1 8\nu 1 8\nu 1 9".as_bytes()),
            refused(5, "a trace may have at most 2 streams")
        );
    }
}
