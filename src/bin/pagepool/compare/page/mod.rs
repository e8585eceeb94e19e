//! A comparison as one web page, with no scripts and nothing to fetch.

mod buckets;
mod curves;
mod svg;

use super::results::{Comparison, Section};
use super::tables;
use crate::input::traces::notes;
use crate::output::table;
use crate::output::text::markup;

/// The first lines of a page. A later run knows by them that it may replace the file.
pub const START: &str = "<!DOCTYPE html>\n<!-- Written by pagepool compare. -->\n";

const HEAD: &str = r#"<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>pagepool compare</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 1em auto; padding: 0 1em; }
h1 { font-size: 15px; font-weight: normal; opacity: .7; margin: 0; }
h2 { font-size: 20px; margin: .4em 0 0; }
h3 { font-size: 15px; margin: 1.2em 0 .2em; }
section + section, .wide + section { margin-top: 2.5em; }
p, ul, details { margin: .4em 0; }
h2, p, li { overflow-wrap: anywhere; }
.verdict { border-left: 4px solid #3b82d9; padding-left: .8em; margin: .6em 0; }
.small { font-size: 13px; opacity: .8; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 8px; text-align: right; white-space: nowrap; border-bottom: 1px solid #8884; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
svg { display: block; max-width: 100%; height: auto; margin: .6em 0; }
</style>
</head>
<body>
<h1>pagepool compare</h1>
"#;

pub fn render(comparison: &Comparison) -> String {
    let mut page = format!("{START}{HEAD}");
    if comparison.sections.len() > 1 {
        let line = |one: &Section| {
            format!(
                "<li><b>{}</b>. {}</li>\n",
                markup(&one.workload.name),
                markup(&one.verdict.summary)
            )
        };
        page +=
            &format!("<ul>\n{}</ul>\n", comparison.sections.iter().map(line).collect::<String>());
    }
    for (title, rows) in tables::summaries(comparison) {
        page += &format!("<h3>{}</h3>\n{}", markup(title), table::html(&rows));
    }
    page.extend(comparison.sections.iter().map(section));
    let footer = format!("{} {}", tables::device_line(comparison), tables::legend(comparison));
    page + &small(&footer) + "</body>\n</html>\n"
}

fn small(text: &str) -> String {
    format!("<p class=\"small\">{}</p>\n", markup(text))
}

fn section(section @ Section { workload, verdict, .. }: &Section) -> String {
    let mut html = format!("<section>\n<h2>{}</h2>\n", markup(&workload.name));
    html += &format!("<div class=\"verdict\">\n<p><b>{}</b></p>\n", markup(&verdict.summary));
    html.extend(verdict.cause.iter().map(|cause| format!("<p>{}</p>\n", markup(cause))));
    html.extend(verdict.caveats.iter().map(|caveat| small(caveat)));
    html += "</div>\n";
    html += &curves::render(section);
    html += &small(&tables::outline(workload));
    html += &table::html(&tables::table(section));
    html.extend(tables::notes(section).iter().map(|note| small(note)));
    let item = |note: &String| format!("<li>{}</li>\n", markup(note));
    let notes: String = notes(&workload.trace).iter().map(item).collect();
    if !notes.is_empty() {
        html += &format!("<h3>Notes on the file</h3>\n<ul class=\"small\">\n{notes}</ul>\n");
    }
    let buckets = buckets::render(section);
    if !buckets.is_empty() {
        html += &format!("<details><summary>Each pool's buckets</summary>\n{buckets}</details>\n");
    }
    html + "</section>\n"
}
