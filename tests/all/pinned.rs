//! What a pool does differently for pinned memory.

use std::collections::HashSet;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use pagepool::MemoryKind::Pinned;
use pagepool::backing::sim::Call;

use crate::support::{Bench, GIB, KIB, MIB, device_with};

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

#[test]
fn after_two_threads_have_met_in_the_driver_small_pages_share_their_fences() {
    let bench = Bench::of(Pinned, "");
    let (meeting, side) = (Arc::new(Barrier::new(2)), bench.lane());
    let buffers = [&bench.main, &side].map(|lane| lane.take(KIB));
    bench.device.set_call_hook(move |call| _ = (call == Call::Record).then(|| meeting.wait()));
    std::thread::scope(|scope| _ = buffers.map(|buffer| scope.spawn(|| drop(buffer))));
    bench.device.set_call_hook(|_| ());

    let mut busy = HashSet::new();
    for count in 0..3200 {
        assert!(busy.insert(bench.main.touch(KIB)), "the CPU got a page that is in flight");
        if count % 4 == 3 {
            bench.device.synchronize();
            busy.clear();
        }
    }
    assert!(bench.pool.stats().fences < 400, "{}", bench.pool.stats().fences);
    assert_eq!(bench.reserved(), 2 * MIB);
    bench.pool.trim().unwrap();
    assert_eq!(bench.reserved(), 0);
}
