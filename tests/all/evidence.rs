//! `pagepool compare` claims no gain that a file cannot support.

use serde_json::{Value, json};

use crate::support::MIB;
use crate::support::cli::{Folder, row};

/// A history of `ACTION ADDRESS MEBIBYTES`, after which PyTorch has `reserved` MiB and none live.
fn snapshot(entries: &[(&str, usize, usize)], reserved: usize) -> String {
    let entry = |&(action, address, mebibytes): &(&str, usize, usize)| json!({"action": action, "addr": address, "size": mebibytes * MIB});
    let segment = json!({"total_size": reserved * MIB, "blocks": []});
    json!({"segments": [segment], "device_traces": [entries.iter().map(entry).collect::<Value>()]})
        .to_string()
}

/// The allocator goes from `start` to `peak` MiB, for one buffer of 128 MiB.
fn rising(start: usize, peak: usize) -> String {
    snapshot(
        &[("segment_alloc", 1, peak - start), ("alloc", 1, 128), ("free_completed", 1, 128)],
        peak,
    )
}

fn verdict(file: &str) -> Value {
    Folder::with(&[("t", file)]).pagepool("compare t --json").json()["traces"][0]["verdict"].take()
}

#[track_caller]
fn assert_no_verdict(file: &str, why: &str) {
    let folder = Folder::with(&[("t", file), ("u", file)]);
    let json = folder.pagepool("compare t u --json").json();
    let verdict = &json["traces"][0]["verdict"];
    assert_eq!(verdict["answer"], "unknown", "{verdict}");
    assert!(verdict["predicted_bytes"].is_null() && verdict["smallest_device_bytes"].is_null());
    assert!(!verdict.to_string().contains('%'), "{verdict}");
    let text = folder.pagepool("compare t u --html page").text();
    for output in [json.to_string(), text, folder.read("page")] {
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(output.contains(why) && output.contains("Record "), "{output}");
        for claim in ["as recorded", "% less", "% more", "to gain", "would reserve"] {
            assert!(!output.contains(claim), "{claim}: {output}");
        }
    }
}

#[test]
fn a_peak_from_before_the_history_or_little_above_its_start_gives_no_verdict() {
    assert_no_verdict(
        &rising(1024, 1024),
        "held 1 GiB at the first event of the history, and never more",
    );
    assert_no_verdict(
        &rising(1024, 1536),
        "held 1 GiB at the first event of the history, and 1.50 GiB",
    );

    let event = |time: i64, bytes: i64| {
        let args = json!({"Device Type": 1, "Device Id": 0, "Addr": 512, "Bytes": bytes << 20,
                          "Total Reserved": 600 * MIB});
        json!({"ph": "i", "name": "[memory]", "ts": time, "args": args})
    };
    let profile = json!({"traceEvents": [event(1, 128), event(2, -128)]});
    assert_no_verdict(&profile.to_string(), "held 600 MiB at the first event of the history");
}

#[test]
fn a_peak_with_no_time_can_show_only_that_there_is_nothing_to_gain() {
    let trace = |peak: usize| format!("# allocator reserved {}\na 1 {} 0\n", peak * MIB, 128 * MIB);
    assert_no_verdict(&trace(600), "reserved 600 MiB at most, but not when");
    let close = verdict(&trace(130));
    assert!(close["answer"] == "nothing to gain" && !close.to_string().contains('%'), "{close}");
}

#[test]
fn a_gain_counts_from_the_start_where_that_is_more_than_the_history_needs() {
    for (start, predicted, words) in
        [(0, 128, "87.5% less"), (100, 128, "87.5% less"), (256, 256, "75.0% less")]
    {
        let json = Folder::with(&[("t", &rising(start, 1024))]).pagepool("compare t --json").json();
        let verdict = &json["traces"][0]["verdict"];
        assert_eq!(verdict["answer"], "gain");
        assert!(verdict["summary"].as_str().unwrap().contains(words), "{verdict}");
        assert_eq!(verdict["recorded_at_start_bytes"], start * MIB);
        assert_eq!(
            [&verdict["predicted_bytes"], &verdict["smallest_device_bytes"]],
            [predicted * MIB; 2]
        );
        assert_eq!(json.to_string().contains("as recorded"), start < predicted);
        assert_eq!(row(&json["traces"][0], "default")["peak_reserved_bytes"], 128 * MIB);
    }
}

#[test]
fn a_history_that_allocates_nothing_gives_no_verdict() {
    let only_frees = snapshot(&[("free_completed", 1, 128)], 136);
    let header = format!("# allocator reserved {}\n# pagepool: reserved 0\n", 2 * MIB);
    for file in [only_frees, format!("{header}s\n"), format!("{header}a 1 0 0\n"), "s\n".into()] {
        assert_no_verdict(&file, "its history allocates no memory");
    }
}

#[test]
fn more_live_than_reserved_at_any_time_gives_no_verdict() {
    let live = format!("a 1 {} 0\n", 128 * MIB);
    let late = [("alloc", 1, 128), ("free_completed", 1, 128), ("segment_alloc", 1, 1008)];
    for file in [
        rising(0, 16),
        snapshot(&late, 1024),
        format!("# allocator reserved {}\n{live}", 16 * MIB),
        format!("# pagepool: settings\n# pagepool: reserved {}\n{live}", 16 * MIB),
    ] {
        assert_no_verdict(&file, "128 MiB live where its allocator reserved only 16 MiB");
    }
}

#[test]
fn a_pool_that_spilled_may_have_more_live_than_reserved() {
    let header =
        format!("# pagepool: settings limit=64MiB, spill=1GiB\n# pagepool: reserved {}", 64 * MIB);
    let verdict = verdict(&format!("{header}\na 1 {0} 0\na 2 {0} 0\n", 64 * MIB));
    assert_eq!(verdict["answer"], "already pagepool", "{verdict}");
}

#[test]
fn tune_says_that_work_before_the_history_may_need_more() {
    for (start, warns) in [(1024, true), (0, false)] {
        let folder = Folder::with(&[("t", &rising(start, 1536))]);
        let printed = folder.pagepool("tune t --out out").text();
        assert_eq!(printed.contains("Its allocator began with 1 GiB"), warns, "{printed}");
    }
}
