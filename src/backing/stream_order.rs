//! The optional ability to allocate and free as part of a stream's work.

use crate::backing::BackingError;

/// A driver's own stream-ordered pool. With it a direct pool makes room without blocking the host:
/// the driver passes freed memory on to the next allocation on the same stream `S`.
///
/// Memory from here and from [`Backing::allocate`](super::Backing::allocate) may be freed either
/// way. No call waits for the device, and one that fails must have changed nothing.
pub trait StreamOrder<S>: Send + Sync {
    /// Like [`Backing::allocate`](super::Backing::allocate), but the memory is there only for work
    /// that comes after what `stream` has queued.
    fn allocate_on(&self, bytes: usize, stream: &S) -> Result<u64, BackingError>;

    /// Gives an allocation back once `stream` has done the work queued so far.
    ///
    /// # Safety
    ///
    /// `address` and `bytes` are those of a live allocation. All the work that uses it, or ever
    /// will, comes before this point in the stream.
    unsafe fn free_on(&self, address: u64, bytes: usize, stream: &S) -> Result<(), BackingError>;

    /// Hands the memory of the frees that have taken place back to the device.
    fn release_freed(&self) -> Result<(), BackingError>;
}
