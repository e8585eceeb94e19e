//! The GPU's side of a replay: streams, and a kernel that fills buffers and checks them.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{CUfunction, CUmodule};

use super::driver::{api, failure, within};
use super::{Cuda, CudaQueue};
use crate::backing::{Backing, HostMemory, Result};

const PTX: &str = concat!(include_str!("verify.ptx"), "\0");
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 2048;

impl Cuda {
    pub(crate) fn new_queue(&self) -> Result<CudaQueue> {
        let create = || self.context().new_stream().map_err(|e| failure("cuStreamCreate", e));
        within(self.context(), create).map(CudaQueue::from)
    }
}

/// The work that a replay queues on a buffer, with the seed of its pattern.
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    /// Writes a pattern of bytes.
    Fill(u64),
    /// Reads the buffer, and counts the words that differ from the pattern.
    Check(u64),
}

pub(crate) struct Verifier {
    device: Cuda,
    module: CUmodule,
    function: CUfunction,
    /// The device address of the count of wrong words.
    errors: u64,
}

impl Verifier {
    pub fn new(device: &Cuda) -> Result<Self> {
        // The counter is in device memory, whatever the buffers are in.
        let device = &Cuda::on_context(device.context().clone())?;
        let (module, function) = (ptr::null_mut(), ptr::null_mut());
        let mut this =
            Self { device: device.clone(), module, function, errors: device.allocate(8)? };
        // SAFETY: the text and the name end in a null, the outputs are valid for writes, and the
        // counter was allocated just now.
        within(device.context(), || unsafe {
            api::cuModuleLoadData(&mut this.module, PTX.as_ptr().cast())?;
            api::cuModuleGetFunction(&mut this.function, this.module, c"pattern".as_ptr())?;
            api::cuMemsetD8_v2(this.errors, 0, 8)
        })?;
        // The first launch takes device memory. Launching now keeps that out of the pool's peak.
        // SAFETY: it covers no bytes.
        unsafe { this.launch(Kernel::Check(0), &device.context().default_stream().into(), 0, 0) }?;
        device.wait_for_devices()?;
        Ok(this)
    }

    /// Queues `kernel` on these bytes.
    ///
    /// # Safety
    ///
    /// The bytes are 8-aligned device memory, and the caller's until the work is done.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        queue: &CudaQueue,
        at: u64,
        len: usize,
    ) -> Result<()> {
        // One function on the GPU does both jobs: it fills when it is given no counter.
        let mut arguments = match kernel {
            Kernel::Fill(seed) => [at, len as u64, seed, 0],
            Kernel::Check(seed) => [at, len as u64, seed, self.errors],
        };
        let blocks = len.div_ceil(8 * THREADS).clamp(1, MAX_BLOCKS) as u32;
        let mut pointers = arguments.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (parameters, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
        let (kernel, threads, stream) = (self.function, THREADS as u32, queue.handle());
        // SAFETY: the kernel takes four 64-bit arguments, which the driver copies before it
        // returns, and touches only the range that the caller vouches for and the counter.
        within(self.device.context(), || unsafe {
            api::cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, extra)
        })
    }

    /// Waits for the device, and returns how many wrong words the checks have found.
    pub fn wrong_words(&self) -> Result<u64> {
        self.device.wait_for_devices()?;
        let mut count = 0_u64;
        let target = ptr::from_mut(&mut count).cast();
        // SAFETY: both places hold eight bytes.
        within(self.device.context(), || unsafe { api::cuMemcpyDtoH_v2(target, self.errors, 8) })?;
        Ok(count)
    }
}

impl Drop for Verifier {
    fn drop(&mut self) {
        // These fail only if the module never loaded or the context is lost; nothing leaks then.
        let _ = self.device.wait_for_devices();
        // SAFETY: the counter and the module are ours, and no work is left that could use them.
        unsafe {
            let _ = self.device.free(self.errors, 8);
            let _ = within(self.device.context(), || api::cuModuleUnload(self.module));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_check_counts_each_wrong_word_and_tail_byte() {
        let device = Cuda::new(0).unwrap();
        let (verifier, queue) = (Verifier::new(&device).unwrap(), device.new_queue().unwrap());
        let bytes = (9 << 20) + 5;
        let address = device.allocate(bytes).unwrap();
        // SAFETY: every range lies in the allocation, which is freed after the last wait.
        unsafe {
            verifier.launch(Kernel::Fill(7), &queue, address, bytes).unwrap();
            verifier.launch(Kernel::Check(7), &queue, address, bytes).unwrap();
            assert_eq!(verifier.wrong_words(), Ok(0));
            verifier.launch(Kernel::Fill(8), &queue, address + (9 << 20) - 16, 19).unwrap();
            verifier.launch(Kernel::Check(7), &queue, address, bytes).unwrap();
            assert_eq!(verifier.wrong_words(), Ok(2 + 3));
            device.free(address, bytes).unwrap();
        }
    }
}
