//! Host memory that stands in for the device's.

use std::sync::Mutex;

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{BackingError, Error, MemoryKind, Pool};
use tracing::Level;

use crate::support::programs::{Network, Script};
use crate::support::traces::replay;
use crate::support::{Bench, GIB, KIB, MIB, config, device_with, events};

/// Runs a test where the limit is what runs out, and where the device is.
fn with_one_gib(settings: &str, test: impl Fn(Bench)) {
    test(Bench::new(&format!("limit=1GiB, {settings}")));
    test(Bench::on(SimDevice::new(GIB), settings));
}

fn spilled(bench: &Bench) -> usize {
    let spilled = bench.pool.stats().spilled.now;
    assert_eq!(spilled, bench.device.host_bytes());
    spilled
}

#[test]
fn only_what_the_device_lacks_is_spilled_and_no_more_than_allowed() {
    with_one_gib("spill=512MiB", |bench| {
        let _first = bench.main.take(800 * MIB);
        assert_eq!((spilled(&bench), bench.pool.stats().spills), (0, 0));
        let _second = bench.main.take(424 * MIB);
        assert_eq!((bench.reserved(), spilled(&bench)), (GIB, 200 * MIB));
        let refusal = bench.main.refusal(314 * MIB);
        assert!(refusal.spilled == 200 * MIB && refusal.to_string().contains("A larger `spill`"));
        let _rest = [310 * MIB, MIB, KIB].map(|bytes| bench.main.take(bytes));
        assert_eq!((spilled(&bench), bench.pool.stats().spills), (512 * MIB, 4));
    });
}

#[test]
fn one_buffer_may_be_larger_than_the_device() {
    with_one_gib("spill=50GiB", |bench| {
        bench.main.touch(3 * GIB);
        assert_eq!((bench.reserved(), spilled(&bench)), (GIB, 2 * GIB));
        bench.pool.trim().unwrap();
        assert_eq!((bench.reserved(), spilled(&bench)), (0, 0));
    });
}

#[test]
fn idle_memory_pending_memory_and_the_reclaim_hook_all_come_first() {
    with_one_gib("spill=1GiB", |bench| {
        let [idle, pending, cached] = [(); 3].map(|()| bench.main.take(320 * MIB));
        bench.lane().read(&pending, &bench.main);
        drop((idle, pending));
        let cached = Mutex::new(Some(cached));
        bench.pool.set_reclaim_hook(move |_| cached.lock().unwrap().take().is_some());
        bench.main.touch(1000 * MIB);
        assert_eq!(bench.pool.stats().spilled.peak, 0);
    });
}

#[test]
fn spilled_memory_is_not_handed_out_while_the_device_can_serve() {
    for bytes in [4 * KIB, 500 * KIB, 64 * MIB] {
        with_one_gib("spill=1GiB", |bench| {
            let full = bench.main.take(GIB);
            let (on_host, _survivor) = (bench.main.take(bytes), bench.main.take(bytes));
            let address = on_host.address();
            drop(on_host);
            assert_eq!(bench.main.touch(bytes), address, "the device is still full");
            let spills = bench.pool.stats().spills;
            drop(full);
            assert_ne!(bench.main.touch(bytes), address);
            assert_eq!(bench.pool.stats().spills, spills);
        });
    }
}

#[test]
fn host_chunks_are_reused_within_a_spike_and_go_back_right_after_it() {
    with_one_gib("spill=1GiB", |bench| {
        let full = bench.main.take(GIB);
        bench.main.touch(256 * MIB);
        let made = bench.device.calls(Call::CreateHostChunk);
        (0..10).for_each(|_| _ = bench.main.touch(256 * MIB));
        assert_eq!(bench.device.calls(Call::CreateHostChunk), made);

        drop(full);
        bench.main.touch(MIB);
        assert_eq!(spilled(&bench), 256 * MIB, "queued work still uses it");
        bench.device.synchronize();
        bench.main.touch(MIB);
        assert_eq!(spilled(&bench), 0);
    });
}

#[test]
fn a_long_lived_spilled_buffer_brings_no_other_to_the_host_and_keeps_no_idle_memory_there() {
    with_one_gib("spill=2GiB", |bench| {
        let (full, _survivor) = (bench.main.take(GIB), bench.main.take(1100 * MIB));
        let [small, large] = [KIB, 800 * MIB].map(|bytes| bench.main.take(bytes));
        let on_host = small.address();
        drop((full, small, large));
        for _ in 0..1100 {
            assert_ne!(bench.main.touch(KIB), on_host);
            bench.device.synchronize();
        }
        assert_eq!(spilled(&bench), 1100 * MIB);
    });
}

#[test]
fn idle_host_memory_is_the_first_to_go_for_the_cap_on_cached_bytes() {
    with_one_gib("spill=2GiB, max_cached=64MiB", |bench| {
        let _full = bench.main.take(GIB);
        bench.main.touch(800 * MIB);
        assert_eq!((bench.usage().cached.now, bench.reserved()), (0, GIB));
    });
}

