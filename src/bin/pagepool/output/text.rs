//! Names and figures as people read them.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use pagepool::trace::measure::rounded;
use textwrap::{Options, WordSplitter};

/// Sentences are wrapped at this many characters.
const WIDTH: usize = 100;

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

/// Sentences for a terminal. Lines break only at spaces, so that names and options stay whole.
pub fn paragraph(text: &str, indent: &str) -> String {
    let options = Options::new(WIDTH).initial_indent(indent).subsequent_indent(indent);
    let options = options.break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options) + "\n"
}

/// As in `1.50 GiB` or `720 MiB`.
pub fn size(bytes: usize) -> String {
    rounded(bytes).replace(".00", "")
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
