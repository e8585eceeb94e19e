//! The driver's contract for stream-ordered memory. The program checks that itself, and the report
//! shows who served it.

use std::process::Command;

use super::{PROGRAMS, installed, launcher, succeed};
use crate::gpu::rig::Gpu;
use crate::stand_in::driver::{BLIND, MODERN};

/// The name of a case in `program.c`, and what its report must say.
type Case = (&'static str, &'static [&'static str]);

/// What the driver alone passes too.
const AS_THE_DRIVER: &[Case] = &[
    ("steps", &["cuda:0: peak live 8.0 MiB, peak reserved ", "cuda:0: 60 allocations"]),
    ("other_calls", &["cuda:0: 2 allocations"]),
    ("free_on_another_stream", &["cuda:0: 2 allocations"]),
    ("free_on_another_thread", &["cuda:0: 3 allocations"]),
    ("own_pool", &["cuda:0: 2 allocations", "driver: 2 from memory pools of the program's own"]),
    ("plain_and_bad_frees", &["cuda:0: 2 allocations"]),
    ("destroyed_streams", &["cuda:0: 40 allocations"]),
    ("capture", &["cuda:0: 4 allocations", "left to the driver: 1 in graph captures"]),
    ("free_beside_a_capture", &["cuda:0: 1 allocations"]),
    ("trim", &["cuda:0: peak live 40.0 MiB"]),
    ("release_threshold", &["cuda:0: 2 allocations"]),
    ("trim_while_the_device_waits_for_the_host", &["cuda:0: 1 allocations"]),
    ("stream_destroyed_while_busy", &["cuda:0: 8 allocations"]),
    ("free_at_exit", &["cuda:0: 1 allocations"]),
    ("green_context", &["cuda:0: 2 allocations", "driver: 1 outside the primary context"]),
    ("forks", &["cuda:0: 1 allocations"]),
];

/// An arena's memory outlasts a reset.
const RESET: Case = ("reset", &["cuda:0: 4 allocations"]);

const WITH_PAGEPOOL: &[Case] = &[
    ("undeclared_use", &["cuda:0: 2 allocations"]),
    ("run_out", &["cuda:0: 2 allocations", "refused: 1; the last: ", "limit"]),
];

fn check(setup: Option<&str>, settings: &str, (name, expected): Case) {
    for program in PROGRAMS {
        let mut command = launcher(setup, &["--report", "--set", settings]);
        let report = succeed(command.arg(installed(program)).arg(name));
        let context = format!("{name}, {program}, {settings}:\n{report}");
        assert!(expected.iter().all(|words| report.contains(words)), "{context}");
        // One report and no warning, and the driver gets only what it should.
        assert_eq!(report.matches("pagepool: ").count(), 1, "{context}");
        let is_expected = expected.iter().any(|words| words.contains("driver: "));
        assert_eq!(report.contains("left to the driver"), is_expected, "{context}");
    }
}

#[test]
fn programs_keep_the_drivers_contract_on_both_sources() {
    for &case in AS_THE_DRIVER.iter().chain(WITH_PAGEPOOL) {
        check(Some(MODERN), "limit=64MiB", case);
        check(Some(MODERN), "limit=64MiB, source=direct", case);
    }
}

#[test]
fn a_reset_leaves_an_arena_in_service_and_ends_a_direct_pool_whose_memory_it_took() {
    let folder = tempfile::tempdir().unwrap();
    check(Some(MODERN), &format!("record={}", folder.path().join("run").display()), RESET);
    check(Some("12020"), "limit=64MiB", RESET);
    check(Some(MODERN), "source=direct", ("reset", &["left to the driver: 1 after an error"]));
}

#[test]
fn they_keep_it_while_they_are_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("limit=64MiB, record={}", folder.path().join("run").display());
    for &case in AS_THE_DRIVER.iter().chain(WITH_PAGEPOOL) {
        check(Some(MODERN), &settings, case);
    }
    assert!(std::fs::read_to_string(folder.path().join("run.1")).unwrap().contains("\ns\n"));
}

#[test]
fn a_driver_without_context_fences_is_never_given_a_destroyed_stream() {
    let need_them = ["green_context", "trim_while_the_device_waits_for_the_host"];
    let applies = |(name, _): &&Case| !need_them.contains(name);
    for &case in AS_THE_DRIVER.iter().chain(WITH_PAGEPOOL).filter(applies) {
        check(Some("12020"), "limit=64MiB", case);
    }
}

#[test]
fn a_new_stream_does_not_inherit_the_memory_of_a_busy_one_that_had_its_handle() {
    for &case in AS_THE_DRIVER.iter().filter(|(name, _)| name.contains("destroyed")) {
        check(Some("13000 reuses-stream-handles"), "limit=64MiB", case);
    }
}

#[test]
fn the_driver_gets_idle_memory_back_when_it_runs_out() {
    check(Some(MODERN), "limit=none", ("make_room", &["cuda:0: 1 allocations", "refused: 1"]));
}

#[test]
fn each_device_has_its_pool_and_a_stream_of_one_may_free_the_memory_of_the_other() {
    let report = &["cuda:0: peak live 1.0 MiB", "cuda:1: peak live 2.0 MiB"];
    check(Some(MODERN), "limit=none", ("two_devices", report));
}

#[test]
fn a_pool_that_cannot_be_made_leaves_the_program_to_the_driver_with_one_warning() {
    let mut command = launcher(Some("13000 no_mapping"), &["--report", "--set=source=arena"]);
    let report = succeed(command.arg(installed("opened")).arg("steps"));
    assert_eq!(report.matches("pagepool: cuda:0 is not served: ").count(), 1, "{report}");
    assert!(report.contains("nothing was served\n  left to the driver: 60 after an"), "{report}");
}

#[test]
fn where_the_drivers_calls_cannot_be_seen_the_program_runs_alone() {
    for (setup, why) in [(BLIND, "runs alone"), ("13000 newer-capture-call", "does not know")] {
        let mut command = launcher(Some(setup), &["--report"]);
        let report = succeed(command.arg(installed("as-runtime")).arg("steps"));
        assert!(!report.contains("peak live") && report.contains(why), "{report}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn programs_do_the_same_on_a_gpu_with_and_without_pagepool() {
    let _turn = Gpu::take();
    // The stand-in is stricter than the driver about the current context.
    let only_here: Case = ("no_current_context", &["cuda:0: 1 allocations"]);
    for &(name, report) in AS_THE_DRIVER.iter().chain([&only_here, &RESET]) {
        succeed(Command::new(installed("linked")).arg(name));
        check(None, "limit=64MiB", (name, report));
    }
    WITH_PAGEPOOL.iter().for_each(|&case| check(None, "limit=64MiB", case));
}
