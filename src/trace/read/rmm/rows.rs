//! Text to rows of cells.

use std::borrow::Cow;
use std::io::Read;

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

use crate::trace::read::Problem;
use crate::trace::read::lines::{Lines, TextLimits};

pub(super) const LIMITS: TextLimits =
    TextLimits { line_bytes: 1 << 16, lines: 50_000_000, text_bytes: 4 << 30 };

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
        match String::from_utf8_lossy(bytes) {
            Cow::Borrowed(text) => text.trim_matches(padding).into(),
            not_utf8 => not_utf8,
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cow<'_, str>> {
        (0..self.len()).map(|index| self.cell(index))
    }
}

pub(super) struct CsvRows<'a> {
    lines: Lines<'a>,
    max_row: usize,
    skip: u64,
    row: CsvRow,
}

impl<'a> CsvRows<'a> {
    /// The rows that follow the first `skip` lines.
    pub fn new(input: impl Read + 'a, separator: u8, skip: u64, limits: TextLimits) -> Self {
        let lines = Lines::new(input, limits);
        Self { lines, max_row: limits.line_bytes, skip, row: CsvRow::new(separator) }
    }

    /// The next row that is not empty, and the line on which it starts.
    pub fn next(&mut self) -> Result<Option<(u64, &CsvRow)>, Problem> {
        let mut start = None;
        self.row.clear();
        while let Some((number, line)) = self.lines.next()? {
            if number <= self.skip || (start.is_none() && line.is_empty()) {
                continue;
            }
            let first = *start.get_or_insert(number);
            if self.row.add(line) {
                if self.row.cells().any(|cell| !cell.is_empty()) {
                    return Ok(Some((first, &self.row)));
                }
                start = None;
                self.row.clear();
            } else if self.row.used.0 + self.row.len() > self.max_row {
                break;
            }
        }
        start.map_or(Ok(None), |_| Err((start, "a quote is never closed".into())))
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
            refused(1, "cannot read on: the line is longer than 100 B")
        );
        assert_eq!(
            refusal(&mut repeat(b'\n')),
            refused(201, "the file may have at most 200 lines")
        );
        assert_eq!(
            refusal(&mut b"\n\"".chain(repeat(b'\n'))),
            refused(2, "a quote is never closed")
        );
        assert_eq!(
            refusal(&mut format!("{:99}\n", ",").repeat(20).as_bytes()),
            refused(11, "the file may have at most 1000 B of text")
        );
    }
}
