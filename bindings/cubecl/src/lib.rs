//! pagepool as a CubeCL [`ComputeStorage`].
//!
//! CubeCL keeps a `MemoryManagement` with a storage for each stream. Give each a [`PoolStorage`] on
//! the same pool, and set its mode to `MemoryAllocationMode::Dedicated`. In any other mode CubeCL
//! pools the memory again itself, and nothing is gained.
//!
//! ```
//! use cubecl_server::storage::ComputeStorage;
//! use pagepool::raw::{RawPool, RawStream};
//! use pagepool::{Config, backing::sim::SimDevice};
//! use pagepool_cubecl::PoolStorage;
//!
//! // On a GPU: `pagepool::shared::pool(ordinal)?`, and the runtime's own stream.
//! let pool = RawPool::new(SimDevice::default(), &Config::default().with_undeclared_use(true))?;
//! let mut storage = PoolStorage::new(&pool, RawStream::LEGACY)?;
//!
//! let handle = storage.alloc(1 << 20)?;
//! assert_eq!(storage.get(&handle.offset_start(512))?.size, (1 << 20) - 512);
//! storage.dealloc(handle.id);
//! storage.flush();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::HashMap;
use std::fmt;

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::server::IoError;
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use pagepool::raw::{RawBacking, RawPool, RawStream};
use pagepool::{Buffer, Error, Pool, Stream};

/// The part of an allocation that a handle names, for a kernel's argument or a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// The device address of its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub size: u64,
}

/// The storage of one stream. Streams that share a pool reuse each other's idle memory.
///
/// CubeCL does not tell a storage which other streams use a buffer, so with several streams the
/// pool needs the setting `undeclared_use`. The [shared pools](pagepool::shared) have it.
pub struct PoolStorage<B: RawBacking> {
    live: HashMap<StorageId, Buffer<B>>,
    /// Deallocated, but CubeCL may queue work on them until the next flush.
    unflushed: Vec<Buffer<B>>,
    /// The lengths of both.
    bytes: u64,
    stream: Stream<B>,
    pool: Pool<B>,
}

impl<B: RawBacking> PoolStorage<B> {
    /// A storage for work on `stream`. [Retire](RawPool::retire) that before it is destroyed.
    pub fn new(pool: &RawPool<B>, stream: RawStream) -> Result<Self, Error> {
        let (stream, pool) = (pool.stream(stream)?, pool.pool().clone());
        Ok(Self { live: HashMap::new(), unflushed: Vec::new(), bytes: 0, stream, pool })
    }
}

impl<B: RawBacking> ComputeStorage for PoolStorage<B> {
    type Resource = Resource;

    fn alignment(&self) -> usize {
        self.pool.config().alignment
    }

    fn get(&mut self, handle: &StorageHandle) -> Result<Resource, IoError> {
        let buffer = self.live.get(&handle.id).ok_or_else(|| IoError::StorageHandleNotFound {
            reason: format!("{} in pagepool's storage", handle.id).into(),
            backtrace: BackTrace::capture(),
        })?;
        Ok(Resource { address: buffer.address() + handle.offset(), size: handle.size() })
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let buffer = self.pool.allocate(size as usize, &self.stream).map_err(|error| {
            let backtrace = BackTrace::capture();
            match error {
                // CubeCL answers this one by releasing what it can, and asking again.
                Error::OutOfMemory(_) => IoError::OutOfMemory { size, backtrace },
                _ => IoError::Unknown { description: error.to_string(), backtrace },
            }
        })?;
        let id = StorageId::new();
        self.live.insert(id, buffer);
        self.bytes += size;
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.unflushed.extend(self.live.remove(&id));
    }

    fn flush(&mut self) {
        self.bytes -= self.unflushed.drain(..).map(|buffer| buffer.len() as u64).sum::<u64>();
    }

    fn bytes_allocated(&self) -> u64 {
        self.bytes
    }
}

impl<B: RawBacking> fmt::Debug for PoolStorage<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("PoolStorage");
        fields.field("pool", &self.pool).field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
