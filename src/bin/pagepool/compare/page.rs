//! A comparison as one web page, with no scripts and nothing to fetch.

use super::results::Comparison;
use super::{plots, tables};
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
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1250px; margin: 2em auto; padding: 0 1em; }
h2 { margin: 2em 0 0; }
h2, p { overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 8px; text-align: right; white-space: nowrap; border-bottom: 1px solid #8884; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
svg { display: block; max-width: 100%; height: auto; margin: 1.5em 0; }
</style>
</head>
<body>
<h1>pagepool compare</h1>
"#;

pub fn render(comparison: &Comparison) -> String {
    let paragraph = |text: &str| format!("<p>{}</p>\n", markup(text));
    let mut page = format!("{START}{HEAD}");
    page += &paragraph(&tables::device_line(comparison));
    page += &paragraph(&tables::LEGEND.replace('\n', " "));
    for (title, table) in tables::summaries(comparison) {
        page += &format!("<h3>{}</h3>\n{}", markup(title), table.html());
    }
    for section in &comparison.sections {
        page += &format!("<h2>{}</h2>\n", markup(&section.workload.name));
        page += &paragraph(&tables::outline(&section.workload));
        page += &tables::table(section).html();
        page.extend(tables::notes(section).iter().map(|note| paragraph(note)));
        page += &plots::over_time(section);
        page += &plots::bucket_memory(section);
        page += &plots::bucket_requests(section);
    }
    page + "</body>\n</html>\n"
}
