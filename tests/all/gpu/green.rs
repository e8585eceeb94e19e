//! The streams of green contexts, by their raw handles. It needs a driver for CUDA 12.5.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::time::Duration;

use pagepool::backing::cuda::cudarc::driver::{CudaStream, result, sys};
use pagepool::backing::cuda::{Cuda, CudaQueue};
use pagepool::{Backing, Buffer, Pool};

use super::rig::{Gpu, LONG, capture, copy, fill, holds, is_busy};
use super::take;
use crate::support::{MIB, SOURCES};

type Handle = *mut c_void;

const SIZE: usize = 2 * MIB;

/// Makes a driver call that cudarc offers only when built for some CUDA versions.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Call = unsafe extern "C" fn($($type),*) -> u32;
        let status = sys::culib().get::<Call>(stringify!($name)).unwrap()($($argument),*);
        assert_eq!(status, 0, stringify!($name));
    }};
}

/// A green context with a part of the device, so that the rest can race with it.
pub struct Green {
    green: Handle,
    context: Handle,
}

impl Green {
    pub fn new(gpu: &Gpu) -> Self {
        /// Room for a `CUdevResource`.
        type Resource = [u64; 64];
        let (mut whole, mut part, mut parts): (Resource, Resource, _) = ([0; 64], [0; 64], 1);
        let (mut description, mut green, mut context) = (null_mut(), null_mut(), null_mut());
        let device = gpu.device.context().cu_device();
        let (multiprocessors, least, with_default_stream) = (1, 16, 1);
        // SAFETY: those are the calls' signatures, and the outputs are valid for writes.
        unsafe {
            call!(cuDeviceGetDevResource(
                device => i32, &mut whole => *mut Resource, multiprocessors => u32
            ));
            call!(cuDevSmResourceSplitByCount(
                &mut part => *mut Resource, &mut parts => *mut u32, &whole => *const Resource,
                null_mut() => *mut Resource, 0 => u32, least => u32
            ));
            call!(cuDevResourceGenerateDesc(
                &mut description => *mut Handle, &mut part => *mut Resource, 1 => u32
            ));
            call!(cuGreenCtxCreate(
                &mut green => *mut Handle, description => Handle, device => i32,
                with_default_stream => u32
            ));
            call!(cuCtxFromGreenCtx(&mut context => *mut Handle, green => Handle));
        }
        Self { green, context }
    }

    /// Runs `work` with the green context current, and checks that `work` leaves it so.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the context is live.
        unsafe { call!(cuCtxPushCurrent_v2(self.context => Handle)) };
        let (outcome, mut popped) = (work(), null_mut());
        // SAFETY: the output is valid for a write.
        unsafe { call!(cuCtxPopCurrent_v2(&mut popped => *mut Handle)) };
        assert_eq!(popped, self.context);
        outcome
    }

    fn new_stream(&self) -> Handle {
        let (mut stream, non_blocking) = (null_mut(), 1);
        // SAFETY: that is the call's signature, and the output is valid for a write.
        unsafe {
            call!(cuGreenCtxStreamCreate(
                &mut stream => *mut Handle, self.green => Handle, non_blocking => u32, 0 => i32
            ));
        }
        stream
    }
}

impl Drop for Green {
    fn drop(&mut self) {
        // After a failure it may still be current or have streams, so it is leaked.
        if !std::thread::panicking() {
            // SAFETY: it is ours, and not current.
            unsafe { call!(cuGreenCtxDestroy(self.green => Handle)) };
        }
    }
}

/// The queue of a default stream, or of a stream that the test destroys only after its pools.
fn raw(gpu: &Gpu, handle: Handle) -> CudaQueue {
    // SAFETY: callers pass only such streams, of the device's context or of a green one in it.
    unsafe { gpu.device.raw_queue(handle) }
}

