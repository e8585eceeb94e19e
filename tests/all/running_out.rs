//! The limit, and what the pool does before it gives up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{Backing, Error, Size};

use crate::support::{Bench, GIB, KIB, MIB, SOURCES};

/// Runs a test where the limit is what runs out, and where the device is.
fn with_one_gib(settings: &str, test: impl Fn(Bench)) {
    for source in SOURCES {
        println!("{source}");
        test(Bench::new(&format!("{source}, limit=1GiB, {settings}")));
        test(Bench::on(SimDevice::new(GIB), &format!("{source}, {settings}")));
    }
}

#[test]
fn cached_memory_makes_way() {
    for settings in ["max_waste=none", "max_waste=none, move_chunks=false"] {
        with_one_gib(settings, |bench| {
            let (first, _wall) = (bench.main.take(512 * MIB), bench.main.take(100 * MIB));
            drop(first);
            bench.main.touch(768 * MIB);
            assert!(bench.usage().reserved.peak <= GIB);
        });
    }
}

#[test]
fn pending_memory_of_another_size_is_waited_for() {
    with_one_gib("max_waste=none", |bench| {
        let buffer = bench.main.take(400 * MIB);
        bench.lane().read(&buffer, &bench.main);
        drop(buffer);
        assert_eq!(bench.main.take(900 * MIB).len(), 900 * MIB);
    });
}

#[test]
fn small_pages_fill_a_limit_to_the_brim() {
    Bench::for_each_source("limit=2MiB", |bench| {
        let _held: Vec<_> = (0..512).map(|_| bench.main.take(4 * KIB)).collect();
        bench.main.refusal(1);
        assert_eq!(bench.usage().reserved.peak, 2 * MIB);
    });
}

#[test]
fn a_limit_can_be_a_share_of_the_device() {
    let bench = Bench::on(SimDevice::new(1000 * MIB), "limit=80%");
    bench.main.touch(800 * MIB);
    assert_eq!(bench.main.refusal(801 * MIB).limit, Some(800 * MIB));
}

#[test]
fn the_error_says_where_the_memory_is_and_the_pool_goes_on() {
    let bench = Bench::on(SimDevice::new(2 * GIB), "source=direct, limit=1GiB");
    let held = bench.main.take(600 * MIB);
    bench.main.touch(100 * MIB);
    assert_eq!(
        bench.main.refusal(500 * MIB).to_string(),
        "out of memory: asked for 500.00 MiB with 600.00 MiB live, 0 B cached and 0 B pending of \
         600.00 MiB reserved; the limit is 1.00 GiB; the device has 1.41 GiB free of 2.00 GiB. \
         Raise `limit`, or drop buffers first."
    );
    drop(held);
    assert_eq!(bench.main.take(GIB).len(), GIB);
}

#[test]
fn the_advice_fits_the_cause() {
    let bench = Bench::on(SimDevice::new(GIB), "");
    let advice = |bytes| bench.main.refusal(bytes).to_string();
    assert!(Bench::new("limit=1MiB").main.refusal(KIB).to_string().contains("rounded up"));
    assert!(advice(2 * GIB).contains("larger than the device"));
    let held = bench.main.take(600 * MIB);
    assert!(advice(600 * MIB).contains("smaller batch"));
    drop(held);
    bench.pool.trim().unwrap();
    bench.device.allocate(600 * MIB).unwrap();
    assert!(advice(600 * MIB).contains("outside this pool"));
}

#[test]
fn the_message_blames_holes_only_where_they_are_the_cause_and_advises_what_would_help() {
    let with_holes = |settings: &str| {
        let bench = Bench::on(SimDevice::new(4 * GIB), settings);
        bench.main.touch(4 * GIB);
        let teeth: Vec<_> = (0..1360).map(|_| bench.main.take(3 * MIB)).collect();
        let _every_other: Vec<_> = teeth.into_iter().step_by(2).collect();
        bench.main.try_take(2040 * MIB).map(drop).map_err(|error| error.to_string())
    };
    let message = with_holes("").unwrap_err();
    assert!(message.ends_with(
        "The idle memory would do, but lies between live buffers in pieces too small to move or \
         release: drop buffers first. For a rare spike, `spill` lets host memory stand in."
    ), "{message}");
    assert_eq!(with_holes("spill=2GiB"), Ok(()));

    // Large chunks date from when there was room, and may not be traded.
    let bench = Bench::new("move_chunks=false");
    bench.main.touch(4 * GIB);
    bench.pool.set_limit(Some(Size::Bytes(4 * GIB))).unwrap();
    let teeth: Vec<_> = (0..512).map(|_| bench.main.take(8 * MIB)).collect();
    let _every_other: Vec<_> = teeth.into_iter().step_by(2).collect();
    let message = bench.main.refusal(GIB).to_string();
    assert!(message.contains("set a smaller `chunk_size`, or raise `limit`"), "{message}");
}

#[test]
fn neither_the_limit_nor_others_are_blamed_where_that_alone_would_not_help() {
    let bench = Bench::on(SimDevice::new(16 * GIB), "limit=15GiB");
    // As much as the driver's context takes.
    bench.device.allocate(600 * MIB).unwrap();
    let _held = bench.main.take(14 * GIB);
    assert!(bench.main.refusal(1100 * MIB).to_string().contains("Raise `limit`"));
    assert!(bench.main.refusal(1500 * MIB).to_string().contains("smaller batch"));
}

#[test]
fn a_hopeless_request_leaves_the_device_as_it_was() {
    with_one_gib("", |bench| {
        let _held = bench.main.take(600 * MIB);
        let created = bench.usage().driver_allocations;
        bench.main.refusal(600 * MIB);
        assert_eq!((bench.reserved(), bench.usage().driver_allocations), (600 * MIB, created));
    });
}

