//! PyTorch's snapshots. The tests of meaning use JSON, which is read into the same form as a pickle.

use std::time::Duration;

use pagepool::trace::Trace;
use serde_json::{Value, json};

use crate::imports::{SNAPSHOT, assert_noted, assert_refused, figures};
use crate::support::traces::{read, replay};

/// From `ACTION ADDRESS SIZE [STREAM]`, with commas between. Entries are ten microseconds apart.
fn history(entries: &str) -> Value {
    let entry = |(index, text): (usize, &str)| {
        let words: Vec<_> = text.split_whitespace().collect();
        let number = |at: usize| words.get(at).map_or(0, |word| word.parse::<u64>().unwrap());
        json!({"action": words[0], "addr": number(1), "size": number(2), "stream": number(3),
               "time_us": 100 + 10 * index, "frames": [{"name": "size", "line": 1}]})
    };
    entries.split(',').enumerate().map(entry).collect()
}

/// A segment on device 0, from the address, requested size and state of its blocks.
fn segment(blocks: &[(u64, u64, &str)]) -> Value {
    let block = |&(address, bytes, state): &(u64, u64, &str)| json!({"address": address, "size": 4096, "requested_size": bytes, "state": state});
    json!({"device": 0, "total_size": 10_000, "blocks": blocks.iter().map(block).collect::<Value>()})
}

fn snapshot(entries: &str, blocks: &[(u64, u64, &str)]) -> String {
    json!({"segments": [segment(blocks)], "device_traces": [history(entries)]}).to_string()
}

fn trace(entries: &str, blocks: &[(u64, u64, &str)]) -> Trace {
    read(snapshot(entries, blocks)).unwrap()
}

fn pickle(body: &[u8]) -> Vec<u8> {
    [b"\x80\x04", body].concat()
}

#[test]
fn every_protocol_and_json_read_the_same() {
    let open = |name| Trace::open(format!("tests/inputs/snapshot/{name}")).unwrap();
    let trace = open("json");
    assert_eq!(figures(&trace), (4, 70_800, 800));
    assert_eq!(format!("{trace:?}"), "Trace(8 events on 2 streams)");
    for name in ["protocol-2", "protocol-3", "protocol-4", "protocol-5"] {
        assert_eq!(open(name), trace, "{name}");
    }
    let json = std::fs::read_to_string("tests/inputs/snapshot/json").unwrap();
    assert_eq!(read(format!("\u{feff}\r\n{json}\r\n")), Ok(trace));
}

#[test]
fn a_whole_number_may_have_a_point_unless_it_could_have_lost_digits() {
    let with = |size: f64| {
        json!({"device_traces": [[{"action": "alloc", "addr": 8.0, "size": size}]]}).to_string()
    };
    assert_eq!(figures(&read(with(512.0)).unwrap()), (1, 512, 512));
    for size in [0.5, -1.0, 1e17] {
        assert_refused(with(size), "`size` must be a whole number");
    }
}

#[test]
fn a_buffer_lives_until_its_free_is_complete() {
    let late = "alloc 1 100, free_requested 1 100, alloc 2 30, free_completed 1 100";
    assert_eq!(figures(&trace(late, &[])), (2, 130, 30));
    for state in ["active_pending_free", "active_awaiting_free"] {
        let never = trace("alloc 1 100, free_requested 1 100, alloc 2 30", &[(1, 100, state)]);
        assert_eq!(figures(&never), (2, 130, 130));
    }
}

#[test]
fn either_kind_of_free_may_be_skipped_but_not_both() {
    for free in ["free_requested", "free_completed"] {
        let entries = format!("{free} 1 70, alloc 1 100, {free} 1 100, alloc 1 30");
        assert_eq!(figures(&trace(&entries, &[(1, 30, "active_allocated")])), (3, 100, 30));
    }
    let cause = "t: device_traces[0][1]: 0x1 is allocated while it is live; the history has gaps";
    assert_refused(snapshot("alloc 1 5, alloc 1 5", &[]), cause);
    assert_refused(snapshot("free_completed 1 5, free_completed 1 5", &[]), "0x1 is freed twice");
}

