//! Rows of text as a table for a terminal, for Markdown or for a page. Each form escapes its cells.

use comfy_table::{CellAlignment, Table, presets};

use crate::output::text::{markup, printable};

/// The first row has the headings, and the first column the names.
pub type Rows = Vec<Vec<String>>;

pub fn plain(rows: &Rows) -> String {
    let mut table = aligned(rows, printable);
    table.load_style(presets::NOTHING);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

pub fn markdown(rows: &Rows) -> String {
    let mut table = aligned(rows, |cell| printable(cell).replace('|', "\\|"));
    format!("{}\n", table.load_style(presets::ASCII_MARKDOWN))
}

pub fn html(rows: &Rows) -> String {
    let line = |(index, row): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", markup(cell)));
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let lines: String = rows.iter().enumerate().map(line).collect();
    format!("<div class=\"wide\"><table>\n{lines}</table></div>\n")
}

fn aligned(rows: &Rows, escape: fn(&str) -> String) -> Table {
    let mut rows = rows.iter().map(|row| row.iter().map(|cell| escape(cell)));
    let mut table = Table::new();
    table.set_header(rows.next().into_iter().flatten()).add_rows(rows);
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}
