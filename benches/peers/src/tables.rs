//! The results, as Markdown tables.

use crate::passes::{Figures, Latency};

/// One allocator's figures: by trace, then by round.
pub struct Row {
    pub name: &'static str,
    pub traces: Vec<Vec<Figures>>,
}

impl Row {
    /// For each trace, the median of the rounds.
    fn medians(&self, figure: impl Fn(&Figures) -> Option<f64>) -> Option<Vec<f64>> {
        let median = |rounds: &Vec<Figures>| {
            let mut values = rounds.iter().map(&figure).collect::<Option<Vec<_>>>()?;
            values.sort_by(f64::total_cmp);
            Some(values[values.len() / 2])
        };
        self.traces.iter().map(median).collect()
    }
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

fn print_head(title: &str, first: &str, headings: &[&str]) {
    println!("\n{title}\n\n| {first} | {} |", headings.join(" | "));
    println!("|---|{}", "--:|".repeat(headings.len()));
}

/// A column for each allocator, ours first.
fn print_by_trace(title: &str, traces: &[&str], columns: &[(&str, Vec<f64>)], decimals: usize) {
    print_head(title, "Trace", &columns.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    let line = |label: &str, decimals: usize, value: &dyn Fn(&[f64]) -> f64| {
        let cell = |(_, values): &(_, Vec<f64>)| format!(" {:.decimals$} |", value(values));
        println!("| {label} |{}", columns.iter().map(cell).collect::<String>());
    };
    for (index, trace) in traces.iter().enumerate() {
        line(trace, decimals, &|values| values[index]);
    }
    line("Geometric mean", decimals, &geometric_mean);
    line("Over pagepool's", 2, &|values| geometric_mean(values) / geometric_mean(&columns[0].1));
}

pub fn print(traces: &[&str], rows: &[Row]) {
    let columns = |figure: fn(&Figures) -> f64| -> Vec<_> {
        let column = |row: &Row| Some((row.name, row.medians(|round| Some(figure(round)))?));
        rows.iter().filter_map(column).collect()
    };
    let mut warm = columns(|round| round.warm);
    let outside = rows[0].medians(|round| round.warm_outside_driver);
    warm.splice(1..1, outside.map(|values| ("outside the driver", values)));
    print_by_trace("Warm, ns an operation", traces, &warm, 1);
    print_by_trace("The cold pass, ms", traces, &columns(|round| round.cold_pass / 1e6), 1);
    print_by_trace("Peak reserved / live", traces, &columns(|round| round.reserved_over_live), 3);

    let title = "Single operations, in ns with a reading of the clock. \
                 Percentiles are geometric means of the traces; the worst is of any.";
    let headings = ["Warm p50", "p99", "Worst", "Cold p50", "p99", "Worst"];
    print_head(title, "Allocator", &headings);
    for row in rows {
        let cells = |pass: fn(&Figures) -> Latency| {
            let of = |part: fn(Latency) -> f64| {
                row.medians(|round| Some(part(pass(round)))).unwrap_or_default()
            };
            let [p50, p99] = [of(|l| l.p50), of(|l| l.p99)].map(|values| geometric_mean(&values));
            let worst = of(|l| l.worst).into_iter().fold(0.0, f64::max);
            format!("{p50:.0} | {p99:.0} | {worst:.0}")
        };
        let (warm, cold) = (cells(|round| round.warm_latency), cells(|round| round.cold_latency));
        println!("| {} | {warm} | {cold} |", row.name);
    }
}
