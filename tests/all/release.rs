//! Giving memory back: trims, the cap on cached bytes, and time.

use std::thread;
use std::time::{Duration, Instant};

use pagepool::Error;
use pagepool::backing::sim::{Call, Fault};

use crate::support::{Bench, GIB, KIB, MIB, SOURCES, device_with};

#[test]
fn trim_to_stops_at_its_target() {
    Bench::for_each_source("", |bench| {
        drop((0..50).map(|_| bench.main.take(20 * MIB)).collect::<Vec<_>>());
        assert_eq!(bench.pool.trim_to(2 * GIB).unwrap(), 0);
        bench.pool.trim_to(310 * MIB).unwrap();
        assert!((286 * MIB..=310 * MIB).contains(&bench.reserved()));
    });
}

#[test]
fn trim_to_reaches_its_target_with_small_pages_that_share_blocks() {
    Bench::for_each_source("", |bench| {
        let mut buffers: Vec<_> = (0..2000).map(|_| bench.main.take(16 * KIB)).collect();
        buffers.sort_by_key(|buffer| buffer.address() % (2 * MIB as u64));
        drop(buffers);
        bench.pool.trim_to(10 * MIB).unwrap();
        assert!(bench.reserved() <= 10 * MIB);
    });
}

#[test]
fn trim_finished_to_leaves_what_stalled_work_uses() {
    for source in SOURCES {
        for undeclared_use in [false, true] {
            let settings = format!("{source}, undeclared_use={undeclared_use}");
            let bench = Bench::new(&settings);
            let buffers = [bench.main.take(GIB), bench.main.take(GIB)];
            let stall = bench.main.queue.stall();
            drop(buffers);
            assert_eq!(bench.pool.trim_finished_to(0).unwrap(), 0, "{settings}");
            drop(stall);
            bench.device.synchronize();
            assert_eq!(bench.pool.trim_finished_to(2 * GIB).unwrap(), 0, "{settings}");
            assert_eq!(bench.pool.trim_finished_to(0).unwrap(), 2 * GIB, "{settings}");
        }
    }
}

#[test]
fn the_pool_waits_for_queued_work_before_a_free_that_would_not() {
    for source in SOURCES {
        let bench = Bench::on(device_with(|options| options.free_waits = false), source);
        drop([bench.main.take(GIB), bench.main.take(GIB)]);
        bench.pool.trim().unwrap();
        assert_eq!((bench.reserved(), bench.pool.stats().host_waits), (0, 1));
    }
}

#[test]
fn memory_that_the_driver_fails_to_take_back_stays_counted() {
    for (source, call) in
        [("direct", Call::Free), ("arena", Call::Unmap), ("arena", Call::ReleaseChunk)]
    {
        let bench = Bench::new(&format!("source={source}"));
        bench.main.touch(100 * MIB);
        bench.device.inject(Fault::on(call));
        assert!(matches!(bench.pool.trim(), Err(Error::Backing(_))));
        assert!(bench.reserved() > 0);
        bench.pool.trim().unwrap();
        assert_eq!(bench.reserved(), 0);
    }
}

#[test]
fn cached_bytes_stay_under_their_cap() {
    Bench::for_each_source("max_cached=200MiB", |bench| {
        for buffer in (0..20).map(|_| bench.main.take(48 * MIB)).collect::<Vec<_>>() {
            bench.device.synchronize();
            drop(buffer);
            assert!(bench.usage().cached.now <= 200 * MIB);
        }
        assert!((100 * MIB..=200 * MIB).contains(&bench.reserved()));
    });
}

#[test]
fn timed_sweeps_wait_for_their_interval() {
    let bench = Bench::new("sweep_interval=1h, sweep_thread=true");
    bench.main.touch(GIB);
    (0..10).for_each(|_| assert_eq!(bench.pool.sweep_if_due().unwrap(), 0));
    assert_eq!(bench.pool.stats().sweeps, 0);
}

#[test]
fn an_idle_host_that_polls_gets_its_memory_back_and_no_thread_does_it_unasked() {
    Bench::for_each_source("sweep_interval=1ms", |bench| {
        bench.main.touch(GIB);
        bench.device.synchronize();
        thread::sleep(Duration::from_millis(30));
        assert_eq!(bench.pool.stats().sweeps, 0);
        for _ in 0..2 {
            bench.pool.sweep_if_due().unwrap();
            thread::sleep(Duration::from_millis(2));
        }
        assert_eq!(bench.reserved(), 0);
    });
}

#[test]
fn the_sweep_thread_empties_an_idle_pool() {
    Bench::for_each_source("sweep_interval=1ms, sweep_thread=true", |bench| {
        bench.main.touch(GIB);
        bench.device.synchronize();
        let start = Instant::now();
        while bench.device.used_bytes() > 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "the thread never swept");
            thread::sleep(Duration::from_millis(1));
        }
    });
}
