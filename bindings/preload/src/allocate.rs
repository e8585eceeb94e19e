//! Which allocations the pools serve.

use pagepool::backing::cuda::watch::Hook;
use pagepool::{Error, driver_hooks};

use crate::device::Device;
use crate::driver::{self, Handle, Status, output};
use crate::report::{self, Reason};

pub fn hooks() -> impl Iterator<Item = Hook> {
    driver_hooks! {
        [cuMemAllocAsync, cuMemAllocAsync_ptsz] (address: *mut u64, bytes: usize, stream: usize)
        |call| {
            let request = (address, bytes, None, Handle(call.stream(stream)));
            // SAFETY: the program's promises are passed on.
            unsafe { allocate(request, || Status(call.pass())).0 }
        };

        [cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz]
        (address: *mut u64, bytes: usize, pool: Handle, stream: usize)
        |call| {
            let request = (address, bytes, Some(pool), Handle(call.stream(stream)));
            // SAFETY: the program's promises are passed on.
            unsafe { allocate(request, || Status(call.pass())).0 }
        };
    }
}

/// Serves a request for memory of `pool`, or with `None` of the device's current pool. Otherwise it
/// leaves the request to `by_driver`.
///
/// # Safety
///
/// `address` is null or valid for a write, and the stream is live.
#[inline]
unsafe fn allocate(
    (address, bytes, pool, stream): (*mut u64, usize, Option<Handle>, Handle),
    by_driver: impl Fn() -> Status,
) -> Status {
    if address.is_null() || bytes == 0 {
        return by_driver();
    }
    // SAFETY: the caller's promises are passed on.
    match unsafe { serve(bytes, pool, stream) } {
        Ok(Some(served)) => {
            // SAFETY: the caller promises a place to write to.
            unsafe { address.write(served) };
            Status::SUCCESS
        }
        // Passing this on would get around the `limit` setting.
        Ok(None) => Status::OUT_OF_MEMORY,
        Err(reason) => {
            report::count_passed(reason);
            by_driver()
        }
    }
}

/// The address, or `None` if memory has run out.
///
/// # Safety
///
/// The stream is live.
#[inline]
unsafe fn serve(bytes: usize, pool: Option<Handle>, stream: Handle) -> Result<Option<u64>, Reason> {
    // SAFETY: the caller promises the stream, and so its context. The output is valid for a write.
    let (device, stream) = unsafe {
        // In a capture the driver makes a node, whose memory belongs to the graph.
        let device = Device::of(driver::context_unless_capturing(stream)?.ok_or(Reason::Capture)?)?;
        let current = || output(|pool| driver::cuDeviceGetMemPool(pool, device.ordinal));
        // A pool that the program made may be exportable, or have a size or a place of its own.
        if pool.map_or_else(current, Ok)? != device.default_pool {
            return Err(Reason::OwnPool);
        }
        (device, stream.for_pool())
    };
    device.begin_step();
    match device.raw.allocate(bytes, stream) {
        Ok(address) => Ok(Some(address)),
        Err(Error::OutOfMemory(why)) => {
            report::count_refused(&why);
            Ok(None)
        }
        // The driver has the right code for a lost device, and may succeed after other failures.
        Err(error) => {
            report::warn_of(&error);
            Err(Reason::Failure)
        }
    }
}
