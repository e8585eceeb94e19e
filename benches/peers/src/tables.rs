//! The results, as Markdown tables.

use crate::cuda_peers::THROUGH_PYTORCH;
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

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub fn print_head(title: &str, first: &str, headings: &[&str]) {
    println!("\n{title}\n\n| {first} | {} |", headings.join(" | "));
    println!("|---|{}", "--:|".repeat(headings.len()));
}

/// One allocator's figures for each trace.
struct Column<'a> {
    name: &'a str,
    times: Vec<f64>,
    /// Peak reserved over peak live, in the runs that gave the times.
    memory: Vec<f64>,
}

/// A column for each allocator, ours first.
fn print_by_trace(title: &str, traces: &[&str], columns: &[Column<'_>]) {
    let title = format!("{title} (and peak reserved / live in the same run)");
    print_head(&title, "Trace", &columns.iter().map(|column| column.name).collect::<Vec<_>>());
    let line = |label: &str, cell: &dyn Fn(&Column<'_>) -> String| {
        println!("| {label} | {} |", columns.iter().map(cell).collect::<Vec<_>>().join(" | "));
    };
    let both = |label: &str, value: &dyn Fn(&[f64]) -> f64| {
        line(label, &|of| format!("{:.1} ({:.3})", value(&of.times), value(&of.memory)));
    };
    for (index, trace) in traces.iter().enumerate() {
        both(trace, &|values| values[index]);
    }
    both("Geometric mean", &geometric_mean);
    let through_pytorch = columns.iter().filter(|column| column.name == THROUGH_PYTORCH);
    for ours in columns.iter().take(1).chain(through_pytorch) {
        let ratio = |of: &Column<'_>| geometric_mean(&of.times) / geometric_mean(&ours.times);
        line(&format!("Over {}", ours.name), &|of| format!("{:.2}", ratio(of)));
    }
}

pub fn print(traces: &[&str], rows: &[Row]) {
    let columns = |time: fn(&Figures) -> Option<f64>, memory: fn(&Figures) -> f64| {
        rows.iter().filter_map(move |row| {
            let (times, memory) = (row.medians(time)?, row.medians(|round| Some(memory(round)))?);
            Some(Column { name: row.name, times, memory })
        })
    };
    let warm_memory = |round: &Figures| round.warm_reserved_over_live;
    let mut warm: Vec<_> = columns(|round| Some(round.warm), warm_memory).collect();
    let outside = columns(|round| round.warm_outside_driver, warm_memory).take(1);
    warm.splice(1..1, outside.map(|ours| Column { name: "outside the driver", ..ours }));
    print_by_trace("Warm, ns an operation", traces, &warm);
    let cold = columns(|round| Some(round.cold_pass / 1e6), |round| round.cold_reserved_over_live);
    print_by_trace("The cold pass, ms", traces, &cold.collect::<Vec<_>>());

    let title = "Single operations, in ns with a reading of the clock. Percentiles and \
                 reserved / live are geometric means of the traces; the worst is of any.";
    let [warm, cold] = ["Warm p50", "Cold p50"].map(|p50| [p50, "p99", "Worst", "Reserved / live"]);
    print_head(title, "Allocator", &[warm, cold].concat());
    for row in rows {
        let cells = |pass: fn(&Figures) -> Latency| {
            let of = |part: fn(Latency) -> f64| {
                row.medians(|round| Some(part(pass(round)))).unwrap_or_default()
            };
            let [p50, p99, memory] = [of(|l| l.p50), of(|l| l.p99), of(|l| l.reserved_over_live)]
                .map(|values| geometric_mean(&values));
            let worst = of(|l| l.worst).into_iter().zip(traces).max_by(|a, b| a.0.total_cmp(&b.0));
            let worst = worst.map(|(time, trace)| format!("{time:.0} ({trace})"));
            format!("{p50:.0} | {p99:.0} | {} | {memory:.3}", worst.unwrap_or_default())
        };
        let (warm, cold) = (cells(|round| round.warm_latency), cells(|round| round.cold_latency));
        println!("| {} | {warm} | {cold} |", row.name);
    }
}
