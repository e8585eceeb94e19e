//! Raw stream handles, and the default streams of green contexts.

use std::ptr::{self, without_provenance_mut as handle};
use std::thread;

use pagepool::backing::cuda::cudarc::driver::CudaContext;
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Backing, BackingError};

use super::driver::{MODERN, count, with};
use crate::gpu::green::{Green, green_streams_keep_their_bytes};
use crate::gpu::rig::{Gpu, fill, is_busy};
use crate::support::{KIB, heap};

#[test]
fn keys_tell_streams_apart_with_one_driver_call_at_most() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (device, queue) = (&gpu.device, gpu.queue());
        let key = |address| device.raw_stream_key(handle(address));
        let (created, before) = (queue.cu_stream().addr(), count("any call"));
        assert_eq!(key(created), created as u64);
        let per_thread = key(2);
        assert_eq!(count("any call"), before);
        let legacy = key(0);
        assert_eq!(count("any call"), before + 1);
        assert!(key(1) == legacy && key(2) == per_thread && legacy != per_thread);

        let elsewhere = thread::scope(|scope| scope.spawn(|| [0, 2].map(key)).join().unwrap());
        assert!(elsewhere[0] == legacy && elsewhere[1] != per_thread);
        let _other_device = CudaContext::new(1).unwrap();
        assert_eq!(key(0), legacy);
    });
}

#[test]
fn streams_that_share_a_handle_in_turn_share_no_memory_in_use_and_leave_no_state() {
    with(&["13000 reuses-stream-handles"], |_| {
        let gpu = Gpu::take();
        let config = "undeclared_use=true".parse().unwrap();
        let pool = RawPool::new(gpu.device.clone(), &config).unwrap();
        let weights = pool.allocate(KIB, RawStream::LEGACY).unwrap();
        let serve_request = || {
            let queue = gpu.queue();
            // SAFETY: the pool sees its end, and the value goes with it.
            let stream = unsafe { RawStream::new(queue.cu_stream().cast()) };
            let address = pool.allocate(KIB, stream).unwrap();
            assert_eq!(pool.stream(stream).unwrap(), pool.stream(stream).unwrap());
            pool.use_on(weights, stream).unwrap();
            fill(&queue, (address, KIB), 7);
            pool.free(address).unwrap();
            (queue.cu_stream(), address)
        };
        let (first, second) = (serve_request(), serve_request());
        assert!(first.0 == second.0 && first.1 != second.1);

        let [before, after] = [200, 1000].map(|requests| {
            for _ in 0..requests {
                serve_request();
                gpu.device.context().synchronize().unwrap();
            }
            pool.pool().trim().unwrap();
            heap::so_far().bytes
        });
        assert!(after - before < 20_000, "{before} to {after}");
    });
}

#[test]
fn a_green_context_does_not_inherit_the_stream_of_one_that_had_its_handle() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let key = || gpu.device.raw_stream_key(ptr::null_mut());
        // SAFETY: it is a default stream.
        let queue = || unsafe { gpu.device.raw_queue(ptr::null_mut()) };
        let (old_key, old_queue) = Green::new(&gpu).enter(|| (key(), queue()));
        Green::new(&gpu).enter(|| {
            assert_ne!(key(), old_key);
            assert!(gpu.device.identify(&old_queue).is_err());
            assert_eq!(gpu.device.identify(&queue()).unwrap().id, key());
        });
    });
}

#[test]
fn the_work_of_a_green_context_that_is_gone_is_still_fenced() {
    with(&[MODERN, "12040"], |setup| {
        let gpu = Gpu::take();
        let (device, pool, other) = (&gpu.device, gpu.pool(""), gpu.queue());
        let buffer = pool.allocate(KIB, &pool.stream(&other).unwrap()).unwrap();
        let queue = Green::new(&gpu).enter(|| {
            // SAFETY: it is a default stream.
            let queue = unsafe { device.raw_queue(ptr::null_mut()) };
            fill(queue.stream(), &buffer, 7);
            queue
        });
        assert!(!is_busy(&device.context().default_stream()));
        assert_eq!(device.is_capturing(&queue), Ok(false));

        let fence = device.record(&queue).unwrap();
        // Without context fences, the record itself has waited.
        assert_eq!(device.has_passed(&fence), Ok(setup != MODERN));
        assert_eq!(device.stream_wait(&queue, &fence), Err(BackingError::Capturing));
        device.host_wait(&fence).unwrap();
        let mut bytes = [0; KIB];
        // SAFETY: the buffer is live.
        unsafe { device.read(buffer.address(), &mut bytes) }.unwrap();
        assert_eq!(bytes, [7; KIB]);
    });
}

#[test]
fn green_streams_are_ordered_even_if_the_driver_refuses_them_our_events() {
    with(&[MODERN, "12040", "13000 green-refuses-events", "12040 green-refuses-events"], |setup| {
        green_streams_keep_their_bytes(&Gpu::take());
        assert_eq!(count("cuGreenCtxRecordEvent") > 0, setup.contains("refuses"));
    });
}
