//! Files that PyTorch and RMM wrote, through the library and the command.

use std::time::Duration;

use pagepool::Config;
use pagepool::trace::Trace;

use crate::support::cli::{Folder, Outcome};
use crate::support::traces::{gzip, read, replay};

pub const SNAPSHOT: &str = "tests/samples/pytorch-snapshot.pickle";
pub const LOG: &str = "tests/samples/rmm-log.csv";

/// Allocations, peak live bytes and final live bytes.
pub fn figures(trace: &Trace) -> (u64, usize, usize) {
    let report = replay(trace, "");
    (report.allocations, report.stats.total.live.peak, report.stats.total.live.now)
}

#[track_caller]
pub fn assert_noted(trace: &Trace, words: &str) {
    assert!(trace.notes().iter().any(|note| note.contains(words)), "{:?}", trace.notes());
}

#[track_caller]
pub fn assert_refused(bytes: impl AsRef<[u8]>, words: &str) {
    let message = read(bytes).unwrap_err();
    assert!(message.contains(words), "{message}");
}

/// Runs `pagepool replay` on a copy of `file`, which has the same path in its folder.
fn command(file: &str, options: &str) -> Outcome {
    let folder = Folder::with(&[]);
    std::fs::create_dir_all(folder.path(file).parent().unwrap()).unwrap();
    std::fs::copy(file, folder.path(file)).unwrap();
    folder.pagepool(format!("replay --device sim --json {file} {options}").trim_end())
}

#[test]
fn the_snapshot_gives_the_figures_that_pytorch_reported() {
    let trace = Trace::open(SNAPSHOT).unwrap();
    assert_eq!(
        trace.notes(),
        [
            "the history starts mid-run: it has 525 allocations, after 99 buffers \
             (161.20 MiB) live before it",
            "found 3 optimiser steps; the device is taken to be synchronised after each",
            "PyTorch reserved 720.00 MiB at most",
        ]
    );
    let report = replay(&trace, "");
    assert_eq!((report.allocations, report.steps), (525 + 99, 3));
    assert_eq!(report.stats.total.live.peak, 578_538_008);
    assert_eq!(trace.step_time(), Some(Duration::from_micros(11_389)));
}

#[test]
fn the_log_gives_the_figures_of_its_run() {
    let trace = Trace::open(LOG).unwrap();
    let (allocations, peak, _) = figures(&trace);
    assert_eq!((allocations, peak), (109, 64_071_316));
    assert_eq!(format!("{trace:?}"), "Trace(200 events on 2 streams)");
    assert_noted(&trace, "left out 1 failed request");
    assert_noted(&trace, "no ends of steps");
}

#[test]
fn both_read_the_same_gzipped_and_a_damaged_archive_is_refused() {
    for path in [SNAPSHOT, LOG] {
        let mut zipped = gzip(std::fs::read(path).unwrap());
        assert_eq!(read(&zipped), Ok(Trace::open(path).unwrap()));
        assert!(read(&zipped[..zipped.len() / 2]).is_err());
        let checksum = zipped.len() - 8;
        zipped[checksum] ^= 1;
        assert_refused(zipped, "checksum");
    }
}

/// The text in each encoding, gzipped and not.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{text}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    let plain: [Vec<u8>; 4] =
        [text.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    plain.into_iter().flat_map(|bytes| [gzip(&bytes), bytes]).collect()
}

#[test]
fn every_text_format_reads_the_same_in_every_encoding() {
    let (json, profile) = ("tests/inputs/snapshot/json", "tests/inputs/snapshot/profiler");
    for path in [LOG, json, profile, "tests/released/d6417c5/recorded.trace"] {
        let plain = Trace::open(path).unwrap();
        for saved in encodings(&std::fs::read_to_string(path).unwrap()) {
            assert_eq!(read(saved).as_ref(), Ok(&plain), "{path}");
        }
    }
}

#[test]
fn a_config_file_reads_the_same_in_every_encoding() {
    let folder = Folder::with(&[]);
    for saved in encodings("record = \"caf\u{e9}.trace\"\r\n") {
        std::fs::write(folder.path("pool.toml"), saved).unwrap();
        let settings = folder.pagepool("config --config pool.toml").text();
        assert_eq!(settings.parse::<Config>().unwrap().record, Some("caf\u{e9}.trace".into()));
    }
}

const FORMATS: &str = "pagepool reads its own traces";

