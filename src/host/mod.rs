//! Buffers that the CPU can read and write.

mod contents;
mod copies;
mod in_flight;
mod range;
mod slices;
mod uses;

use std::fmt;
use std::ptr::NonNull;

use bytemuck::Pod;

pub(crate) use self::in_flight::Access;
use self::in_flight::InFlight;
pub(crate) use self::range::checked_range;
use self::uses::IfBusy;
use crate::backing::{Advice, BackingError, HostMemory, Location};
use crate::error::{Error, Result};
use crate::pool::{Buffer, Pool, Stream};
use crate::sync::Ordering;

/// Initialised pinned or managed memory, which the CPU and the device take turns to use.
///
/// Queue the device's work in [`read_on`](Self::read_on) or [`write_on`](Self::write_on), or give
/// the buffer to cudarc's copies. The CPU's next access then waits for just that work. Like any
/// buffer it may be dropped once its work is queued.
///
/// Safe code copies elements in and out. To work on them in place, there are the `unsafe`
/// [`slice`](Self::slice) and [`slice_mut`](Self::slice_mut).
///
/// ```
/// use pagepool::{Config, HostBuffer, MemoryKind, Pool, backing::sim::{SimDevice, SimOptions}};
///
/// let mut options = SimOptions::default();
/// options.memory = MemoryKind::Pinned;
/// let pool = Pool::new(SimDevice::with_options(&options), &Config::default())?;
/// let queue = pool.backing().new_stream();
/// let stream = pool.stream(queue.clone())?;
///
/// let mut batch = HostBuffer::from_slice(&pool, &[1.0_f32, 2.0], &stream)?;
/// batch.read_on(&stream, |address| queue.read(address, 8))??;
/// assert!(!batch.is_writable()?);
/// batch.copy_from_slice(0, &[3.0_f32])?; // Waits for the read.
/// assert_eq!(batch.to_vec::<f32>(..)?, [3.0, 2.0]);
/// # Ok::<(), pagepool::Error>(())
/// ```
pub struct HostBuffer<B: HostMemory> {
    memory: InFlight<B>,
    /// Points to the buffer's bytes, all initialised; dangling if there are none.
    pointer: NonNull<u8>,
}

// SAFETY: the pointer stands for memory that the buffer owns, and `HostMemory` promises that any
// thread may use it.
unsafe impl<B: HostMemory> Send for HostBuffer<B> {}
// SAFETY: a shared reference only reads that memory.
unsafe impl<B: HostMemory> Sync for HostBuffer<B> {}

impl<B: HostMemory> HostBuffer<B> {
    /// `bytes` of zeros, in memory that no queued work uses.
    ///
    /// Like any allocation of host-visible memory, it waits for the oldest dropped buffer once more
    /// is in flight than the waste budget, if [`cross_stream`](crate::Config::cross_stream) is
    /// `Throttle`.
    #[track_caller]
    pub fn zeroed(pool: &Pool<B>, bytes: usize, stream: &Stream<B>) -> Result<Self> {
        let new = Self::uninitialised(pool, bytes, stream)?;
        // SAFETY: the memory is ours, and a host-visible pool hands out none that is in flight.
        unsafe { new.pointer.write_bytes(0, bytes) };
        Ok(new)
    }

    /// Like [`zeroed`](Self::zeroed), but a copy of `values`.
    #[track_caller]
    pub fn from_slice<T: Pod>(pool: &Pool<B>, values: &[T], stream: &Stream<B>) -> Result<Self> {
        let new = Self::uninitialised(pool, size_of_val(values), stream)?;
        // SAFETY: as in `zeroed`. Being new it does not overlap `values`, which has no padding.
        unsafe { new.pointer.copy_from_nonoverlapping(NonNull::from(values).cast(), new.len()) };
        Ok(new)
    }

