//! The default when queued work holds the memory: the host waits, unless that work is stalled.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pagepool::MemoryKind;
use pagepool::backing::sim::{Call, SimDevice};
use pagepool::{Config, CrossStream};

use crate::support::quirky::{Quirk, Quirky};
use crate::support::{Bench, GIB, MIB, pool_on, setups};

#[test]
fn it_is_the_default() {
    assert_eq!(Config::default().cross_stream, CrossStream::Throttle);
}

#[test]
fn the_host_waits_for_the_oldest_work_alone() {
    Bench::for_each_source("max_waste=0%, idle_allowance=0", |bench| {
        let side = bench.lane();
        let [first, second] = [(); 2].map(|()| side.take(GIB));
        let oldest = first.address();
        for batch in [first, second] {
            bench.main.read(&batch, &side);
        }
        let next = side.take(GIB);
        assert_eq!((next.address(), bench.waits()), (oldest, (0, 1)));
        assert_eq!(bench.usage().pending.now, GIB);
    });
}

#[test]
fn a_host_that_runs_ahead_is_bounded_for_every_kind_of_memory() {
    for settings in ["", "undeclared_use=true"] {
        Bench::for_each_setup(8 * GIB, settings, |bench| {
            let (side, _model) = (bench.lane(), bench.main.take(GIB));
            for step in 0..200 {
                bench.main.read(&side.take((20 + step % 50) * MIB), &side);
            }
            let most = if bench.is_host_visible() { 3 * GIB } else { 2 * GIB };
            assert!(bench.usage().reserved.peak < most, "{:?}", bench.usage());
            assert_eq!(bench.waits().0, 0);
        });
    }
}

/// A send that ends only after a receive, whose buffer is allocated after the send's was dropped.
fn send_then_receive(device: &SimDevice, settings: &str) -> Result<(), String> {
    let pool = pool_on(device.clone(), settings);
    let [send, receive] = [(); 2].map(|()| device.new_stream());
    let outgoing = pool.allocate(GIB, &pool.stream(send.clone()).unwrap()).unwrap();
    let stall = send.stall();
    send.read(outgoing.address(), GIB).unwrap();
    drop(outgoing);
    let stream = pool.stream(receive.clone()).unwrap();
    let incoming = pool.allocate(GIB, &stream).map_err(|error| error.to_string())?;
    receive.write(incoming.address(), GIB).unwrap();
    stall.end_after(&receive).map_err(|error| error.to_string())
}

#[test]
fn a_send_that_waits_for_work_not_yet_queued_does_not_hang() {
    for (options, source) in setups(8 * GIB) {
        for more in ["", "undeclared_use=true", "suspect_threshold=1, sweep_period=1"] {
            let device = SimDevice::with_options(&options);
            assert_eq!(send_then_receive(&device, &format!("{source}, {more}")), Ok(()));
            assert_eq!(device.breaches(), [""; 0]);
        }
    }
}

#[test]
fn a_long_stall_costs_few_waits_and_the_next_one_none() {
    Bench::for_each_source("", |bench| {
        let (side, _model) = (bench.lane(), bench.main.take(GIB));
        let mut waits = Vec::new();
        for _ in 0..2 {
            let stall = bench.main.queue.stall();
            (0..200).for_each(|_| bench.main.read(&side.take(32 * MIB), &side));
            waits.push(bench.waits().1);
            drop(stall);
            bench.device.synchronize();
        }
        assert!((1..=8).contains(&waits[0]) && waits[1] == waits[0], "{waits:?}");
    });
}

#[test]
fn one_stalled_stream_does_not_let_the_others_run_ahead_without_bound() {
    let bench = Bench::new("");
    let ([side, send], _model) = ([(); 2].map(|()| bench.lane()), bench.main.take(GIB));
    let _stall = send.queue.stall();
    send.read(&side.take(32 * MIB), &side);
    (0..500).for_each(|_| bench.main.read(&side.take(32 * MIB), &side));
    assert!(bench.usage().reserved.peak < GIB + 256 * MIB, "{:?}", bench.usage());
}