#[test]
fn the_hook_is_called_last_and_for_as_long_as_it_helps() {
    with_one_gib("", |bench| {
        let cache: Vec<_> = (0..8).map(|_| bench.main.take(96 * MIB)).collect();
        let cache = Arc::new(Mutex::new(cache));
        let hooks_cache = Arc::clone(&cache);
        bench.pool.set_reclaim_hook(move |shortage| {
            assert!(shortage.cached < 48 * MIB && shortage.pending == 0);
            hooks_cache.lock().unwrap().pop().is_some()
        });
        bench.main.touch(100 * MIB);
        bench.main.touch(250 * MIB);
        assert_eq!(cache.lock().unwrap().len(), 8);

        let _held = bench.main.take(500 * MIB);
        assert_eq!(cache.lock().unwrap().len(), 5);
        assert_eq!(bench.main.refusal(600 * MIB).live, 500 * MIB);
    });
}

#[test]
fn a_hook_may_allocate_lie_or_panic() {
    let bench = Bench::new("limit=100MiB");
    let _held = bench.main.take(60 * MIB);
    let lane = bench.lane();
    bench.pool.set_reclaim_hook(move |_| lane.try_take(60 * MIB).is_ok());
    bench.main.refusal(60 * MIB);

    bench.pool.set_reclaim_hook(|_| panic!("in the hook"));
    assert!(catch_unwind(AssertUnwindSafe(|| bench.main.try_take(60 * MIB))).is_err());

    let calls = Arc::new(Mutex::new(0));
    let counter = Arc::clone(&calls);
    bench.pool.set_reclaim_hook(move |_| {
        *counter.lock().unwrap() += 1;
        true
    });
    bench.main.refusal(60 * MIB);
    assert!(*calls.lock().unwrap() > 1);
    assert_eq!(bench.main.take(MIB).len(), MIB);
}

#[test]
fn a_driver_failure_is_reported_as_itself() {
    for (source, call) in [("direct", Call::Allocate), ("arena", Call::CreateChunk)] {
        let bench = Bench::new(&format!("source={source}"));
        bench.device.inject(Fault::on(call));
        let error = bench.main.try_take(MIB).unwrap_err();
        assert_eq!(error.to_string(), format!("{call:?} failed: injected fault"));
        assert_eq!(bench.main.take(MIB).len(), MIB);
    }
}

#[test]
fn memory_that_went_free_while_the_hook_found_none_is_used() {
    let bench = Bench::new("limit=100MiB");
    let cache = Mutex::new(Some(bench.main.take(60 * MIB)));
    // As if another thread had been through the hook a moment earlier.
    bench.pool.set_reclaim_hook(move |_| {
        cache.lock().unwrap().take();
        false
    });
    assert_eq!(bench.main.take(60 * MIB).len(), 60 * MIB);
}

#[test]
fn a_hook_that_spills_into_another_pool_gets_that_pools_hook() {
    let (device, host) = (Bench::new("limit=100MiB"), Bench::new("limit=100MiB"));
    let [on_device, on_host] =
        [&device, &host].map(|bench| Mutex::new(Some(bench.main.take(60 * MIB))));
    host.pool.set_reclaim_hook(move |_| on_host.lock().unwrap().take().is_some());
    let spill = host.lane();
    device.pool.set_reclaim_hook(move |_| {
        spill.try_take(60 * MIB).is_ok() && on_device.lock().unwrap().take().is_some()
    });
    assert_eq!(device.main.take(60 * MIB).len(), 60 * MIB);
}

#[test]
fn a_limit_can_be_lowered_and_lifted_while_the_pool_is_in_use() {
    Bench::for_each_setup(2 * GIB, "limit=1GiB", |bench| {
        let limit = |size| bench.pool.set_limit(size).map(|()| bench.pool.limit());
        let live = bench.main.take(200 * MIB);
        bench.main.touch(600 * MIB);

        assert_eq!(limit(Some(Size::Percent(25.0))).unwrap(), Some(512 * MIB));
        assert!(bench.reserved() <= 512 * MIB);
        assert_eq!(bench.main.refusal(400 * MIB).limit, Some(512 * MIB));
        bench.main.touch(280 * MIB);
        assert!(bench.reserved() <= 512 * MIB);

        limit(Some(Size::Bytes(0))).unwrap();
        bench.main.refusal(30 * MIB);
        bench.main.queue.write(live.address(), live.len()).unwrap();
        limit(Some(Size::Bytes(100 * MIB))).unwrap();
        drop(live);
        bench.main.refusal(200 * MIB);
        assert!(bench.reserved() <= 100 * MIB);

        assert!(matches!(limit(Some(Size::Percent(f64::NAN))), Err(Error::Config(_))));
        assert_eq!(limit(Some(Size::Percent(100.0))).unwrap(), Some(GIB));
        assert_eq!(limit(None).unwrap(), Some(GIB));
        bench.main.touch(780 * MIB);
    });
}

#[test]
fn pools_that_take_turns_hand_over_few_large_chunks() {
    let device = SimDevice::new(11 * GIB);
    let benches = [0, 1].map(|_| Bench::on(device.clone(), ""));
    for (turn, bench) in benches.iter().cycle().take(8).enumerate() {
        let before = bench.usage().driver_allocations;
        drop([(); 32].map(|()| bench.main.take(256 * MIB)));
        let chunks = bench.usage().driver_allocations - before;
        assert!(turn < 3 || chunks <= 1024, "{chunks} in turn {turn}");
    }
}
