//! The memory and driver figures on the bundled traces. The simulated device makes them exact.

use pagepool::Stats;
use pagepool::backing::sim::SimDevice;
use pagepool::trace::measure::{Allocator, smallest_device};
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
fn with_room_to_spare_the_arena_reserves_little_for_a_small_share_of_the_time() {
    let (growing, others): (Vec<_>, Vec<_>) =
        run_all("").into_iter().partition(|run| run.name == "splat-growth");
    assert!(geometric_mean(&others) <= 1.015);
    for (runs, bound) in [(growing, 1.16), (others, 1.03)] {
        for run @ Run { name, report, .. } in &runs {
            let allowed = if has_fixed_shapes(run) { 0.05 } else { 2.0 };
            assert!(run.ratio <= bound && run.driver_percent <= allowed, "{name}\n{report}");
            // On one stream the host waits only to trade chunks that have become too large.
            let most_waits = if name == "two-streams" { report.steps as u64 } else { 3 };
            let Stats { host_waits, stream_waits, .. } = report.stats;
            assert!(host_waits <= most_waits && stream_waits == 0, "{name}");
        }
    }
}

#[test]
fn a_set_budget_holds_whatever_the_time() {
    let runs = run_all("max_waste=1%");
    assert!(geometric_mean(&runs) <= 1.025);
    runs.iter().for_each(|run| assert!(run.ratio <= 1.06, "{}\n{}", run.name, run.report));
}

#[test]
fn the_arena_fits_a_device_about_one_percent_above_the_live_peak() {
    let fit = |run: Run| {
        let device = smallest_device(&run.trace, &Allocator::Pool(Box::default()), None).unwrap();
        let ratio = device as f64 / run.report.stats.total.live.peak as f64;
        assert!(ratio <= 1.03, "{}: {ratio}", run.name);
        Run { ratio, ..run }
    };
    assert!(geometric_mean(&run_all("").into_iter().map(fit).collect::<Vec<_>>()) <= 1.011);
}
