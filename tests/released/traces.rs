//! What the `record` setting wrote.

use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::trace::measure::{AsRecorded, knows_progress, ran_on_pagepool, recorded_settings};
use pagepool::trace::{Replay, Trace, TraceError};
use pagepool::{Config, Size, WasteBudget};

/// It has every kind of event.
const TRACE: &str = include_str!("0.1.0/recorded.trace");
/// It has every kind of remark too.
const WITH_REMARKS: &str = include_str!("d6417c5/recorded.trace");

fn read(text: &str) -> Result<Trace, TraceError> {
    Trace::read("recorded.trace", text.as_bytes())
}

#[test]
fn a_recorded_trace_replays_with_its_figures() {
    let trace = read(TRACE).unwrap();
    assert_eq!(trace.step_time(), Some(Duration::from_micros(12_787)));
    assert!(trace.notes().is_empty(), "{:?}", trace.notes());

    let config = Config::default();
    let report = Replay::new(&trace, &config).verify(true).on_sim(&SimDevice::default()).unwrap();
    assert_eq!((report.allocations, report.steps), (8, 3));
    let live = report.stats.total.live;
    assert_eq!((live.peak, live.now), (8_000_300, 5_000_007));
}

#[test]
fn a_trace_with_remarks_replays_with_its_figures_and_tells_of_its_run() {
    let trace = read(WITH_REMARKS).unwrap();
    assert_eq!(trace.step_time(), Some(Duration::from_micros(10_434)));
    assert!(trace.notes().is_empty(), "{:?}", trace.notes());

    let config = recorded_settings(&trace);
    assert_eq!(config.limit, Some(Size::Bytes(400 << 20)));
    assert_eq!(config.max_waste, WasteBudget::Percent(0.0));
    assert_eq!(config.idle_allowance, Size::Bytes(0));
    assert_eq!(config.chunk_size, 32 << 20);
    assert_eq!(AsRecorded::of(&trace).unwrap().peak_reserved, 109_051_904);
    // One of its steps is unfenced.
    assert!(ran_on_pagepool(&trace) && !knows_progress(&trace));

    let report = Replay::new(&trace, &config).verify(true).on_sim(&SimDevice::default()).unwrap();
    assert_eq!((report.allocations, report.steps), (6, 4));
    let live = report.stats.total.live;
    assert_eq!((live.peak, live.now), (105_000_000, 0));
}

/// Uses, streams and most remarks show in no figure that is independent of the pool's policy.
#[test]
fn no_event_remark_or_number_of_a_recorded_trace_is_ignored() {
    for (text, count) in [(TRACE, 20), (WITH_REMARKS, 36)] {
        let whole = read(text).unwrap();
        let lines: Vec<_> = text.lines().collect();
        let is_comment = |line: &str| line.starts_with('#') && !line.starts_with("# pagepool:");
        let meant: Vec<_> = (0..lines.len()).filter(|&at| !is_comment(lines[at])).collect();
        assert_eq!(meant.len(), count);
        for at in meant {
            let with =
                |line: &str| read(&[&lines[..at], &[line], &lines[at + 1..]].concat().join("\n"));
            let line = lines[at];
            // Without an allocation, the later lines of its buffer are refused.
            assert_ne!(with("#").as_ref(), Ok(&whole), "`{line}` is ignored");
            if !line.starts_with('f') && line.ends_with(|last: char| last.is_ascii_digit()) {
                // Another digit names a new stream, or changes a remark's figure.
                let changed = with(&format!("{line}9")).unwrap();
                assert_ne!(changed, whole, "the last number of `{line}` is ignored");
            }
        }
    }
}
