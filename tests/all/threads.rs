//! What one thread's slow work may and may not do to another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use pagepool::backing::sim::Call;

use crate::support::{Bench, GIB, KIB, MIB};

/// Only a deadlock takes this long.
const NEVER: Duration = Duration::from_secs(60);

#[test]
fn hits_and_stats_go_on_while_another_thread_is_held_in_any_of_its_driver_calls() {
    Bench::for_each_setup(GIB, "limit=400MiB, sweep_period=500", |bench| {
        let (hitter, sizes) = (&bench.main, [KIB, 4 * MIB]);
        // The slow thread may take idle memory, so each round starts from buffers that are live.
        let mut held = sizes.map(|bytes| bench.pool.allocate(bytes, &hitter.stream).ok());
        let ((entered, calls), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
        let (resumed, me) = (Mutex::new(resumed), thread::current().id());
        bench.device.set_call_hook(move |call| {
            if thread::current().id() != me && entered.send(call).is_ok() {
                let waited = resumed.lock().unwrap().recv_timeout(NEVER);
                assert_ne!(waited, Err(RecvTimeoutError::Timeout), "{call:?} held a hit up");
            }
        });
        let slow_work = || {
            let (main, side, memory) = (bench.lane(), bench.lane(), bench.pool.graph_memory());
            let [shared, _wall] = [200 * MIB, 30 * MIB].map(|bytes| main.take(bytes));
            side.read(&shared, &main);
            drop(shared);
            side.touch(300 * MIB);
            // Calls on the hitter's own stream, with a scope open and without.
            for scope in [Some(memory.capture(&side.stream).unwrap()), None] {
                let mut small = main.take(KIB);
                small.use_on(&hitter.stream).unwrap();
                small.migrate(&bench.pool, &main.stream).unwrap();
                drop((small, scope));
            }
            drop((main, side, memory));
            bench.pool.trim().unwrap();
            bench.device.set_call_hook(|_| ());
        };
        thread::scope(|scope| {
            scope.spawn(slow_work);
            // Moved here, so that a failure lets the other thread go.
            let (mut rounds, resume) = (0, resume);
            for _ in calls {
                // Threads that meet in the driver make small host-visible pages grow into a batch.
                let served = || {
                    bench.usage().hits + u64::from(bench.is_host_visible()) * bench.usage().misses
                };
                let before = served();
                for index in (0..1200).map(|n| n % 2) {
                    held[index] = None;
                    held[index] = Some(bench.pool.allocate(sizes[index], &hitter.stream).unwrap());
                }
                assert_eq!(served(), before + 1200);
                rounds += 1;
                resume.send(()).unwrap();
            }
            assert!(rounds > 8);
        });
    });
}

#[test]
fn a_drop_over_the_cap_does_not_wait_for_another_threads_miss() {
    Bench::for_each_source("max_cached=0", |bench| {
        let (buffer, other) = (Mutex::new(Some(bench.main.take(100 * MIB))), bench.lane());
        bench.device.set_call_hook(move |_| {
            let (buffer, (done, wait)) = (buffer.lock().unwrap().take(), mpsc::channel());
            thread::spawn(move || done.send(buffer.map(drop)));
            wait.recv_timeout(NEVER).unwrap();
        });
        let _miss = other.take(200 * MIB);
        bench.device.synchronize();
        (0..2).for_each(|_| _ = bench.pool.sweep().unwrap());
        assert!(bench.reserved() < 250 * MIB);
    });
}

#[test]
fn hooks_on_several_threads_free_buffers_or_panic_and_the_pool_goes_on() {
    Bench::for_each_setup(GIB, "limit=200MiB", |bench| {
        let cache = Arc::new(Mutex::new(Vec::new()));
        let spare = Arc::clone(&cache);
        bench.pool.set_reclaim_hook(move |shortage| {
            let freed = spare.lock().unwrap().pop().is_some();
            if shortage.requested == 199 * MIB {
                // Without the panic hook, which would print hundreds of times.
                std::panic::resume_unwind(Box::new(()));
            }
            freed
        });
        let (start, _ballast) = (Barrier::new(4), bench.main.take(4 * MIB));
        let work = || {
            let lane = bench.lane();
            start.wait();
            for _ in 0..100 {
                let buffer = lane.take(32 * MIB);
                cache.lock().unwrap().push(buffer);
                let buffer = lane.take(8 * MIB);
                let holds_a_buffer = AssertUnwindSafe(|| (buffer, lane.try_take(199 * MIB)));
                assert!(catch_unwind(holds_a_buffer).is_err());
                let buffer = lane.take(32 * MIB);
                cache.lock().unwrap().push(buffer);
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        cache.lock().unwrap().clear();
        bench.main.touch(170 * MIB);
        assert_eq!(bench.usage().live.now, 4 * MIB);
    });
}

#[test]
fn time_in_the_queue_for_the_source_lock_raises_the_budget_unless_that_is_set() {
    for (settings, grows) in [("max_move_time=0", true), ("max_waste=1%", false)] {
        Bench::for_each_source(&format!("idle_allowance=0, {settings}"), |bench| {
            let take_turns = || {
                bench.pool.trim().unwrap();
                [384, 300].iter().for_each(|mib| _ = bench.lane().touch(mib * MIB));
                bench.reserved()
            };
            assert_eq!(take_turns(), 384 * MIB);

            // A new stream always misses, and with slow driver calls most find the lock taken.
            let has_grown_after_a_round = |_| {
                bench.pool.trim().unwrap();
                bench.device.set_call_hook(|_| thread::sleep(Duration::from_millis(5)));
                let miss = || bench.lane().take(8 * MIB);
                thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(miss)));
                bench.device.set_call_hook(drop);
                take_turns() > 500 * MIB
            };
            assert_eq!((0..if grows { 200 } else { 10 }).any(has_grown_after_a_round), grows);
        });
    }
}

#[test]
fn a_miss_that_has_to_queue_takes_new_memory_before_that_of_other_streams() {
    Bench::for_each_source("max_waste=150%", |bench| {
        let (holder, asker) = (bench.lane(), bench.lane());
        let buffer = bench.main.take(GIB);
        let idle = buffer.address();
        bench.device.synchronize();
        let (entered, is_in_driver) = mpsc::channel();
        bench.device.set_call_hook(move |call| {
            if matches!(call, Call::Allocate | Call::CreateChunk) && entered.send(()).is_ok() {
                thread::sleep(Duration::from_millis(500));
            }
        });
        thread::scope(|scope| {
            scope.spawn(|| holder.touch(KIB));
            is_in_driver.recv().unwrap();
            drop((is_in_driver, buffer));
            assert_ne!(asker.touch(GIB), idle);
        });
    });
}
