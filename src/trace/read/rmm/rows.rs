//! Text to rows of cells.

use std::borrow::Cow;
use std::io::Read;

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::trace::read::Problem;
use crate::trace::read::lines::{Lines, TextLimits};

pub(super) const LIMITS: TextLimits =
    TextLimits { line_bytes: 1 << 16, lines: 50_000_000, text_bytes: 4 << 30 };

/// The lines of `input`, converted to UTF-8 if a byte order mark says that it is UTF-16.
pub(super) fn lines<'a>(input: impl Read + 'a, limits: TextLimits) -> Lines<'a> {
    Lines::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input), limits.line_bytes)
}

/// The cells of one row, which a quoted cell may spread over several lines.
pub(super) struct CsvRow {
    reader: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    /// How much of `text` and of `ends` is filled.
    used: (usize, usize),
}

impl CsvRow {
    pub fn new(separator: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(separator).build();
        Self { reader, text: Vec::new(), ends: Vec::new(), used: (0, 0) }
    }

    fn clear(&mut self) {
        self.used = (0, 0);
    }

    /// Takes one line as the whole row.
    pub fn set(&mut self, line: &[u8]) {
        self.clear();
        self.reader.reset();
        self.add(line);
    }

    /// Adds a line to the row, and says whether the row is complete.
    fn add(&mut self, line: &[u8]) -> bool {
        let (bytes, cells) = &mut self.used;
        // A byte of input adds at most one byte of text or one cell, so neither vector can fill up.
        self.text.resize(self.text.len().max(*bytes + line.len() + 2), 0);
        self.ends.resize(self.ends.len().max(*cells + line.len() + 2), 0);
        // An empty slice would tell the CSV reader that the file has ended.
        [line, b"\n"].into_iter().filter(|part| !part.is_empty()).any(|part| {
            let (result, _, more_bytes, more_cells) =
                self.reader.read_record(part, &mut self.text[*bytes..], &mut self.ends[*cells..]);
            (*bytes, *cells) = (*bytes + more_bytes, *cells + more_cells);
            result == ReadRecordResult::Record
        })
    }

    pub fn len(&self) -> usize {
        self.used.1
    }

    /// The text of a cell, trimmed. It is empty past the end of the row.
    pub fn cell(&self, index: usize) -> Cow<'_, str> {
        let Some(end) = self.ends[..self.len()].get(index) else { return "".into() };
        let bytes = &self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..*end];
        // Quotes are left over where a space came before them.
        let padding = |letter: char| letter.is_whitespace() || letter == '"';
        match str::from_utf8(bytes) {
            Ok(text) => text.trim_matches(padding).into(),
            // Not UTF-8, so read it as Latin-1: Windows writes the space in `1 000` as one byte.
            Err(_) => {
                let text: String = bytes.iter().copied().map(char::from).collect();
                text.trim_matches(padding).to_string().into()
            }
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cow<'_, str>> {
        (0..self.len()).map(|index| self.cell(index))
    }
}

pub(super) struct CsvRows<'a> {
    lines: Lines<'a>,
    limits: TextLimits,
    /// The lines passed so far.
    passed: u64,
    skip: u64,
    row: CsvRow,
}

impl<'a> CsvRows<'a> {
    /// The rows that follow the first `skip` lines.
    pub fn new(input: impl Read + 'a, separator: u8, skip: u64, limits: TextLimits) -> Self {
        Self { lines: lines(input, limits), limits, passed: 0, skip, row: CsvRow::new(separator) }
    }

    /// The next row that is not empty, and the line on which it starts.
    pub fn next(&mut self) -> Result<Option<(u64, &CsvRow)>, Problem> {
        let TextLimits { line_bytes, lines, text_bytes } = self.limits;
        let mut start = None;
        self.row.clear();
        loop {
            self.passed += 1;
            let at = |problem| (Some(start.unwrap_or(self.passed)), problem);
            if self.lines.consumed > text_bytes {
                return Err(at(format!("a log may have at most {text_bytes} bytes of text")));
            }
            let line = self.lines.next().map_err(|error| at(format!("cannot read on: {error}")))?;
            let is_open = start.is_some();
            if is_open && (line.is_none() || self.row.used.0 + self.row.len() > line_bytes) {
                return Err(at("a quote is never closed".into()));
            }
            let Some(line) = line else { return Ok(None) };
            if self.passed > lines {
                return Err(at(format!("a log may have at most {lines} lines")));
            }
            if self.passed <= self.skip || (!is_open && line.is_empty()) {
                continue;
            }
            let first = *start.get_or_insert(self.passed);
            if self.row.add(line) {
                if self.row.cells().any(|cell| !cell.is_empty()) {
                    return Ok(Some((first, &self.row)));
                }
                start = None;
                self.row.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::repeat;

    use super::*;

    #[test]
    fn each_limit_stops_an_endless_input() {
        let limits = TextLimits { line_bytes: 100, lines: 200, text_bytes: 1000 };
        let refusal = |input: &mut dyn Read| CsvRows::new(input, b',', 0, limits).next().err();
        let refused = |line, problem: &str| Some((Some(line), problem.to_string()));

        assert_eq!(
            refusal(&mut repeat(b',')),
            refused(1, "cannot read on: the line is longer than 100 bytes")
        );
        assert_eq!(refusal(&mut repeat(b'\n')), refused(201, "a log may have at most 200 lines"));
        assert_eq!(
            refusal(&mut b"\n\"".chain(repeat(b'\n'))),
            refused(2, "a quote is never closed")
        );
        assert_eq!(
            refusal(&mut format!("{:99}\n", ",").repeat(20).as_bytes()),
            refused(12, "a log may have at most 1000 bytes of text")
        );
    }
}
