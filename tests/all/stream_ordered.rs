//! A direct pool on a driver's stream-ordered pool.

use pagepool::MemoryKind;
use pagepool::backing::sim::{Call, Fault};

use crate::support::{Bench, GIB, MIB, device_with};

fn ordered(settings: &str) -> Bench {
    Bench::on(device_with(|options| options.stream_ordered = true), settings)
}

#[test]
fn it_keeps_to_its_budget_without_blocking_the_host() {
    let bench = ordered("max_waste=0%");
    (1..=8).for_each(|size| _ = bench.main.touch(size * GIB));
    assert_eq!((bench.usage().reserved.peak, bench.waits()), (8 * GIB, (0, 0)));
    assert_eq!(bench.device.calls(Call::FreeOn), 7);
}

#[test]
fn another_streams_page_is_freed_behind_a_wait_or_else_once_its_work_has_passed() {
    for (policy, reserved, waits) in [("throttle", 4, (0, 1)), ("grow", 5, (0, 0))] {
        let bench = ordered(&format!("max_waste=0%, cross_stream={policy}"));
        bench.lane().touch(GIB);
        let _buffer = bench.main.take(4 * GIB);
        assert_eq!((bench.reserved(), bench.waits()), (reserved * GIB, waits));
        bench.device.synchronize();
        bench.pool.sweep().unwrap();
        assert_eq!(bench.reserved(), 4 * GIB);
    }
}

#[test]
fn sweeps_and_the_cap_leave_busy_pages_for_later() {
    for settings in ["suspect_threshold=1", "max_cached=0"] {
        let bench = ordered(settings);
        bench.main.touch(GIB);
        (0..3).for_each(|_| _ = bench.pool.sweep().unwrap());
        assert_eq!((bench.usage().pending.now, bench.waits()), (GIB, (0, 0)));
        assert_eq!((bench.sweeps_until_release(), bench.reserved()), (1, 0));
    }
}

#[test]
fn a_trim_waits_for_queued_frees_and_has_the_driver_let_go() {
    let bench = ordered("max_waste=0%");
    bench.main.touch(GIB);
    let _buffer = bench.main.take(4 * GIB);
    bench.pool.trim().unwrap();
    assert_eq!((bench.device.calls(Call::ReleaseFreed), bench.waits()), (1, (0, 1)));
}

#[test]
fn a_page_that_could_not_be_freed_is_still_waited_for() {
    let bench = ordered("max_waste=0%");
    bench.main.touch(GIB);
    bench.device.inject(Fault::on(Call::FreeOn));
    assert!(bench.main.try_take(4 * GIB).is_err());
    assert_eq!(bench.pool.trim().unwrap(), GIB);
}

#[test]
fn memory_for_the_cpu_is_never_handed_on_in_stream_order() {
    let device = device_with(|o| (o.stream_ordered, o.memory) = (true, MemoryKind::Pinned));
    let bench = Bench::on(device, "max_waste=0%");
    (1..=4).for_each(|size| _ = bench.main.touch(size * 300 * MIB));
    bench.pool.trim().unwrap();
    let calls = [Call::AllocateOn, Call::FreeOn, Call::Free].map(|call| bench.device.calls(call));
    assert_eq!(calls, [0, 0, 4]);
}
