//! Settings as text, and their checks.

use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::{Config, CrossStream, Error, Pool, Size, Source, WasteBudget};

use crate::support::{GIB, MIB, config};

/// Keys with values that are not their defaults, as users may have stored them. Together with
/// the next three it has every key.
const POOL_KEYS: &str = r#"source = "direct"
limit = "80%"
spill = "3GiB"
max_cached = "512MiB"
max_waste = "12.5%"
max_move_time = 0.05
idle_allowance = 1000
cross_stream = "grow"
patience = "2s"
undeclared_use = true
alignment = "4KiB"
min_page = "1KiB"
buckets_per_doubling = 3
average_weight = 0.25
suspect_threshold = 7
sweep_period = "none"
sweep_interval = "1m 30s"
sweep_thread = true
chunk_size = "8MiB"
move_chunks = false
max_bucket_page = "1MiB"
"#;
const MANAGED_KEYS: &str = "oversubscribe = \"25%\"\nprefetch = true\n";
const DEBUG_KEYS: &str = "debug_memory = true\ntrack_buffers = true\n";
const RECORD_KEY: &str = "record = \"Runs/First.trace\"\n";

/// A document in which no key has its default.
pub fn every_key() -> String {
    [POOL_KEYS, MANAGED_KEYS, DEBUG_KEYS, RECORD_KEY].concat()
}

fn from_toml(document: &str) -> Result<Config, pagepool::ConfigError> {
    let mut config = Config::default();
    config.apply_toml(document).map(|()| config)
}

#[test]
fn every_key_reaches_its_field_from_toml_and_from_a_list() {
    let mut expected = Config::default();
    expected.source = Source::Direct;
    expected.limit = Some(Size::Percent(80.0));
    expected.max_cached = Some(Size::Bytes(512 * MIB));
    expected.max_waste = WasteBudget::Percent(12.5);
    (expected.spill, expected.max_move_time) = (Size::Bytes(3072 * MIB), 0.05);
    expected.idle_allowance = Size::Bytes(1000);
    expected.cross_stream = CrossStream::Grow;
    (expected.patience, expected.undeclared_use) = (Duration::from_secs(2), true);
    (expected.alignment, expected.min_page) = (4096, 1024);
    expected.buckets_per_doubling = Some(3);
    (expected.average_weight, expected.suspect_threshold) = (0.25, 7);
    (expected.sweep_period, expected.sweep_thread) = (None, true);
    expected.sweep_interval = Duration::from_secs(90);
    (expected.chunk_size, expected.move_chunks, expected.max_bucket_page) = (8 * MIB, false, MIB);
    assert_eq!(from_toml(POOL_KEYS).unwrap(), expected);
    (expected.oversubscribe, expected.prefetch) = (Size::Percent(25.0), true);
    (expected.debug_memory, expected.track_buffers) = (true, true);
    expected.record = Some("Runs/First.trace".into());

    let every_key = &every_key();
    assert_eq!(from_toml(every_key).unwrap(), expected);
    assert_eq!(
        from_toml(&format!("\u{feff}{}", every_key.replace('\n', "\r\n"))).unwrap(),
        expected
    );
    assert_eq!(config(every_key), expected);
    assert_eq!(expected.to_toml(), *every_key);
}

#[test]
fn every_field_has_a_setter() {
    let chained = Config::default()
        .with_source(Source::Direct)
        .with_limit(Size::Percent(80.0))
        .with_spill(Size::Bytes(3 * GIB))
        .with_max_cached(Some(Size::Bytes(512 * MIB)))
        .with_max_waste(WasteBudget::Percent(12.5))
        .with_max_move_time(0.05)
        .with_idle_allowance(Size::Bytes(1000))
        .with_cross_stream(CrossStream::Grow)
        .with_patience(Duration::from_secs(2))
        .with_undeclared_use(true)
        .with_alignment(4096)
        .with_min_page(1024)
        .with_buckets_per_doubling(3)
        .with_average_weight(0.25)
        .with_suspect_threshold(7)
        .with_sweep_period(None)
        .with_sweep_interval(Duration::from_secs(90))
        .with_sweep_thread(true)
        .with_chunk_size(8 * MIB)
        .with_move_chunks(false)
        .with_max_bucket_page(MIB)
        .with_oversubscribe(Size::Percent(25.0))
        .with_prefetch(true)
        .with_debug_memory(true)
        .with_track_buffers(true)
        .with_record("Runs/First.trace");
    assert_eq!(chained.to_toml(), every_key());
    assert_eq!(Config::default().with("limit", "1GiB"), Ok(config("limit=1GiB")));
}

#[test]
fn a_string_parses_as_a_list_or_as_toml() {
    for text in ["limit=80%", "\u{feff}limit: 80%\r\n", "limit = '80%'", "# Mine\nlimit = \"80%\""]
    {
        assert_eq!(text.parse(), Ok(config("limit=80%")), "{text}");
    }
    assert_eq!("".parse(), Ok(Config::default()));
    let error = |text: &str| text.parse::<Config>().unwrap_err().to_string();
    assert!(error("limt=80%").starts_with("setting `limt`: unknown"));
    assert!(error("# Mine\nlimit = 80%").contains("line 2"));
}

#[test]
fn every_preset_is_different_and_survives_toml() {
    let presets: Vec<_> = Config::presets().map(|name| Config::preset(name).unwrap()).collect();
    for (index, preset) in presets.iter().enumerate() {
        assert_eq!(&from_toml(&preset.to_toml()).unwrap(), preset);
        assert!(!presets[..index].contains(preset));
    }
    assert_eq!(Config::preset("exclusive_pages").unwrap(), config("source=direct, max_waste=none"));
}

