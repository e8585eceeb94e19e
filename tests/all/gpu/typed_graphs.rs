//! Typed buffers in captures that have a scope.

use pagepool::backing::cuda::CudaOptions;
use pagepool::backing::cuda::cudarc::driver::sys::CUresult;
use pagepool::backing::cuda::cudarc::driver::{CudaStream, DevicePtr};
use pagepool::{BackingError, Error, HostBuffer, Pool, TypedBuffer};

use super::rig::{Gpu, LONG, capture, copy};
use super::take;
use super::typed::{Bench, SIZE};
use crate::support::config;

on_gpu_and_stand_in!(
    a_capture_orders_its_streams_with_or_without_event_tracking,
    a_graph_keeps_a_buffer_that_is_dropped_after_its_capture,
    a_capture_waits_for_earlier_work_on_other_streams,
    a_capture_waits_for_the_earlier_work_of_its_side_streams,
    a_launch_follows_other_streams_once_its_buffers_are_declared,
    a_stream_outside_the_capture_reads_only_what_the_graph_does_not_write,
    what_cannot_be_captured_is_refused_and_the_capture_survives,
    a_slice_is_lent_in_a_capture,
    a_captured_upload_reads_the_host_buffer_at_each_launch
);

fn is_refused(buffer: &TypedBuffer<u8>, queue: &CudaStream) -> bool {
    let address = buffer.device_ptr(queue).0;
    let code = queue.context().check_err().map_err(|error| error.0);
    (address, code) == (0, Err(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED))
}

fn a_capture_orders_its_streams_with_or_without_event_tracking(gpu: &Gpu) {
    for tracking in [true, false] {
        if !tracking {
            // SAFETY: the context has no slices.
            unsafe { gpu.device.context().disable_event_tracking() };
        }
        let (bench, side) = (Bench::new(gpu, ""), gpu.queue());
        let (Bench { pool, queue: main, stream }, _handle) = (&bench, bench.pool.stream(&side));
        let (mut input, mut result) = (bench.zeros::<u8>(SIZE), bench.zeros::<u8>(SIZE));
        let (memory, busywork) = (pool.graph_memory(), take(pool, main, SIZE));
        let scope = memory.capture(stream).unwrap();
        let graph = capture(main, || {
            let (mut first, mut second) = (bench.zeros::<u8>(SIZE), bench.zeros::<u8>(SIZE));
            side.join(main).unwrap();
            gpu.slow_fill(main, &busywork, 0, LONG / 10);
            main.memcpy_dtod(&input, &mut first).unwrap();
            side.memcpy_dtod(&first, &mut second).unwrap();
            // This also takes the side stream back, without which the capture could not end.
            main.memcpy_dtod(&second, &mut result).unwrap();
        });
        drop(scope);
        pool.trim().unwrap();
        let graph = graph.unwrap();
        for byte in [1, 2] {
            main.memcpy_htod(&[byte; SIZE], &mut input).unwrap();
            graph.launch(main);
            assert!(result.to_vec().unwrap() == [byte; SIZE]);
        }
    }
}

fn a_graph_keeps_a_buffer_that_is_dropped_after_its_capture(gpu: &Gpu) {
    for guarded in [true, false] {
        let bench = Bench::new(gpu, "");
        let (input, mut result) = (bench.of(&[1_u8; SIZE]), bench.zeros::<u8>(SIZE));
        let (memory, main) = (bench.pool.graph_memory(), &bench.queue);
        let scope = memory.capture(&bench.stream).unwrap();
        let graph = capture(main, || match guarded {
            true => main.memcpy_dtod(&input, &mut result).unwrap(),
            false => copy(main, (input.address(), SIZE), (result.address(), SIZE)),
        });
        drop((scope, input));
        let _next = bench.of(&[2_u8; SIZE]);
        graph.unwrap().launch(main);
        assert_eq!(result.to_vec().unwrap() == [1; SIZE], guarded);
    }
}

