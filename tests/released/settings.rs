//! What `Config::to_toml` wrote.

use std::time::Duration;

use pagepool::{Config, CrossStream, Size, Source, WasteBudget};

/// Every key is away from its default.
const CHANGED: &str = include_str!("0.1.0/changed.toml");
/// The defaults, which have the words `auto` and `none`.
const DEFAULT: &str = include_str!("0.1.0/default.toml");
/// The same two with four more keys.
const LATER_CHANGED: &str = include_str!("d6417c5/changed.toml");
const LATER_DEFAULT: &str = include_str!("d6417c5/default.toml");

fn applied(documents: &[&str]) -> Config {
    let mut config = Config::default();
    documents.iter().for_each(|document| config.apply_toml(document).unwrap());
    config
}

#[test]
fn stored_settings_keep_their_values() {
    let config = applied(&[CHANGED]);
    assert_eq!(config.source, Source::Direct);
    assert_eq!(config.limit, Some(Size::Percent(80.0)));
    assert_eq!(config.max_cached, Some(Size::Bytes(3 << 30)));
    assert_eq!(config.max_waste, WasteBudget::Percent(12.5));
    assert_eq!(config.idle_allowance, Size::Bytes(2_000_000));
    // It names `poll`.
    assert_eq!(config.cross_stream, CrossStream::Grow);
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
    let config = applied(&[CHANGED, DEFAULT]);
    assert_eq!(config.source, Source::Auto);
    assert_eq!(config.limit, None);
    assert_eq!(config.max_cached, None);
    assert_eq!(config.max_waste, WasteBudget::Auto);
    assert_eq!(config.idle_allowance, Size::Bytes(64 << 20));
    // It names `wait`.
    assert_eq!(config.cross_stream, CrossStream::Throttle);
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

#[test]
fn later_settings_keep_their_values() {
    let mut expected = applied(&[CHANGED]);
    expected.spill = Size::Bytes(2 << 30);
    expected.max_move_time = 0.04;
    expected.cross_stream = CrossStream::Grow;
    expected.patience = Duration::from_millis(1500);
    expected.undeclared_use = true;
    assert_eq!(applied(&[LATER_CHANGED]), expected);
}

#[test]
fn later_defaults_keep_their_values() {
    let mut expected = applied(&[DEFAULT]);
    expected.spill = Size::Bytes(0);
    expected.max_move_time = 0.015;
    expected.cross_stream = CrossStream::Throttle;
    expected.patience = Duration::from_millis(250);
    expected.undeclared_use = false;
    expected.chunk_size = 128 << 20;
    assert_eq!(applied(&[LATER_CHANGED, LATER_DEFAULT]), expected);
}

#[test]
fn a_value_that_is_gone_earns_a_warning_that_names_its_successor() {
    let warnings = Config::warnings_for(CHANGED);
    assert_eq!(warnings, ["setting `cross_stream`: poll is gone, and is read as grow"]);
    assert_eq!(Config::warnings_for(LATER_CHANGED), [""; 0]);
}
