//! The memory and driver figures on the bundled traces. The simulated device makes them exact.

use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Report, Trace};

use crate::support::{bundled_traces, config};

struct Run {
    name: String,
    trace: Trace,
    report: Report,
    ratio: f64,
    driver_percent: f64,
}

fn run_all(settings: &str) -> Vec<Run> {
    let run = |path: std::path::PathBuf| {
        let trace = Trace::open(&path).unwrap();
        let report = Replay::new(&trace, &config(settings)).on_sim(&SimDevice::default()).unwrap();
        let (ratio, driver_percent) =
            (report.reserved_over_live().unwrap(), 100.0 * report.driver_share().unwrap());
        Run {
            name: path.file_prefix().unwrap().to_string_lossy().into(),
            trace,
            report,
            ratio,
            driver_percent,
        }
    };
    bundled_traces().into_iter().map(run).collect()
}

fn geometric_mean(runs: &[Run]) -> f64 {
    runs.iter().map(|run| run.ratio).product::<f64>().powf(1.0 / runs.len() as f64)
}

fn has_fixed_shapes(run: &Run) -> bool {
    ["gpt2-train", "resnet50-train"].contains(&run.name.as_str())
}

#[test]
fn a_direct_pool_keeps_its_figures() {
    let runs = run_all("source=direct");
    assert!(geometric_mean(&runs) <= 1.5);
    assert!(runs.iter().map(|run| run.report.miss_rate()).sum::<f64>() / 8.0 <= 0.05);
    for run in &runs {
        assert!(run.ratio <= 1.7, "{}\n{}", run.name, run.report);
        assert!(
            !has_fixed_shapes(run) || run.driver_percent <= 0.05,
            "{}\n{}",
            run.name,
            run.report
        );
    }
}

#[test]
fn the_arena_keeps_its_figures_and_fits_a_device_6_percent_above_the_live_peak() {
    let runs = run_all("");
    assert!(geometric_mean(&runs) <= 1.025);
    for run in &runs {
        let Run { name, report, .. } = run;
        let allowed = match name.as_str() {
            "splat-growth" => 10.0,
            _ if has_fixed_shapes(run) => 0.05,
            _ => 0.5,
        };
        assert!(run.ratio <= 1.06 && run.driver_percent <= allowed, "{name}\n{report}");
        // Only a second stream's work can hold memory back.
        let most_waits = if name == "two-streams" { report.steps as u64 } else { 0 };
        assert!(report.stats.host_waits <= most_waits && report.stats.stream_waits == 0, "{name}");
        let tight = SimDevice::new(report.stats.total.live.peak * 106 / 100);
        Replay::new(&run.trace, &config("")).on_sim(&tight).expect(name);
    }
}