fn a_capture_waits_for_earlier_work_on_other_streams(gpu: &Gpu) {
    for (known, guarded) in [(true, true), (false, true), (true, false)] {
        let (bench, other) = (Bench::new(gpu, ""), gpu.queue());
        let _handle = known.then(|| bench.pool.stream(&other).unwrap());
        let (mut input, mut result) = (bench.of(&[1_u8; SIZE]), bench.of(&[9_u8; SIZE]));
        let (memory, main) = (bench.pool.graph_memory(), &bench.queue);
        let busywork = take(&bench.pool, main, SIZE);
        gpu.slow_fill(&other, &busywork, 0, LONG / 2);
        other.memset_zeros(&mut input).unwrap();
        let scope = memory.capture(&bench.stream).unwrap();
        let graph = capture(main, || match guarded {
            true => main.memcpy_dtod(&input, &mut result).unwrap(),
            false => copy(main, (input.address(), SIZE), (result.address(), SIZE)),
        });
        drop(scope);
        let graph = graph.unwrap();
        graph.launch(main);
        assert_eq!(result.to_vec().unwrap() == [0; SIZE], guarded);
        other.synchronize().unwrap();
    }
}

fn a_capture_waits_for_the_earlier_work_of_its_side_streams(gpu: &Gpu) {
    for (on_side, guarded) in [(true, true), (false, true), (true, false)] {
        let (bench, side) = (Bench::new(gpu, ""), gpu.queue());
        let _handle = bench.pool.stream(&side).unwrap();
        let (mut input, mut result) = (bench.of(&[1_u8; SIZE]), bench.of(&[9_u8; SIZE]));
        let (memory, main) = (bench.pool.graph_memory(), &bench.queue);
        let busywork = take(&bench.pool, main, SIZE);
        gpu.slow_fill(&side, &busywork, 0, LONG / 2);
        side.memset_zeros(&mut input).unwrap();
        let scope = memory.capture(&bench.stream).unwrap();
        let graph = capture(main, || {
            side.join(main).unwrap();
            let queue = if on_side { &side } else { main };
            match guarded {
                true => queue.memcpy_dtod(&input, &mut result).unwrap(),
                false => copy(queue, (input.address(), SIZE), (result.address(), SIZE)),
            }
            main.join(&side).unwrap();
        });
        drop(scope);
        let graph = graph.unwrap();
        graph.launch(main);
        assert_eq!(result.to_vec().unwrap() == [0; SIZE], guarded);
        side.synchronize().unwrap();
    }
}

fn a_launch_follows_other_streams_once_its_buffers_are_declared(gpu: &Gpu) {
    for declared in [true, false] {
        let (bench, upload) = (Bench::new(gpu, ""), gpu.queue());
        let _handle = bench.pool.stream(&upload).unwrap();
        let (mut input, mut result) = (bench.of(&[1_u8; SIZE]), bench.zeros::<u8>(SIZE));
        let (memory, main) = (bench.pool.graph_memory(), &bench.queue);
        let busywork = take(&bench.pool, main, SIZE);
        let scope = memory.capture(&bench.stream).unwrap();
        let graph = capture(main, || main.memcpy_dtod(&input, &mut result).unwrap()).unwrap();
        drop(scope);
        // A first launch may wait for the device.
        graph.launch(main);
        main.synchronize().unwrap();
        gpu.slow_fill(&upload, &busywork, 0, LONG / 2);
        upload.memset_zeros(&mut input).unwrap();
        if declared {
            input.read_on(&bench.stream).unwrap();
        }
        graph.launch(main);
        assert_eq!(result.to_vec().unwrap() == [0; SIZE], declared);
        upload.synchronize().unwrap();
    }
}