/// Only the green context's default stream is new, and only while that context is current.
fn streams_are_told_apart(gpu: &Gpu, green: &Green) {
    let device = &gpu.device;
    let keys = || [0, 1].map(|handle| device.raw_stream_key(without_provenance_mut(handle)));
    let (outside, inside) = (keys(), green.enter(keys));
    let another = Green::new(gpu).enter(keys);
    println!("keys: primary {outside:x?}, green {inside:x?}, another green {another:x?}");
    assert!(inside[0] == inside[1] && inside != outside && inside != another);

    let queue = green.enter(|| raw(gpu, null_mut()));
    assert!(green.enter(|| device.identify(&queue)).unwrap().fence_at_drop);
    assert!(device.identify(&queue).unwrap_err().to_string().contains("green context"));

    let (primary_blocking, green_blocking) =
        (gpu.blocking_queue(), green.enter(|| gpu.blocking_queue()));
    for (name, stream) in [("primary", primary_blocking), ("green", green_blocking)] {
        let graph = capture(&stream, || assert_eq!(green.enter(keys), inside));
        println!(
            "a key during the capture of a blocking {name} stream: {:?}",
            graph.as_ref().err()
        );
        drop(graph.expect("asking for a key broke a capture"));
        // SAFETY: it is not used again.
        unsafe { result::stream::destroy(stream.cu_stream()) }.unwrap();
    }
}

/// Runs `read` on a pool with room for one buffer. `read` drops a buffer after passing it to a
/// function that makes a stream read it late. Another stream then overwrites the pool's memory. It
/// says whether the reader saw the old bytes.
fn race(
    gpu: &Gpu,
    source: &str,
    read: impl FnOnce(&Pool<Cuda>, &dyn Fn(&CudaStream, &Buffer<Cuda>)),
) -> bool {
    let (pool, others, writer) =
        (gpu.pool(&format!("{source}, limit={SIZE}")), gpu.pool(""), gpu.queue());
    let [busywork, seen] = [(); 2].map(|()| take(&others, &writer, SIZE));
    read(&pool, &|reader, buffer| {
        fill(reader, buffer, 1);
        // The first launch in a context may wait for the device, so it is a short one.
        gpu.slow_fill(reader, &busywork, 0, Duration::ZERO);
        // SAFETY: the stream is live. cudarc's own call would switch to the primary context.
        unsafe { result::stream::synchronize(reader.cu_stream()) }.unwrap();
        gpu.slow_fill(reader, &busywork, 0, LONG / 2);
        copy(reader, buffer, &seen);
        assert!(is_busy(reader));
    });
    let next = take(&pool, &writer, SIZE);
    fill(&writer, &next, 2);
    writer.synchronize().unwrap();
    holds(&seen, 1)
}

pub fn green_streams_keep_their_bytes(gpu: &Gpu) {
    let green = Green::new(gpu);
    let created = green.new_stream();
    let (main, mut wrong) = (gpu.queue(), Vec::new());
    for source in SOURCES {
        let mut report = |case: &str, kept: bool, should_keep: bool| {
            println!(
                "{source}, {case}: the reader saw the {} bytes",
                if kept { "old" } else { "new" }
            );
            wrong.extend((kept != should_keep).then(|| format!("{source}, {case}")));
        };
        for (name, handle) in [("default", null_mut()), ("created", created)] {
            for drops_inside in [true, false] {
                let kept = race(gpu, source, |pool, read_late| {
                    let buffer = green.enter(|| {
                        let queue = raw(gpu, handle);
                        let stream = pool.stream(queue.clone()).unwrap();
                        let buffer = pool.allocate(SIZE, &stream).unwrap();
                        read_late(queue.stream(), &buffer);
                        (!drops_inside).then_some(buffer)
                    });
                    drop(buffer);
                });
                report(&format!("own {name} stream, dropped inside: {drops_inside}"), kept, true);
            }
            // Without `use_on` it is the control, which must see the race.
            for declares in [true, false] {
                let kept = race(gpu, source, |pool, read_late| {
                    let buffer = take(pool, &main, SIZE);
                    green.enter(|| {
                        let queue = raw(gpu, handle);
                        read_late(queue.stream(), &buffer);
                        if declares {
                            buffer.use_on(&pool.stream(queue).unwrap()).unwrap();
                        }
                        drop(buffer);
                    });
                });
                report(&format!("{name} side stream, use_on: {declares}"), kept, declares);
            }
        }
    }
    // SAFETY: the pools that knew it are gone.
    unsafe { result::stream::destroy(created.cast()) }.unwrap();
    assert!(wrong.is_empty(), "{wrong:#?}");
    streams_are_told_apart(gpu, &green);
}

#[test]
#[ignore = "needs a GPU"]
fn green_contexts_streams_are_streams_of_their_own() {
    green_streams_keep_their_bytes(&Gpu::take());
}
