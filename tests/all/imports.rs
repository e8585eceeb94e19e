//! Files that PyTorch and RMM wrote, through the library and the command.

use std::time::Duration;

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
             (169033728 bytes) live before it",
            "found 3 optimiser steps; the device is taken to be synchronised after each",
            "PyTorch reserved 754974720 bytes at most",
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
