//! Files that PyTorch and RMM wrote, through the library and the command.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use flate2::{Compression, write::GzEncoder};
use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Report, Trace};
use serde_json::Value;

use crate::support::config;

pub const SNAPSHOT: &str = "tests/samples/pytorch-snapshot.pickle";
pub const LOG: &str = "tests/samples/rmm-log.csv";

pub fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    Trace::read("t", bytes.as_ref()).map_err(|error| error.to_string())
}

pub fn replay(trace: &Trace) -> Report {
    Replay::new(trace, &config("")).verify(true).on_sim(&SimDevice::default()).unwrap()
}

/// Allocations, peak live bytes and final live bytes.
pub fn figures(trace: &Trace) -> (u64, usize, usize) {
    let report = replay(trace);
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

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The exit status, the JSON and standard error.
fn command(arguments: &[&str]) -> (i32, Value, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_pagepool"))
        .args(["replay", "--device", "sim", "--json"])
        .args(arguments)
        .env_remove("PAGEPOOL_CONF")
        .output()
        .unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), json, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_snapshot_gives_the_figures_that_pytorch_reported() {
    let trace = Trace::open(SNAPSHOT).unwrap();
    assert_eq!(
        trace.notes(),
        [
            "the history starts mid-run: it has 525 allocations, after 99 buffers \
             (169033728 bytes) live before it",
            "found 3 optimiser steps; the device is taken to be synchronised after each",
            "PyTorch reserved 754974720 bytes at most",
        ]
    );
    let report = replay(&trace);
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
        let mut zipped = gzip(&std::fs::read(path).unwrap());
        assert_eq!(read(&zipped), Ok(Trace::open(path).unwrap()));
        assert!(read(&zipped[..zipped.len() / 2]).is_err());
        let checksum = zipped.len() - 8;
        zipped[checksum] ^= 1;
        assert_refused(zipped, "checksum");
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
    assert_refused(r#"{"traceEvents": []}"#, "no PyTorch memory snapshot");
    assert_refused(b"\x80\x04]K\x01a.", "no PyTorch memory snapshot");
}

#[test]
fn the_command_prints_notes_apart_from_its_figures() {
    let (status, json, notes) = command(&[LOG]);
    assert_eq!((status, &json["peak_live_bytes"]), (0, &64_071_316.into()));
    assert!(notes.starts_with(&format!("note: {LOG}: left out 1 failed request\n")), "{notes}");
}

#[test]
fn the_command_says_which_device_it_took_and_takes_another() {
    let file = "tests/inputs/snapshot/protocol-4";
    let (_, json, notes) = command(&[file]);
    assert_eq!(json["peak_live_bytes"], 70_800);
    let choice = "took device 0, the busiest of device 0 (2 allocations), device 1 (1 allocation)";
    assert!(notes.contains(choice), "{notes}");

    let (_, json, notes) = command(&[file, "--snapshot-device", "1"]);
    assert_eq!((&json["peak_live_bytes"], &json["steps"]), (&9.into(), &0.into()));
    assert!(!notes.contains("took device"), "{notes}");

    for (file, cause) in [(file, "no history for device 2, only for"), (LOG, "only a PyTorch")] {
        let (status, _, message) = command(&[file, "--snapshot-device", "2"]);
        assert!(status == 2 && message.contains(cause), "{message}");
    }
}
