//! Raw stream handles, and the default streams of green contexts.

use std::ptr::{self, without_provenance_mut as handle};
use std::thread;

use pagepool::backing::cuda::cudarc::driver::CudaContext;
use pagepool::{Backing, BackingError};

use super::driver::{MODERN, count, with};
use crate::gpu::green::{Green, green_streams_keep_their_bytes};
use crate::gpu::rig::{Gpu, fill, is_busy};
use crate::support::KIB;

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
