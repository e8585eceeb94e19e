//! A comparison as tables, for the terminal and the page alike.

use std::time::Duration;

use pagepool::trace::measure::{Profile, Waste};

use super::results::{Comparison, METRICS, Metric, Row, Section};
use crate::input::traces::Workload;
use crate::output::table::Rows;
use crate::output::text::{mib, microseconds, number, or_dash, percent, size};

struct Column {
    heading: &'static str,
    /// Its sentence in the legend, if it needs one.
    meaning: &'static str,
    cell: fn(&Workload, &Row) -> Option<String>,
}

const fn column(
    heading: &'static str,
    meaning: &'static str,
    cell: fn(&Workload, &Row) -> Option<String>,
) -> Column {
    Column { heading, meaning, cell }
}

const COLUMNS: [Column; 17] = [
    column("allocator", "", |_, row| Some(row.name.clone())),
    column("source", "", |_, row| row.source()),
    column("reserved", "Sizes are in MiB.", |workload, row| {
        let Some(peak) = row.peak_reserved() else { return Some(row.status().into()) };
        Some(format!("{}{}", cap_mark(workload, row), mib(peak)))
    }),
    column("ratio", "Ratio is peak reserved over peak live.", |workload, row| {
        Some(format!("{:.3}", workload.over_live(row.peak_reserved()?)?))
    }),
    column("fits", "Fits is the smallest simulated device that it ran on.", |_, row| {
        row.smallest_device.map(|bytes| (bytes >> 20).to_string())
    }),
    column("live", "Live and the sizes after it add up to reserved, at its peak.", |_, row| {
        part(row, |waste| waste.live)
    }),
    column("rounding", "", |_, row| part(row, |waste| waste.rounding)),
    column("idle", "Idle is in pages that buckets keep.", |_, row| {
        part(row, |waste| waste.idle_pages)
    }),
    column("edges", "Edges are free in the arena's chunks.", |_, row| {
        part(row, |waste| waste.chunk_edges)
    }),
    column("pending", "Pending waits for queued work.", |_, row| part(row, |waste| waste.pending)),
    column("calls", "Calls and µs are the driver's memory calls and their time.", |_, row| {
        Some(row.profile()?.driver_calls.to_string())
    }),
    column("µs in all", "", |_, row| {
        row.profile().filter(|_| row.cost.is_none()).map(|run| time(run.driver_time))
    }),
    column("µs once", "The time that is paid once is the warm-up.", |_, row| {
        Some(time(row.cost?.warm_up))
    }),
    column("µs/step", "", |_, row| Some(time(row.cost?.steady))),
    column("% step", "", |workload, row| {
        Some(percent(Some(workload.share_of_step(row.cost?.steady)?)))
    }),
    column("waits", "Waits are by streams/by the host.", |_, row| {
        row.profile()?.waits.map(|(streams, host)| format!("{streams}/{host}"))
    }),
    column("ns/op", "", |_, row| Some(format!("{:.0}", row.profile()?.ns_per_op?))),
];

impl Column {
    /// Whether any row has something there other than zero.
    fn has_content(&self, Section { workload, rows, .. }: &Section) -> bool {
        let mut cells = rows.iter().filter_map(|row| (self.cell)(workload, row));
        cells.any(|cell| cell.contains(|letter| !"0./".contains(letter)))
    }
}

fn time(time: Duration) -> String {
    format!("{:.1}", microseconds(time))
}

fn part(row: &Row, bytes: fn(Waste) -> usize) -> Option<String> {
    row.profile()?.waste.map(bytes).map(mib)
}

fn cap_mark(workload: &Workload, row: &Row) -> &'static str {
    if row.is_capped(workload) == Some(true) { "*" } else { "" }
}

/// What the columns mean that any trace's table has.
pub fn legend(comparison: &Comparison) -> String {
    let is_shown = |column: &&Column| comparison.sections.iter().any(|one| column.has_content(one));
    let meanings = COLUMNS.iter().filter(is_shown).map(|column| column.meaning);
    meanings.filter(|meaning| !meaning.is_empty()).collect::<Vec<_>>().join(" ")
}

