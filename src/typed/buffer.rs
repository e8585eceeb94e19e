//! The typed buffer, and the ways to make one.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::order::{BorrowKind, Ordered};
use super::span::ElementSpan;
use crate::backing::cuda::Cuda;
use crate::error::{Error, Result};
use crate::host::Access;
use crate::pool::{Buffer, Pool, Stream};

/// Elements in a [`Buffer`] of CUDA memory, which cudarc's copies, launches and libraries take in
/// place of a `CudaSlice`.
///
/// ```no_run
/// use pagepool::{Config, Pool, TypedBuffer, backing::cuda::Cuda};
///
/// let pool = Pool::new(Cuda::new(0)?, &Config::default())?;
/// let queue = pool.backing().context().new_stream()?;
/// let stream = pool.stream(&queue)?;
///
/// let input = TypedBuffer::from_slice(&pool, &[1.0_f32, 2.0, 3.0], &stream)?;
/// let mut output = TypedBuffer::zeroed(&pool, 3, &stream)?;
/// queue.memcpy_dtod(&input.slice(1..)?, &mut output.slice_mut(..2)?)?;
/// assert_eq!(output.to_vec()?, [2.0, 3.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Streams
///
/// A use on the stream that it was allocated on makes no driver call. A copy or a library call on
/// any other is ordered with the buffer's other uses by itself, and the buffer may be dropped at
/// once. That works best while you hold a [`Stream`] for the other stream, and in a graph capture
/// only then.
///
/// Such a use waits for all that the buffer's own stream has queued. So allocate an upload's target
/// on the upload stream, and shared weights on a quiet one. Reads on two other streams overlap. The
/// buffer keeps each `Stream` that has used it until its drop, so reuse your streams.
///
/// For a stream with no `Stream` the order rests on an event that cudarc records, or on a wait by
/// the host if its event tracking is off. cudarc skips that if another thread has just left an
/// error in the context, and the use is then not ordered. To queue work by address, keep the guard
/// from `device_ptr` or `device_ptr_mut` until the work is queued.
///
/// A launch builder does not tell its stream, so `arg(&buffer)` and `arg(&mut buffer)` are **only
/// for the buffer's own**, and fail the launch where the mistake can be seen. For any other stream,
/// pass [`read_on`](Self::read_on) or [`write_on`](Self::write_on). cudarc's copy to another
/// context does not tell its stream to the source either, so call `read_on` before it.
///
/// cudarc's traits return no errors. When a use cannot be ordered, its work gets a null address and
/// cudarc's next call in that context returns an error.
/// A library such as cuBLAS goes ahead all the same, and its fault loses the context. To get a
/// plain error instead, call `read_on` or `write_on` first.
///
/// # Graphs
///
/// In a capture, uses are ordered in the graph, and the graph keeps each buffer that it uses.
///
/// - Hold a `Stream` for each side stream, and join it to the capture before its first use.
/// - A stream outside the capture is refused a buffer that the capture has allocated or written.
///   While a capture runs, so is any use for which cudarc would block the host.
/// - A buffer knows nothing of the graph's launches. Before each, call `read_on` or `write_on` with
///   the launch's stream, for every buffer of the graph that another stream owns or uses.
pub struct TypedBuffer<T> {
    memory: Ordered,
    /// The address of `memory`, kept in a field because a kernel argument is passed by reference.
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: DeviceRepr> TypedBuffer<T> {
    /// Room for `len` elements, for work on `stream`.
    ///
    /// # Safety
    ///
    /// The memory holds whatever it held before. No element is read before it has been written.
    #[inline]
    #[track_caller]
    pub unsafe fn uninit(pool: &Pool<Cuda>, len: usize, stream: &Stream<Cuda>) -> Result<Self> {
        if align_of::<T>() > pool.core().config.alignment {
            return Err(Error::Alignment { element: type_name::<T>(), needs: align_of::<T>() });
        }
        // No device has room for a size that saturates.
        Ok(Self::new(pool.allocate(len.saturating_mul(size_of::<T>()), stream)?, len))
    }

    /// `len` elements that `stream` sets to zero. It does not block.
    #[track_caller]
    pub fn zeroed(pool: &Pool<Cuda>, len: usize, stream: &Stream<Cuda>) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        // SAFETY: all of it is written below, and zeros make a `T`.
        let new = unsafe { Self::uninit(pool, len, stream) }?;
        let (buffer, queue) = (new.memory.buffer(), new.memory.home_queue());
        if !buffer.is_empty() {
            // SAFETY: the buffer is new, and this is its own stream.
            buffer.driver().call(|| unsafe { queue.zero(new.address, buffer.len()) })?;
        }
        Ok(new)
    }

    /// A copy of `values`. It blocks until `stream` has made it, and cannot be part of a graph
    /// capture. For neither, give a [`HostBuffer`](crate::HostBuffer) to cudarc's `memcpy_htod`.
    #[track_caller]
    pub fn from_slice(pool: &Pool<Cuda>, values: &[T], stream: &Stream<Cuda>) -> Result<Self> {
        let from = values.as_ptr().expose_provenance() as u64;
        // SAFETY: the copy writes every element, from as many that are borrowed.
        unsafe {
            let new = Self::uninit(pool, values.len(), stream)?;
            new.span().copy(Access::Write, from, new.address)?;
            Ok(new)
        }
    }

    /// The bytes of `buffer` as elements. Its uses come after the work queued so far on the
    /// buffer's own stream and on those given to [`Buffer::use_on`]. An error comes with the
    /// buffer, untouched.
    ///
    /// # Safety
    ///
    /// No element is read before it holds a valid `T`, and no other work uses the buffer.
    pub unsafe fn from_buffer(buffer: Buffer<Cuda>) -> Result<Self, (Error, Buffer<Cuda>)> {
        let (bytes, is_aligned) =
            (buffer.len(), buffer.address().is_multiple_of(align_of::<T>() as u64));
        if !is_aligned || bytes.checked_rem(size_of::<T>()) != Some(0) {
            return Err((Error::SliceType { bytes, element: type_name::<T>() }, buffer));
        }
        Ok(Self::new(buffer, bytes / size_of::<T>()))
    }
}

impl<T> TypedBuffer<T> {
    #[inline]
    fn new(buffer: Buffer<Cuda>, len: usize) -> Self {
        Self { address: buffer.address(), memory: Ordered::new(buffer), len, element: PhantomData }
    }

    /// The plain buffer, with its own stream behind all the uses so far. An error comes with the
    /// typed buffer, untouched.
    #[expect(clippy::result_large_err, reason = "the caller keeps the contents")]
    pub fn into_buffer(self) -> Result<Buffer<Cuda>, (Error, Self)> {
        match self.memory.use_at_home(BorrowKind::WHOLE) {
            Ok(()) => Ok(self.memory.into_buffer()),
            Err(error) => Err((error, self)),
        }
    }

    /// See [`Buffer::set_label`].
    pub fn set_label(&self, label: impl fmt::Display) {
        self.memory.buffer().set_label(label);
    }

    #[inline]
    pub(super) fn span(&self) -> ElementSpan<'_, T> {
        let Self { memory, address, len, .. } = self;
        ElementSpan { memory, address: *address, len: *len, is_split: false, element: PhantomData }
    }

    #[inline]
    pub(super) fn address_field(&self) -> &u64 {
        &self.address
    }
}

/// So that `?` works on [`TypedBuffer::into_buffer`].
impl<T> From<(Error, TypedBuffer<T>)> for Error {
    fn from((error, _): (Self, TypedBuffer<T>)) -> Self {
        error
    }
}
