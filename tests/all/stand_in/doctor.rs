//! The command, on a machine that has a driver.

use super::driver::{self, BLIND, MODERN};
use crate::support::cli::{Folder, Outcome};

/// The exit status, and all that the command printed, with each run of spaces as one.
fn pagepool(setup: &str, arguments: &str) -> (i32, String) {
    let folder = Folder::with(&[("trace", "a 1 3000000 0\nu 1 1\nf 1\na 2 1000 1\ns\n")]);
    let Outcome { status, stdout, stderr } = driver::pagepool(setup, &folder, arguments);
    (status, (stdout + &stderr).split(' ').filter(|w| !w.is_empty()).collect::<Vec<_>>().join(" "))
}

#[test]
fn doctor_shows_each_device_and_what_each_kind_gets() {
    for (setup, status, lines) in [
        (
            MODERN,
            0,
            &[
                "The driver supports CUDA 13.0.\npagepool can see its calls.",
                "cuda:1 (Stand-in)\n PCI bus id 0000:11:00.0\n memory 1.00 GiB",
                "device device memory from mapped chunks or cuMemAlloc\n",
                "unified managed memory from cuMemAllocManaged (every device has",
                "pinned, stream-ordered pinned memory from a stream-ordered pool\n",
            ][..],
        ),
        (
            "12020 no_pools no-concurrent-access",
            0,
            &[
                "CUDA 12.2.",
                "memory pools no\n",
                "managed no managed memory, as device 1 lacks",
                "unified pinned memory from cuMemHostAlloc (device 1 lacks concurrent",
                "(not stream-ordered: the device has no memory pools)",
            ],
        ),
        ("12020 no_mapping", 0, &["for the arena no\n", "device device memory from cuMemAlloc\n"]),
        (BLIND, 0, &["pagepool cannot see its calls: PAGEPOOL_WATCH_DRIVER is false."]),
        ("13000 broken", 1, &["the CUDA driver is broken: cuInit failed"]),
    ] {
        let (code, text) = pagepool(setup, "doctor");
        assert_eq!(code, status, "{text}");
        lines.iter().for_each(|line| assert!(text.contains(line), "{line} in\n{text}"));
    }
}

#[test]
fn replay_takes_the_kind_of_memory_that_is_asked_for_or_says_why_not() {
    let lacking = "12020 no-concurrent-access";
    for (setup, options, status, expected) in [
        (MODERN, "--memory managed --device cuda:1", 0, "cuda:1 (Stand-in)\nmemory managed\n"),
        (MODERN, "--memory pinned --stream-ordered", 0, "cuda:0 (Stand-in)\nmemory pinned\n"),
        (MODERN, "--stream-ordered", 0, "memory device\nsource direct\n"),
        (lacking, "--memory unified", 0, "note: pinned memory from cuMemHostAlloc (device 1 lacks"),
        (lacking, "--memory managed", 1, "no managed memory"),
        ("13000 broken", "--memory pinned", 1, "--device sim needs no GPU"),
    ] {
        let (code, text) = pagepool(setup, &format!("replay trace {options}"));
        assert!(code == status && text.contains(expected), "{options}: {text}");
    }
}