#[test]
fn a_preset_gives_way_to_other_keys_and_keeps_earlier_ones() {
    let mut changed = config("limit=1GiB");
    changed.apply_list("max_waste=10%; Preset: Exclusive-Pages").unwrap();
    assert_eq!(changed, config("limit=1GiB, source=direct, max_waste=0.1"));
    changed.set("preset", "low_latency").unwrap();
    assert_eq!(changed, config("limit=1GiB, preset=low_latency"));
}

#[test]
fn sizes_read_as_people_type_them() {
    for (text, bytes) in [
        ("512MiB", 512 * MIB),
        (" 512 mib ", 512 * MIB),
        ("2 gb", 2_000_000_000),
        ("2G", 2_000_000_000),
        ("1.5GiB", 3 * GIB / 2),
        ("1_000_000", 1_000_000),
        ("1e9", 1_000_000_000),
        ("64 B", 64),
        ("80%", 800),
        ("12.5 %", 125),
    ] {
        assert_eq!(text.parse::<Size>().unwrap().of(1000), bytes, "{text}");
    }
}

#[test]
fn a_bad_setting_is_named_and_changes_nothing() {
    let bad_sizes = [
        "",
        "lots",
        "-1",
        "0",
        "0%",
        "0.8",
        "1.0",
        "101%",
        "nan%",
        "1,5GiB",
        "99999999TiB",
        "2 parsecs",
    ];
    let others = [
        ("limmit", "1GiB"),
        ("preset", "fastest"),
        ("source", "heap"),
        ("max_waste", "-1%"),
        ("max_waste", "50"),
        ("max_waste", "inf%"),
        ("idle_allowance", "none"),
        ("cross_stream", "maybe"),
        ("alignment", "128"),
        ("alignment", "1000"),
        ("alignment", "50%"),
        ("min_page", "2GiB"),
        ("buckets_per_doubling", "0"),
        ("buckets_per_doubling", "65"),
        ("average_weight", "1.1"),
        ("average_weight", "nan"),
        ("suspect_threshold", "0"),
        ("suspect_threshold", "256"),
        ("sweep_period", "0"),
        ("sweep_period", "20,000"),
        ("sweep_interval", "10"),
        ("sweep_interval", "0s"),
        ("sweep_interval", "18446744073709551615s 1000ms"),
        ("sweep_thread", "2"),
        ("chunk_size", "1MiB"),
    ];
    for (key, value) in bad_sizes.map(|size| ("limit", size)).into_iter().chain(others) {
        let mut changed = Config::default();
        for error in [
            changed.set(key, value),
            changed.apply_list(&format!("move_chunks=false, {key}={value}")),
            changed.apply_toml(&format!("move_chunks = false\n{key} = '{value}'")),
        ] {
            let error = error.expect_err(value);
            assert_eq!(error.key(), Some(key), "{error}");
            assert!(error.to_string().contains(key));
        }
        assert_eq!(changed, Config::default());
    }
}

#[test]
fn toml_mistakes_are_explained() {
    let message = |document| from_toml(document).unwrap_err().to_string();
    let unquoted = message("alignment = 512\nlimit = 2GiB");
    assert!(
        unquoted.starts_with("setting `limit`: bad TOML on line 2")
            && unquoted.contains("need quotes")
    );
    assert!(!message("limit = 1\nlimit = 2").contains("need quotes"));
    assert!(message("limit = 1.0").contains("needs a unit"));
    assert!(message("[pool]\nlimit = 1").contains("`pool`: is a TOML table"));
}

#[test]
fn a_pool_checks_fields_that_were_set_in_code() {
    let mut config = Config::default();
    config.limit = Some(Size::Percent(f64::NAN));
    let error = Pool::new(SimDevice::default(), &config).unwrap_err();
    assert!(matches!(error, Error::Config(error) if error.key() == Some("limit")));
}

#[test]
fn the_manual_lists_every_key_with_its_default_and_every_preset() {
    let manual = include_str!("../../docs/reference/settings.md");
    for line in Config::default().to_toml().lines() {
        let (key, value) = line.split_once(" = ").unwrap();
        assert!(manual.contains(&format!("| `{key}` | `{}` |", value.trim_matches('"'))), "{line}");
    }
    assert!(Config::presets().all(|name| manual.contains(&format!("| `{name}` |"))));
}

#[test]
fn a_small_size_with_no_unit_gives_a_warning_that_names_the_unit() {
    let warnings = |text: &str| {
        let logged = crate::support::events::during(|| _ = text.parse::<Config>().unwrap());
        let shown = Config::warnings_for(text);
        assert_eq!(logged, vec![tracing::Level::WARN; shown.len()], "{text}");
        shown
    };
    for text in
        ["limit=8192", "Max-Cached: 8192", "\u{feff}spill = 8_192 # MiB\r\n", "limit = '8192'"]
    {
        assert!(matches!(&warnings(text)[..], [one] if one.contains("8192MiB")), "{text}");
    }
    for text in ["limit=8192B", "max_cached=0", "limit=8589934592", "alignment=512", "# limit=1\n"]
    {
        assert_eq!(warnings(text), [""; 0]);
    }
}

#[test]
fn a_size_may_be_a_share_of_some_total_as_a_program_prints_it() {
    for (text, bytes) in [("68023327129.6", 68_023_327_130), ("6.8e10", 68_000_000_000)] {
        assert_eq!(config(&format!("limit={text}")).limit, Some(Size::Bytes(bytes)));
    }
}
