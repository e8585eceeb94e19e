//! Reading a file into a [`Trace`]. The formats are our own (`native`), RMM's logs (`rmm`), and
//! PyTorch's snapshots (`snapshot`) and profiler traces (`profile`). The last three record addresses
//! and may start mid-run, so they go through `history`; all end in `builder`, which checks the events.

mod builder;
mod capped;
mod comments;
mod foreign;
mod history;
mod json;
mod lines;
mod native;
mod profile;
mod pytorch;
mod rmm;
mod room;
mod snapshot;

use std::io::Read;

use self::foreign::with_formats;
use super::Trace;
use crate::unpack;

/// Why a file is refused: the line at fault, if there is one, and a message.
type Problem = (Option<u64>, String);

/// Reads a file of any format, in any form that [`unpack`] undoes.
pub(super) fn any_format(input: impl Read, device: Option<usize>) -> Result<Trace, Problem> {
    let (start, input) = unpack::open(input).map_err(|error| (None, error.to_string()))?;
    by_start(&start, input, device)
        .map_err(|problem| foreign::refusal(&start).map_or(problem, |known| (None, known)))
}

/// Tells the format by the first bytes of `input`, and reads it. No valid trace starts as another
/// format does, so whatever is not recognised is read as a trace.
fn by_start(start: &[u8], input: impl Read, device: Option<usize>) -> Result<Trace, Problem> {
    let refuse = |problem: &str| Err((None, problem.into()));
    let text = start.trim_ascii_start();
    match (start, rmm::CsvLayout::find(start), text) {
        ([0x80, 2..=5, _, ..], ..) => snapshot::from_pickle(input, device),
        ([b'(', b'd' | b'l', b'p', ..] | [b'}' | b']', b'q', 0, ..], ..) => {
            refuse("this is a pickle of protocol 0 or 1; save it with protocol 2 to 5")
        }
        ([b'P', b'K', 3, 4, ..], ..) => refuse(&with_formats(
            "this is a zip archive; unpack it, save a spreadsheet as CSV, \
             or write a snapshot with _dump_snapshot instead of torch.save",
        )),
        (_, None, _) if rmm::is_debug_log(text) => refuse(
            "this is RMM's debug log, which lists no allocations; for the CSV log that does, call \
             rmm.reinitialize(logging=True, log_file_name=\"rmm.csv\")",
        ),
        (_, None, [b'{' | b'[', ..]) if profile::is_one(text) => profile::read(input, device),
        (_, None, [b'{' | b'[', ..]) => snapshot::from_json(input, device),
        _ if device.is_some() => {
            refuse("only a PyTorch snapshot or profiler trace has devices to choose from")
        }
        (_, Some(layout), _) => rmm::read(input, &layout),
        (_, None, _) => native::read(input),
    }
}

/// A word from a file, for an error message: escaped and cut short, whatever the file held.
fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}

/// A count with its noun, as in `1 buffer` and `2 buffers`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
