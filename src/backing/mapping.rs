//! The optional ability to put physical memory behind chosen addresses.

use crate::backing::BackingError;

/// Virtual memory management, which lets a pool use [`Source::Arena`](crate::Source::Arena).
///
/// Addresses and sizes are multiples of the backing's [`granule`](super::Properties::granule). No
/// call waits for the device, and one that fails must have changed nothing.
pub trait Mapping: Send + Sync {
    /// The start of a new range of addresses, with no memory behind them.
    fn reserve_addresses(&self, bytes: usize) -> Result<u64, BackingError>;

    /// Gives a range of addresses back.
    ///
    /// # Safety
    ///
    /// It is one whole, live reservation, and nothing is mapped in it.
    unsafe fn release_addresses(&self, address: u64, bytes: usize) -> Result<(), BackingError>;

    /// The handle of a new chunk of physical memory. A lack of room must be
    /// [`BackingError::OutOfMemory`].
    fn create_chunk(&self, bytes: usize) -> Result<u64, BackingError>;

    /// The bytes of host memory that could stand in for this device's chunks now. If none ever can,
    /// the error is [`BackingError::Unavailable`] and says why.
    fn room_for_host_chunks(&self) -> Result<usize, BackingError> {
        Err(no_host_chunks())
    }

    /// The handle of a new chunk of host memory, which the other calls treat like any chunk.
    ///
    /// It must be [`BackingError::OutOfMemory`] past the [room](Self::room_for_host_chunks), and
    /// [`BackingError::Unavailable`] where asking for that is.
    fn create_host_chunk(&self, bytes: usize) -> Result<u64, BackingError> {
        let _ = bytes;
        Err(no_host_chunks())
    }

    /// Gives a chunk back.
    ///
    /// # Safety
    ///
    /// `chunk` is a live chunk of `bytes`, and is mapped nowhere.
    unsafe fn release_chunk(&self, chunk: u64, bytes: usize) -> Result<(), BackingError>;

    /// Makes a whole chunk readable and writable at `address`. It may be mapped elsewhere too.
    ///
    /// # Safety
    ///
    /// `chunk` is a live chunk of `bytes`. The addresses are reserved, and have nothing mapped.
    unsafe fn map(&self, address: u64, chunk: u64, bytes: usize) -> Result<(), BackingError>;

    /// Undoes one [`map`](Self::map).
    ///
    /// # Safety
    ///
    /// The addresses are those of one live mapping. No queued work uses them, and nothing will.
    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<(), BackingError>;
}

fn no_host_chunks() -> BackingError {
    BackingError::Unavailable("this backing cannot map host memory".into())
}