fn a_stream_outside_the_capture_reads_only_what_the_graph_does_not_write(gpu: &Gpu) {
    let (bench, known, stranger) = (Bench::new(gpu, ""), gpu.queue(), gpu.queue());
    let (_handle, main) = (bench.pool.stream(&known), &bench.queue);
    let (mut weights, mut result) = (bench.of(&[1_u8; SIZE]), bench.of(&[9_u8; SIZE]));
    let mut seen = [(); 2].map(|()| bench.of(&[9_u8; SIZE]));
    let (memory, busywork) = (bench.pool.graph_memory(), take(&bench.pool, main, SIZE));
    gpu.slow_fill(main, &busywork, 0, LONG / 4);
    main.memset_zeros(&mut weights).unwrap();
    let scope = memory.capture(&bench.stream).unwrap();
    let graph = capture(main, || {
        main.memcpy_dtod(&weights, &mut result).unwrap();
        let fresh = bench.zeros(SIZE);
        for (queue, seen) in [&known, &stranger].into_iter().zip(&mut seen) {
            queue.memcpy_dtod(&weights, seen).unwrap();
            assert!(is_refused(&result, queue) && is_refused(&fresh, queue));
        }
    });
    drop(scope);
    known.synchronize().and(stranger.synchronize()).unwrap();
    assert!(graph.is_ok() && seen.iter().all(|seen| seen.to_vec().unwrap() == [0; SIZE]));
}

fn what_cannot_be_captured_is_refused_and_the_capture_survives(gpu: &Gpu) {
    let (bench, stranger) = (Bench::new(gpu, ""), gpu.queue());
    let Bench { pool, queue: main, stream } = &bench;
    let (memory, mut buffer, visited) = (pool.graph_memory(), bench.of(&[1_u8; 4]), bench.of(&[1]));
    drop(DevicePtr::<u8>::device_ptr(&visited, &stranger));
    let is_capturing = |error| matches!(error, Error::Backing(BackingError::Capturing));
    let scope = memory.capture(stream).unwrap();
    let graph = capture(main, || {
        assert!(is_capturing(buffer.to_vec().unwrap_err()));
        assert!(is_capturing(TypedBuffer::from_slice(pool, &[1_u8], stream).unwrap_err()));
        drop(visited);
        stranger.join(main).unwrap();
        assert!(is_refused(&buffer, &stranger));
        main.join(&stranger).unwrap();
        main.memset_zeros(&mut buffer).unwrap();
    });
    drop(scope);
    assert_eq!(buffer.to_vec().unwrap(), [1; 4]);
    graph.unwrap().launch(main);
    assert_eq!(buffer.to_vec().unwrap(), [0; 4]);
}

fn a_slice_is_lent_in_a_capture(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let (input, mut result) = (bench.of(&[1_u8; SIZE]), bench.zeros::<u8>(SIZE));
    let (memory, main) = (bench.pool.graph_memory(), &bench.queue);
    let scope = memory.capture(&bench.stream).unwrap();
    let work = || input.lend(|slice| main.memcpy_dtod(slice, &mut result)).unwrap().unwrap();
    let graph = capture(main, work).unwrap();
    drop((scope, input));
    bench.pool.trim().unwrap();
    graph.launch(main);
    assert!(result.to_vec().unwrap() == [1; SIZE]);
}

fn a_captured_upload_reads_the_host_buffer_at_each_launch(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let (pinned, main) = (Pool::new(gpu.open(CudaOptions::pinned()), &config("")), &bench.queue);
    let pinned = pinned.unwrap();
    let on_host = pinned.stream(main).unwrap();
    let mut host = HostBuffer::from_slice(&pinned, &[1_u8; SIZE], &on_host).unwrap();
    let (mut device, memory) =
        (bench.zeros::<u8>(SIZE), [&bench.pool, &pinned].map(Pool::graph_memory));
    let scopes = [memory[0].capture(&bench.stream).unwrap(), memory[1].capture(&on_host).unwrap()];
    let graph = capture(main, || main.memcpy_htod(&host, &mut device).unwrap()).unwrap();
    drop(scopes);
    for byte in [1, 2] {
        graph.launch(main);
        host.fill(.., 2_u8).unwrap();
        assert!(device.to_vec().unwrap() == [byte; SIZE]);
    }
}
