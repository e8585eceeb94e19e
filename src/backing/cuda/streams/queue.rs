//! CUDA streams, including the legacy and the per-thread default stream, whose handles name a
//! different stream in each context or thread.

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};

use super::green::Green;
use super::peers::Standing;
use crate::backing::cuda::driver::{CudarcRef, Permit, api, capture, running, sight, within};
use crate::backing::{BackingError, Result, StreamInfo};
use crate::sync::this_thread;

const LEGACY: usize = 0x1;
/// The handle of a thread's default stream. Every greater one is a created stream's.
pub(crate) const PER_THREAD: usize = 0x2;

/// A CUDA stream for [`Pool::stream`](crate::Pool::stream), made from cudarc's with `into()`.
///
/// The per-thread default stream stands for that of the thread that converts it, so each thread
/// needs a handle of its own; an allocation through another thread's is an error.
#[derive(Clone, Debug)]
pub struct CudaQueue {
    stream: CudarcRef<CudaStream>,
    owner: Owner,
    /// Whether it was given as a bare handle, which does not keep the stream alive.
    is_raw: bool,
    /// What its context must be to a backing that accepts it.
    pub(crate) standing: Standing,
}

/// Whose stream the handle names.
#[derive(Clone, Copy, Debug)]
enum Owner {
    /// The handle names the same stream wherever it is used in its context.
    Context,
    /// It is the default stream of the thread with this number.
    Thread(u64),
    /// It is the default stream of this green context.
    Green(Green),
}

impl Owner {
    /// The owner that a raw handle has for the calling thread now.
    #[inline]
    fn of_raw(context: &CudaContext, handle: CUstream) -> Self {
        match handle.addr() {
            0 | LEGACY => Green::current_in(context).map_or(Self::Context, Self::Green),
            PER_THREAD => Self::Thread(this_thread()),
            _ => Self::Context,
        }
    }

    /// The identity of the stream. Its handle serves as the id: the driver cannot reuse that while
    /// we hold the stream, and asking the driver for an id would break a running capture. Default
    /// streams have the same handles in every context, so their ids include the `context` number.
    #[inline]
    fn info(self, handle: CUstream, context: usize) -> StreamInfo {
        let vanishing = |id| StreamInfo { fence_at_drop: true, ..StreamInfo::new(id) };
        match (self, handle.addr()) {
            (Self::Thread(thread), _) => vanishing(thread + ((context as u64) << 48)),
            (Self::Green(green), _) => vanishing(green.stream_id()),
            // An odd id cannot collide with a real handle, which is an aligned pointer.
            (Self::Context, 0 | LEGACY) => StreamInfo::new((LEGACY + 2 * context) as u64),
            (Self::Context, handle) => StreamInfo::new(handle as u64),
        }
    }
}

impl From<Arc<CudaStream>> for CudaQueue {
    fn from(stream: Arc<CudaStream>) -> Self {
        // cudarc makes its own context current for each call, so its default stream is never green.
        let is_per_thread = stream.cu_stream().addr() == PER_THREAD;
        let owner = if is_per_thread { Owner::Thread(this_thread()) } else { Owner::Context };
        Self { stream: CudarcRef::stream(stream), owner, is_raw: false, standing: Standing::Peer }
    }
}

impl From<&Arc<CudaStream>> for CudaQueue {
    fn from(stream: &Arc<CudaStream>) -> Self {
        Arc::clone(stream).into()
    }
}

impl CudaQueue {
    /// The stream that it was made from.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// # Safety
    ///
    /// As for [`Cuda::raw_queue`](crate::backing::cuda::Cuda::raw_queue), in `context`.
    pub(crate) unsafe fn raw(context: &Arc<CudaContext>, handle: CUstream) -> Self {
        // SAFETY: the caller's promise is passed on.
        let stream = CudarcRef::stream(unsafe { context.wrap_borrowed_stream(handle) });
        Self {
            stream,
            owner: Owner::of_raw(context, handle),
            is_raw: true,
            standing: Standing::Peer,
        }
    }

    /// The id that [`raw`](Self::raw) would give the stream in a backing's own context.
    #[inline]
    pub(crate) fn raw_id(context: &CudaContext, handle: CUstream) -> u64 {
        Owner::of_raw(context, handle).info(handle, 0).id
    }

