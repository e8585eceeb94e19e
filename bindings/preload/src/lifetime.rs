//! The end of a stream, and of a context.

use std::sync::atomic::Ordering;

use pagepool::raw::RawStream;

use crate::captures;
use crate::device::Device;
use crate::driver::{self, Handle, Status};

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    // SAFETY: a pool touches only a stream that it has been given before.
    let ours = unsafe { RawStream::new(stream.pointer()) };
    let lets_go = |device: &Device| {
        // A capture can keep the last fence from being recorded. A pool that is lost makes no calls.
        device.raw.retire(ours).or_else(|_| device.raw.allow_destruction(ours)).is_ok()
            || device.raw.pool().check().is_err()
    };
    if !Device::usable().all(lets_go) {
        // The pool may yet need the stream, and an idle stream costs little.
        return Status::SUCCESS;
    }
    captures::end_with(stream, || {
        // SAFETY: the program's promises are passed on.
        let status = unsafe { driver::cuStreamDestroy_v2(stream) };
        (status, status == Status::SUCCESS)
    })
}

/// The pool's events and streams go with the context, so from here on the driver serves the device.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDevicePrimaryCtxReset_v2(ordinal: i32) -> Status {
    let is_affected =
        |device: &&Device| device.ordinal == ordinal || device.has_peers.load(Ordering::Acquire);
    for device in Device::usable().filter(is_affected) {
        // A context is often reset because it is lost, and then nothing can be given back.
        let _ = device.raw.pool().trim();
        device.was_reset.store(true, Ordering::Release);
    }
    // SAFETY: the program's promises are passed on.
    unsafe { driver::cuDevicePrimaryCtxReset_v2(ordinal) }
}
