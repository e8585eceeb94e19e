//! Notices of graph captures. A fence on the whole context would break any capture in it, so the
//! pool must hear of one before it begins.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pagepool::backing::cuda::Cuda;
use pagepool::raw::ExpectedCapture;

use crate::device::Device;
use crate::driver::{self, Handle, Status};
use crate::exports::per_thread_variants;

/// A stream on which a capture has begun, with the thread if it is that thread's default stream.
type Origin = (Handle, Option<libc::pthread_t>);

fn origin(stream: Handle) -> Origin {
    // SAFETY: it has no preconditions.
    (stream, (stream == Handle::PER_THREAD).then(|| unsafe { libc::pthread_self() }))
}

fn running() -> MutexGuard<'static, Vec<(Origin, ExpectedCapture<Cuda>)>> {
    static RUNNING: Mutex<Vec<(Origin, ExpectedCapture<Cuda>)>> = Mutex::new(Vec::new());
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// The stream is live.
unsafe fn begin(stream: Handle, by_driver: impl FnOnce() -> Status) -> Status {
    // SAFETY: the caller promises the stream, and so its context.
    let device = unsafe {
        let context = driver::context_unless_capturing(stream).ok().flatten();
        // The fence covers green contexts too, so what counts is the device.
        context.and_then(|context| Device::around(context))
    };
    let notice = device.and_then(|device| device.raw.expect_capture().ok());
    let status = by_driver();
    if let Some(notice) = notice.filter(|_| status == Status::SUCCESS) {
        running().push((origin(stream), notice));
    }
    status
}

/// Makes a call that may end the capture that began on `stream`, and says by itself whether it did.
pub fn end_with(stream: Handle, call: impl FnOnce() -> (Status, bool)) -> Status {
    // In a forked child the lock may be held for good.
    if Device::all().all(|device| device.raw.pool().check().is_err()) {
        return call().0;
    }
    // Taken out first: once the call returns, another thread may begin a capture on that handle.
    let capture = running().extract_if(.., |(begun, _)| *begun == origin(stream)).next();
    let (status, has_ended) = call();
    running().extend(capture.into_iter().filter(|_| !has_ended));
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    // SAFETY: the program's promises are passed on.
    unsafe { begin(stream, || driver::cuStreamBeginCapture_v2(stream, mode)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCaptureToGraph(
    stream: Handle,
    graph: Handle,
    after: *const c_void,
    edges: *const c_void,
    count: usize,
    mode: u32,
) -> Status {
    // SAFETY: the program's promises are passed on.
    unsafe {
        begin(stream, || {
            driver::cuStreamBeginCaptureToGraph(stream, graph, after, edges, count, mode)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginRecaptureToGraph(
    stream: Handle,
    mode: u32,
    graph: Handle,
    callback: *const c_void,
    data: *const c_void,
) -> Status {
    // SAFETY: the program's promises are passed on.
    unsafe {
        begin(stream, || driver::cuStreamBeginRecaptureToGraph(stream, mode, graph, callback, data))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamEndCapture(stream: Handle, graph: *mut Handle) -> Status {
    // SAFETY: the program's promises are passed on.
    end_with(stream, || unsafe {
        let status = driver::cuStreamEndCapture(stream, graph);
        // A capture that has failed ends with an error, but one on the wrong thread may go on.
        let has_ended =
            status == Status::SUCCESS || driver::context_unless_capturing(stream) != Ok(None);
        (status, has_ended)
    })
}

per_thread_variants! {
    cuStreamBeginCapture_v2_ptsz = cuStreamBeginCapture_v2(; stream; mode: u32);
    cuStreamBeginCaptureToGraph_ptsz = cuStreamBeginCaptureToGraph(
        ; stream; graph: Handle, after: *const c_void, edges: *const c_void, count: usize, mode: u32
    );
    cuStreamBeginRecaptureToGraph_ptsz = cuStreamBeginRecaptureToGraph(
        ; stream; mode: u32, graph: Handle, callback: *const c_void, data: *const c_void
    );
    cuStreamEndCapture_ptsz = cuStreamEndCapture(; stream; graph: *mut Handle);
}
