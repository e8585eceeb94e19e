//! A host buffer as the host's side of cudarc's copies.

use std::ptr::NonNull;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use super::refusal::{may_block_on, report};
use crate::backing::Backing;
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::error::Result;
use crate::host::{Access, HostBuffer};

/// An upload first waits for the device's writes to the buffer, and a download for its reads too.
/// The copy is then only queued if the buffer's pool has a [`Stream`](crate::Stream) for its
/// stream, and otherwise blocks until it is done.
///
/// Hold that `Stream` if you can. Without one the wait is cudarc's, which skips it if another
/// thread has just left an error in the context. The buffer then does not know that the copy is
/// queued.
///
/// `memcpy_dtoh` copies as many elements as this buffer has, so give it a source of that length.
/// The CPU's next access waits for all that the copy's stream has queued by then. To wait for the
/// copy alone, or to copy a part, queue it by address in `read_on` or `write_on`. In a capture,
/// order two uses of one buffer yourself.
///
/// After a failure nothing is copied, and cudarc's next call in that context returns an error. So
/// does the next look at a download's target.
impl<T: Pod> HostSlice<T> for HostBuffer<Cuda> {
    fn len(&self) -> usize {
        self.len().checked_div(size_of::<T>()).unwrap_or(0)
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let (slice, guard) = or_report(open(self, Access::Read, stream), stream);
        // SAFETY: it is empty, or the elements are valid and the device's writes are done. A graph
        // may be launched at any time, but cudarc only passes the slice's address to the driver.
        (unsafe { slice.as_ref() }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.set_stale(false);
        let opened = open(self, Access::Write, stream);
        self.set_stale(opened.is_err());
        let (mut slice, guard) = or_report(opened, stream);
        // SAFETY: as above, and the reads are done too. We have the buffer to ourselves.
        (unsafe { slice.as_mut() }, guard)
    }
}

type Opened<'a, T> = (NonNull<[T]>, SyncOnDrop<'a>);

fn or_report<'a, T>(opened: Result<Opened<'a, T>>, stream: &CudaStream) -> Opened<'a, T> {
    opened.unwrap_or_else(|error| {
        report(stream, &error);
        (NonNull::slice_from_raw_parts(NonNull::dangling(), 0), SyncOnDrop::Sync(None))
    })
}

fn open<'a, T>(
    host: &HostBuffer<Cuda>,
    access: Access,
    stream: &'a CudaStream,
) -> Result<Opened<'a, T>> {
    let driver = host.buffer().driver();
    // SAFETY: it does not outlive this call.
    let queue = unsafe { CudaQueue::borrowed(stream) };
    let known = host.buffer().known_stream(driver.call(|| driver.backing.identify(&queue))?.id);
    if known.is_none() {
        may_block_on(&queue)?;
    }
    let slice = host.begin_use(access, known.as_ref())?;
    Ok((slice, SyncOnDrop::Sync(known.is_none().then_some(stream))))
}
