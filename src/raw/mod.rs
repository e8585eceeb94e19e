//! Buffers held by address and streams named by handle, as C and the CUDA driver have them.
//!
//! A [`RawPool`] owns each buffer until its address is freed, and keeps a [`Stream`] for each
//! [`RawStream`] that it has met. That suits a runtime whose tensors hold plain pointers.
//!
//! A captured graph keeps each of these buffers whose address is in one of its copies, fills or,
//! from CUDA 12.4, kernel arguments. Keep alive any that it reaches through a pointer in memory.
//!
//! ```
//! use pagepool::raw::{RawPool, RawStream};
//! use pagepool::{Config, Error, backing::sim::SimDevice};
//!
//! let pool = RawPool::new(SimDevice::default(), &Config::default())?;
//! let address = pool.allocate(1 << 20, RawStream::LEGACY)?;
//! assert_eq!(pool.buffer_at(address + 8), Some(address..address + (1 << 20)));
//!
//! pool.free(address)?;
//! assert!(matches!(pool.free(address), Err(Error::UnknownAddress { .. })));
//! # Ok::<(), Error>(())
//! ```

mod backing;
mod shards;
mod streams;
mod thread_end;

use std::fmt;
use std::ops::Range;

pub use self::backing::{RawBacking, RawStream};
use self::shards::Shards;
use self::streams::Streams;
use crate::backing::{Listener, Notice};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::pool::{Buffer, Pool, Region, Stream};
use crate::sync::Arc;

/// A [`Pool`] that holds its buffers by address. Clones are cheap, and share everything.
///
/// The buffers that are still live go with the last clone.
#[derive_where::derive_where(Clone)]
pub struct RawPool<B: RawBacking>(Arc<Tables<B>>);

/// The fields go in this order, so that the pool releases everything in one batch.
struct Tables<B: RawBacking> {
    buffers: Shards<Buffer<B>>,
    streams: Streams<B>,
    pool: Pool<B>,
}

/// It hears each notice after the pool has.
impl<B: RawBacking> Listener<B::Stream> for Tables<B> {
    fn hear(&self, notice: &Notice<'_, B::Stream>) {
        match *notice {
            Notice::StreamEnding(id) => self.streams.forget(id),
            Notice::CaptureEnding { capture, addresses } => {
                self.buffers.for_each(|buffer| buffer.keep_if_named(capture, addresses));
            }
            _ => {}
        }
    }
}

impl<B: RawBacking> RawPool<B> {
    /// An empty pool, as from [`Pool::new`].
    pub fn new(backing: B, config: &Config) -> Result<Self> {
        let pool = Pool::new(backing, config)?;
        let tables = Arc::new(Tables { buffers: Shards::new(), streams: Streams::new(), pool });
        if let Some(notices) = tables.pool.backing().notices() {
            notices.subscribe(Arc::<Tables<B>>::downgrade(&tables));
        }
        Ok(Self(tables))
    }

    /// The pool itself, for its stats, trims, limits and graphs, and for buffers that you own.
    #[inline]
    pub fn pool(&self) -> &Pool<B> {
        &self.0.pool
    }

    /// The pool's handle for a stream, made at the first call that names it.
    #[inline]
    pub fn stream(&self, stream: RawStream) -> Result<Stream<B>> {
        let Tables { streams, pool, .. } = self.tables()?;
        streams.find(pool, stream).map_or_else(|| streams.add(pool, stream), Ok)
    }

    /// Like [`Pool::allocate`], but it gives the address, which is 0 for no bytes.
    #[inline]
    #[track_caller]
    pub fn allocate(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        let buffer = match self.hit(bytes, stream) {
            Some(buffer) => buffer,
            None => self.pool().allocate(bytes, &self.stream(stream)?)?,
        };
        Ok(self.hold(buffer))
    }

    /// [`allocate`](Self::allocate), in a region of this pool.
    #[track_caller]
    pub fn allocate_in(&self, region: &Region<B>, bytes: usize, stream: RawStream) -> Result<u64> {
        Ok(self.hold(self.pool().allocate(bytes, &self.stream(stream)?.in_region(region)?)?))
    }

