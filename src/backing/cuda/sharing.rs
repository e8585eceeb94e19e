//! Chunks as file descriptors, by which another process can map them.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::Cuda;
use super::driver::api::{self, POSIX_DESCRIPTOR};
use super::driver::within;
use super::memory::mapping::Mapper;
use crate::backing::{AllStreams, BackingError, Mapping, Result, log_failure};

fn mapper(device: &Cuda) -> Result<&Mapper> {
    let lacking = || BackingError::Unavailable("this device cannot map memory".into());
    device.mapper().ok_or_else(lacking)
}

/// The whole chunks behind a buffer.
#[derive(Debug)]
pub struct Chunks {
    /// Where they lie, side by side.
    pub addresses: Range<u64>,
    /// The number of their latest mapping. Other chunks at these addresses would have a higher one.
    pub serial: u64,
}

/// `None` if the buffer is a plain allocation.
pub fn chunks_behind(device: &Cuda, buffer: Range<u64>) -> Option<Chunks> {
    device.mapper()?.with_mappings(|mappings| {
        let ends = mappings.range(..buffer.end).rev();
        let ends = ends.map(|(&start, mapped)| (start..start + mapped.bytes as u64, mapped.serial));
        let behind = ends.take_while(|(addresses, _)| addresses.end > buffer.start);
        let (addresses, serial) = behind.reduce(|(above, latest), (below, serial)| {
            (below.start..above.end, latest.max(serial))
        })?;
        Some(Chunks { addresses, serial })
    })
}

/// The size of the chunk that is mapped from `address` on, and a new descriptor for it. One that
/// was mapped after `serial` is refused.
pub fn export(device: &Cuda, address: u64, serial: u64) -> Result<(usize, OwnedFd)> {
    mapper(device)?.with_mappings(|mappings| {
        let gone = || BackingError::Failed("that memory has been given back".into());
        let mapped = mappings.get(&address).filter(|it| it.serial <= serial).ok_or_else(gone)?;
        let mut descriptor = -1;
        // SAFETY: the chunk is live while it is mapped, which it stays during this closure. The
        // call writes an open descriptor that nobody else owns.
        within(device.context(), || unsafe {
            api::cuMemExportToShareableHandle(&mut descriptor, mapped.chunk, POSIX_DESCRIPTOR, 0)?;
            Ok((mapped.bytes, OwnedFd::from_raw_fd(descriptor)))
        })
    })
}

/// Another process's chunks, mapped side by side.
#[derive(Debug)]
pub struct Imported {
    device: Cuda,
    addresses: Range<u64>,
    /// The addresses and the handle of each chunk, from the lowest up.
    chunks: Vec<(Range<u64>, u64)>,
}

impl Imported {
    /// Reserves addresses for `bytes` of chunks.
    pub fn new(device: &Cuda, bytes: usize) -> Result<Self> {
        let start = mapper(device)?.reserve_addresses(bytes)?;
        Ok(Self { device: device.clone(), addresses: start..start + bytes as u64, chunks: vec![] })
    }

    /// Where the first chunk lies.
    pub fn address(&self) -> u64 {
        self.addresses.start
    }

    /// Maps one more chunk, of `bytes`, after the others.
    pub fn push(&mut self, descriptor: BorrowedFd<'_>, bytes: usize) -> Result<()> {
        let mapper = mapper(&self.device)?;
        let start = self.chunks.last().map_or(self.addresses.start, |(last, _)| last.end);
        if bytes as u64 > self.addresses.end - start {
            return Err(BackingError::Failed("the chunks are larger than announced".into()));
        }
        let (mut chunk, number) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: `chunk` is valid for a write, and the descriptor is open.
        within(self.device.context(), || unsafe {
            api::cuMemImportFromShareableHandle(&mut chunk, number, POSIX_DESCRIPTOR)
        })?;
        // SAFETY: the chunk is live, and the addresses are a vacant part of our reservation. The
        // driver refuses a size that is not the chunk's, and then has mapped nothing.
        unsafe {
            let release = |_: &_| log_failure(mapper.release_chunk(chunk, bytes));
            mapper.map(start, chunk, bytes).inspect_err(release)?;
        }
        self.chunks.push((start..start + bytes as u64, chunk));
        Ok(())
    }

    /// Waits for the device and unmaps the chunks. After an error it may be called again; a drop
    /// alone leaves them mapped.
    ///
    /// # Safety
    ///
    /// No more work on the chunks is queued.
    pub unsafe fn close(&mut self) -> Result<()> {
        let mapper = mapper(&self.device)?;
        if !self.chunks.is_empty() {
            self.device.wait_for_all()?;
        }
        while let Some((addresses, chunk)) = self.chunks.last().cloned() {
            let (start, bytes) = (addresses.start, addresses.count());
            // SAFETY: it is a whole mapping, whose work has passed, and the chunk's only one here.
            unsafe {
                mapper.unmap(start, bytes)?;
                self.chunks.pop();
                mapper.release_chunk(chunk, bytes)?;
            }
        }
        if !self.addresses.is_empty() {
            // SAFETY: it is our whole reservation, and nothing is mapped in it any more.
            unsafe { mapper.release_addresses(self.address(), self.addresses.clone().count()) }?;
            self.addresses.end = self.addresses.start;
        }
        Ok(())
    }
}
