//! Comparing on a machine that has a driver.

use pagepool::Backing;
use pagepool::backing::cuda::Cuda;
use pagepool::trace::measure::{Allocator, Stop};

use super::driver::{self, MODERN, count, fail_next};
use crate::compare::pool;
use crate::support::MIB;
use crate::support::cli::{Folder, Outcome, row};
use crate::support::traces::read;

/// Two streams use 40 MiB, then 4 MiB stay to the end.
const TRACE: &str = "a 1 41943040 0\nu 1 1\nf 1\ns\na 2 4194304 1\na 3 0 0\ns\n";

fn compare(setup: &str, options: &str) -> Outcome {
    let folder = Folder::with(&[("trace", TRACE), ("arena.toml", "source = 'arena'")]);
    driver::pagepool(setup, &folder, &format!("compare trace {options}"))
}

fn allocators() -> [Allocator; 4] {
    [pool(""), pool("preset=exclusive_pages"), Allocator::NoPooling, Allocator::DriverPool]
}

#[test]
fn the_drivers_allocators_have_rows_with_the_drivers_own_figures() {
    let all = compare(MODERN, "--json").json();
    assert_eq!(all["device"], "cuda:0 (Stand-in)");
    let [plain, pooled] =
        ["no pooling", "cuMemAllocAsync"].map(|name| row(&all["traces"][0], name));
    // The stand-in's pools reserve in blocks of 32 MiB.
    assert_eq!(
        [&plain["peak_reserved_bytes"], &pooled["peak_reserved_bytes"]],
        [40 * MIB, 64 * MIB]
    );
    assert_eq!([&plain["driver_calls"], &pooled["driver_calls"]], [3, 3]);
    assert!(plain["ns_per_op"].is_number() && pooled["ns_per_op"].is_number());
    assert_eq!(plain["smallest_device_bytes"], 40 * MIB);
    for unknown in ["at_peak", "smallest_device_bytes", "host_waits", "source"] {
        assert!(pooled[unknown].is_null(), "{unknown}");
    }
}

#[test]
fn a_row_that_the_driver_cannot_run_does_not_lose_the_others() {
    let all = compare("12020 no_pools", "--json").json();
    let status = |name| &row(&all["traces"][0], name)["status"];
    assert_eq!([status("cuMemAllocAsync"), status("default")], ["unavailable", "ok"]);

    let Outcome { status, stdout, stderr } = compare("12020 no_mapping", "--config arena.toml");
    assert!(status == 1 && stderr.contains("arena.toml: setting `source`"), "{stderr}");
    assert!(stdout.contains("failed") && stdout.contains("\ncuMemAllocAsync "), "{stdout}");
}

#[test]
fn the_drivers_pool_keeps_its_memory_and_frees_behind_other_streams() {
    driver::with(&[MODERN], |_| {
        let trace = read(TRACE).unwrap();
        let run = Allocator::DriverPool.on_cuda(&trace, &Cuda::new(0).unwrap()).unwrap();
        assert!(run.history.iter().all(|slice| slice.reserved == 64 * MIB));
        let calls = ["cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuStreamWaitEvent"];
        assert_eq!((calls.map(count), count("cuMemAlloc_v2")), ([2, 2, 2], 0));
    });
}

#[test]
fn no_row_asks_for_more_than_the_card_has_free() {
    driver::with(&[MODERN], |_| {
        let device = Cuda::new(0).unwrap();
        let theirs = device.allocate(700 * MIB).unwrap();
        let trace = |sizes: [usize; 4]| {
            let lines = sizes.map(|mib| format!("a 1 {} 0\nf 1\ns\n", mib * MIB)).concat();
            read(lines).unwrap()
        };
        for allocator in allocators() {
            let run = allocator.on_cuda(&trace([60, 120, 180, 280]), &device).unwrap();
            assert!(run.peak_reserved <= run.room && run.room < 324 * MIB);
            let outcome = allocator.on_cuda(&trace([1, 1, 1, 330]), &device);
            assert!(matches!(outcome, Err(Stop::OutOfMemory(_))), "{outcome:?}");
        }
        assert_eq!(count("refusal"), 0);
        // SAFETY: it was allocated above, and never used.
        unsafe { device.free(theirs, 700 * MIB) }.unwrap();
    });
}

#[test]
fn any_failed_call_stops_a_peers_row_with_its_error() {
    driver::with(&[MODERN], |_| {
        // All is freed within the trace, since a free that fails in the clean-up has no second try.
        let trace = read("a 1 4096 0\nu 1 1\na 2 4096 1\nf 1\ns\nf 2\n");
        let (trace, device) = (trace.unwrap(), Cuda::new(0).unwrap());
        for allocator in [Allocator::NoPooling, Allocator::DriverPool] {
            let mut stops = 0;
            for spared in 0.. {
                let failures = count("failure");
                fail_next(&spared.to_string());
                let outcome = allocator.on_cuda(&trace, &device);
                fail_next("none");
                stops += usize::from(outcome.is_err());
                if let Err(Stop::Failed(why)) = &outcome {
                    assert!(why.contains("CUDA_ERROR_UNKNOWN"), "{spared}: {why}");
                }
                // It takes any frees that are still queued, too.
                allocator.on_cuda(&trace, &device).unwrap();
                if count("failure") == failures {
                    break;
                }
            }
            assert!(stops > 8, "{allocator:?}");
        }
    });
}