#[test]
fn a_device_that_refuses_the_last_bytes_that_it_calls_free_still_spills() {
    let bench = Bench::on(SimDevice::new(GIB), "spill=1GiB");
    let _held = bench.main.take(1020 * MIB);
    let refusal = Fault::on(Call::CreateChunk).times(u64::MAX).with(BackingError::OutOfMemory);
    bench.device.inject(refusal);
    let _more = bench.main.take(100 * MIB);
    assert_eq!(spilled(&bench), 100 * MIB);
}

#[test]
fn sweeps_release_idle_host_chunks_too() {
    with_one_gib("spill=1GiB", |bench| {
        let _full = bench.main.take(GIB);
        bench.main.touch(100 * MIB);
        bench.device.synchronize();
        (0..2).for_each(|_| _ = bench.pool.sweep().unwrap());
        assert_eq!((bench.reserved(), spilled(&bench)), (GIB, 0));
    });
}

#[test]
fn an_oversized_batch_costs_one_slow_step() {
    let mut script = Script::with_step_time(100);
    let network = Network::new(&mut script, 2000 * MIB, 1);
    (0..40).for_each(|step| network.train(&mut script, if step == 10 { 250 } else { 100 }, 0));
    let report = replay(&script.trace(), "limit=3GiB, spill=4GiB");
    let (spilled, usage) = (report.stats.spilled, report.stats.total);
    assert!(usage.reserved.peak <= 3 * GIB && spilled.peak >= usage.live.peak - 3 * GIB);
    assert!(spilled.now == 0 && report.driver_share().unwrap() < 0.02, "{report}");
}

#[test]
fn only_the_first_spill_warns() {
    with_one_gib("spill=1GiB", |bench| {
        let _full = bench.main.take(GIB);
        let levels = events::during(|| drop([(); 3].map(|()| bench.main.take(8 * MIB))));
        assert_eq!(levels.iter().filter(|level| **level == Level::WARN).count(), 1);
    });
}

#[test]
fn a_host_that_is_short_of_memory_is_not_even_tried() {
    let bench =
        Bench::on(device_with(|options| options.host_memory = 100 * MIB), "limit=1GiB, spill=8GiB");
    let _full = bench.main.take(GIB);
    let refusal = bench.main.refusal(GIB).to_string();
    assert!(refusal.ends_with("no memory to spare for `spill`."), "{refusal}");
    assert_eq!(bench.device.calls(Call::CreateHostChunk), 0);
    bench.main.touch(100 * MIB);
}

#[test]
fn where_it_cannot_work_the_setting_is_an_error() {
    let cases = [
        (SimDevice::default(), "source=direct", "source=direct rules out"),
        (device_with(|options| options.mapping = false), "", "cannot map memory"),
        (device_with(|options| options.host_memory = 0), "", "host"),
        (device_with(|options| options.memory = MemoryKind::Pinned), "", "not for pinned memory"),
    ];
    for (device, settings, cause) in cases {
        let config = config(&format!("spill=1GiB, {settings}"));
        let error = Pool::new(device, &config).unwrap_err().to_string();
        assert!(error.starts_with("setting `spill`") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_failure_at_any_call_of_a_spill_or_of_its_release_loses_nothing() {
    for error in [BackingError::OutOfMemory, BackingError::Failed("broken".into())] {
        let (mut failures, mut most_calls) = (0, 0);
        for call in 0..400 {
            let bench = Bench::on(SimDevice::new(256 * MIB), "spill=64MiB");
            let (held, side) = (bench.main.take(240 * MIB), bench.lane());
            let calls = std::sync::Arc::new(Mutex::new(0));
            let counter = std::sync::Arc::clone(&calls);
            bench.device.set_call_hook(move |_| *counter.lock().unwrap() += 1);
            bench.device.inject(Fault::on_any_call().after(call).with(error.clone()));
            for bytes in [40 * MIB, 60 * MIB, 4 * MIB] {
                match side.try_take(bytes) {
                    Err(Error::Backing(reported)) if reported == error => failures += 1,
                    Err(Error::OutOfMemory(_)) if error == BackingError::OutOfMemory => {}
                    outcome => assert_eq!(outcome.unwrap().len(), bytes),
                }
                bench.device.synchronize();
            }
            most_calls = most_calls.max(*calls.lock().unwrap());
            bench.device.clear_faults();
            assert!(spilled(&bench) <= 64 * MIB && bench.usage().live.now == 240 * MIB);
            side.touch(80 * MIB);
            drop(held);
            bench.pool.trim().unwrap();
            assert_eq!((bench.reserved(), spilled(&bench), bench.device.mappings()), (0, 0, 0));
        }
        assert!(failures > 0 && most_calls < 400, "the faults must reach past the last call");
    }
}