#[test]
fn the_profiles_of_other_tools_are_named() {
    let (timeline, rocm) = ("export_memory_timeline", "ROCm's profiler");
    for (file, name) in [
        (&b"[[1700000000, 1700000001], [[0, 512], [0, 1024]]]"[..], timeline),
        (b"[[-1, 1, 512, 7], [1700000000, 2, 1024, 3]]", timeline),
        (b"<html>\n<head><title>GPU Memory Timeline HTML</title></head>", timeline),
        (br#"{"rocprofiler-sdk-tool": [{"metadata": {}}]}"#, rocm),
        (br#"{"traceEvents": [{}, {"args": {"name": "CPU HIP API"}, "ph": "M"}]}"#, rocm),
        (b"\"Kind\",\"Agent_Id\",\"Correlation_Id\"\n", rocm),
        (b"\n\x04\x08\x01\x10\x02\n\x04\x08\x03\x10\x04\x12\x85\x01", "JAX's memory.prof"),
        (b"\n\xc3\x8f\x02\x08\x01\x12\r/device:GPU:0\x1a", ".xplane.pb"),
    ] {
        for words in [name, FORMATS] {
            assert_refused(file, words);
            assert_refused(gzip(file), words);
        }
    }
    assert_refused("\n# On /device:GPU:0\na 1 5 0\nf 2", "t:4: buffer 2 is not live");
}

#[test]
fn a_file_of_an_unknown_format_is_told_which_are_read() {
    for file in [
        &b"\x89PNG\r\n"[..],
        b"Dear reader",
        b"[section]\nkey = 1",
        b"{\"layers\": []}",
        b"{\"traceEvents\": []}",
        b"a\0 \x001\0",
        &[0; 100_000],
    ] {
        assert_refused(file, FORMATS);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn more_live_buffers_than_a_cap_on_memory_has_room_for_are_refused_as_they_are_read() {
    type Allocation = fn(usize) -> String;
    let formats: [(&str, Allocation); 4] = [
        ("", |n| format!("a {n} 512 0\n")),
        ("Action,Pointer,Size,Stream\n", |n| format!("allocate,{n:#x},512,0\n")),
        (r#"{"device_traces": [["#, |n| format!(r#"{{"action":"alloc","addr":{n},"size":1}},"#)),
        (r#"{"traceEvents": ["#, |n| {
            let args = format!(r#"{{"Device Type":1,"Device Id":0,"Addr":{n},"Bytes":1}}"#);
            format!(r#"{{"name":"[memory]","ts":{n},"args":{args}}},"#)
        }),
    ];
    for (start, allocation) in formats {
        // The broken end is never reached.
        let text = format!("{start}{}?\n?", (1..500_000).map(allocation).collect::<String>());
        let folder = Folder::with(&[("live", &text)]);
        for command in ["replay --device sim", "compare --device sim", "tune --out o.toml"] {
            let script = format!(r#"ulimit -v 400000 && exec "$0" {command} live"#);
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_pagepool")]);
            let output = shell.current_dir(folder.path("")).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.code(), Some(2), "{message}");
            assert!(message.contains("or more buffers are live at once"), "{message}");
        }
    }
}

#[test]
fn a_trace_is_not_taken_for_what_its_comments_quote() {
    let text = "# Thread,Time,Action,Pointer,Size,Stream\na 1 5 0 # ,Action,Pointer,Size\n";
    assert_eq!(read(text), read("a 1 5 0"));
    assert!(read(text).unwrap().notes().is_empty());
}

#[test]
fn files_that_are_easily_mistaken_for_these_are_named() {
    assert_refused(b"PK\x03\x04", "save a spreadsheet as CSV");
    assert_refused("(dp0\n.", "protocol 0 or 1");
    assert_refused(r#"{"layers": []}"#, "no PyTorch memory snapshot");
    for line in ["[  4711][09:15:02:123456][info  ] ----- RMM LOG BEGIN -----", "[RMM] [info] up"] {
        assert_refused(line, "this is RMM's debug log");
    }
    assert_refused(b"\x80\x04]K\x01a.", "no PyTorch memory snapshot");
}

#[test]
fn the_command_prints_notes_apart_from_its_figures() {
    let outcome = command(LOG, "");
    assert_eq!((outcome.status, &outcome.json()["peak_live_bytes"]), (0, &64_071_316.into()));
    let notes = outcome.stderr;
    assert!(notes.starts_with(&format!("note: {LOG}: left out 1 failed request\n")), "{notes}");
}

#[test]
fn the_command_says_which_device_it_took_and_takes_another() {
    let file = "tests/inputs/snapshot/protocol-4";
    let outcome = command(file, "");
    let (json, notes) = (outcome.json(), outcome.stderr);
    assert_eq!(json["peak_live_bytes"], 70_800);
    let choice = "took device 0, the busiest of device 0 (2 allocations), device 1 (1 allocation)";
    assert!(notes.contains(choice), "{notes}");

    let outcome = command(file, "--snapshot-device 1");
    let (json, notes) = (outcome.json(), outcome.stderr);
    assert_eq!((&json["peak_live_bytes"], &json["steps"]), (&9.into(), &0.into()));
    assert!(!notes.contains("took device"), "{notes}");

    for (file, cause) in [(file, "no history for device 2, only for"), (LOG, "only a PyTorch")] {
        let Outcome { status, stderr: message, .. } = command(file, "--snapshot-device 2");
        assert!(status == 2 && message.contains(cause), "{message}");
    }
}
