//! A config nested in a runtime's own, and stats in its logs.

use pagepool::{Config, Size};
use serde_json::json;

use crate::config::every_key;
use crate::support::{Bench, MIB, config};

#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Runtime {
    threads: u32,
    #[serde(default)]
    memory: Config,
}

fn from_json(memory: serde_json::Value) -> Result<Config, String> {
    let runtime = serde_json::from_value::<Runtime>(json!({ "threads": 1, "memory": memory }));
    runtime.map(|runtime| runtime.memory).map_err(|error| error.to_string())
}

#[test]
fn a_nested_table_reads_as_the_same_text_does_alone() {
    for text in [every_key(), String::new(), "Max-Waste = 0.05\npreset = 'low_memory'".into()] {
        let runtime: Runtime = toml::from_str(&format!("threads = 4\n[memory]\n{text}")).unwrap();
        assert_eq!(runtime, Runtime { threads: 4, memory: text.parse().unwrap() });
    }
}

#[test]
fn every_setting_survives_a_round_trip_with_the_values_that_toml_has() {
    let huge = Config::default().with_sweep_period(u64::MAX).with_record("1.50");
    for memory in [Config::default(), every_key().parse().unwrap(), huge] {
        let written = serde_json::to_value(&memory).unwrap();
        assert_eq!(written, toml::from_str::<serde_json::Value>(&memory.to_toml()).unwrap());
        assert_eq!(from_json(written), Ok(memory.clone()));

        let runtime = Runtime { threads: 1, memory };
        let compact = postcard::to_allocvec(&runtime).unwrap();
        assert_eq!(postcard::from_bytes(&compact), Ok(runtime));
    }
}

#[test]
fn a_null_is_none_where_a_setting_has_that() {
    let nulls = json!({ "sweep_period": null, "buckets_per_doubling": null, "record": null });
    assert_eq!(from_json(nulls), Ok(config("sweep_period=none")));
    assert!(
        from_json(json!({ "alignment": null })).unwrap_err().starts_with("setting `alignment`")
    );
    let most = Config::default().with_limit(Size::Bytes(usize::MAX));
    assert_eq!(from_json(json!({ "limit": u64::MAX })), Ok(most));
}

#[test]
fn errors_are_those_of_toml() {
    for text in ["limt = 1", "limit = 0.8", "alignment = 3", "spill = -1", "limit = [1]", "a.b = 1"]
    {
        let expected = Config::default().apply_toml(text).unwrap_err().to_string();
        assert_eq!(from_json(toml::from_str(text).unwrap()), Err(expected));
    }
}

#[test]
fn stats_serialise_under_their_fields_names() {
    let bench = Bench::new("");
    let _buffer = bench.main.take(3 * MIB);
    let stats = serde_json::to_value(bench.pool.stats()).unwrap();
    assert_eq!(stats["source"], "arena");
    assert_eq!(stats["total"]["live"], json!({ "now": 3 * MIB, "peak": 3 * MIB }));
    assert_eq!(stats["buckets"][0]["usage"]["misses"], 1);
}
