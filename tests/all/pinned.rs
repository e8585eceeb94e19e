//! What a pool does differently for pinned memory.

use std::time::Duration;

use pagepool::MemoryKind::Pinned;

use crate::support::{Bench, GIB, MIB, device_with};

#[test]
fn a_new_page_fits_its_request_whatever_came_before() {
    let bench = Bench::of(Pinned, "max_waste=none");
    let _larger = bench.main.take(250 * MIB);
    let before = (bench.reserved(), bench.device.driver_time());
    let _buffer = bench.main.take(129 * MIB + MIB / 2);
    assert_eq!(bench.reserved() - before.0, 130 * MIB);
    let per_mib = (bench.device.driver_time() - before.1) / 130;
    assert!((Duration::from_micros(370)..Duration::from_micros(400)).contains(&per_mib));
}

#[test]
fn a_cpu_that_runs_ahead_gets_a_second_buffer_and_then_waits_for_the_first() {
    for (settings, pages, waits) in [
        ("", 2, 18),
        ("cross_stream=grow", 20, 0),
        ("max_waste=none", 20, 0),
        ("idle_allowance=450MiB", 5, 15),
    ] {
        let bench = Bench::of(Pinned, settings);
        let addresses: Vec<_> = (0..20).map(|_| bench.main.touch(100 * MIB)).collect();
        assert_eq!(
            (bench.reserved(), bench.waits()),
            (pages * 100 * MIB, (0, waits)),
            "{settings}"
        );
        assert!(addresses.chunks(pages).all(|round| round == &addresses[..pages]));
    }
}

#[test]
fn a_page_whose_work_has_passed_is_reused_with_no_wait_and_no_memory_call() {
    let bench = Bench::of(Pinned, "");
    for _ in 0..100 {
        bench.main.touch(32 * MIB);
        bench.main.queue.synchronize();
    }
    assert_eq!((bench.usage().misses, bench.usage().hits, bench.waits()), (1, 99, (0, 0)));
}

#[test]
fn running_out_speaks_of_the_host() {
    let device = device_with(|options| (options.memory, options.capacity) = (Pinned, GIB));
    let message = Bench::on(device, "").main.refusal(2 * GIB).to_string();
    assert!(message.contains("the host has 1.00 GiB free") && !message.contains("device"));
}

#[test]
fn two_threads_that_fit_the_limit_never_run_out_as_they_pass_pages_around() {
    let bench = Bench::of(Pinned, "limit=4MiB");
    let work = || (0..40_000).for_each(|_| _ = bench.main.touch(2 * MIB));
    std::thread::scope(|scope| _ = [scope.spawn(work), scope.spawn(work)]);
    assert_eq!(bench.usage().hits + bench.usage().misses, 80_000);
}
