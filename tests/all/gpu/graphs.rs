//! Real captures, in global mode.

use std::sync::Arc;
use std::thread;

use pagepool::backing::cuda::Cuda;
use pagepool::backing::cuda::cudarc::driver::{CudaStream, result, sys};
use pagepool::{Error, Pool};

use super::memory::setups;
use super::rig::{Gpu, LONG, capture, copy, fill, holds};
use super::take;
use crate::support::{KIB, MIB, pool_on};

on_gpu_and_stand_in!(
    a_replay_gives_the_first_result_after_drops_churn_and_a_trim,
    no_path_on_any_thread_breaks_a_capture,
    released_memory_waits_for_the_last_launch
);

const SIZE: usize = 2 * MIB;

fn pool_with(backing: &Cuda, source: &str, settings: &str) -> Pool<Cuda> {
    pool_on(backing.clone(), &format!("{source}, {settings}"))
}

fn a_replay_gives_the_first_result_after_drops_churn_and_a_trim(gpu: &Gpu) {
    let (device, main, side) = (gpu.pool(""), gpu.queue(), gpu.queue());
    let result = take(&device, &main, SIZE);
    for (backing, source) in setups(gpu) {
        for scoped in [true, false] {
            let pool = pool_with(&backing, source, "");
            let (memory, input) = (pool.graph_memory(), take(&pool, &main, SIZE));
            let [on_main, on_side] = [&main, &side].map(|queue| pool.stream(queue).unwrap());
            fill(&main, &input, 5);
            let scope = scoped.then(|| memory.capture(&on_main).unwrap());
            let work = || {
                let first = take(&pool, &main, SIZE);
                copy(&main, &input, &first);
                side.join(&main).unwrap();
                let second = take(&pool, &side, SIZE);
                copy(&side, &first, &second);
                main.join(&side).unwrap();
                copy(&main, &second, &result);
                first.use_on(&on_side).and(second.use_on(&on_main)).unwrap();
                drop(input);
            };
            let graph = capture(&main, work).unwrap();
            drop(scope);
            graph.launch(&main);
            assert!(holds(&result, 5));

            pool.trim().unwrap();
            let churn = [&main, &side, &main, &side].map(|queue| take(&pool, queue, SIZE));
            churn.iter().chain([&result]).for_each(|buffer| fill(&main, buffer, 9));
            graph.launch(&main);
            assert!(holds(&result, 5));
            assert!(churn.iter().all(|buffer| holds(buffer, 9)));
        }
    }
}

/// Growth, reuse across streams, fences, sweeps, a trim and running out.
fn every_path(pool: &Pool<Cuda>, queue: &Arc<CudaStream>) {
    for bytes in [KIB, 2 * SIZE, SIZE, 3 * SIZE] {
        let buffer = take(pool, queue, bytes);
        buffer.advise(pagepool::Advice::ReadMostly).unwrap();
    }
    let held = take(pool, queue, SIZE);
    let refused = pool.allocate(12 * SIZE, &pool.stream(queue).unwrap());
    assert!(matches!(refused, Err(Error::OutOfMemory(_))));
    drop(held);
    (0..2).for_each(|_| _ = pool.sweep().unwrap());
    pool.trim().unwrap();
}

