//! The CSV log of RMM's logging adaptor, as written or after a spreadsheet.
//!
//! Cells may be quoted, and separated by commas, semicolons, tabs or bars. Columns may be moved or
//! added, rows may be empty, and titles may stand above the header. A log with RMM's six columns in
//! order needs no header. Rows that were sorted, deleted or joined are refused where that shows.

mod layout;
mod numbers;
mod order;
mod rows;

use std::io::Read;

use hashbrown::HashMap;

pub(super) use self::layout::CsvLayout;
use self::layout::{ACTIONS, CsvColumn, CsvColumns, is_header};
use self::numbers::{handle, size};
use self::order::SortCheck;
use self::rows::{CsvRow, CsvRows, LIMITS};
use super::builder::MAX_STREAMS;
use super::history::{Allocation, Change, History};
use super::{Problem, quoted};
use crate::trace::Trace;

const GAPS: &str = "were rows deleted, filtered or sorted, or two logs joined?";

/// `cudaStreamLegacy`, another name for stream 0.
const LEGACY_STREAM: u64 = 1;
/// `cudaStreamPerThread`, one name for a stream in each thread.
const PER_THREAD_STREAM: u64 = 2;

/// Whether a file that starts with this text is RMM's debug log, `rmm_log.txt`. Its lines start as
/// `[THREAD][TIME][LEVEL]`, or in later versions as `[RMM]`.
pub(super) fn is_debug_log(text: &[u8]) -> bool {
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let line = String::from_utf8_lossy(line).replace(' ', "");
    let Some(fields) = line.strip_prefix('[') else { return false };
    let fields: Vec<_> = fields.split(']').map(|field| field.trim_start_matches('[')).collect();
    let levels = ["trace", "debug", "info", "warning", "warn", "error", "critical"];
    match fields[..] {
        ["RMM", _, ..] => true,
        [thread, _, level, _, ..] => thread.parse::<u64>().is_ok() && levels.contains(&level),
        _ => false,
    }
}

pub(super) fn read(input: impl Read, layout: &CsvLayout) -> Result<Trace, Problem> {
    let mut log = LogReader {
        columns: layout.columns().map_err(|problem| (Some(layout.skip), problem))?,
        history: History::default(),
        order: SortCheck::default(),
        thread_streams: HashMap::new(),
    };
    let mut rows = CsvRows::new(input, layout.separator, layout.skip, LIMITS);
    let mut cut_line = None;
    while let Some((line, row)) = rows.next()? {
        let Err(problem) = log.add(row, line) else { continue };
        // A process that is killed leaves half a row.
        if !log.columns.is_short(row) || !matches!(rows.next(), Ok(None)) {
            return Err((Some(line), problem));
        }
        cut_line = Some(line);
        break;
    }
    let mut trace = log.finish()?;
    trace.notes.extend(cut_line.map(|line| format!("left out line {line}, which is cut short")));
    Ok(trace)
}

struct LogReader {
    columns: CsvColumns,
    history: History,
    order: SortCheck,
    thread_streams: HashMap<String, u64>,
}

impl LogReader {
    fn add(&mut self, row: &CsvRow, line: u64) -> Result<(), String> {
        self.columns.check_width(row)?;
        let [thread, time, action, pointer, bytes, stream] =
            CsvColumn::ALL.map(|c| self.columns.cell(row, c));
        self.order.add(&time, &thread, line);
        let is = |name: &str| action.eq_ignore_ascii_case(name);
        if is("allocate failure") {
            // A failure's size is not parsed: it is often so large that a spreadsheet rounded it.
            self.history.failed_requests += 1;
            return Ok(());
        }
        if !ACTIONS.into_iter().any(is) {
            return Err(if is_header(row) {
                "a second header; each log is of one device and one run, so give them apart".into()
            } else {
                format!(
                    "Action must be allocate, free, deallocate or allocate failure, not {}",
                    quoted(&action)
                )
            });
        }
        let block = Allocation {
            address: handle("Pointer", &pointer)?,
            bytes: size(&bytes)?,
            stream: self.stream(&stream, &thread)?,
        };
        let changes: &[_] = match (is("allocate"), block.address, block.bytes) {
            // All empty buffers have the null pointer, so they cannot be matched with their frees.
            (true, 0, 0) => &[Change::Allocate(block), Change::Free(block)],
            (false, 0, _) => &[],
            (true, 0, _) => return Err("Pointer is null, though Size is above zero".into()),
            (true, ..) => &[Change::Allocate(block)],
            (false, ..) => &[Change::Free(block)],
        };
        changes.iter().try_for_each(|change| self.history.push(line, *change))
    }

    fn stream(&mut self, text: &str, thread: &str) -> Result<u64, String> {
        match handle("Stream", text)? {
            LEGACY_STREAM => Ok(0),
            PER_THREAD_STREAM => {
                let known = self.thread_streams.len();
                if known > MAX_STREAMS {
                    return Err(format!("a trace may have at most {MAX_STREAMS} streams"));
                }
                // Each thread gets a made-up handle near `u64::MAX`, where no real stream lies.
                Ok(*self.thread_streams.entry_ref(thread).or_insert(u64::MAX - known as u64))
            }
            stream => Ok(stream),
        }
    }

    fn finish(self) -> Result<Trace, Problem> {
        let order = self.order.finish().map_err(|(line, problem)| (Some(line), problem))?;
        if self.history.is_empty() {
            let problem = "the log has no allocations; turn logging on before the work, and let \
                           the process exit so that the log is written out";
            return Err((None, problem.into()));
        }
        let mut trace = self.history.to_trace(GAPS)?;
        trace.notes.extend(order);
        Ok(trace)
    }
}