    #[inline(always)]
    fn hold(&self, buffer: Buffer<B>) -> u64 {
        let address = buffer.address();
        if !buffer.is_empty() {
            self.0.buffers.lock(address).insert(address, buffer);
        }
        address
    }

    /// A buffer that the stream's cache has ready, for a caller with a table of its own. After
    /// `None`, [`Pool::allocate`] does the rest.
    #[doc(hidden)]
    #[inline(always)]
    pub fn hit(&self, bytes: usize, stream: RawStream) -> Option<Buffer<B>> {
        self.0.streams.hit(self.pool(), stream, bytes)
    }

    /// [`Buffer::use_on`] for the buffer that starts at `address`. The address 0 is ignored.
    pub fn use_on(&self, address: u64, stream: RawStream) -> Result<()> {
        self.with_buffer(address, stream, Buffer::use_on)
    }

    /// [`Buffer::keep_for`], likewise.
    pub fn keep_for(&self, address: u64, stream: RawStream) -> Result<()> {
        self.with_buffer(address, stream, Buffer::keep_for)
    }

    /// [`Buffer::set_label`], likewise.
    pub fn set_label(&self, address: u64, label: impl fmt::Display) -> Result<()> {
        if address != 0 {
            // Formatted first, as that is the caller's code.
            let (label, buffers) = (label.to_string(), self.tables()?.buffers.lock(address));
            buffers.get(&address).ok_or(Error::UnknownAddress { address })?.set_label(label);
        }
        Ok(())
    }

    fn with_buffer(
        &self,
        address: u64,
        stream: RawStream,
        action: fn(&Buffer<B>, &Stream<B>) -> Result<()>,
    ) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let stream = self.stream(stream)?;
        let buffers = self.0.buffers.lock(address);
        action(buffers.get(&address).ok_or(Error::UnknownAddress { address })?, &stream)
    }

    /// Drops the buffer that starts at `address`. The address 0 is ignored.
    ///
    /// A second free is [`Error::UnknownAddress`], unless a new buffer has that address by then.
    #[inline]
    pub fn free(&self, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        self.take(address).map(drop)
    }

    /// [`use_on`](Self::use_on) and then [`free`](Self::free), like `cuMemFreeAsync`. After an
    /// error the buffer is still live.
    pub fn free_on(&self, address: u64, stream: RawStream) -> Result<()> {
        self.use_on(address, stream)?;
        self.free(address)
    }

    /// Hands over the buffer that starts at `address`. The pool then no longer knows that address.
    #[inline]
    pub fn take(&self, address: u64) -> Result<Buffer<B>> {
        let buffer = self.tables()?.buffers.lock(address).remove(&address);
        buffer.ok_or(Error::UnknownAddress { address })
    }

    /// The addresses of the live buffer around `address`, if this holds one there.
    pub fn buffer_at(&self, address: u64) -> Option<Range<u64>> {
        let start = self.pool().page_at(address)?.start;
        let bytes = self.0.buffers.lock(start).get(&start)?.len();
        Some(start..start + bytes as u64).filter(|buffer| buffer.contains(&address))
    }

    /// [Retires](Stream::retire) a stream that is about to be destroyed, so that a later one may
    /// have its handle. Default streams, and those that the pool has never met, are ignored.
    pub fn retire(&self, stream: RawStream) -> Result<()> {
        let Tables { streams, pool, .. } = self.tables()?;
        streams.retire(pool, stream)
    }

    /// Fails for a lost device, as in a forked child, where the tables' locks may be held for good.
    #[inline]
    fn tables(&self) -> Result<&Tables<B>> {
        self.pool().check().map(|()| &*self.0)
    }
}

impl<B: RawBacking> Drop for Tables<B> {
    /// A thread that is ending may hold the table of streams, and must not be left with the pool's
    /// memory.
    fn drop(&mut self) {
        if !self.pool.core().driver.is_in_child() {
            self.streams.clear();
        }
    }
}

impl<B: RawBacking> fmt::Debug for RawPool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawPool").field(self.pool()).finish()
    }
}