fn no_path_on_any_thread_breaks_a_capture(gpu: &Gpu) {
    let (device, other, legacy) =
        (gpu.pool(""), gpu.queue(), gpu.device.context().default_stream());
    let [busywork, result] = [(); 2].map(|()| take(&device, &other, SIZE));
    let settings = format!("limit={}, max_waste=0%, idle_allowance=0, prefetch=on", 12 * SIZE);
    for (backing, source) in setups(gpu) {
        for (origin, scoped) in
            [(gpu.queue(), true), (gpu.blocking_queue(), true), (gpu.blocking_queue(), false)]
        {
            let pool = pool_with(&backing, source, &settings);
            let memory = pool.graph_memory();
            for queue in [&legacy, &other, &origin] {
                gpu.slow_fill(queue, &busywork, 0, LONG / 50);
                fill(queue, &take(&pool, queue, SIZE), 1);
            }
            let scope = scoped.then(|| memory.capture(&pool.stream(&origin).unwrap()).unwrap());
            let work = || {
                fill(&origin, &result, 7);
                let elsewhere = || [&other, &legacy].map(|queue| every_path(&pool, queue));
                thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
                every_path(&pool, &origin);
            };
            let graph = capture(&origin, work).unwrap();
            drop(scope);
            fill(&other, &result, 0);
            assert!(holds(&result, 0));
            graph.launch(&other);
            assert!(holds(&result, 7));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_control_a_query_outside_relaxed_mode_breaks_a_capture() {
    let gpu = Gpu::take();
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap();
    let (origin, other) = (gpu.queue(), gpu.queue());
    // SAFETY: the event and the stream are live.
    let query = || unsafe {
        sys::cuEventRecord(event, other.cu_stream());
        sys::cuEventQuery(event);
    };
    assert!(capture(&origin, query).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn a_threads_default_stream_captures_while_another_thread_drops_its_buffers() {
    let gpu = Gpu::take();
    let (origin, other) = (gpu.device.context().per_thread_stream(), gpu.queue());
    for (backing, source) in setups(&gpu) {
        let pool = pool_with(&backing, source, "");
        let (memory, input, result) =
            (pool.graph_memory(), take(&pool, &origin, SIZE), take(&pool, &other, SIZE));
        fill(&origin, &input, 5);
        let scope = memory.capture(&pool.stream(&origin).unwrap()).unwrap();
        let work = || {
            copy(&origin, &input, &result);
            let elsewhere = || {
                drop(input);
                pool.trim().unwrap();
            };
            thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        };
        let graph = capture(&origin, work).unwrap();
        drop(scope);
        fill(&origin, &take(&pool, &origin, SIZE), 9);
        graph.launch(&origin);
        assert!(holds(&result, 5) && memory.kept_bytes() == SIZE);
    }
}

/// The driver crashes if it is asked for a capture's id just as another thread ends the capture.
#[test]
#[ignore = "needs a GPU"]
fn captures_end_while_another_thread_drops_older_buffers_of_their_stream() {
    let gpu = Gpu::take();
    let (pool, origin) = (gpu.pool(""), gpu.queue());
    let (stream, result) = (pool.stream(&origin).unwrap(), take(&pool, &origin, KIB));
    for _ in 0..1000 {
        let older: Vec<_> = (0..2000).map(|_| pool.allocate(KIB, &stream).unwrap()).collect();
        let memory = pool.graph_memory();
        let _scope = memory.capture(&stream).unwrap();
        thread::scope(|threads| {
            let work = || {
                fill(&origin, &result, 7);
                threads.spawn(|| drop(older));
                thread::sleep(LONG / 1000);
            };
            capture(&origin, work).unwrap().launch(&origin);
        });
        assert!(memory.kept_bytes() >= 2000 * KIB);
    }
    assert!(holds(&result, 7));
}

fn released_memory_waits_for_the_last_launch(gpu: &Gpu) {
    let (device, main, launcher) = (gpu.pool(""), gpu.queue(), gpu.queue());
    let [busywork, result] = [(); 2].map(|()| take(&device, &main, SIZE));
    for (backing, source) in setups(gpu) {
        // In the control the pool knows neither of the graph nor of the stream that launches it.
        for (tied, known) in [(true, false), (false, true), (false, false)] {
            let pool = pool_with(&backing, source, &format!("limit={SIZE}"));
            let (memory, input) = (pool.graph_memory(), take(&pool, &main, SIZE));
            fill(&main, &input, 5);
            if !tied {
                // SAFETY: in the control it is not, and the launch reads bytes that are still mapped.
                unsafe { memory.untie() };
            }
            let scope = memory.capture(&pool.stream(&main).unwrap()).unwrap();
            let graph = capture(&main, || {
                copy(&main, &input, &result);
                drop(input);
            })
            .unwrap();
            drop(scope);
            main.synchronize().unwrap();

            let handle = known.then(|| pool.stream(&launcher).unwrap());
            gpu.slow_fill(&launcher, &busywork, 0, LONG / 4);
            graph.launch(&launcher);
            drop((handle, memory, graph));
            fill(&main, &take(&pool, &main, SIZE), 9);
            main.synchronize().unwrap();
            assert_eq!(holds(&result, 5), tied || known);
        }
    }
}
