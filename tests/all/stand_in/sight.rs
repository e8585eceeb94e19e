//! What the pool sees of the driver's calls, and what it does without where it cannot.

use pagepool::backing::cuda::cudarc::driver::{result, sys};
use pagepool::backing::cuda::{Cuda, System};
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Backing, BackingError, Error, shared};

use super::driver::{BLIND, MODERN, count, run_again, with, with_leftovers};
use crate::gpu::rig::{Gpu, capture, fill, holds};
use crate::support::{MIB, SOURCES, config};

const NEWER: &str = "13000 newer-capture-call";

#[test]
fn it_says_why_it_cannot_see() {
    with(&[MODERN, BLIND, NEWER], |setup| {
        let why = System::probe().unwrap().blindness.unwrap_or_default();
        let expected = match setup {
            BLIND => "PAGEPOOL_WATCH_DRIVER is false",
            NEWER => {
                "this driver has a version of cuStreamBeginCapture that pagepool does not know"
            }
            _ => "",
        };
        assert_eq!(why, expected);
    });
}

#[test]
fn the_shared_pools_warn_of_that_once() {
    if std::env::var("STAND_IN").is_ok() {
        return with_leftovers(&[], |_| {
            [0, 1, 0].map(shared::pool).into_iter().for_each(|pool| _ = pool.unwrap())
        });
    }
    for (setup, warnings) in [(MODERN, 0), (BLIND, 1)] {
        let (has_passed, text) = run_again(setup);
        assert!(has_passed && text.matches("pagepool: warning").count() == warnings, "{text}");
    }
}

#[test]
fn without_sight_no_call_covers_a_whole_context() {
    with(&[BLIND, NEWER], |_| {
        let gpu = Gpu::take();
        let (theirs, queues) = (gpu.queue(), [gpu.queue(), gpu.queue()]);
        let before = count("cuCtxSynchronize");
        for source in SOURCES {
            let pool = gpu.pool(&format!("{source}, undeclared_use=true, limit=64MiB"));
            let work = || {
                for queue in queues.iter().cycle().take(4) {
                    let buffer = pool.allocate(40 * MIB, &pool.stream(queue).unwrap()).unwrap();
                    fill(queue, &buffer, 1);
                }
                pool.trim().unwrap();
            };
            capture(&theirs, work).unwrap();
            assert_eq!(pool.stats().total.reserved.now, 0);
        }
        assert_eq!([count("cuCtxRecordEvent"), count("cuCtxSynchronize")], [0, before]);
    });
}

#[test]
fn without_sight_a_raw_stream_that_may_be_gone_is_left_alone() {
    with(&[BLIND], |_| {
        let gpu = Gpu::take();
        let pool = RawPool::new(gpu.device.clone(), &config("undeclared_use=true")).unwrap();
        let queue = gpu.queue();
        // SAFETY: with undeclared use a stream may be destroyed at any time.
        let stream = unsafe { RawStream::new(queue.cu_stream().cast()) };
        let address = pool.allocate(MIB, stream).unwrap();
        fill(&queue, (address, MIB), 1);
        drop(queue);
        pool.free(address).unwrap();
        assert_eq!(pool.pool().trim().unwrap(), 2 * MIB);
    });
}

#[test]
fn only_with_sight_does_another_librarys_allocation_get_idle_memory() {
    with(&[MODERN, "12040", BLIND], |setup| {
        let gpu = Gpu::take();
        let (pool, most) =
            (gpu.pool("undeclared_use=true"), gpu.device.properties().capacity / 4 * 3);
        drop(pool.allocate(most, &pool.stream(gpu.queue()).unwrap()).unwrap());
        // SAFETY: nothing uses the memory.
        let outcome = unsafe { result::malloc_sync(most).and_then(|at| result::free_sync(at)) };
        assert_eq!(outcome.is_ok(), setup != BLIND);
    });
}

#[test]
fn a_reset_takes_streams_and_plain_memory_but_leaves_an_arena_whole() {
    with_leftovers(&[MODERN], |_| {
        let gpu = Gpu::take();
        let context = gpu.device.context();
        let pools = SOURCES.map(|source| gpu.pool(source));
        // SAFETY: the pools see the stream's end.
        let new_queue = || unsafe {
            let kind = result::stream::StreamKind::NonBlocking;
            context.wrap_borrowed_stream(result::stream::create(kind).unwrap())
        };
        let queue = new_queue();
        let streams = pools.each_ref().map(|pool| pool.stream(&queue).unwrap());
        let kept = [0, 1].map(|n| pools[n].allocate(MIB, &streams[n]).unwrap());
        kept.iter().for_each(|buffer| fill(&queue, buffer, 7));
        drop(pools[1].allocate(64 * MIB, &streams[1]).unwrap());
        let work = || drop(pools[1].allocate(8 * MIB, &streams[1]).unwrap());
        std::mem::forget(capture(&queue, work).unwrap());

        // SAFETY: nothing of the context's is used again, but by the pools.
        unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result().unwrap();
        let [direct, arena] = &pools;
        assert!(matches!(direct.trim(), Err(Error::Backing(BackingError::Lost(_)))));
        assert!(matches!(arena.allocate(MIB, &streams[1]), Err(Error::RetiredStream)));
        assert!(arena.stats().total.reserved.now < 64 * MIB);

        let _user = Cuda::new(0).unwrap();
        let queue = new_queue();
        fill(&queue, &arena.allocate(64 * MIB, &arena.stream(&queue).unwrap()).unwrap(), 1);
        assert!(holds(&kept[1], 7));
        drop(kept);
        arena.trim().unwrap();
        assert_eq!(arena.stats().total.reserved.now, 0);
    });
}

#[test]
fn a_driver_that_reports_what_it_cannot_map_still_serves() {
    with(&["13000 wsl", "13000 refuses-access"], |setup| {
        let gpu = Gpu::take();
        let (pool, queue) = (gpu.pool(""), gpu.queue());
        let buffer = pool.allocate(5 * MIB, &pool.stream(&queue).unwrap()).unwrap();
        fill(&queue, &buffer, 7);
        assert!(holds(&buffer, 7));
        assert_eq!(gpu.device.mapping().is_some(), setup.contains("wsl"));
    });
}
