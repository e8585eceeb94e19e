//! The optional ability to let the CPU read and write a backing's memory.

use std::ptr::NonNull;

use super::{Backing, BackingError};

/// A backing whose pools can make [`HostBuffer`](crate::HostBuffer)s, if its memory is
/// [host-visible](super::Properties::host_visible).
///
/// # Safety
///
/// Safe code reads and writes memory on this trait's word. So the type keeps every rule that
/// [`Backing`] and the methods here state: above all, allocations never overlap, no fence
/// passes ahead of its work, and [`Backing::capture_id`] knows of every capture. The CPU may touch
/// idle memory while the device works on other memory.
pub unsafe trait HostMemory: Backing {
    /// Where the CPU finds `bytes`, above zero, of allocated memory at `address`. The pointer is as
    /// aligned as the address, up to 256, and is good on any thread until the memory is given back.
    fn host_pointer(&self, address: u64, bytes: usize) -> Result<NonNull<u8>, BackingError>;

    /// Blocks until all work is done on every stream that could use this memory, graphs included.
    /// While a capture is [expected](Backing::expect_capture) it answers
    /// [`BackingError::Capturing`].
    fn wait_for_devices(&self) -> Result<(), BackingError>;
}