    /// The stream's identity, where its context has the number `context`.
    pub(crate) fn info(&self, context: usize) -> StreamInfo {
        let may_end_unseen = self.is_raw && self.is_created() && !sight::sees();
        StreamInfo { may_end_unseen, ..self.owner.info(self.stream.cu_stream(), context) }
    }

    /// Whether it is no default stream.
    pub(crate) fn is_created(&self) -> bool {
        self.stream.cu_stream().addr() > PER_THREAD
    }

    /// A handle for fences and waits that is valid on the calling thread.
    ///
    /// No handle names another thread's default stream. The legacy stream is ordered with all of
    /// those, both ways, so it can stand in.
    pub(crate) fn handle(&self) -> CUstream {
        if self.is_another_threads() {
            std::ptr::without_provenance_mut(LEGACY)
        } else {
            self.stream.cu_stream()
        }
    }

    /// Whether [`handle`](Self::handle) is the legacy stream, in its own right or standing in.
    pub(crate) fn goes_by_legacy(&self) -> bool {
        matches!(self.handle().addr(), 0 | LEGACY)
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // A context's default stream cannot be captured, and neither can a green context's.
        if self.goes_by_legacy() && !self.is_another_threads() {
            return Ok(false);
        }
        // SAFETY: `self` keeps the stream alive.
        within(self.stream.context(), || unsafe { capture::is_on(self.handle()) })
    }

    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        let device = self.stream.context().cu_device();
        if let Owner::Thread(thread) = self.owner
            && let Some(seen) = running::find(|it| (it.origin, it.device) == (thread, device))
        {
            return Ok(Some(seen.id));
        }
        if !self.is_capturing()? {
            return Ok(None);
        }
        // Only an end that is seen can be kept from coming during the question.
        if !sight::sees() {
            return Ok(Some(capture::round(device)));
        }
        let (mut status, mut id) = (0, 0);
        // SAFETY: `self` keeps the stream alive, and the outputs are valid for a write.
        let ask = || unsafe { api::cuStreamGetCaptureInfo(self.handle(), &mut status, &mut id) };
        within(self.stream.context(), || running::steadily(ask))?;
        Ok((status != 0).then_some(id))
    }

    /// Runs `action` in relaxed capture mode, with the context current that gives
    /// [`handle`](Self::handle) its meaning.
    pub(crate) fn within<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.is_green() {
            return within(self.stream.context(), action);
        }
        let _permit = Permit::new()?;
        self.check_reach()?;
        capture::relaxed(action)
    }

    /// Calls `queue_work` with the handle and in its context, unless that would touch a capture. It
    /// is for the stream's own user, who does not begin a capture at the same moment.
    pub(crate) fn outside_capture<T>(
        &self,
        queue_work: impl FnOnce(CUstream) -> Result<T>,
    ) -> Result<T> {
        // The pool has another way for each call that a capture rules out, such as a wait on the
        // host. It needs the same ways for a stream that no handle names just now.
        if self.is_in_absent_green() {
            return Permit::new().and(Err(BackingError::Capturing));
        }
        let (context, stream) = (self.stream.context(), self.handle());
        // SAFETY: `self` keeps the stream alive.
        let checked = || unsafe { capture::refuse(stream) }.and_then(|()| queue_work(stream));
        self.within(|| {
            if self.goes_by_legacy() {
                capture::unless_expected(context, checked)
            } else {
                checked()
            }
        })
    }

    /// Fails unless the calling thread can queue work on the stream now.
    pub(crate) fn check_reach(&self) -> Result<()> {
        let problem = if self.is_another_threads() {
            "this is another thread's default stream; each thread must register its own"
        } else if self.is_in_absent_green() {
            "this is the default stream of a green context that is not current"
        } else {
            return Ok(());
        };
        Err(BackingError::Failed(problem.into()))
    }

    pub(crate) fn is_another_threads(&self) -> bool {
        matches!(self.owner, Owner::Thread(thread) if thread != this_thread())
    }

    /// Whether it is the default stream of a green context.
    pub(crate) fn is_green(&self) -> bool {
        matches!(self.owner, Owner::Green(_))
    }

    /// Whether it is the default stream of a green context that is not current, and may be gone.
    pub(crate) fn is_in_absent_green(&self) -> bool {
        matches!(self.owner, Owner::Green(green) if !green.is_current())
    }
}
