//! Finds a log's separator, its header, and the place of each column.

use std::borrow::Cow;

use super::numbers::REFORMATTED;
use super::rows::{CsvRow, LIMITS};
use crate::trace::read::lines::Lines;

/// A title, export details or `sep=;` may come before the header.
const MAX_HEADER_LINE: u64 = 20;

/// The columns of a log, in the order that RMM writes them.
#[derive(Clone, Copy)]
pub(super) enum CsvColumn {
    Thread,
    Time,
    Action,
    Pointer,
    Size,
    Stream,
}

impl CsvColumn {
    pub const ALL: [Self; 6] =
        [Self::Thread, Self::Time, Self::Action, Self::Pointer, Self::Size, Self::Stream];
}

const NAMES: [&str; 6] = ["Thread", "Time", "Action", "Pointer", "Size", "Stream"];

/// Some versions write `deallocate` for `free`.
pub(super) const ACTIONS: [&str; 4] = ["allocate", "free", "deallocate", "allocate failure"];

pub(in crate::trace::read) struct CsvLayout {
    pub(super) separator: u8,
    /// The lines before the first row, of which the header is the last.
    pub(super) skip: u64,
    /// The header's cells.
    names: Vec<String>,
}

impl CsvLayout {
    /// The layout of a file that starts with these bytes, if it is a log.
    pub fn find(start: &[u8]) -> Option<Self> {
        let mut lines = Lines::new(start, LIMITS);
        let separators = b",;\t|".iter().filter(|separator| start.contains(separator));
        let mut rows: Vec<_> =
            separators.map(|&separator| (separator, CsvRow::new(separator))).collect();
        for number in 1..=MAX_HEADER_LINE {
            let (_, line) = lines.next().ok()??;
            for (separator, row) in &mut rows {
                // A trace's comment may well quote the header of a log.
                row.set(line.split(|byte| *byte == b'#').next()?);
                let (skip, names) = if is_header(row) {
                    row.set(line);
                    (number, row.cells().map(String::from).collect())
                } else if number == 1 && is_bare_row(row) {
                    (0, NAMES.map(String::from).into())
                } else {
                    continue;
                };
                return Some(Self { separator: *separator, skip, names });
            }
        }
        None
    }

    pub(super) fn columns(&self) -> Result<CsvColumns, String> {
        let mut places = [None; 6];
        for (column, name) in NAMES.into_iter().enumerate() {
            let mut found =
                (0..self.names.len()).filter(|i| self.names[*i].eq_ignore_ascii_case(name));
            places[column] = found.next();
            if found.next().is_some() {
                return Err(format!("two columns are called {name}; delete or rename one"));
            }
            if places[column].is_none() && column >= CsvColumn::Action as usize {
                return Err(format!(
                    "the {name} column is missing; RMM writes {}",
                    NAMES.join(",")
                ));
            }
        }
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok(CsvColumns { places, named, width: self.names.len() })
    }
}

/// Whether `row` is a header. Half of the names are enough, so that a log that lacks a column is
/// still recognised, and gets an error that names the column.
pub(super) fn is_header(row: &CsvRow) -> bool {
    let has = |name: &&str| row.cells().any(|cell| cell.eq_ignore_ascii_case(name));
    NAMES.into_iter().filter(has).count() >= 3
}

/// Whether `row` is a log's data row, as on the first line of a log that has lost its header.
fn is_bare_row(row: &CsvRow) -> bool {
    let action = row.cell(CsvColumn::Action as usize);
    row.len() == NAMES.len() && ACTIONS.contains(&&*action)
}

pub(super) struct CsvColumns {
    places: [Option<usize>; 6],
    /// The number of the header's cells, without the empty ones at its end. `width` has them all.
    named: usize,
    width: usize,
}

impl CsvColumns {
    /// The row's cell in `column`, which is empty if the log has no such column.
    pub fn cell<'a>(&self, row: &'a CsvRow, column: CsvColumn) -> Cow<'a, str> {
        self.places[column as usize].map_or("".into(), |place| row.cell(place))
    }

    pub fn is_short(&self, row: &CsvRow) -> bool {
        self.places.iter().flatten().any(|place| *place >= row.len())
    }

    /// Refuses a row whose cells may not be under their names.
    pub fn check_width(&self, row: &CsvRow) -> Result<(), String> {
        let cause = if self.is_short(row) {
            "is it cut short, or does it have another separator?"
        } else if row.len() > self.width && row.cells().skip(self.named).any(|c| !c.is_empty()) {
            &format!("if a cell holds the separator without quotes, {REFORMATTED}")
        } else {
            return Ok(());
        };
        Err(format!("the header has {} cells and this row {}; {cause}", self.width, row.len()))
    }
}