#[test]
fn a_history_that_wrapped_starts_with_what_was_live_then() {
    // The request for the first free is overwritten, and its address is used again.
    let entries = "free_completed 1 1000, alloc 1 20, free_requested 2 300, free_completed 2 300";
    let blocks = [(1, 20, "active_allocated"), (2, 300, "inactive"), (3, 4, "active_allocated")];
    let trace = trace(entries, &blocks);
    assert_eq!(figures(&trace), (4, 1304, 24));
    assert_noted(&trace, "1 allocation, after 3 buffers (1.27 KiB)");
}

#[test]
fn the_blocks_of_other_devices_stay_out() {
    let mut other = segment(&[(7, 500, "active_allocated")]);
    other["device"] = 2.into();
    let segments = [segment(&[(8, 9000, "active_allocated")]), other];
    let file =
        json!({"segments": segments, "device_traces": [[], [], history("alloc 1 5, alloc 2 5")]});
    let trace = read(file.to_string()).unwrap();
    assert_eq!(figures(&trace), (3, 510, 510));
    assert!(!trace.notes().concat().contains("took device"));
}

#[test]
fn the_busiest_device_is_taken_and_the_first_of_equals() {
    let two = |bytes| history(&format!("alloc 1 {bytes}, alloc 2 {bytes}"));
    let file = json!({"device_traces": [history("alloc 1 900"), two(10), two(20)]});
    let trace = read(file.to_string()).unwrap();
    assert_eq!(figures(&trace), (2, 20, 20));
    assert_noted(&trace, "took device 1");
}

#[test]
fn older_blocks_have_neither_an_address_nor_a_requested_size() {
    let blocks = ["active_allocated", "inactive", "active_allocated"];
    let blocks = blocks.map(|state| json!({"size": 512, "state": state}));
    let file = json!({"segments": [{"address": 4096, "blocks": blocks}],
                      "device_traces": [history("alloc 5120 100, snapshot")]});
    assert_eq!(figures(&read(file.to_string()).unwrap()), (2, 612, 612));
}

#[test]
fn entries_that_are_no_buffers_become_notes() {
    let entries = "segment_map 0 6000, alloc 1 5, oom 0 99999, segment_unmap 0 2000, \
                   segment_free 0 500, oom 0 99999, snapshot, defragment";
    let trace = trace(entries, &[]);
    assert_eq!(figures(&trace), (1, 5, 5));
    for note in ["2 failed requests", "1 unknown action", "reserved 12.21 KiB"] {
        assert_noted(&trace, note);
    }
}

#[test]
fn an_optimisers_steps_within_the_history_end_steps() {
    let with = |annotations: &[(&str, &str, u64, u64)]| {
        let annotation = |&(name, stage, device, time): &(&str, &str, u64, u64)| json!({"name": name, "stage": stage, "device": device, "time_us": time});
        let entries = "alloc 1 900000000 0, free_completed 1 900000000 0, alloc 2 900000000 8";
        let file = json!({"device_traces": [history(entries)],
            "external_annotations": annotations.iter().map(annotation).collect::<Value>()});
        let trace = read(file.to_string()).unwrap();
        let report = replay(&trace, "");
        (report.steps, report.stats.host_waits, trace.step_time())
    };
    let step = "Optimizer.step#SGD.step";
    let gap = Some(Duration::from_micros(50));
    assert_eq!(with(&[(step, "END", 0, 165), (step, "END", 0, 115)]), (2, 0, gap));
    let others = [
        (step, "END", 0, 50),
        (step, "START", 0, 115),
        (step, "END", 1, 115),
        ("Optimizer.zero_grad#SGD.zero_grad", "END", 0, 115),
    ];
    assert_eq!(with(&others), (0, 1, None));
}

#[test]
fn a_snapshot_without_history_is_told_how_to_record_one() {
    let segments = [segment(&[(1, 5, "active_allocated")])];
    let how = "call torch.cuda.memory._record_memory_history() before";
    for file in [
        json!({"segments": segments, "device_traces": [[], []]}),
        json!({"segments": segments, "device_traces": [history("snapshot")]}),
        json!({"segments": segments}),
        json!(segments),
        json!([]),
    ] {
        assert_refused(file.to_string(), &format!("no history of allocations; {how}"));
    }
    assert_noted(&trace("alloc 1 5", &[]), how);
}

