//! A comparison as text: the verdicts, and then the tables.

use super::results::{Comparison, Section};
use super::tables;
use crate::output::table;
use crate::output::text::{paragraph, printable};

pub fn render(comparison: &Comparison) -> String {
    let mut text: String = comparison.sections.iter().map(verdict).collect();
    text += &format!("{}\n\n", printable(&tables::device_line(comparison)));
    for section in &comparison.sections {
        let heading = format!("{}: {}", section.workload.name, tables::outline(&section.workload));
        text += &format!("{}\n\n{}", printable(&heading), table::plain(&tables::table(section)));
        text.extend(tables::notes(section).iter().map(|note| paragraph(note, "")));
        text += "\n";
    }
    for (title, rows) in tables::summaries(comparison) {
        text += &format!("{title}\n\n{}\n", table::markdown(&rows));
    }
    text + &paragraph(&tables::legend(comparison), "")
}

fn verdict(Section { workload, verdict, .. }: &Section) -> String {
    let sentences = [&verdict.summary].into_iter().chain(&verdict.cause).chain(&verdict.caveats);
    let sentences: String = sentences.map(|sentence| paragraph(sentence, "  ")).collect();
    format!("{}\n{sentences}\n", printable(&workload.name))
}
