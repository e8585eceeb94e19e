//! A range of a buffer's elements: what a typed buffer and both its views have in common.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use cudarc::driver::{CudaSlice, CudaStream, SyncOnDrop};
use derive_where::derive_where;

use super::order::{BorrowKind, Ordered};
use super::refusal::{report, take_record};
use crate::backing::BackingError;
use crate::backing::cuda::calls::Alias;
use crate::error::Result;
use crate::host::{Access, checked_range};

/// `len` elements at `address`, which all lie within `memory`.
#[derive_where(Clone, Copy)]
pub(super) struct ElementSpan<'a, T> {
    pub memory: &'a Ordered,
    pub address: u64,
    pub len: usize,
    /// See [`BorrowKind::is_split`].
    pub is_split: bool,
    pub element: PhantomData<&'a T>,
}

impl<'a, T> ElementSpan<'a, T> {
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = checked_range(range, self.len)?;
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Ok(Self { address, len: range.len(), ..self })
    }

    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    #[inline]
    pub fn usage(self, access: Access) -> BorrowKind {
        BorrowKind { access, is_split: self.is_split }
    }

    /// The address for work on `stream`. If that work cannot be ordered it gets 0, so that it fails
    /// rather than races.
    ///
    /// # Safety
    ///
    /// The span is borrowed for as long as the guard lives, mutably for a write.
    #[inline]
    pub unsafe fn device_ptr(
        self,
        access: Access,
        stream: &'a CudaStream,
    ) -> (u64, SyncOnDrop<'a>) {
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.memory.use_by_cudarc(self.usage(access), stream) } {
            Ok(guard) => (self.address, guard),
            Err(error) => {
                report(stream, &error);
                (0, SyncOnDrop::Sync(None))
            }
        }
    }

    /// Copies the span's bytes between two places on the buffer's own stream, and waits. Without
    /// the wait, a copy from pinned memory would outlast the borrow of its source.
    ///
    /// # Safety
    ///
    /// One place is the span, which `access` is for. The other has as many bytes, and is the
    /// caller's to read or write likewise.
    pub unsafe fn copy(self, access: Access, from: u64, to: u64) -> Result<()> {
        let bytes = self.len * size_of::<T>();
        if bytes == 0 {
            return Ok(());
        }
        self.memory.use_at_home(self.usage(access))?;
        let (driver, queue) = (self.memory.buffer().driver(), self.memory.home_queue());
        // Report any error that cudarc has on record: an earlier write may have been refused, and
        // have left the elements as they were.
        take_record(queue.stream())?;
        // SAFETY: the stream comes after all other work on the span, and both places are borrowed
        // until the wait is over.
        Ok(driver.call(|| unsafe { queue.copy_now(from, to, bytes) })?)
    }

    pub fn to_vec(self) -> Result<Vec<T>>
    where
        T: Copy,
    {
        let mut values = Vec::<T>::new();
        let no_room = |error| BackingError::Failed(format!("no room on the host: {error}"));
        values.try_reserve_exact(self.len).map_err(no_room)?;
        // SAFETY: the vector has room for the span's elements, which are valid and `Copy`.
        unsafe {
            self.copy(Access::Read, self.address, values.as_mut_ptr().expose_provenance() as u64)?;
            values.set_len(self.len);
        }
        Ok(values)
    }

    /// # Safety
    ///
    /// `borrower` leaves the slice in its place, and writes to it only if `access` says so.
    pub unsafe fn lend<R>(
        self,
        access: Access,
        borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
    ) -> Result<R> {
        self.memory.use_at_home(self.usage(access))?;
        let (driver, queue) = (self.memory.buffer().driver(), self.memory.home_queue());
        // The slice would name the calling thread's default stream instead.
        if queue.is_another_threads() {
            let problem = "a buffer of a thread's default stream is lent on that thread only";
            return Err(BackingError::Failed(problem.into()).into());
        }
        // SAFETY: the elements are valid, and borrowed until after the alias is dropped.
        let mut alias = driver.call(|| unsafe { Alias::new(queue, self.address, self.len) })?;
        Ok(borrower(alias.slice()))
    }
}
