//! The CUDA backing's calls that cover every stream.

use std::thread;
use std::time::Duration;

use pagepool::backing::AllStreams;
use pagepool::backing::cuda::cudarc::driver::CudaContext;
use pagepool::{Backing, BackingError};

use super::driver::{MODERN, count, fail_next, with};
use crate::gpu::rig::{Gpu, capture, fill, is_busy, relaxed, stall};
use crate::support::KIB;

/// Runs `test` with a little device memory, and frees it.
fn with_memory(gpu: &Gpu, test: impl FnOnce((u64, usize))) {
    let address = gpu.device.allocate(KIB).unwrap();
    test((address, KIB));
    gpu.device.wait_for_all().unwrap();
    // SAFETY: it was allocated above, and all work is done.
    unsafe { gpu.device.free(address, KIB) }.unwrap();
}

fn byte_at(gpu: &Gpu, address: u64) -> u8 {
    let mut byte = [0];
    // SAFETY: tests pass live memory.
    unsafe { gpu.device.read(address, &mut byte) }.unwrap();
    byte[0]
}

#[test]
fn a_fence_covers_earlier_work_on_every_stream_even_one_that_is_gone() {
    with(&[MODERN, "12050"], |_| {
        let gpu = Gpu::take();
        let (device, later) = (&gpu.device, gpu.queue());
        with_memory(&gpu, |(at, _)| {
            fill(&later, (at, 3), 0);
            later.synchronize().unwrap();
            fill(&gpu.queue(), (at, 1), 1);
            let on_its_default_stream = || {
                device.context().bind_to_thread().unwrap();
                fill(&device.context().per_thread_stream(), (at + 1, 1), 2);
            };
            thread::scope(|scope| scope.spawn(on_its_default_stream).join().unwrap());
            let fence = device.all_streams().unwrap().record_all().unwrap();
            fill(&later, (at + 2, 1), 3);
            assert_eq!(device.has_passed(&fence), Ok(false));
            device.host_wait(&fence).unwrap();
            assert_eq!(device.has_passed(&fence), Ok(true));
            assert_eq!([0, 1, 2].map(|offset| byte_at(&gpu, at + offset)), [1, 2, 0]);
        });
    });
}

#[test]
fn a_driver_before_12_5_can_only_wait() {
    with(&["12040"], |_| {
        let gpu = Gpu::take();
        let (all, queue) = (gpu.device.all_streams().unwrap(), gpu.queue());
        assert!(!all.can_record_all());
        assert!(matches!(all.record_all(), Err(BackingError::Unavailable(_))));
        with_memory(&gpu, |memory| {
            fill(&queue, memory, 1);
            all.wait_for_all().unwrap();
            assert!(!is_busy(&queue));
        });
    });
}

#[test]
fn each_kind_of_wait_covers_a_peers_streams() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (device, home, waiter) = (&gpu.device, gpu.queue(), gpu.queue());
        let peer = CudaContext::new(1).unwrap().new_stream().unwrap();
        device.allow_peer(peer.context()).unwrap();
        let fence = || device.record_all().unwrap();
        let waits: [&dyn Fn(); 4] = [
            &|| device.wait_for_all().unwrap(),
            &|| device.host_wait(&fence()).unwrap(),
            &|| {
                // A wait with a limit is not for a peer's work, unless that is done.
                let fence = fence();
                let wait = || device.host_wait_within(&fence, Duration::MAX);
                assert_eq!(wait(), Err(BackingError::Capturing));
                peer.synchronize().unwrap();
                assert!(wait().unwrap().is_some());
            },
            &|| {
                device.stream_wait(&(&waiter).into(), &fence()).unwrap();
                waiter.synchronize().unwrap();
            },
        ];
        with_memory(&gpu, |(at, _)| {
            for (byte, wait) in (1..).zip(waits) {
                for (queue, at) in [(&home, at), (&peer, at + 1)] {
                    queue.context().bind_to_thread().unwrap();
                    fill(queue, (at, 1), byte);
                }
                wait();
                assert_eq!([at, at + 1].map(|at| byte_at(&gpu, at)), [byte; 2]);
            }
        });

        device.expect_capture(&(&peer).into(), true);
        assert_eq!(device.record_all().err(), Some(BackingError::Capturing));
    });
}

#[test]
fn at_any_sign_of_a_capture_the_fence_is_refused_and_the_wait_goes_by_a_free() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (device, queue, other) = (&gpu.device, gpu.queue(), gpu.queue());
        with_memory(&gpu, |memory| {
            let check = || {
                fill(&other, memory, 1);
                assert_eq!(device.record_all().err(), Some(BackingError::Capturing));
                device.wait_for_all().unwrap();
                assert!(!relaxed(|| is_busy(&other)));
            };
            let before = count("cuCtxSynchronize");
            device.expect_capture(&(&queue).into(), true);
            check();
            device.expect_capture(&(&queue).into(), false);
            [&queue, &gpu.blocking_queue()].iter().for_each(|on| _ = capture(on, check).unwrap());
            assert_eq!([count("cuCtxRecordEvent"), count("cuCtxSynchronize")], [0, before]);
        });

        fail_next("cuCtxRecordEvent 900");
        assert_eq!(device.record_all().err(), Some(BackingError::Capturing));
        device.record_all().unwrap();
    });
}

#[test]
fn polling_gives_up_on_work_that_makes_no_progress() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (device, resume) = (&gpu.device, stall(&gpu.queue()));
        let fence = device.record_all().unwrap();
        assert!((0..2000).all(|_| device.has_passed(&fence) == Ok(false)));
        assert_eq!(device.host_wait_within(&fence, Duration::from_millis(5)), Ok(None));
        resume();
        device.host_wait(&fence).unwrap();
    });
}
