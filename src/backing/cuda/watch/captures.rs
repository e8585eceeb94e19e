//! The beginning and the end of graph captures, and their spread to other devices.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstream};

use super::{Hook, addresses, is_for_hooks, tell, ties};
use crate::backing::cuda::driver::running::{self, Running};
use crate::backing::cuda::driver::status::SUCCESS;
use crate::backing::cuda::driver::{api, capture, context, within_handle};
use crate::backing::cuda::streams::queue::PER_THREAD;
use crate::backing::{Notice, Result, log_failure};
use crate::sync::this_thread;

/// `CU_STREAM_CAPTURE_STATUS_ACTIVE`.
const ACTIVE: i32 = 1;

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

        [cuStreamWaitEvent, cuStreamWaitEvent_ptsz] (stream: usize, event: usize, flags: u32)
        |call| if running::is_any() { join(call.stream(stream), call.original) } else { call.pass() };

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
fn place_of(stream: usize) -> Result<(CUcontext, CUdevice)> {
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the stream is live, and so is its context. The outputs are valid for a write.
    unsafe {
        api::cuStreamGetCtx(handle(stream), &mut context)?;
        within_handle(context, || api::cuCtxGetDevice(&mut device))?;
    }
    Ok((context, device))
}

fn begin(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    // The driver refuses to capture the legacy stream, and one whose context it cannot name.
    let Some(Ok((context, device))) = (stream >= PER_THREAD).then(|| place_of(stream)) else {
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
    running::add(Running { id, origin, context: context.expose_provenance(), device });
    if stream == PER_THREAD {
        let _ = AT_THREAD_END.try_with(|_| ());
    }
    tell(&Notice::CaptureBegan { capture: id, origin });
    status
}

/// A wait for a captured event puts the stream into that capture, whatever device it is of.
#[cold]
fn join(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    let Some(Ok((context, device))) = (stream >= PER_THREAD).then(|| place_of(stream)) else {
        return by_driver();
    };
    let is_known = |id| running::find(|it| (it.id, it.device) == (id, device)).is_some();
    let ids: Vec<_> = running::all().iter().map(|it| it.id).collect();
    if ids.into_iter().all(is_known) {
        return by_driver();
    }
    capture::expect(device, true);
    let (status, mut state, mut id) = (by_driver(), 0, 0);
    let has_spread = running::steadily(|| {
        // SAFETY: the stream is live, and the outputs are valid for a write.
        let asked = unsafe { api::cuStreamGetCaptureInfo(handle(stream), &mut state, &mut id) };
        let is_running = asked.is_ok() && state != 0 && running::find(|it| it.id == id).is_some();
        let entry = Running { id, origin: 0, context: context.expose_provenance(), device };
        (is_running && !is_known(id)).then(|| running::add(entry)).is_some()
    });
    if !has_spread {
        capture::expect(device, false);
    }
    status
}

/// The graph of the capture that `stream` is in, unless that has failed.
///
/// # Safety
///
/// The stream is live, and no other thread ends its capture meanwhile.
pub(super) unsafe fn graph_on(stream: CUstream) -> Result<Option<usize>> {
    let (mut state, mut graph, none) = (0, 0, ptr::null_mut());
    // SAFETY: the outputs are null or valid for a write, and the caller promises the rest.
    unsafe {
        api::cuStreamGetCaptureInfo_v2(stream, &mut state, &mut 0, &mut graph, none, none.cast())
    }?;
    Ok((state == ACTIVE).then_some(graph))
}

fn tell_addresses(Running { id: capture, context, .. }: Running, stream: usize) -> Result<()> {
    let context = ptr::with_exposed_provenance_mut(context);
    // SAFETY: the caller is about to end the capture, so it has the stream and the graph to itself.
    let found = unsafe {
        let scan = |graph| within_handle(context, || addresses::of(graph));
        graph_on(handle(stream))?.map(scan).transpose()?
    };
    found.iter().for_each(|addresses| tell(&Notice::CaptureEnding { capture, addresses }));
    Ok(())
}

fn end(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    // Each device has a default stream for this thread. A broken capture's stream names none.
    let device = if stream == PER_THREAD { context::current_device().ok() } else { None };
    let is_it = |it: &Running| {
        it.origin == origin(stream) && stream >= PER_THREAD && device.is_none_or(|d| d == it.device)
    };
    if let Some(capture) = running::find(is_it) {
        log_failure(tell_addresses(capture, stream));
    }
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
    let mut is_loose = false;
    let (status, ended) = running::ending(|| {
        // Chosen first: once the call returns, another thread may begin a capture on that handle.
        let chosen: Vec<_> = running::all().iter().copied().filter(is_it).collect();
        for (capture, stream) in chosen.iter().zip(stream) {
            // SAFETY: the stream is live until the call, and no other end can come in here.
            log_failure(
                unsafe { ties::attach(*capture, handle(stream)) }.inspect_err(|_| is_loose = true),
            );
        }
        let (status, has_ended) = call();
        (status, running::remove(if has_ended { &chosen } else { &[] }))
    });
    for Running { id, device, .. } in ended {
        ties::finish(id, is_loose && status == SUCCESS);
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
