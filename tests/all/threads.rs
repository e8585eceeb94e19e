//! What one thread's slow work may and may not do to another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use crate::support::{Bench, GIB, KIB, MIB};

/// Only a deadlock takes this long.
const NEVER: Duration = Duration::from_secs(60);

#[test]
fn hits_and_stats_go_on_while_another_thread_is_held_in_any_of_its_driver_calls() {
    Bench::for_each_setup(GIB, "limit=400MiB, sweep_period=500", |bench| {
        let (hitter, sizes) = (bench.lane(), [KIB, 4 * MIB]);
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
            let (side, memory) = (bench.lane(), bench.pool.graph_memory());
            let [shared, _wall] = [200 * MIB, 30 * MIB].map(|bytes| bench.main.take(bytes));
            side.read(&shared, &bench.main);
            drop(shared);
            side.touch(300 * MIB);
            drop((memory.capture(&side.stream).unwrap(), side, memory));
            bench.pool.trim().unwrap();
            bench.device.set_call_hook(|_| ());
        };
        thread::scope(|scope| {
            scope.spawn(slow_work);
            let mut rounds = 0;
            for _ in calls {
                let hits = bench.usage().hits;
                for index in (0..1200).map(|n| n % 2) {
                    held[index] = None;
                    held[index] = Some(bench.pool.allocate(sizes[index], &hitter.stream).unwrap());
                }
                assert_eq!(bench.usage().hits, hits + 1200);
                rounds += 1;
                resume.send(()).unwrap();
            }
            assert!(rounds > 8);
        });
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
