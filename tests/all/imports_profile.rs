//! The Chrome traces of PyTorch's profiler.

use std::time::Duration;

use pagepool::trace::Trace;
use serde_json::{Value, json};

use crate::imports::{assert_noted, assert_refused, figures};
use crate::support::traces::{gzip, read, replay};

fn memory(time: u64, device: u64, address: u64, bytes: i64) -> Value {
    let args = json!({"Device Type": 1, "Device Id": device, "Addr": address, "Bytes": bytes});
    json!({"ph": "i", "name": "[memory]", "ts": time, "args": args})
}

/// Events on device 0 from their addresses and bytes, ten microseconds apart.
fn history(changes: &[(u64, i64)]) -> Vec<Value> {
    let event = |(time, &(address, bytes))| memory(time, 0, address, bytes);
    (10..).step_by(10).zip(changes).map(event).collect()
}

fn span(name: &str, category: &str, start: u64, length: u64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "ts": start, "dur": length})
}

fn file(events: &[Value]) -> String {
    json!({"schemaVersion": 1, "traceEvents": events, "traceName": "run"}).to_string()
}

fn trace(events: &[Value]) -> Trace {
    read(file(events)).unwrap()
}

#[test]
fn it_reads_the_same_however_it_was_saved_and_whatever_else_it_holds() {
    let events = history(&[(4096, 512), (8192, 1024), (4096, -512), (4096, 2048)]);
    let (text, plain) = (file(&events), trace(&events));
    assert_eq!(figures(&plain), (3, 3072, 3072));

    let mut mixed: Vec<_> = events.iter().rev().cloned().collect();
    let mut on_host = memory(15, 0, 1, 99);
    (on_host["args"]["Device Type"], on_host["args"]["Device Id"]) = (0.into(), (-1).into());
    mixed.extend([
        on_host,
        json!({"name": "x", "ts": "soon", "args": {"Bytes": [1], "Addr": "0x1"}}),
    ]);
    let (start, end) = text.split_once("[{").unwrap();
    for saved in [
        gzip(&text),
        file(&mixed).into(),
        json!(events).to_string().into(),
        format!("\u{feff}{}\r\n", text.replace(',', ",\r\n  ")).into(),
        [start.as_bytes(), b"[{\"name\": \"\xff\"}, {", end.as_bytes()].concat(),
    ] {
        assert_eq!(read(saved).as_ref(), Ok(&plain));
    }
}

#[test]
fn the_allocators_totals_give_what_was_live_before_and_what_it_reserved() {
    let mut events = history(&[(4096, -1000), (8192, 300)]);
    for (event, (allocated, reserved)) in events.iter_mut().zip([(5000, 9000), (5300, 8000)]) {
        event["args"]["Total Allocated"] = allocated.into();
        event["args"]["Total Reserved"] = reserved.into();
    }
    let trace = trace(&events);
    assert_eq!(figures(&trace), (3, 6000, 5300));
    assert_noted(&trace, "the 4.88 KiB that no event mentions");
    assert_noted(&trace, "PyTorch reserved 8.79 KiB at most");
}

#[test]
fn events_that_the_profiler_missed_are_mended_and_counted() {
    let trace = trace(&history(&[(1000, 100), (1100, 100), (1050, 500), (1050, -500), (1050, -7)]));
    assert_eq!(figures(&trace), (3, 500, 0));
    assert_noted(&trace, "assumed 2 frees, and left out 1 free");
}

#[test]
fn steps_are_the_profilers_or_else_the_optimisers() {
    let steps = |spans: &[Value]| {
        let trace = trace(&[&history(&[(1, 1), (2, 1), (3, 1)]), spans].concat());
        (replay(&trace, "").steps, trace.step_time())
    };
    let optimiser =
        [12, 22, 32].map(|at| span("Optimizer.step#SGD.step", "user_annotation", at, 1));
    assert_eq!(steps(&optimiser), (3, Some(Duration::from_micros(10))));
    let profiler = [
        span("ProfilerStep#1", "user_annotation", 0, 20),
        span("ProfilerStep#1", "gpu_user_annotation", 5, 90),
        span("ProfilerStep#2", "user_annotation", 20, 20),
        span("ProfilerStep#3", "user_annotation", 40, 1),
    ];
    assert_eq!(steps(&[&optimiser[..], &profiler].concat()), (2, Some(Duration::from_micros(20))));
}

