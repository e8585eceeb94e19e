//! The program's waits for the device. An unchanged program marks no steps, so in a recording one
//! ends where the program reads a result back, or waits for a stream or the context.

use std::sync::atomic::Ordering;

use pagepool::backing::cuda::watch::Hook;
use pagepool::driver_hooks;

use crate::device::Device;
use crate::report;

impl Device {
    #[inline]
    pub fn begin_step(&self) {
        if self.raw.pool().config().record.is_some() {
            self.is_in_step.store(true, Ordering::Relaxed);
        }
    }
}

pub fn hooks() -> impl Iterator<Item = Hook> {
    driver_hooks! {
        [cuCtxSynchronize] () |call| end_step(call.pass());

        [cuCtxSynchronize_v2, cuStreamSynchronize, cuStreamSynchronize_ptsz]
        (handle: usize) |call| end_step(call.pass());

        [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds]
        (to: usize, from: u64, bytes: usize) |call| end_step(call.pass());

        [cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz]
        (to: usize, from: u64, bytes: usize, stream: usize) |call| end_step(call.pass());
    }
}

fn end_step(status: u32) -> u32 {
    // Each flag is read first, so that threads seldom share a write.
    for Device { raw, is_in_step, has_waited, .. } in Device::all() {
        if !has_waited.load(Ordering::Relaxed) {
            has_waited.store(true, Ordering::Relaxed);
        }
        if is_in_step.load(Ordering::Relaxed)
            && is_in_step.swap(false, Ordering::Relaxed)
            && let Err(error) = raw.pool().end_step()
        {
            report::warn_of(&error);
        }
    }
    status
}
