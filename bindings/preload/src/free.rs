//! Frees, and the other calls that take an address which may be ours.

use pagepool::backing::cuda::watch::Hook;
use pagepool::{BackingError, Error, driver_hooks};

use crate::device::Device;
use crate::driver::{self, Handle, Status, output, within};
use crate::report;

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

pub fn hooks() -> impl Iterator<Item = Hook> {
    driver_hooks! {
        [cuMemFreeAsync, cuMemFreeAsync_ptsz] (address: u64, stream: usize) |call| {
            // SAFETY: the program promises a live stream.
            let ours = unsafe { free_on(address, Handle(call.stream(stream))) };
            ours.map_or_else(call.original, |status| status.0)
        };

        // For stream-ordered memory the driver does not wait either: the program has done that.
        [cuMemFree_v2] (address: u64) |call| {
            let free = |device: &Device| status_of(device.raw.free(address)).0;
            Device::freeing(address).map_or_else(call.original, free)
        };

        // The driver would give the chunk, and not the allocation.
        [cuMemGetAddressRange_v2] (start: *mut u64, bytes: *mut usize, at: u64) |call| {
            // SAFETY: the program promises that each output is null or valid for a write.
            if unsafe { describe(at, start, bytes) } { Status::SUCCESS.0 } else { call.pass() }
        };
    }
}

/// `None` if the address is not ours. The driver must never see one that is, which it could take
/// for a whole page's.
///
/// # Safety
///
/// The stream is live.
unsafe fn free_on(address: u64, stream: Handle) -> Option<Status> {
    Device::all().next().filter(|_| address != 0)?;
    // SAFETY: the caller promises the stream.
    let context = unsafe { driver::context_unless_capturing(stream) };
    if let Some(device) = context.ok().flatten().and_then(Device::find) {
        // SAFETY: the stream is live, and of that device's context.
        match device.raw.free_on(address, unsafe { stream.for_pool() }) {
            Err(Error::UnknownAddress { .. } | Error::Backing(BackingError::Lost(_))) => {}
            outcome => return Some(status_of(outcome)),
        }
    }
    let device = Device::freeing(address)?;
    Some(match context {
        _ if device.raw.pool().check().is_err() => Status::SUCCESS,
        Err(status) => status,
        // As the driver answers: a capture can free only what a graph has allocated.
        Ok(None) => Status::INVALID_VALUE,
        Ok(Some(context)) => {
            // SAFETY: the stream is live, and that is its context.
            unsafe { device.free_behind(address, stream, context) }.unwrap_or_else(|status| status)
        }
    })
}

/// Whether `at` lies in a buffer of ours, whose range it then writes.
///
/// # Safety
///
/// Each output is null or valid for a write.
unsafe fn describe(at: u64, start: *mut u64, bytes: *mut usize) -> bool {
    let mut working = Device::all().filter(|device| device.raw.pool().check().is_ok());
    let Some(buffer) = working.find_map(|device| device.raw.buffer_at(at)) else { return false };
    // SAFETY: the caller promises the outputs.
    unsafe {
        if !start.is_null() {
            start.write(buffer.start);
        }
        if !bytes.is_null() {
            bytes.write(buffer.count());
        }
    }
    true
}

impl Device {
    /// Frees a buffer behind the work of a stream that its pool cannot be given, as it is of
    /// another device or context. A stream of ours waits for that one, and stands in for it.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `context`.
    #[cold]
    unsafe fn free_behind(
        &self,
        address: u64,
        stream: Handle,
        context: Handle,
    ) -> Result<Status, Status> {
        // SAFETY: both contexts and streams are live, and the event is ours. A wait outlasts the
        // destruction of its event, and the pool lets go of the relay before that is destroyed.
        unsafe {
            let create = || output(|relay| driver::cuStreamCreate(relay, NON_BLOCKING));
            let relay = within(self.context, create)?;
            let relayed = within(context, || {
                let event = output(|event| driver::cuEventCreate(event, DISABLE_TIMING))?;
                let wait = || driver::cuStreamWaitEvent(relay, event, 0).check();
                let recorded = driver::cuEventRecord(event, stream).check();
                let relayed = recorded.and_then(|()| within(self.context, wait));
                let _ = driver::cuEventDestroy_v2(event);
                relayed
            });
            let freed = relayed.map(|()| status_of(self.raw.free_on(address, relay.for_pool())));
            if self.raw.retire(relay.for_pool()).is_ok() {
                let _ = within(self.context, || driver::cuStreamDestroy_v2(relay).check());
            }
            freed
        }
    }
}

fn status_of(outcome: Result<(), Error>) -> Status {
    match outcome {
        // A lost pool has nothing left to free.
        Ok(()) | Err(Error::Backing(BackingError::Lost(_))) => Status::SUCCESS,
        Err(Error::UnknownAddress { .. }) => Status::INVALID_VALUE,
        Err(error) => {
            report::warn_of(&error);
            Status::UNKNOWN
        }
    }
}
