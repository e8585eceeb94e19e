//! References into a host buffer. They are `unsafe` because cudarc's safe calls take any slice for
//! pageable memory, whose copy is over when the call returns. A copy of this memory is only queued.

use bytemuck::Pod;

use super::{Access, HostBuffer};
use crate::backing::HostMemory;
use crate::error::Result;

impl<B: HostMemory> HostBuffer<B> {
    /// The contents in place, once the device's writes are done. It blocks until then.
    ///
    /// # Safety
    ///
    /// - No graph that writes to the buffer is launched, on any thread, from this call until the
    ///   borrow ends.
    /// - Device work that is given the slice, or a part of it, is done before the borrow ends, and
    ///   is not captured. The buffer does not know of such work, and will not wait for it.
    ///
    /// So safe code cannot queue an upload that reads after the borrow:
    ///
    /// ```compile_fail,E0133
    /// # use pagepool::{HostBuffer, TypedBuffer, backing::cuda::{Cuda, cudarc::driver::*}};
    /// # fn copy(queue: &std::sync::Arc<CudaStream>, host: &mut HostBuffer<Cuda>,
    /// #     device: &mut TypedBuffer<f32>) -> Result<(), Box<dyn std::error::Error>> {
    /// queue.memcpy_htod(host.slice::<f32>()?, device)?;
    /// # Ok(()) }
    /// ```
    ///
    /// Nor can it launch a graph under a slice:
    ///
    /// ```compile_fail,E0133
    /// # use pagepool::{HostBuffer, backing::cuda::{Cuda, cudarc::driver::CudaGraph}};
    /// # fn launch(graph: &CudaGraph, host: &HostBuffer<Cuda>)
    /// #     -> Result<(), Box<dyn std::error::Error>> {
    /// let values = host.slice::<f32>()?;
    /// graph.launch()?;
    /// println!("{values:?}");
    /// # Ok(()) }
    /// ```
    ///
    /// Give cudarc the buffer itself, and keep slices for the CPU:
    ///
    /// ```no_run
    /// # use pagepool::{HostBuffer, TypedBuffer, backing::cuda::{Cuda, cudarc::driver::*}};
    /// # fn copy(queue: &std::sync::Arc<CudaStream>, host: &mut HostBuffer<Cuda>,
    /// #     device: &mut TypedBuffer<f32>) -> Result<(), Box<dyn std::error::Error>> {
    /// queue.memcpy_htod(host, device)?;
    /// // SAFETY: no graph uses the buffer, and only the CPU sees the slice.
    /// let sum: f32 = unsafe { host.slice::<f32>() }?.iter().sum();
    /// # Ok(()) }
    /// ```
    pub unsafe fn slice<T: Pod>(&self) -> Result<&[T]> {
        let slice = self.pointer_to::<T>()?;
        self.memory.wait(Access::Read)?;
        // SAFETY: the elements are ours, aligned and initialised, and any bits make a `T`. The
        // device's writes are done. New ones take `&mut self`, or a launch that is ruled out.
        Ok(unsafe { slice.as_ref() })
    }

    /// The contents to change in place, once all the device's work on them is done. It blocks until
    /// then.
    ///
    /// # Safety
    ///
    /// As for [`slice`](Self::slice), and no graph that reads the buffer is launched either.
    ///
    /// So safe code cannot queue a download that writes after the borrow:
    ///
    /// ```compile_fail,E0133
    /// # use pagepool::{HostBuffer, TypedBuffer, backing::cuda::{Cuda, cudarc::driver::*}};
    /// # fn copy(queue: &std::sync::Arc<CudaStream>, host: &mut HostBuffer<Cuda>,
    /// #     device: &mut TypedBuffer<f32>) -> Result<(), Box<dyn std::error::Error>> {
    /// queue.memcpy_dtoh(device, host.slice_mut::<f32>()?)?;
    /// # Ok(()) }
    /// ```
    ///
    /// Give cudarc the buffer itself:
    ///
    /// ```no_run
    /// # use pagepool::{HostBuffer, TypedBuffer, backing::cuda::{Cuda, cudarc::driver::*}};
    /// # fn copy(queue: &std::sync::Arc<CudaStream>, host: &mut HostBuffer<Cuda>,
    /// #     device: &mut TypedBuffer<f32>) -> Result<(), Box<dyn std::error::Error>> {
    /// queue.memcpy_dtoh(device, host)?;
    /// // SAFETY: no graph uses the buffer, and only the CPU sees the slice.
    /// unsafe { host.slice_mut::<f32>() }?.reverse();
    /// # Ok(()) }
    /// ```
    pub unsafe fn slice_mut<T: Pod>(&mut self) -> Result<&mut [T]> {
        let mut slice = self.pointer_to::<T>()?;
        self.memory.wait(Access::Write)?;
        // SAFETY: as in `slice`, and reads are over too. A `T` has no padding to leave behind.
        Ok(unsafe { slice.as_mut() })
    }
}
