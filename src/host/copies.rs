//! Safe access to a host buffer. It copies, so that no reference into the memory gets out.

use std::ops::RangeBounds;
use std::slice;
use std::sync::atomic::AtomicU8;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Access, HostBuffer, checked_range, contents};
use crate::backing::{BackingError, HostMemory};
use crate::error::Result;
use crate::size::KIB;

/// A fill copies a block of about this many bytes again and again.
const FILL_BLOCK: usize = 4 * KIB;

/// These see the buffer as elements of `T`, in which ranges and starts count. A read blocks until
/// the device's writes are done, and a write until its reads are too.
///
/// The error is [`SliceType`](crate::Error::SliceType) if the buffer is no whole number of `T`, and
/// [`OutOfRange`](crate::Error::OutOfRange) for elements outside it. Nothing is copied then.
impl<B: HostMemory> HostBuffer<B> {
    /// A copy of some of the elements, or with `..` of all.
    pub fn to_vec<T: Pod>(&self, range: impl RangeBounds<usize>) -> Result<Vec<T>> {
        let bytes = self.bytes_of::<T>(range, Access::Read)?;
        let len = bytes.len() / size_of::<T>();
        let mut values = Vec::new();
        let no_room = |error| BackingError::Failed(format!("no room on the host: {error}"));
        values.try_reserve_exact(len).map_err(no_room)?;
        values.resize(len, T::zeroed());
        contents::load(bytes, cast_slice_mut(&mut values));
        Ok(values)
    }

    /// Fills `target` with the elements from `start` on.
    pub fn copy_to_slice<T: Pod>(&self, start: usize, target: &mut [T]) -> Result<()> {
        let range = start..start.saturating_add(target.len());
        contents::load(self.bytes_of::<T>(range, Access::Read)?, cast_slice_mut(target));
        Ok(())
    }

    /// Writes `values` over the elements from `start` on.
    pub fn copy_from_slice<T: Pod>(&mut self, start: usize, values: &[T]) -> Result<()> {
        let range = start..start.saturating_add(values.len());
        let bytes = self.bytes_of::<T>(range, Access::Write)?;
        contents::store(cast_slice(values), bytes);
        Ok(())
    }

    /// Sets some of the elements to `value`, or with `..` all.
    pub fn fill<T: Pod>(&mut self, range: impl RangeBounds<usize>, value: T) -> Result<()> {
        let bytes = self.bytes_of::<T>(range, Access::Write)?;
        let block = vec![value; (bytes.len().min(FILL_BLOCK) / size_of::<T>()).max(1)];
        let block: &[u8] = cast_slice(&block);
        for part in bytes.chunks(block.len()) {
            contents::store(&block[..part.len()], part);
        }
        Ok(())
    }

    /// The bytes of those elements, once it is the CPU's turn. It refuses a `T` of no size.
    fn bytes_of<T>(&self, range: impl RangeBounds<usize>, access: Access) -> Result<&[AtomicU8]> {
        let range = checked_range(range, self.pointer_to::<T>()?.len())?;
        self.memory.wait(access)?;
        // SAFETY: the bytes are ours and initialised, and atomics allow for writes by the device.
        let all = unsafe { slice::from_raw_parts(self.pointer.as_ptr().cast(), self.len()) };
        Ok(&all[range.start * size_of::<T>()..range.end * size_of::<T>()])
    }
}