#[test]
fn a_step_without_a_time_gets_a_note() {
    let step = json!({"name": "ProfilerStep#1", "ts": null, "dur": 5});
    assert_noted(&trace(&[memory(1, 0, 8, 7), step]), "left out 1 step with no number as `ts`");
}

#[test]
fn the_busiest_device_is_taken_and_another_that_ran_out_is_named() {
    let mut failure = memory(4, 0, 0, 99);
    failure["name"] = "[OutOfMemory]".into();
    let trace = trace(&[memory(1, 0, 8, 7), memory(2, 1, 8, 1), memory(3, 1, 16, 1), failure]);
    assert_eq!(figures(&trace), (2, 2, 2));
    assert_noted(&trace, "device 0 ran out of memory, but the figures are for device 1");
}

#[test]
fn a_trace_that_cannot_be_used_says_why() {
    let changed = |key: &str, value: Value| {
        let mut event = memory(1, 0, 8, 7);
        event["args"][key] = value;
        file(&[event])
    };
    assert_refused(file(&[span("aten::mm", "cpu_op", 0, 1)]), "pass profile_memory=True");
    assert_refused(changed("Device Type", 0.into()), "none of a CUDA device");
    assert_refused(changed("Device Type", "1".into()), "no number as its `Device Type`");
    assert_refused(changed("Addr", Value::Null), "PyTorch 1.10 or later");
    assert_refused(changed("Bytes", "7".into()), "no number as its `Bytes`");
    let whole = file(&history(&[(8, 7)]));
    assert_refused(&whole[..whole.len() - 30], "the file is cut short");
}

#[test]
fn a_trace_from_rocm_reads_as_one_from_cuda() {
    let text = file(&history(&[(8, 7), (16, 5), (8, -7)]));
    let rocm = text.replace(r#""Device Type":1"#, r#""Device Type":6"#);
    assert_ne!(rocm, text);
    assert_eq!(figures(&read(rocm).unwrap()), (2, 12, 5));
}

#[test]
fn events_that_lost_their_times_keep_the_order_of_the_file() {
    let sample = Trace::open("tests/samples/profile-zero-times.json").unwrap();
    assert_eq!(figures(&sample), (9, 18 << 20, 0));
    assert_noted(&sample, "the profiler lost the time of 11 events");
    assert!(!sample.notes().concat().contains("mid-run"));

    let late = 1_700_000_000_000;
    let one = trace(&[memory(late, 0, 8, 7), memory(0, 0, 8, -7), memory(late + 1, 0, 16, 5)]);
    assert_eq!(figures(&one), (2, 7, 5));
    let from_zero = trace(&[memory(5, 0, 8, -7), memory(0, 0, 8, 7)]);
    assert_eq!(figures(&from_zero), (1, 7, 0));
    assert!(!from_zero.notes().concat().contains("lost"));
}

#[test]
fn lost_times_are_refused_where_the_totals_show_another_order() {
    // A second thread freed the first buffer before the second was allocated.
    let mut events = [memory(9, 0, 8, 7), memory(0, 0, 16, 5), memory(0, 0, 8, -7)];
    for (event, total) in events.iter_mut().zip([7, 5, 0]) {
        event["args"]["Total Allocated"] = total.into();
    }
    assert_refused(file(&events), "lost the time of 2 events and wrote 0, so the order");
}

#[test]
fn names_that_the_profiler_did_not_escape_get_the_cause_and_the_cure() {
    let cure = "does not escape quotes and backslashes in names, so record again with with_stack";
    assert_refused(std::fs::read("tests/samples/profile-bare-quotes.json").unwrap(), cure);
    for name in [r#"{"device": "cpu"}(12): run"#, r"torch\cuda\random.py(9): seed"] {
        assert_refused(file(&[span("NAME", "python_function", 1, 1)]).replace("NAME", name), cure);
    }
}
