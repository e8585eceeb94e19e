//! The driver calls that typed buffers make, beyond those of a backing.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtrMut, DriverError};

use super::driver::{CudarcRef, Status, api, capture, failure, running, within};
use super::streams::queue::CudaQueue;
use crate::backing::{BackingError, Result};

impl CudaQueue {
    /// Wraps a stream that is only borrowed, and so cannot be kept alive by the queue.
    ///
    /// # Safety
    ///
    /// It is dropped before the borrow of `stream` ends.
    pub(crate) unsafe fn borrowed(stream: &CudaStream) -> Self {
        // SAFETY: the stream is of that context, and outlives the wrapper.
        unsafe { stream.context().wrap_borrowed_stream(stream.cu_stream()) }.into()
    }

    /// Whether the calling thread's work on `stream` goes to this queue. It asks no driver.
    #[inline]
    pub(crate) fn is(&self, stream: &CudaStream) -> bool {
        **self.stream() == *stream && self.is_as_cudarc_sees_it()
    }

    /// Like [`is`](Self::is), for the address of a handle whose context is not known.
    pub(crate) fn may_be(&self, handle: usize) -> bool {
        // The legacy stream has the handles 0 and 1.
        self.stream().cu_stream().addr().max(1) == handle.max(1) && self.is_as_cudarc_sees_it()
    }

    /// Whether cudarc, given the handle on this thread, would use this very stream.
    #[inline]
    fn is_as_cudarc_sees_it(&self) -> bool {
        !self.is_another_threads() && !self.is_green()
    }

    /// Whether a capture is running or expected on this stream's device.
    pub(crate) fn expects_capture(&self) -> bool {
        capture::unless_expected(self.stream().context(), || Ok(())).is_err()
    }

    /// Queues the zeroing of `bytes`, above zero. It may be captured.
    ///
    /// # Safety
    ///
    /// The range is allocated, and is this stream's to write.
    pub(crate) unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: `self` keeps the stream alive, and the caller vouches for the range.
        self.within(|| unsafe {
            // Work on the legacy stream would break the capture of a blocking stream.
            if self.goes_by_legacy() {
                capture::refuse(self.handle())?;
            }
            running::steadily(|| api::cuMemsetD8Async(address, 0, bytes, self.handle()))
        })
    }

    /// Copies `bytes`, above zero, behind the stream's work, and waits. It refuses in a capture.
    ///
    /// # Safety
    ///
    /// Both ranges are allocated and apart, and are this stream's to read and to write.
    pub(crate) unsafe fn copy_now(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the ranges.
        self.outside_capture(|stream| unsafe {
            api::cuMemcpyAsync(to, from, bytes, stream)?;
            api::cuStreamSynchronize(stream)
        })
    }

    /// Puts this stream's next work behind that of `other`, in the capture that both are in.
    pub(crate) fn follow_in_capture(&self, other: &Self) -> Result<()> {
        let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: both streams are live, and so is the event until its last use.
        within(other.stream().context(), || unsafe {
            api::cuEventCreate(&mut event, flags)?;
            let wait = || api::cuStreamWaitEvent(self.handle(), event, 0);
            let record = || api::cuEventRecord(event, other.handle()).check();
            let outcome = running::steadily(|| record().and_then(|()| self.within(wait)));
            let _ = api::cuEventDestroy_v2(event);
            outcome
        })
    }
}

/// The text for an error that cudarc had on record.
pub(crate) fn describe_earlier(error: DriverError) -> String {
    Status::of_cudarc("an earlier call of cudarc", error).describe()
}

/// An event for cudarc to record, behind work on a stream that the pool does not hold.
#[derive(Debug)]
pub(crate) struct Marker(CudarcRef<CudaEvent>);

impl Marker {
    pub fn new(stream: &CudaStream) -> Result<Self> {
        let context = stream.context();
        let create = || context.new_event(None).map_err(|error| failure("making an event", error));
        Ok(Self(CudarcRef::event(Arc::new(within(context, create)?))))
    }

    /// The event, whose address stays the same when the marker moves.
    pub fn event(&self) -> &CudaEvent {
        &self.0
    }

    /// Holds `queue` back until the event has passed, or the host if that could break a capture.
    pub fn hold_back(&self, queue: &CudaQueue) -> Result<()> {
        let context = queue.stream().context();
        // SAFETY: `self` owns the event, and `queue` keeps the stream alive.
        let wait = || unsafe {
            capture::refuse(queue.handle())?;
            api::cuStreamWaitEvent(queue.handle(), self.0.cu_event(), 0)
        };
        if queue.is_in_absent_green() {
            return self.wait();
        }
        match queue.within(|| capture::unless_expected(context, wait)) {
            Err(BackingError::Capturing) => self.wait(),
            outcome => outcome,
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: `self` owns the event.
        within(self.0.context(), || unsafe { api::cuEventSynchronize(self.0.cu_event()) })
    }
}

/// A `CudaSlice` over memory that cudarc must never free.
pub(crate) struct Alias<T>(ManuallyDrop<CudaSlice<T>>);

impl<T> Alias<T> {
    /// # Safety
    ///
    /// There are `len` valid elements at `address` for as long as it lives.
    pub unsafe fn new(queue: &CudaQueue, address: u64, len: usize) -> Result<Self> {
        if queue.is_green() {
            let problem = "cudarc cannot name the default stream of a green context";
            return Err(BackingError::Unavailable(problem.into()));
        }
        let (stream, context) = (queue.stream(), queue.stream().context());
        let earlier = || context.check_err().map_err(|error| failure("a call of cudarc", error));
        within(context, || {
            // cudarc panics if it has an error on record, or cannot make the slice's events.
            earlier()?;
            // SAFETY: the caller vouches for the memory, and the slice is never dropped.
            let make = || ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
            let failed = |_| BackingError::Failed("cudarc could not make a slice's events".into());
            let mut alias = Self(catch_unwind(AssertUnwindSafe(make)).map_err(failed)?);
            // Counts as a write, so that cudarc puts other streams behind what `stream` has queued.
            drop(alias.0.device_ptr_mut(stream));
            earlier().map(|()| alias)
        })
    }

    pub fn slice(&mut self) -> &mut CudaSlice<T> {
        &mut self.0
    }
}

impl<T> Drop for Alias<T> {
    /// Gives the slice up without freeing it. cudarc's `leak` also makes the slice's stream wait
    /// for the slice's uses on other streams.
    fn drop(&mut self) {
        let context = CudarcRef::context(Arc::clone(self.0.context()));
        // If this fails the driver is gone, and there is nothing left to order or to release.
        let _ = within(&context, || {
            // An error on record would make cudarc skip a wait.
            let earlier = context.check_err();
            // SAFETY: the slice is not used again.
            unsafe { ManuallyDrop::take(&mut self.0) }.leak();
            context.record_err(earlier);
            Ok(())
        });
    }
}
