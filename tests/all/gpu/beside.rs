//! Another library in the process, which calls the driver and tells the pool nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use pagepool::backing::cuda::Cuda;
use pagepool::backing::cuda::cudarc::driver::{DriverError, result};
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Backing, Buffer};

use super::rig::{Gpu, LONG, capture, copy, fill, holds, is_busy, relaxed, stall};
use super::take;
use crate::support::{MIB, SOURCES, config, pool_on, random};

on_gpu_and_stand_in!(
    its_captures_survive_whatever_another_thread_does_with_the_pool,
    its_graph_keeps_memory_until_the_last_launch_is_over,
    its_graph_keeps_the_raw_buffers_that_it_uses_and_no_others,
    its_allocation_gets_the_pools_idle_memory,
    another_pool_gets_it_too,
    it_finds_room_after_the_pool_has_run_out,
    it_may_destroy_a_stream_that_the_pool_has_borrowed
);

/// Plain device memory of the other library's.
struct Theirs(u64);

impl Theirs {
    fn new(bytes: usize) -> Result<Self, DriverError> {
        // SAFETY: nothing reads it before it is written.
        unsafe { result::malloc_sync(bytes) }.map(Self)
    }
}

impl Drop for Theirs {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the free waits for its work.
        unsafe { result::free_sync(self.0) }.unwrap();
    }
}

fn its_captures_survive_whatever_another_thread_does_with_the_pool(gpu: &Gpu) {
    let (origin, theirs) = (gpu.queue(), Theirs::new(MIB).unwrap());
    for source in SOURCES {
        let pool = gpu.pool(&format!("{source}, undeclared_use=true, max_waste=0%, limit=64MiB"));
        let (queues, is_done) = ([gpu.queue(), gpu.queue()], AtomicBool::new(false));
        let work = || {
            let mut below = random(1);
            while !is_done.load(Ordering::Relaxed) {
                drop(take(&pool, &queues[below(2)], (1 + below(40)) * MIB));
                (below(10) == 0).then(|| pool.trim().unwrap());
            }
        };
        let broken = thread::scope(|threads| {
            threads.spawn(work);
            let one = || {
                fill(&origin, (theirs.0, MIB), 1);
                thread::sleep(LONG / 500);
            };
            let broken = (0..200).filter(|_| capture(&origin, one).is_err()).count();
            is_done.store(true, Ordering::Relaxed);
            broken
        });
        assert!(broken == 0 && pool.stats().total.misses > 2);
    }
}

fn its_graph_keeps_memory_until_the_last_launch_is_over(gpu: &Gpu) {
    let (device, main, launcher) = (gpu.pool(""), gpu.queue(), gpu.queue());
    let [busywork, result] = [(); 2].map(|()| take(&device, &main, 2 * MIB));
    for source in SOURCES {
        let pool = gpu.pool(&format!("{source}, limit=4MiB"));
        let input = take(&pool, &main, 2 * MIB);
        fill(&main, &input, 5);
        fill(&main, &result, 0);
        let work = || {
            let scratch = take(&pool, &main, 2 * MIB);
            copy(&main, &input, &scratch);
            copy(&main, &scratch, &result);
            drop(input);
        };
        let graph = capture(&main, work).unwrap();
        main.synchronize().unwrap();
        assert!(pool.allocate(1, &pool.stream(&main).unwrap()).is_err());

        gpu.slow_fill(&launcher, &busywork, 0, LONG / 4);
        graph.launch(&launcher);
        drop(graph);
        fill(&main, &take(&pool, &main, 4 * MIB), 9);
        main.synchronize().unwrap();
        assert!(holds(&result, 5) && pool.stats().kept_for_graphs.now == 0);
    }
}

fn its_graph_keeps_the_raw_buffers_that_it_uses_and_no_others(gpu: &Gpu) {
    let (pool, origin) = (RawPool::new(gpu.device.clone(), &config("")).unwrap(), gpu.queue());
    let take = |mib| pool.allocate(mib * MIB, RawStream::LEGACY).unwrap();
    let all @ [by_kernel, filled, source, target, _unused] = [2, 4, 8, 16, 32].map(take);
    let work = || {
        gpu.slow_fill(&origin, (by_kernel + 4096, MIB), 1, LONG / 500);
        fill(&origin, (filled + 4 * MIB as u64 - 1, 1), 1);
        copy(&origin, (source, MIB), (target, MIB));
    };
    let graph = capture(&origin, work).unwrap();
    all.into_iter().for_each(|address| pool.free(address).unwrap());
    pool.pool().trim().unwrap();
    assert_eq!(pool.pool().stats().kept_for_graphs.now, 30 * MIB);
    graph.launch(&origin);
    drop(graph);
    pool.pool().trim().unwrap();
    assert_eq!(pool.pool().stats().total.reserved.now, 0);
}

