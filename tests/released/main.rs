//! Files that a release stored must still open whole and mean the same.
//!
//! The folder `0.1.0` has what that version wrote. Users have such files, so when a test fails, fix
//! the reader and leave the file as it is.

use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Trace, TraceError};
use pagepool::{Config, CrossStream, Size, Source, WasteBudget};

/// From the `record` setting, with every kind of line that it writes.
const TRACE: &str = include_str!("0.1.0/recorded.trace");
/// From `Config::to_toml`, with every key away from its default.
const CHANGED: &str = include_str!("0.1.0/changed.toml");
/// From `Config::to_toml`, with the defaults. It has the words `auto` and `none`.
const DEFAULT: &str = include_str!("0.1.0/default.toml");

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

/// Uses and streams show in no figure that is independent of the pool's policy.
#[test]
fn no_event_or_stream_of_a_recorded_trace_is_ignored() {
    let whole = read(TRACE).unwrap();
    let lines: Vec<_> = TRACE.lines().collect();
    let events: Vec<_> = (0..lines.len()).filter(|&at| !lines[at].starts_with('#')).collect();
    assert_eq!(events.len(), 20);
    for at in events {
        let with =
            |line: &str| read(&[&lines[..at], &[line], &lines[at + 1..]].concat().join("\n"));
        let line = lines[at];
        // Without an allocation, the later lines of its buffer are refused.
        assert_ne!(with("#").as_ref(), Ok(&whole), "`{line}` is ignored");
        if line.starts_with(['a', 'u']) {
            // The last word is the stream, so another digit names a new one.
            let moved = with(&format!("{line}9")).unwrap();
            assert_ne!(moved, whole, "the stream of `{line}` is ignored");
        }
    }
}

#[test]
fn stored_settings_keep_their_values() {
    let mut config = Config::default();
    config.apply_toml(CHANGED).unwrap();
    assert_eq!(config.source, Source::Direct);
    assert_eq!(config.limit, Some(Size::Percent(80.0)));
    assert_eq!(config.max_cached, Some(Size::Bytes(3 << 30)));
    assert_eq!(config.max_waste, WasteBudget::Percent(12.5));
    assert_eq!(config.idle_allowance, Size::Bytes(2_000_000));
    assert_eq!(config.cross_stream, CrossStream::Poll);
    assert_eq!(config.alignment, 1024);
    assert_eq!(config.min_page, 4096);
    assert_eq!(config.buckets_per_doubling, Some(4));
    assert_eq!(config.average_weight, 0.25);
    assert_eq!(config.suspect_threshold, 9);
    assert_eq!(config.sweep_period, Some(1234));
    assert_eq!(config.sweep_interval, Duration::from_millis(90_500));
    assert!(config.sweep_thread);
    assert_eq!(config.chunk_size, 16 << 20);
    assert!(!config.move_chunks);
    assert_eq!(config.max_bucket_page, 128 << 10);
    assert_eq!(config.oversubscribe, Size::Percent(25.0));
    assert!(config.prefetch);
    assert!(config.debug_memory);
    assert!(config.track_buffers);
    assert_eq!(config.record, Some("traces/run 1.trace".into()));
}

#[test]
fn stored_defaults_keep_their_values() {
    // It starts from other values, or a key that is ignored would pass.
    let mut config = Config::default();
    config.apply_toml(CHANGED).unwrap();
    config.apply_toml(DEFAULT).unwrap();
    assert_eq!(config.source, Source::Auto);
    assert_eq!(config.limit, None);
    assert_eq!(config.max_cached, None);
    assert_eq!(config.max_waste, WasteBudget::Auto);
    assert_eq!(config.idle_allowance, Size::Bytes(64 << 20));
    assert_eq!(config.cross_stream, CrossStream::Wait);
    assert_eq!(config.alignment, 256);
    assert_eq!(config.min_page, 512);
    assert_eq!(config.buckets_per_doubling, None);
    assert_eq!(config.average_weight, 0.01);
    assert_eq!(config.suspect_threshold, 5);
    assert_eq!(config.sweep_period, Some(20_000));
    assert_eq!(config.sweep_interval, Duration::from_secs(10));
    assert!(!config.sweep_thread);
    assert_eq!(config.chunk_size, 24 << 20);
    assert!(config.move_chunks);
    assert_eq!(config.max_bucket_page, 64 << 10);
    assert_eq!(config.oversubscribe, Size::Bytes(0));
    assert!(!config.prefetch);
    assert!(!config.debug_memory);
    assert!(!config.track_buffers);
    assert_eq!(config.record, None);
}