#[test]
fn a_broken_entry_is_named() {
    let with =
        |entry: Value| json!({"device_traces": [[history("alloc 1 5")[0], entry]]}).to_string();
    for (entry, cause) in [
        (json!({"action": "alloc", "size": 5}), "`addr` is missing"),
        (json!({"action": "alloc", "addr": 2, "size": -5}), "`size` must be a whole number"),
        (json!({"action": "alloc", "addr": 2, "size": 5, "stream": "x"}), "`stream` must be"),
        (json!(7), "`action` is missing"),
    ] {
        assert_refused(with(entry), &format!("t: device_traces[0][1]: {cause}"));
    }
    assert_refused(r#"{"device_traces": [null]}"#, "device_traces[0] must be a list");
    assert_refused(snapshot("alloc 1 5", &[(1, 5, "odd")]), "segments[0]: a block's `state`");
}

#[test]
fn code_in_a_pickle_is_refused_and_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let made = folder.path().join("made");
    let path = made.to_str().unwrap().as_bytes();
    let argument = [b"X", &(path.len() as u32).to_le_bytes()[..], path, b"\x85R."].concat();
    for name in [&b"cos\nmkdir\n"[..], b"\x8c\x02os\x8c\x05mkdir\x93"] {
        assert_refused(pickle(&[name, &argument].concat()), "Python code, which is never run");
    }
    assert!(!made.exists());
}

#[test]
fn a_pickle_that_is_cut_short_or_joined_to_another_is_refused() {
    let bytes = std::fs::read("tests/inputs/snapshot/protocol-4").unwrap();
    (3..bytes.len()).for_each(|length| assert_refused(&bytes[..length], "cut short"));
    assert_refused([bytes, std::fs::read(SNAPSHOT).unwrap()].concat(), "must hold one snapshot");
}

#[test]
fn a_small_pickle_cannot_claim_much_memory_or_time() {
    assert_refused(pickle(b"\x8d\xff\xff\xff\xff\xff\xff\xff\xffabc"), "cut short");
    assert_refused(pickle(b"\x8b\xff\xff\xff\x7f\x01"), "cut short");
    assert_refused(pickle(b"Nr\xff\xff\xff\xff."), "out of sequence");
    assert_refused(pickle(b"h\x07."), "is not set");
    assert_refused(pickle(b"N(0."), "lacks its values");
    let nested = [b"]".repeat(100_000), b"a".repeat(99_999), b".".into()].concat();
    assert_refused(pickle(&nested), "at most 32 levels");
    assert_refused("[".repeat(100_000), "at most 32 levels");

    // Each list holds the one before it a hundred times, which would be 10^60 items if copied.
    let level = |n: u8| [b"0(", &[b'h', n].repeat(100)[..], b"l\x94"].concat();
    let laughs = [b"]\x94".into(), (0..30).flat_map(level).collect::<Vec<_>>(), b".".into()];
    assert_refused(pickle(&laughs.concat()), "no PyTorch memory snapshot");
    // A list of devices that holds itself.
    assert_refused(pickle(b"}\x8c\x0ddevice_traces]\x94h\x00as."), "in another place too");
}

#[test]
fn another_device_that_ran_out_of_memory_is_named() {
    let busy = history("alloc 1 5, alloc 2 5");
    let file = json!({"device_traces": [busy, history("alloc 1 5, oom 0 99")]}).to_string();
    let note =
        "device 1 ran out of memory, but the figures are for device 0; try --snapshot-device 1";
    assert_noted(&read(file).unwrap(), note);
    assert!(!trace("alloc 1 5, oom 0 99", &[]).notes().concat().contains("ran out"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_small_file_of_millions_of_empty_lists_is_refused_under_a_cap_on_memory() {
    let folder = crate::support::cli::Folder::with(&[]);
    let lists = pickle(&[b"]".as_slice(), &b"]a".repeat(40_000_000), b"."].concat());
    std::fs::write(folder.path("lists"), crate::support::traces::gzip(lists)).unwrap();
    for (kibibytes, cause) in
        [(3_000_000, "at most 16000000 lists"), (400_000, "not enough memory")]
    {
        let script = format!(r#"ulimit -v {kibibytes} && exec "$0" replay --device sim "$1""#);
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_pagepool")]).arg(folder.path("lists"));
        let output = shell.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{message}");
    }
}