fn another_pool_gets_it_too(gpu: &Gpu) {
    let (queue, most) = (gpu.queue(), gpu.device.free_bytes().unwrap() / 100 * 52);
    let idle = pool_on(Cuda::new(0).unwrap(), "");
    drop(take(&idle, &queue, most));
    let limited = gpu.pool("limit=2MiB");
    let _all = take(&limited, &queue, 2 * MIB);
    assert!(limited.allocate(MIB, &limited.stream(&queue).unwrap()).is_err());
    assert!(idle.stats().total.reserved.now >= most, "a limit is no reason to ask others");
    take(&gpu.pool(""), &queue, most);
}

fn its_allocation_gets_the_pools_idle_memory(gpu: &Gpu) {
    let (queue, most) = (gpu.queue(), gpu.device.free_bytes().unwrap() / 100 * 52);
    for source in SOURCES {
        let pool = gpu.pool(source);
        let buffer = take(&pool, &queue, most);
        assert!(Theirs::new(most).is_err(), "the control: live memory is not given up");
        gpu.slow_fill(&queue, (buffer.address(), MIB), 1, LONG / 10);
        drop(buffer);
        assert!(pool.stats().total.reserved.now >= most);
        Theirs::new(most).unwrap();

        // No fence can show that this one is idle.
        let pool = gpu.pool(&format!("{}, undeclared_use=true", SOURCES[1]));
        let (buffer, mut theirs) = (take(&pool, &queue, most), None);
        let work = || {
            drop(buffer);
            theirs = Some(relaxed(|| Theirs::new(most)));
        };
        capture(&gpu.queue(), work).unwrap();
        theirs.unwrap().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn its_allocation_is_not_kept_waiting_for_stalled_work() {
    let gpu = Gpu::take();
    let (pool, queue) = (gpu.pool("undeclared_use=true"), gpu.queue());
    let most = gpu.device.free_bytes().unwrap() / 100 * 52;
    let (buffer, resume) = (take(&pool, &queue, most), stall(&queue));
    drop(buffer);
    assert!(Theirs::new(most).is_err() && is_busy(&queue));
    resume();
    Theirs::new(most).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_that_it_breaks_keeps_no_memory() {
    let gpu = Gpu::take();
    let (pool, origin) = (gpu.pool(""), gpu.queue());
    for is_used_first in [true, false] {
        let older = take(&pool, &origin, 2 * MIB);
        let work = || {
            is_used_first.then(|| fill(&origin, &take(&pool, &origin, 2 * MIB), 1));
            assert!(!is_busy(&origin), "the question is refused, and breaks the capture");
            drop(older);
        };
        assert!(capture(&origin, work).is_err());
        pool.trim().unwrap();
        assert_eq!(pool.stats().total.reserved.now, 0);
    }
}

fn it_finds_room_after_the_pool_has_run_out(gpu: &Gpu) {
    let (queue, margin) = (gpu.queue(), gpu.device.properties().margin);
    let free = || gpu.device.free_bytes().unwrap();
    let _rest = Theirs::new(free() - 8 * margin).unwrap();
    for settings in [SOURCES[0], SOURCES[1], "spill=100%"] {
        let pool = gpu.pool(&settings.replace("100%", &(8 * margin).to_string()));
        let stream = pool.stream(&queue).unwrap();
        let next = |_| pool.allocate(margin / 2, &stream).ok();
        let held: Vec<Buffer<_>> = (0..18).map_while(next).collect();
        // It costs no job its fit, and under `spill` it stays free all along.
        assert!(held.len() >= 15 && (free() > margin * 9 / 10) == (held.len() == 18));
        drop(held);
        assert!(free() > margin * 9 / 10, "{settings}");
    }
}

fn it_may_destroy_a_stream_that_the_pool_has_borrowed(gpu: &Gpu) {
    let (device, main) = (gpu.pool(""), gpu.queue());
    let [busywork, result] = [(); 2].map(|()| take(&device, &main, 2 * MIB));
    for source in SOURCES {
        let settings = config(&format!("{source}, limit=2MiB"));
        let pool = RawPool::new(gpu.device.clone(), &settings).unwrap();
        for round in 1..5 {
            let queue = gpu.queue();
            // SAFETY: the pool sees the stream's end.
            let stream = unsafe { RawStream::new(queue.cu_stream().cast()) };
            let scratch = (pool.allocate(2 * MIB, stream).unwrap(), 2 * MIB);
            fill(&queue, scratch, round);
            queue.synchronize().unwrap();
            assert!(round == 1 || holds(&result, round - 1));
            gpu.slow_fill(&queue, &busywork, 0, LONG / 20);
            copy(&queue, scratch, &result);
            pool.free(scratch.0).unwrap();
            relaxed(|| drop(queue));
        }
    }
}