pub fn device_line(comparison: &Comparison) -> String {
    let how = match comparison.simulated {
        true => "priced as on an H200",
        false => "timed. No kernels leave time to move memory, so the verdict is from a simulation",
    };
    format!("On {}; driver calls are {how}.", comparison.device)
}

pub fn outline(workload: &Workload) -> String {
    let outline = &workload.outline;
    let steps = match outline.steps {
        0 => "no steps".into(),
        1 => "1 step".into(),
        steps => format!("{steps} steps"),
    };
    let time = workload.step_time().map(|time| format!(" of {time:.1?}")).unwrap_or_default();
    let ahead = match outline.unsynchronised_steps {
        0 => String::new(),
        steps => format!(" (the host ran ahead at the end of {steps})"),
    };
    let live = size(outline.peak_live);
    let plural = if outline.allocations == 1 { "" } else { "s" };
    format!("{} allocation{plural}, {steps}{time}{ahead}, peak live {live}", outline.allocations)
}

pub fn table(section: &Section) -> Rows {
    let columns: Vec<_> = COLUMNS.iter().filter(|column| column.has_content(section)).collect();
    let mut table = vec![columns.iter().map(|column| column.heading.into()).collect()];
    for row in &section.rows {
        let cells = columns.iter().map(|column| or_dash((column.cell)(&section.workload, row)));
        table.push(cells.collect());
    }
    table
}

/// What the mark on a figure means, why rows stopped, and where the driver times come from.
pub fn notes(Section { workload, rows, .. }: &Section) -> Vec<String> {
    let capped = rows.iter().find(|row| row.is_capped(workload) == Some(true));
    let cap = capped.and_then(Row::profile).map(|Profile { room, .. }| {
        format!("* Near the {} that it could have; with more it may reserve more.", size(*room))
    });
    let errors = rows.iter().filter_map(|row| Some(format!("{}: {}", row.name, row.error()?)));
    let repeats = rows.iter().filter_map(|row| {
        let note = workload.basis.note_on(row.profile()?.peak_reserved, row.cost)?;
        Some(format!("{}: {note}", row.name))
    });
    cap.into_iter().chain(errors).chain(workload.basis.note()).chain(repeats).collect()
}

/// For several traces, a table for each figure that any has, with a column for each that has it.
pub fn summaries(comparison: &Comparison) -> Vec<(&'static str, Rows)> {
    let metrics = METRICS.iter().filter(|_| comparison.sections.len() > 1);
    metrics.filter_map(|metric| Some((metric.title, summary(comparison, metric)?))).collect()
}

fn summary(comparison: &Comparison, metric: &Metric) -> Option<Rows> {
    let value = |section: &Section, name| (metric.of)(&section.workload, section.row(name)?);
    let mut names = comparison.row_names();
    names.retain(|name| comparison.sections.iter().any(|section| value(section, name).is_some()));
    let of_trace = |section: &Section| names.iter().map(|name| value(section, name)).collect();
    let traces = comparison.sections.iter().map(|one| (one.workload.name.as_str(), of_trace(one)));
    let mean = if metric.is_ratio { "geometric mean" } else { "mean" };
    let means = names.iter().map(|name| comparison.mean(metric, name)).collect();
    let mut columns: Vec<(_, Vec<_>)> = traces.chain([(mean, means)]).collect();
    columns.retain(|(_, values)| values.iter().any(Option::is_some));

    let headings = ["allocator"].into_iter().chain(columns.iter().map(|(name, _)| *name));
    let mut table = vec![headings.map(String::from).collect()];
    let show = |value| if metric.is_ratio { number(value, 3) } else { percent(value) };
    for (index, name) in names.iter().enumerate() {
        let cells = columns.iter().map(|(_, values)| show(values[index]));
        table.push([name.to_string()].into_iter().chain(cells).collect());
    }
    (!names.is_empty()).then_some(table)
}
