//! Memory and driver time for every preset on the bundled traces, on the simulated device.

use std::error::Error;

use pagepool::Config;
use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Report, Trace};

struct Table {
    title: &'static str,
    figure: fn(&Report) -> f64,
    /// The last column: its heading, and how it sums a row up.
    summary: (&'static str, fn(&[f64]) -> f64),
    decimals: usize,
}

const MEAN: (&str, fn(&[f64]) -> f64) = ("mean", |row| row.iter().sum::<f64>() / row.len() as f64);

const TABLES: [Table; 5] = [
    Table {
        title: "Peak reserved / peak live",
        figure: |report| report.reserved_over_live().unwrap_or(f64::NAN),
        summary: ("geometric mean", |row| row.iter().product::<f64>().powf(1.0 / row.len() as f64)),
        decimals: 3,
    },
    Table {
        title: "Steady driver time, % of the recorded step",
        figure: |report| 100.0 * report.driver_share().unwrap_or(f64::NAN),
        summary: MEAN,
        decimals: 2,
    },
    Table {
        title: "Requests that reach the driver, %",
        figure: |report| 100.0 * report.miss_rate(),
        summary: MEAN,
        decimals: 2,
    },
    Table {
        title: "Stream waits",
        figure: |report| report.stats.stream_waits as f64,
        summary: MEAN,
        decimals: 0,
    },
    Table {
        title: "Host waits",
        figure: |report| report.stats.host_waits as f64,
        summary: MEAN,
        decimals: 0,
    },
];

fn main() -> Result<(), Box<dyn Error>> {
    let mut traces = Vec::new();
    for entry in std::fs::read_dir("benches/traces")? {
        let path = entry?.path();
        let name = path.file_prefix().unwrap_or_default().to_string_lossy().into_owned();
        traces.push((name, Trace::open(&path)?));
    }
    traces.sort_by(|a, b| a.0.cmp(&b.0));

    let presets = Config::presets().map(|name| (name, format!("preset={name}")));
    let variants =
        ["source=direct", "move_chunks=false"].map(|settings| (settings, settings.into()));
    let mut rows = Vec::new();
    for (label, settings) in presets.chain(variants) {
        let mut config = Config::default();
        config.apply_list(&settings)?;
        // Roomy, so that no row is flattered by running into the end of the device.
        let replay =
            |(_, trace): &(_, Trace)| Replay::new(trace, &config).on_sim(&SimDevice::new(1 << 40));
        rows.push((label, traces.iter().map(replay).collect::<Result<Vec<_>, _>>()?));
    }

    for Table { title, figure, summary: (summary_name, summary), decimals } in TABLES {
        let headings: Vec<_> =
            traces.iter().map(|(name, _)| name.as_str()).chain([summary_name]).collect();
        println!("\n{title}\n\n| {:17} | {} |", "config", headings.join(" | "));
        let rule: String =
            headings.iter().map(|name| format!("{}:|", "-".repeat(name.len() + 1))).collect();
        println!("|{}|{rule}", "-".repeat(19));
        for (label, reports) in &rows {
            let mut row: Vec<_> = reports.iter().map(figure).collect();
            row.push(summary(&row));
            let cell =
                |(value, name): (&f64, &&str)| format!(" {value:0$.decimals$} |", name.len());
            println!("| {label:17} |{}", row.iter().zip(&headings).map(cell).collect::<String>());
        }
    }
    Ok(())
}
