//! The program's waits for the device. An unchanged program marks no steps, so in a recording one
//! ends where the program reads a result back, or waits for a stream or the context.

use std::ffi::c_void;
use std::sync::atomic::Ordering;

use crate::device::Device;
use crate::driver::{self, Handle, Status};
use crate::exports::{per_thread_variants, wrap_calls};
use crate::report;

impl Device {
    #[inline]
    pub fn begin_step(&self) {
        if self.raw.pool().config().record.is_some() {
            self.is_in_step.store(true, Ordering::Relaxed);
        }
    }
}

fn ends_step(call: impl FnOnce() -> Status) -> Status {
    let status = call();
    // Each flag is read first, so that threads seldom share a write.
    for Device { raw, is_in_step, has_waited, was_reset, .. } in Device::all() {
        if !has_waited.load(Ordering::Relaxed) {
            has_waited.store(true, Ordering::Relaxed);
        }
        if is_in_step.load(Ordering::Relaxed)
            && is_in_step.swap(false, Ordering::Relaxed)
            // A mark records events, and those of a context that was reset are gone.
            && !was_reset.load(Ordering::Acquire)
            && let Err(error) = raw.pool().end_step()
        {
            report::warn_of(&error);
        }
    }
    status
}

wrap_calls! { ends_step;
    fn cuCtxSynchronize();
    fn cuStreamSynchronize(stream: Handle);
    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle);
}

per_thread_variants! {
    cuStreamSynchronize_ptsz = cuStreamSynchronize(; stream);
    cuMemcpyDtoHAsync_v2_ptsz = cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize; stream);
}
