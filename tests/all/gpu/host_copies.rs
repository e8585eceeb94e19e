//! The CPU's safe access to a host buffer, beside cudarc's copies and a graph's launches.

use std::sync::Barrier;
use std::thread;

use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{HostBuffer, Pool, Stream};

use super::rig::{Gpu, LONG, capture, copy, is_busy};
use super::take;
use super::typed::{Bench, SIZE};
use crate::support::pool_on;

on_gpu_and_stand_in!(
    a_download_is_only_queued_and_the_cpu_waits_for_it,
    a_download_to_a_dropped_buffer_does_not_reach_the_next_one,
    a_graph_on_another_thread_leaves_each_byte_old_or_new
);

fn pinned(gpu: &Gpu, bench: &Bench) -> (Pool<Cuda>, Stream<Cuda>) {
    let pool = pool_on(gpu.open(CudaOptions::pinned()), "");
    let stream = pool.stream(&bench.queue).unwrap();
    (pool, stream)
}

/// Queues a download of ones behind a slow kernel. The control hides it from the buffer.
fn download_late(gpu: &Gpu, bench: &Bench, host: &mut HostBuffer<Cuda>, is_control: bool) {
    let (ones, queue) = (bench.of(&[1_u8; SIZE]), &bench.queue);
    // The driver may wait for the device when it first loads what a copy takes.
    queue.clone_dtoh(&ones).unwrap();
    gpu.slow_fill(queue, &take(&bench.pool, queue, SIZE), 0, LONG);
    if is_control {
        let address = host.host_pointer().addr().get() as u64;
        copy(queue, (ones.address(), SIZE), (address, SIZE));
    } else {
        queue.memcpy_dtoh(&ones, host).unwrap();
    }
    assert!(is_busy(queue));
}

fn a_download_is_only_queued_and_the_cpu_waits_for_it(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let (pool, stream) = pinned(gpu, &bench);
    for is_control in [false, true] {
        let mut host = HostBuffer::zeroed(&pool, SIZE, &stream).unwrap();
        download_late(gpu, &bench, &mut host, is_control);
        assert_eq!(host.is_readable().unwrap(), is_control);
        host.fill(1.., 2_u8).unwrap();
        bench.queue.synchronize().unwrap();
        let expected = if is_control { [1, 1] } else { [1, 2] };
        assert_eq!(host.to_vec::<u8>(..2).unwrap(), expected);
    }
}

fn a_download_to_a_dropped_buffer_does_not_reach_the_next_one(gpu: &Gpu) {
    let (bench, idle) = (Bench::new(gpu, ""), gpu.queue());
    for is_control in [false, true] {
        let (pool, _known) = pinned(gpu, &bench);
        let home = pool.stream(&idle).unwrap();
        let mut host = HostBuffer::zeroed(&pool, SIZE, &home).unwrap();
        download_late(gpu, &bench, &mut host, is_control);
        drop(host);
        idle.synchronize().unwrap();
        let next = HostBuffer::zeroed(&pool, SIZE, &home).unwrap();
        bench.queue.synchronize().unwrap();
        assert_eq!(next.to_vec::<u8>(..).unwrap() == [0; SIZE], !is_control);
    }
}

fn a_graph_on_another_thread_leaves_each_byte_old_or_new(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let ((pool, stream), queue) = (pinned(gpu, &bench), &bench.queue);
    let (ones, mut host) =
        (bench.of(&[1_u8; SIZE]), HostBuffer::zeroed(&pool, SIZE, &stream).unwrap());
    let memory = [&bench.pool, &pool].map(Pool::graph_memory);
    let scopes = [memory[0].capture(&bench.stream).unwrap(), memory[1].capture(&stream).unwrap()];
    let graph = capture(queue, || queue.memcpy_dtoh(&ones, &mut host).unwrap()).unwrap();
    drop(scopes);

    let start = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            start.wait();
            for byte in 2..200_u8 {
                host.fill(.., byte).unwrap();
                let seen = host.to_vec::<u8>(..).unwrap();
                assert!(seen.iter().all(|found| [1, byte].contains(found)));
            }
        });
        start.wait();
        for _ in 0..200 {
            graph.launch(queue);
            queue.synchronize().unwrap();
        }
    });
    graph.launch(queue);
    assert!(!host.is_readable().unwrap() && host.to_vec::<u8>(..).unwrap() == [1; SIZE]);
}
