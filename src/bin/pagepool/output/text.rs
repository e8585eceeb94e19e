//! Names and figures as people read them.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

/// A line on stderr. There is nowhere to report a failure to write it.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

/// Spells out what could break a line, steer a terminal or turn text around.
pub fn printable(text: &str) -> String {
    let show = |c: char| {
        // `escape_debug` escapes a combining accent only at the start, so put a letter first.
        let is_plain = "'\"\\".contains(c) || format!("a{c}").escape_debug().count() == 2;
        if is_plain { c.to_string() } else { c.escape_debug().to_string() }
    };
    text.chars().map(show).collect()
}

/// Escapes text for an element or an attribute, in HTML and SVG.
pub fn markup(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(printable(text), |text, (c, entity)| text.replace(*c, entity))
}

/// A byte count in the largest unit that it has one of, as in `1.5 GiB`.
pub fn size(bytes: usize) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units.into_iter().find(|(shift, _)| bytes >> shift > 0).unwrap_or((0, "B"));
    let number = format!("{:.2}", bytes as f64 / (1_u64 << shift) as f64);
    format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.'))
}

pub fn mib(bytes: usize) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// A dash stands for a figure that cannot be known.
pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

pub fn number(value: Option<f64>, decimals: usize) -> String {
    or_dash(value.map(|value| format!("{value:.decimals$}")))
}

pub fn percent(share: Option<f64>) -> String {
    number(share.map(|share| 100.0 * share), 2)
}
