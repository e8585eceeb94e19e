//! A simulated device and its pools in a forked child.

use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use pagepool::backing::sim::{Call, Fault, SimDevice, SimOptions};
use pagepool::backing::{AllStreams, HostMemory};
use pagepool::{Backing, BackingError, Error, Pool};

use crate::support::{Bench, KIB, MIB, config, pool_on};

/// Runs the calling test in a process of its own, where no other test holds a lock at the fork.
fn alone(test: fn()) {
    const VARIABLE: &str = "PAGEPOOL_TEST_ALONE";
    if env::var_os(VARIABLE).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    let output = command.env(VARIABLE, "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

/// Runs `test` in a child, which must neither panic nor hang.
fn in_child(test: impl FnOnce()) {
    // SAFETY: the child runs ordinary code on this thread alone, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer, so that a deadlock is a failure.
        unsafe { libc::alarm(30) };
        let failed = panic::catch_unwind(AssertUnwindSafe(test)).is_err();
        // SAFETY: it ends the child without running any more of its code.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is valid for a write.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

/// Forks many times while a thread repeats `work`, so that some forks come while it holds a lock.
fn in_children_of_busy_parent(work: impl Fn() + Sync, mut test: impl FnMut()) {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                work();
            }
        });
        let forks =
            panic::catch_unwind(AssertUnwindSafe(|| (0..30).for_each(|_| in_child(&mut test))));
        stop.store(true, Ordering::Relaxed);
        assert!(forks.is_ok());
    });
}

fn is_lost<T>(outcome: Result<T, impl Into<Error>>) -> bool {
    matches!(outcome.map_err(Into::into), Err(Error::Backing(BackingError::Lost(_))))
}

#[test]
fn a_child_finds_a_busy_pool_lost_and_can_make_its_own() {
    alone(|| {
        let bench = Bench::new("");
        let mut buffer = Some(bench.main.take(KIB));
        let work = || {
            bench.main.touch(4 * MIB);
            bench.pool.trim().unwrap();
        };
        in_children_of_busy_parent(work, || {
            assert!(is_lost(bench.main.try_take(KIB)) && is_lost(bench.pool.trim()));
            assert!(is_lost(bench.pool.stream(bench.device.new_stream())));
            assert!(is_lost(Pool::new(bench.device.clone(), &config(""))));
            assert_eq!(bench.usage().live.now, 0);
            drop(buffer.take());

            let own = Bench::new("");
            assert_eq!(own.main.touch(KIB), own.main.touch(KIB));
        });
        assert_eq!(bench.usage().live.now, KIB);
    });
}

#[test]
fn a_child_can_drop_a_pool_whose_sweep_thread_stayed_behind() {
    alone(|| {
        let pool = pool_on(SimDevice::default(), "sweep_thread=on, sweep_interval=1ms");
        let stream = pool.stream(pool.backing().new_stream()).unwrap();
        let mut owned = Some((pool.allocate(MIB, &stream).unwrap(), stream, pool));
        (0..10).for_each(|_| in_child(|| drop(owned.take().unwrap())));
        let (_, stream, pool) = owned.unwrap();
        assert_eq!(pool.allocate(KIB, &stream).unwrap().len(), KIB);
    });
}

#[test]
fn no_method_of_a_parents_device_blocks_in_a_child() {
    alone(|| {
        let device = SimDevice::default();
        let (stream, address) = (device.new_stream(), device.allocate(KIB).unwrap());
        let (fence, properties) = (device.record(&stream).unwrap(), device.properties());
        let graph = stream.begin_capture().and_then(|()| stream.end_capture()).unwrap();
        let mut stalls = vec![stream.stall(), stream.stall()];
        let work = || _ = device.free_bytes().unwrap();
        in_children_of_busy_parent(work, || {
            let calls = [
                device.free_bytes().map(drop),
                device.allocate(KIB).map(drop),
                device.identify(&stream).map(drop),
                device.host_wait(&fence),
                device.host_pointer(address, 1).map(drop),
                device.record_all().map(drop),
                device.add_device(&SimOptions::default()).allocate(KIB).map(drop),
                device.new_stream().write(address, 1),
                stream.wait_for(&stream),
                stream.begin_capture(),
                stream.end_capture().map(drop),
                stream.stall().end_after(&stream),
                stalls.remove(0).end_after(&stream),
                graph.launch(&stream),
            ];
            assert!(calls.into_iter().all(is_lost));
            stalls.clear();
            stream.synchronize();
            stream.destroy();
            device.synchronize();
            device.expect_capture(&stream, true);
            device.inject(Fault::on_any_call());
            device.clear_faults();
            device.set_call_hook(|_| ());
            assert!(device.properties() == properties && device.can_record_all());
            assert!(device.mapping().is_some() && device.stream_order().is_none());
            assert_eq!(
                [device.used_bytes(), device.mappings(), device.reserved_addresses()],
                [0; 3]
            );
            assert_eq!((device.calls(Call::Allocate), device.driver_time()), (0, Duration::ZERO));
            assert!(device.breaches().is_empty() && device.advice(address).is_empty());
            assert_eq!(device.prefetched(address), None);
        });
    });
}

#[test]
fn a_new_pool_makes_no_call_to_look_for_a_fork() {
    let device = SimDevice::default();
    let _pool = pool_on(device.clone(), "source=direct");
    assert!(device.properties().lost_at_fork);
    assert_eq!((device.calls(Call::FreeBytes), device.driver_time()), (0, Duration::ZERO));
}