    /// The caller must initialise the buffer before anyone else has it.
    #[track_caller]
    fn uninitialised(pool: &Pool<B>, bytes: usize, stream: &Stream<B>) -> Result<Self> {
        if !pool.core().driver.properties.host_visible {
            return Err(Error::NotHostVisible);
        }
        let buffer = pool.allocate(bytes, stream)?;
        Ok(Self { pointer: host_pointer(&buffer)?, memory: InFlight::new(buffer) })
    }

    /// Opens a buffer that the device fills to the CPU, as after a download or a
    /// [migration](Buffer::migrate). A read waits for the work queued so far on the buffer's own
    /// stream and on those given to [`Buffer::use_on`]. An error comes with the buffer, untouched.
    ///
    /// # Safety
    ///
    /// The pool cannot see what was written, and a read of uninitialised memory is undefined. So
    /// every byte has been written, or will have been by that work. No other work uses the buffer,
    /// nor does a graph unless [`used_in_graph`](Self::used_in_graph) is called next.
    pub unsafe fn from_buffer(buffer: Buffer<B>) -> Result<Self, (Error, Buffer<B>)> {
        match host_pointer(&buffer) {
            Ok(pointer) => Ok(Self { pointer, memory: InFlight::in_use(buffer) }),
            Err(error) => Err((error, buffer)),
        }
    }

