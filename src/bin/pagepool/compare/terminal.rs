//! A comparison as text: the verdicts, and then the tables.

use super::results::{Comparison, Section};
use super::tables;
use crate::output::text::printable;

/// Sentences are wrapped at this many characters.
const WIDTH: usize = 100;

pub fn render(comparison: &Comparison) -> String {
    let mut text: String = comparison.sections.iter().map(verdict).collect();
    text += &format!("{}\n\n", printable(&tables::device_line(comparison)));
    for section in &comparison.sections {
        let heading = format!("{}: {}", section.workload.name, tables::outline(&section.workload));
        text += &format!("{}\n\n{}", printable(&heading), tables::table(section).plain());
        text.extend(tables::notes(section).iter().map(|note| printable(note) + "\n"));
        text += "\n";
    }
    for (title, table) in tables::summaries(comparison) {
        text += &format!("{title}\n\n{}\n", table.markdown());
    }
    text + &wrapped(&tables::legend(comparison), "")
}

fn verdict(Section { workload, verdict, .. }: &Section) -> String {
    let sentences = [&verdict.summary].into_iter().chain(&verdict.cause).chain(&verdict.caveats);
    let sentences: String = sentences.map(|sentence| wrapped(sentence, "  ")).collect();
    format!("{}\n{sentences}\n", printable(&workload.name))
}

fn wrapped(text: &str, indent: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
