//! A table of text, for a terminal, for Markdown or for a page. Each form escapes its cells.

use crate::output::text::{markup, or_dash, printable};

/// The first row has the headings, and the first column the names.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Self {
        Self(vec![headings.into_iter().map(String::from).collect()])
    }

    /// Adds a row, which must have a cell for each heading.
    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.0.push(row.into_iter().collect());
    }

    /// Leaves out the columns that have only dashes.
    pub fn without_empty_columns(self) -> Self {
        let is_used = |column: &usize| self.0[1..].iter().any(|row| row[*column] != or_dash(None));
        let used: Vec<_> = (0..self.0[0].len()).filter(is_used).collect();
        Self(
            self.0
                .iter()
                .map(|row| used.iter().map(|column| row[*column].clone()).collect())
                .collect(),
        )
    }

    pub fn plain(&self) -> String {
        self.aligned(printable).iter().map(|row| row.join("  ") + "\n").collect()
    }

    pub fn markdown(&self) -> String {
        let rows = self.aligned(|cell| printable(cell).replace('|', "\\|"));
        let rule = |(column, heading): (usize, &String)| {
            "-".repeat(heading.chars().count() + 1) + if column == 0 { "-|" } else { ":|" }
        };
        let mut lines: Vec<_> =
            rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
        lines.insert(1, format!("|{}\n", rows[0].iter().enumerate().map(rule).collect::<String>()));
        lines.concat()
    }

    pub fn html(&self) -> String {
        let line = |(index, row): (usize, &Vec<String>)| {
            let tag = if index == 0 { "th" } else { "td" };
            let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", markup(cell)));
            format!("<tr>{}</tr>\n", cells.collect::<String>())
        };
        let lines: String = self.0.iter().enumerate().map(line).collect();
        format!("<div class=\"wide\"><table>\n{lines}</table></div>\n")
    }

    fn aligned(&self, escape: fn(&str) -> String) -> Vec<Vec<String>> {
        let escaped = |row: &Vec<String>| row.iter().map(|cell| escape(cell)).collect();
        let mut rows: Vec<Vec<_>> = self.0.iter().map(escaped).collect();
        for column in 0..rows[0].len() {
            let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            for cell in rows.iter_mut().map(|row| &mut row[column]) {
                // Padded by hand, since `format!` takes widths up to 65,535 only.
                let padding = " ".repeat(width - cell.chars().count());
                cell.insert_str(if column == 0 { cell.len() } else { 0 }, &padding);
            }
        }
        rows
    }
}