#[test]
fn what_a_stall_was_conceded_ends_after_a_minute_with_or_without_sweeps() {
    for (seconds, is_over) in [(59, false), (61, true)] {
        let bench = Bench::new("sweep_period=none");
        bench.device.advance_clock(Duration::ZERO);
        let (side, _model) = (bench.lane(), bench.main.take(GIB));
        let run = || (0..100).for_each(|_| bench.main.read(&side.take(32 * MIB), &side));
        let stall = bench.main.queue.stall();
        run();
        drop(stall);
        bench.pool.trim().unwrap();
        bench.device.advance_clock(Duration::from_secs(seconds));
        run();
        assert_eq!(bench.reserved() < GIB + 128 * MIB, is_over, "{:?}", bench.usage());
    }
}

#[test]
fn other_threads_get_new_memory_while_one_waits() {
    let bench = Bench::new("");
    let (waiter, other) = (bench.lane(), bench.lane());
    bench.main.touch(GIB);
    let ((started, is_waiting), (done, is_done)) = (mpsc::channel(), mpsc::channel::<()>());
    let is_done = std::sync::Mutex::new(is_done);
    bench.device.set_call_hook(move |call| {
        if call == Call::HostWait && thread::current().name() == Some("waiter") {
            let _ = started.send(());
            let _ = is_done.lock().unwrap().recv();
        }
    });
    thread::scope(|scope| {
        let named = thread::Builder::new().name("waiter".into());
        named.spawn_scoped(scope, || waiter.touch(GIB)).unwrap();
        is_waiting.recv().unwrap();
        assert_eq!(other.take(2 * GIB).len(), 2 * GIB);
        drop(done);
    });
}

#[test]
fn a_direct_pool_keeps_its_pages_while_any_stream_that_it_knows_is_stalled() {
    let bench = Bench::new("source=direct, suspect_threshold=1");
    let lanes: Vec<_> = (0..40).map(|_| bench.lane()).collect();
    (1..8).for_each(|size| _ = bench.main.touch(size * 100 * MIB));
    let stall = lanes[20].queue.stall();
    assert_eq!((0..4).map(|_| bench.pool.sweep().unwrap()).sum::<usize>(), 0);
    drop(stall);
    assert!(bench.pool.sweep().unwrap() > 0);
}

#[test]
fn work_that_is_slow_but_steady_is_conceded_memory_only_at_first() {
    let device = SimDevice::default();
    let pool = pool_on(Quirky(device.clone(), Quirk::Slow), "sweep_period=5");
    let queues = [(); 2].map(|()| device.new_stream());
    let [main, side] = queues.clone().map(|queue| pool.stream(queue).unwrap());
    let _model = pool.allocate(GIB, &main).unwrap();
    for _ in 0..2000 {
        device.advance_clock(Duration::from_millis(600));
        let batch = pool.allocate(32 * MIB, &side).unwrap();
        batch.use_on(&main).unwrap();
        queues[0].write(batch.address(), batch.len()).unwrap();
    }
    assert!(pool.stats().total.reserved.peak < 2200 * MIB, "{:?}", pool.stats().total);
}

#[test]
fn no_sweep_or_miss_of_a_direct_pool_waits_for_stalled_work_unless_it_is_told_to() {
    for memory in [MemoryKind::Device, MemoryKind::Pinned] {
        for choice in ["grow", "throttle"] {
            let settings =
                format!("source=direct, max_waste=0%, max_cached=1MiB, cross_stream={choice}");
            let bench = Bench::of(memory, &settings);
            // The device takes a wait without end for a deadlock, and a free is such a wait.
            let stall = bench.device.new_stream().stall();
            for size in 1..6 {
                bench.main.touch(size * 100 * MIB);
                bench.pool.sweep().unwrap();
            }
            drop(stall);
            bench.sweeps_until_release();
        }
    }
}
