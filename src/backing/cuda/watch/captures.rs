//! The beginning and the end of graph captures.

use std::ptr;

use cudarc::driver::sys::{CUdevice, CUstream};

use super::{Hook, is_for_hooks, tell, ties};
use crate::backing::cuda::driver::running::{self, Running};
use crate::backing::cuda::driver::status::SUCCESS;
use crate::backing::cuda::driver::{api, capture, within_handle};
use crate::backing::{Notice, Result, log_failure};
use crate::sync::this_thread;

const PER_THREAD: usize = 2;

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuStreamBeginCapture, cuStreamBeginCapture_ptsz]
        (stream: usize) |call| begin(call.stream(stream), call.original);

        [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz]
        (stream: usize, mode: u32) |call| begin(call.stream(stream), call.original);

        [cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz]
        (stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32)
        |call| begin(call.stream(stream), call.original);

        [cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz]
        (stream: usize, mode: u32, graph: usize, callback: usize, data: usize)
        |call| begin(call.stream(stream), call.original);

        [cuStreamEndCapture, cuStreamEndCapture_ptsz]
        (stream: usize, graph: usize) |call| end(call.stream(stream), call.original);
    }
}

fn handle(stream: usize) -> CUstream {
    ptr::with_exposed_provenance_mut(stream)
}

fn origin(stream: usize) -> u64 {
    if stream == PER_THREAD { this_thread() } else { stream as u64 }
}

/// The caller of the hook promises the driver a live stream, here and in the rest of this file.
fn device_of(stream: usize) -> Result<CUdevice> {
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the stream is live, and so is its context. The outputs are valid for a write.
    unsafe {
        api::cuStreamGetCtx(handle(stream), &mut context)?;
        within_handle(context, || api::cuCtxGetDevice(&mut device))?;
    }
    Ok(device)
}

fn begin(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    // The driver refuses to capture the legacy stream, and one whose context it cannot name.
    let Some(Ok(device)) = (stream >= PER_THREAD).then(|| device_of(stream)) else {
        return by_driver();
    };
    tell(&Notice::CaptureNear);
    capture::expect(device, true);
    let status = by_driver();
    if status != SUCCESS {
        capture::expect(device, false);
        return status;
    }
    let mut id = 0;
    // SAFETY: the stream is live, and the outputs are valid for a write. Nobody can end the capture
    // before its caller knows that it has begun.
    log_failure(unsafe { api::cuStreamGetCaptureInfo(handle(stream), &mut 0, &mut id) });
    let origin = origin(stream);
    running::all().push(Running { id, origin, device });
    if stream == PER_THREAD {
        let _ = AT_THREAD_END.try_with(|_| ());
    }
    tell(&Notice::CaptureBegan { capture: id, origin });
    status
}

fn end(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    // Each device has a default stream for this thread.
    let device = (stream == PER_THREAD).then(|| device_of(stream).ok()).flatten();
    let is_it = |it: &Running| it.origin == origin(stream) && device.is_none_or(|d| d == it.device);
    end_with(is_it, Some(stream), || {
        let status = by_driver();
        // Most failures end the capture too.
        // SAFETY: the stream is live.
        (status, status == SUCCESS || unsafe { capture::is_on(handle(stream)) } != Ok(true))
    })
}

/// Makes a call that may end the chosen captures. It gives its status, and whether it did. Their
/// graphs can outlive it only if it names their `stream`.
pub(super) fn end_with(
    is_it: impl Fn(&Running) -> bool,
    stream: Option<usize>,
    call: impl FnOnce() -> (u32, bool),
) -> u32 {
    let (status, ended) = running::ending(|| {
        // Chosen first: once the call returns, another thread may begin a capture on that handle.
        let chosen: Vec<_> = running::all().iter().copied().filter(is_it).collect();
        for (capture, stream) in chosen.iter().zip(stream) {
            // SAFETY: the stream is live until the call, and no other end can come in here.
            unsafe { ties::attach(capture.id, handle(stream)) };
        }
        let (status, has_ended) = call();
        let ended = if has_ended { chosen } else { Vec::new() };
        running::all().retain(|it| ended.iter().all(|over| over.id != it.id));
        (status, ended)
    });
    for Running { id, device, .. } in ended {
        ties::release(id);
        capture::expect(device, false);
        tell(&Notice::CaptureEnded(id));
    }
    status
}

/// A thread's default stream goes with the thread, and so does its capture.
struct AtThreadEnd(u64);

thread_local!(static AT_THREAD_END: AtThreadEnd = AtThreadEnd(this_thread()));

impl Drop for AtThreadEnd {
    fn drop(&mut self) {
        if is_for_hooks() {
            end_with(|it| it.origin == self.0, None, || (SUCCESS, true));
        }
    }
}