    /// The plain buffer, for the device alone or to be migrated. Work that was queued on it, and a
    /// graph's use of it, stay accounted for.
    pub fn into_buffer(self) -> Buffer<B> {
        self.memory.buffer
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.memory.buffer.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The stream that it was allocated on.
    pub fn stream(&self) -> Stream<B> {
        self.memory.buffer.stream()
    }

    /// Calls `queue_work` with the device address, to queue work on `stream` that only reads the
    /// buffer. The CPU may go on reading; its next write waits for that work.
    ///
    /// The work is what `stream` has queued when `queue_work` returns, so queue it all in there. As
    /// with [`Buffer::use_on`], one stream's use is not ordered after another's.
    pub fn read_on<R>(&self, stream: &Stream<B>, queue_work: impl FnOnce(u64) -> R) -> Result<R> {
        self.check_fresh()?;
        self.memory.use_on(Access::Read, stream, queue_work)
    }

    /// Like [`read_on`](Self::read_on), for work that may write. The CPU's next access waits.
    pub fn write_on<R>(
        &mut self,
        stream: &Stream<B>,
        queue_work: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        self.memory.use_on(Access::Write, stream, queue_work).inspect(|_| self.set_stale(false))
    }

    /// Declares that a graph, launched in the context of `stream`, uses the buffer. `read_on` and
    /// `write_on` do so by themselves on a stream that is capturing, but cannot see a capture that
    /// both begins and ends within their `queue_work`.
    ///
    /// No fence tells when a graph runs. So from now on each access by the CPU first waits for the
    /// whole device, even with the implicit wait off, and fails during a capture. The drop waits
    /// too, unless every such use was in a [`Capture`](crate::Capture).
    ///
    /// If another thread launches the graph during a copy in or out, either side may get a mix of
    /// old and new bytes.
    pub fn used_in_graph(&mut self, stream: &Stream<B>) -> Result<()> {
        self.memory.buffer.use_on(stream)?;
        self.memory.note_graph(stream.timeline());
        Ok(())
    }

    /// See [`Buffer::set_label`].
    pub fn set_label(&self, label: impl fmt::Display) {
        self.memory.buffer.set_label(label);
    }

    /// Whether the device's writes are done, so that a read would not block. It never waits, and
    /// answers with the implicit wait off too. A buffer that a graph uses always counts as busy.
    pub fn is_readable(&self) -> Result<bool> {
        self.memory.finish(Access::Read, IfBusy::Return)
    }

    /// Like [`is_readable`](Self::is_readable), for a write: the device's reads are done too.
    // Borrowed mutably, since `read_on` must not add a use while the reads are looked at.
    pub fn is_writable(&mut self) -> Result<bool> {
        self.memory.finish(Access::Write, IfBusy::Return)
    }

    /// The CPU's pointer to the first byte, with no wait. For write-combined memory it may differ
    /// from the device address.
    pub fn host_pointer(&self) -> NonNull<u8> {
        self.pointer
    }

    /// Turns the wait before the CPU's reads and writes off or on. While it is off, uses record no
    /// fence. The memory is still not reused until its work is done.
    ///
    /// # Safety
    ///
    /// With the wait off, the CPU can race with the device. The caller then makes sure that the
    /// work for which it would have waited is done.
    pub unsafe fn set_implicit_wait(&mut self, on: bool) {
        self.memory.implicit_wait = on;
    }

    /// See [`Buffer::prefetch`]. The CPU need not wait for a prefetch, and does not.
    pub fn prefetch(&self, to: Location, stream: &Stream<B>) -> Result<()> {
        self.memory.buffer.prefetch(to, stream)
    }

    /// See [`Buffer::advise`].
    pub fn advise(&self, advice: Advice) -> Result<()> {
        self.memory.buffer.advise(advice)
    }

    /// See [`Buffer::clear_advice`].
    pub fn clear_advice(&self) -> Result<()> {
        self.memory.buffer.clear_advice()
    }

    pub(crate) fn buffer(&self) -> &Buffer<B> {
        &self.memory.buffer
    }

    /// The elements, for work that is queued while the caller still borrows the buffer: mutably,
    /// for a write. With no stream, the caller also waits for that work.
    pub(crate) fn begin_use<T>(
        &self,
        access: Access,
        stream: Option<&Stream<B>>,
    ) -> Result<NonNull<[T]>> {
        let slice = self.pointer_to()?;
        self.memory.begin_use(access, stream).map(|()| slice)
    }

    /// See [`InFlight::is_stale`].
    pub(crate) fn set_stale(&mut self, is_stale: bool) {
        self.memory.is_stale.store(is_stale, Ordering::Relaxed);
    }

    fn check_fresh(&self) -> Result<()> {
        let is_stale = &self.memory.is_stale;
        if is_stale.load(Ordering::Relaxed) && is_stale.swap(false, Ordering::Relaxed) {
            let problem = "a copy to the buffer was refused, so it holds what it held before";
            return Err(BackingError::Failed(problem.into()).into());
        }
        Ok(())
    }

    fn pointer_to<T>(&self) -> Result<NonNull<[T]>> {
        self.check_fresh()?;
        let bytes = self.len();
        let start = if bytes == 0 { NonNull::dangling() } else { self.pointer.cast::<T>() };
        if !start.is_aligned() || bytes.checked_rem(size_of::<T>()) != Some(0) {
            return Err(Error::SliceType { bytes, element: std::any::type_name::<T>() });
        }
        Ok(NonNull::slice_from_raw_parts(start, bytes / size_of::<T>()))
    }
}

fn host_pointer<B: HostMemory>(buffer: &Buffer<B>) -> Result<NonNull<u8>> {
    let driver = buffer.driver();
    driver.check()?;
    match buffer.len() {
        _ if !driver.properties.host_visible => Err(Error::NotHostVisible),
        0 => Ok(NonNull::dangling()),
        bytes => Ok(driver.backing.host_pointer(buffer.address(), bytes)?),
    }
}

/// So that `?` works on [`HostBuffer::from_buffer`].
impl<B: HostMemory> From<(Error, Buffer<B>)> for Error {
    fn from((error, _): (Self, Buffer<B>)) -> Self {
        error
    }
}

impl<B: HostMemory> Pool<B> {
    /// Sets [`HostBuffer::set_implicit_wait`] for the buffers made from now on.
    ///
    /// # Safety
    ///
    /// As there, for each of those buffers, whoever makes it. That is why it is not a setting.
    pub unsafe fn set_implicit_wait(&self, on: bool) {
        self.core().implicit_wait.store(on, Ordering::Relaxed);
    }
}

impl<B: HostMemory> fmt::Debug for HostBuffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} bytes at {:p})", self.len(), self.pointer)
    }
}
