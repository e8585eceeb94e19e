//! A comparison as tables, for the terminal and the page alike.

use pagepool::trace::measure::{Profile, Waste};

use super::results::{Comparison, METRICS, Metric, Row, Section};
use crate::input::traces::Workload;
use crate::output::table::Table;
use crate::output::text::{mib, microseconds, number, or_dash, percent, printable, size};

pub const LEGEND: &str = "\
Sizes are in MiB. Ratio is peak reserved over peak live. At that peak, reserved = live + rounding +
idle (pages) + edges (free in the arena's chunks) + pending. Calls and µs/step are the driver's memory
calls and their time. Waits are by streams/by the host. Fits is the smallest simulated device it ran on.";

type Column = (&'static str, fn(&Workload, &Row) -> Option<String>);

const COLUMNS: [Column; 15] = [
    ("allocator", |_, row| Some(row.name.clone())),
    ("source", |_, row| row.source()),
    ("reserved", |workload, row| {
        let Some(run) = row.profile() else { return Some(row.status().into()) };
        Some(format!("{}{}", cap_mark(workload, row), mib(run.peak_reserved)))
    }),
    ("ratio", |workload, row| Some(number(workload.over_live(row.profile()?.peak_reserved), 3))),
    ("live", |_, row| part(row, |waste| waste.live)),
    ("rounding", |_, row| part(row, |waste| waste.rounding)),
    ("idle", |_, row| part(row, |waste| waste.idle_pages)),
    ("edges", |_, row| part(row, |waste| waste.chunk_edges)),
    ("pending", |_, row| part(row, |waste| waste.pending)),
    ("calls", |_, row| Some(row.profile()?.driver_calls.to_string())),
    ("µs/step", |_, row| Some(format!("{:.1}", microseconds(row.profile()?.steady_driver_time)))),
    ("% step", |workload, row| {
        Some(percent(workload.share_of_step(row.profile()?.steady_driver_time)))
    }),
    ("waits", |_, row| row.profile()?.waits.map(|(streams, host)| format!("{streams}/{host}"))),
    ("ns/op", |_, row| Some(number(row.profile()?.ns_per_op, 0))),
    ("fits", |_, row| row.smallest_device.map(|bytes| (bytes >> 20).to_string())),
];

fn part(row: &Row, bytes: fn(Waste) -> usize) -> Option<String> {
    row.profile()?.waste.map(bytes).map(mib)
}

fn cap_mark(workload: &Workload, row: &Row) -> &'static str {
    if row.is_capped(workload) == Some(true) { "*" } else { "" }
}

pub fn render(comparison: &Comparison) -> String {
    let mut text = format!("{}\n\n", printable(&device_line(comparison)));
    for section in &comparison.sections {
        let heading = format!("{}: {}", section.workload.name, outline(&section.workload));
        text += &format!("{}\n\n{}", printable(&heading), table(section).plain());
        text.extend(notes(section).iter().map(|note| printable(note) + "\n"));
        text += "\n";
    }
    for (title, table) in summaries(comparison) {
        text += &format!("{title}\n\n{}\n", table.markdown());
    }
    text + LEGEND
}

pub fn device_line(comparison: &Comparison) -> String {
    let how = if comparison.simulated { "priced as on an H200" } else { "timed" };
    format!("On {}; driver calls are {how}.", comparison.device)
}

pub fn outline(workload: &Workload) -> String {
    let outline = &workload.outline;
    let steps = match outline.steps {
        0 => "no steps (the whole counts as one)".into(),
        1 => "1 step".into(),
        steps => format!("{steps} steps"),
    };
    let time = workload.trace.step_time().map(|time| format!(" of {time:?}")).unwrap_or_default();
    let live = match outline.peak_live >> 20 {
        0 => size(outline.peak_live),
        _ => mib(outline.peak_live) + " MiB",
    };
    let plural = if outline.allocations == 1 { "" } else { "s" };
    format!("{} allocation{plural}, {steps}{time}, peak live {live}", outline.allocations)
}

pub fn table(section: &Section) -> Table {
    let mut table = Table::new(COLUMNS.map(|(heading, _)| heading));
    for row in &section.rows {
        table.push(COLUMNS.map(|(_, cell)| or_dash(cell(&section.workload, row))));
    }
    table
}

/// Why rows stopped, and what the mark on a figure means.
pub fn notes(Section { workload, rows }: &Section) -> Vec<String> {
    let capped = rows.iter().find(|row| row.is_capped(workload) == Some(true));
    let cap = capped.and_then(Row::profile).map(|Profile { room, .. }| {
        format!("* Near the {} that it could have; with more it may reserve more.", size(*room))
    });
    let errors = rows.iter().filter_map(|row| Some(format!("{}: {}", row.name, row.error()?)));
    cap.into_iter().chain(errors).collect()
}

/// For several traces, a table for each figure, with a column for each trace.
pub fn summaries(comparison: &Comparison) -> Vec<(&'static str, Table)> {
    let metrics = METRICS.iter().filter(|_| comparison.sections.len() > 1);
    metrics.map(|metric| (metric.title, summary(comparison, metric))).collect()
}

fn summary(comparison: &Comparison, metric: &Metric) -> Table {
    let show = |value| if metric.is_ratio { number(value, 3) } else { percent(value) };
    let traces = comparison.sections.iter().map(|section| section.workload.name.as_str());
    let mean = if metric.is_ratio { "geometric mean" } else { "mean" };
    let mut table = Table::new(["allocator"].into_iter().chain(traces).chain([mean]));
    for (index, name) in comparison.row_names().enumerate() {
        let cell = |section: &Section| show((metric.of)(&section.workload, &section.rows[index]));
        let cells = comparison.sections.iter().map(cell);
        table.push(
            [name.clone()].into_iter().chain(cells).chain([show(comparison.mean(metric, index))]),
        );
    }
    table
}
