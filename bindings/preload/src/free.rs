//! Frees, and the other calls that take an address which may be ours.

use std::sync::atomic::Ordering;

use pagepool::raw::RawStream;
use pagepool::{BackingError, Error};

use crate::device::Device;
use crate::driver::{self, Handle, Status, output, within};
use crate::exports::per_thread_variants;
use crate::report;

const DISABLE_TIMING: u32 = 2;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    // SAFETY: the program promises a live stream.
    let context = unsafe { driver::context_unless_capturing(stream) };
    if address != 0
        && let Some(device) = context.ok().flatten().and_then(Device::find)
    {
        // SAFETY: the stream is live, and of that device's context.
        match device.raw.free_on(address, unsafe { device.stream(stream) }) {
            Err(Error::UnknownAddress { .. }) => {}
            outcome => return status_of(outcome),
        }
    }
    // The driver must never see an address of ours, which it could take for a whole page's.
    match (Device::owning(address), context) {
        // SAFETY: the program's promises are passed on.
        (None, _) => unsafe { driver::cuMemFreeAsync(address, stream) },
        (Some(_), Err(status)) => status,
        // As the driver answers: a capture can free only what a graph has allocated.
        (Some(_), Ok(None)) => Status::INVALID_VALUE,
        // SAFETY: the stream is live, and that is its context.
        (Some(device), Ok(Some(context))) => unsafe {
            device.free_behind(address, stream, context)
        },
    }
}

per_thread_variants! {
    cuMemFreeAsync_ptsz = cuMemFreeAsync(address: u64; stream);
}

/// For stream-ordered memory the driver does not wait either: the program has done that.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFree_v2(address: u64) -> Status {
    match Device::owning(address) {
        Some(device) => device.free(address),
        // SAFETY: the program's promises are passed on.
        None => unsafe { driver::cuMemFree_v2(address) },
    }
}

/// The driver would give the chunk, and not the allocation.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemGetAddressRange_v2(
    start: *mut u64,
    bytes: *mut usize,
    at: u64,
) -> Status {
    // SAFETY: the program's promises are passed on. Each output is null or valid for a write.
    unsafe {
        let Some(buffer) = Device::all().find_map(|device| device.raw.buffer_at(at)) else {
            return driver::cuMemGetAddressRange_v2(start, bytes, at);
        };
        if !start.is_null() {
            start.write(buffer.start);
        }
        if !bytes.is_null() {
            bytes.write(buffer.count());
        }
    }
    Status::SUCCESS
}

impl Device {
    /// Frees a buffer that no work uses.
    fn free(&self, address: u64) -> Status {
        if self.was_reset.load(Ordering::Acquire) {
            // Its drop could touch events that are gone.
            return status_of(self.raw.take(address).map(std::mem::forget));
        }
        status_of(self.raw.free(address))
    }

    /// Frees a buffer behind the work of a stream that its pool cannot be given, as it is of
    /// another device or context.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `context`.
    #[cold]
    unsafe fn free_behind(&self, address: u64, stream: Handle, context: Handle) -> Status {
        if self.was_reset.load(Ordering::Acquire) {
            return self.free(address);
        }
        // SAFETY: both contexts and streams are live, and the event is ours. A wait outlasts the
        // destruction of its event.
        let relayed = unsafe {
            within(context, || {
                let event = output(|event| driver::cuEventCreate(event, DISABLE_TIMING))?;
                let wait = || driver::cuStreamWaitEvent(self.relay, event, 0).check();
                let recorded = driver::cuEventRecord(event, stream).check();
                let relayed = recorded.and_then(|()| within(self.context, wait));
                let _ = driver::cuEventDestroy_v2(event);
                relayed
            })
        };
        // SAFETY: the relay is a stream of the pool's context, and is never destroyed.
        let relay = unsafe { RawStream::new(self.relay.pointer()) };
        relayed.map_or_else(|status| status, |()| status_of(self.raw.free_on(address, relay)))
    }
}

fn status_of(outcome: Result<(), Error>) -> Status {
    match outcome {
        // As in an exit handler. A lost pool has nothing left to free.
        Ok(()) | Err(Error::Backing(BackingError::Lost(_))) => Status::SUCCESS,
        Err(Error::UnknownAddress { .. }) => Status::INVALID_VALUE,
        Err(error) => {
            report::warn_of(&error);
            Status::UNKNOWN
        }
    }
}
