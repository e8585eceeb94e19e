//! Reporting errors from cudarc's traits, whose methods cannot return any. Each cudarc context
//! keeps one error *on record* instead, which cudarc's next call in that context returns.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaStream, DriverError};

use crate::backing::BackingError;
use crate::backing::cuda::CudaQueue;
use crate::backing::cuda::calls::describe_earlier;
use crate::error::{Error, Result};

/// Leaves `error` for cudarc's next call in the stream's context to return. Only a code fits there,
/// so the text goes to the log.
#[cold]
pub(super) fn report(stream: &CudaStream, error: &Error) {
    tracing::warn!("the use of a buffer is refused: {error}");
    let code = match error {
        Error::Backing(BackingError::Capturing) => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        Error::Backing(BackingError::Lost(_)) => CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED,
        Error::Backing(BackingError::OutOfMemory) => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Error::RetiredStream => CUresult::CUDA_ERROR_INVALID_HANDLE,
        _ => CUresult::CUDA_ERROR_INVALID_VALUE,
    };
    let context = stream.context();
    // An earlier error is the likelier cause, so it stays.
    context.record_err(context.check_err().and(Err::<(), _>(DriverError(code))));
}

/// Fails while cudarc has an error on record, since its guards then skip their work.
pub(super) fn check_record(stream: &CudaStream) -> Result<()> {
    let earlier = stream.context().check_err();
    stream.context().record_err(earlier);
    earlier.map_err(explain)
}

/// Fails with the error that cudarc has on record and clears it, as cudarc's own calls do.
pub(super) fn take_record(stream: &CudaStream) -> Result<()> {
    stream.context().check_err().map_err(explain)
}

fn explain(earlier: DriverError) -> Error {
    BackingError::Failed(describe_earlier(earlier)).into()
}

/// Fails unless cudarc can safely wait for `queue` on the host. cudarc does not switch to relaxed
/// capture mode for that wait, so it would break any capture in the context.
pub(super) fn may_block_on(queue: &CudaQueue) -> Result<()> {
    if queue.expects_capture() || queue.is_capturing()? {
        return Err(BackingError::Capturing.into());
    }
    check_record(queue.stream())
}
