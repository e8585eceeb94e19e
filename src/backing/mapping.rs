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

    /// Host memory of `bytes` for the contents of [paused](crate::Region::pause) buffers. A lack of
    /// room must be [`BackingError::OutOfMemory`].
    fn create_backup(&self, bytes: usize) -> Result<Box<dyn Backup>, BackingError> {
        let _ = bytes;
        Err(BackingError::Unavailable("this backing cannot copy its memory to the host".into()))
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

    /// Like [`unmap`](Self::unmap), where the buffers and graphs that have these addresses are to
    /// go on with another chunk. Only a backing that checks its callers need tell the two apart.
    ///
    /// # Safety
    ///
    /// As there, until the addresses are mapped again.
    unsafe fn vacate(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.unmap(address, bytes) }
    }
}

/// Host memory that keeps a copy of mapped memory. Its drop gives it back.
///
/// Each copy is done when its call returns, whether or not it fails, and waits for no stream of
/// the application's. The parts are in the order of their offsets, and do not overlap.
pub trait Backup: Send {
    /// Copies each part to the backup.
    ///
    /// # Safety
    ///
    /// Each part is mapped and lies within the backup, and nothing else uses it meanwhile.
    unsafe fn save(&mut self, parts: &[BackupPart]) -> Result<(), BackingError>;

    /// Copies each part back. The backup stays as it is.
    ///
    /// # Safety
    ///
    /// As for [`save`](Self::save).
    unsafe fn restore(&self, parts: &[BackupPart]) -> Result<(), BackingError>;

    /// Says that it will serve many times, so that it may spend some time on quicker copies. After
    /// an error it works as before.
    fn prepare_for_reuse(&mut self) -> Result<(), BackingError> {
        Ok(())
    }
}

/// Some mapped memory, and its place in a [`Backup`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupPart {
    /// The device address of its first byte. It may span several mappings.
    pub address: u64,
    /// Where that byte lies in the backup.
    pub offset: usize,
    /// Its length, which is above zero.
    pub bytes: usize,
}

fn no_host_chunks() -> BackingError {
    BackingError::Unavailable("this backing cannot map host memory".into())
}
