//! The default config's figures on the bundled traces may not get worse than those on record.

use std::collections::BTreeMap;

use pagepool::trace::Trace;
use pagepool::trace::measure::Allocator;

use crate::support::{GIB, bundled_traces};

const FILE: &str = "benches/baseline.toml";
const REWRITE: &str = "PAGEPOOL_REWRITE_BASELINE";

/// By trace, and then by figure. Lower is better for each.
type Figures = BTreeMap<String, BTreeMap<String, u64>>;

fn measure() -> Figures {
    let of = |path: std::path::PathBuf| {
        let default = Allocator::Pool(Box::default());
        let run = default.on_sim(&Trace::open(&path).unwrap(), 1024 * GIB).unwrap();
        let (stream_waits, host_waits) = run.waits.unwrap();
        let figures = [
            ("peak_reserved_bytes", run.peak_reserved as u64),
            ("driver_calls", run.driver_calls),
            ("driver_ns", run.driver_time.as_nanos() as u64),
            ("steady_driver_ns_per_step", run.steady_driver_time.as_nanos() as u64),
            ("stream_waits", stream_waits),
            ("host_waits", host_waits),
        ];
        let name = path.file_prefix().unwrap().to_string_lossy().into();
        (name, figures.map(|(key, value)| (key.into(), value)).into())
    };
    bundled_traces().into_iter().map(of).collect()
}

fn document(figures: &Figures) -> String {
    let mut text =
        String::from("# The default config on the simulated device. See CONTRIBUTING.md.\n");
    for (trace, figures) in figures {
        text += &format!("\n[{trace}]\n");
        text.extend(figures.iter().map(|(key, value)| format!("{key} = {value}\n")));
    }
    text
}

/// A line for each figure that is worse than on record, or not on record.
fn regressions(figures: &Figures, record: &str) -> Vec<String> {
    let record: Figures = toml::from_str(record).unwrap();
    let mut lines = Vec::new();
    for (trace, figures) in figures {
        for (key, now) in figures {
            match record.get(trace).and_then(|figures| figures.get(key)) {
                Some(was) if now <= was => {}
                Some(was) => lines.push(format!("{trace}: {key} rose from {was} to {now}")),
                None => lines.push(format!("{trace}: {key} is not on record")),
            }
        }
    }
    lines
}

#[test]
fn no_figure_of_the_default_config_is_worse_than_on_record() {
    let figures = measure();
    if std::env::var_os(REWRITE).is_some_and(|value| value == "1") {
        std::fs::write(FILE, document(&figures)).unwrap();
    }
    let worse = regressions(&figures, &std::fs::read_to_string(FILE).unwrap());
    assert!(
        worse.is_empty(),
        "{}\nIf that is meant, run `{REWRITE}=1 cargo test -p pagepool --test all baseline`.",
        worse.join("\n")
    );
}

#[test]
fn a_figure_that_rises_or_is_missing_is_caught_and_one_that_falls_is_not() {
    let figures = toml::from_str("a = { up = 6, same = 5, down = 4 }\nb = { new = 0 }").unwrap();
    assert_eq!(
        regressions(&figures, "a = { up = 5, same = 5, down = 5 }"),
        ["a: up rose from 5 to 6", "b: new is not on record"]
    );
}
