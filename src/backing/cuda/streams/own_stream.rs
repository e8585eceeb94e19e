//! A stream for a backing's own calls, made when it is first needed.

use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUstream, CUstream_flags};

use crate::backing::Result;
use crate::backing::cuda::driver::{CudarcRef, api, resets, within};
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct OwnStream {
    context: CudarcRef<CudaContext>,
    flags: CUstream_flags,
    /// The address of its handle, and the [count](resets::count) at which it was made.
    stream: Mutex<Option<(usize, u64)>>,
}

impl OwnStream {
    /// A stream that is ordered with no other, so that waiting for it is quick.
    pub fn apart(context: CudarcRef<CudaContext>) -> Self {
        Self { context, flags: CUstream_flags::CU_STREAM_NON_BLOCKING, stream: Mutex::default() }
    }

    /// A stream whose work comes after all that the legacy stream has queued.
    pub fn behind_legacy(context: CudarcRef<CudaContext>) -> Self {
        Self { context, flags: CUstream_flags::CU_STREAM_DEFAULT, stream: Mutex::default() }
    }

    /// The stream's handle. The first call makes the stream, so its context must be current.
    pub fn handle(&self) -> Result<CUstream> {
        let mut made = self.stream.lock();
        if let Some(stream) = self.unless_reset(*made) {
            return Ok(stream);
        }
        let mut stream = ptr::null_mut();
        // SAFETY: `stream` is valid for a write.
        unsafe { api::cuStreamCreate(&mut stream, self.flags as u32) }?;
        *made = Some((stream.expose_provenance(), resets::count(&self.context)));
        Ok(stream)
    }

    fn unless_reset(&self, made: Option<(usize, u64)>) -> Option<CUstream> {
        let (stream, resets) = made?;
        (resets == resets::count(&self.context)).then(|| ptr::with_exposed_provenance_mut(stream))
    }

    /// Has `queue_work` queue work on the stream, and waits for it.
    pub fn run(&self, queue_work: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        within(&self.context, || {
            let stream = self.handle()?;
            queue_work(stream)?;
            // SAFETY: the stream is live.
            unsafe { api::cuStreamSynchronize(stream) }
        })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        let made = *self.stream.get_mut();
        if let Some(stream) = self.unless_reset(made) {
            // If this fails the context is lost, and the stream with it.
            // SAFETY: the stream is ours, and is not used again.
            let _ = within(&self.context, || unsafe { api::cuStreamDestroy_v2(stream) });
        }
    }
}
