//! What can go wrong.

mod out_of_memory;

use std::ops::Range;

pub use self::out_of_memory::OutOfMemory;
use crate::backing::BackingError;
use crate::config::ConfigError;
use crate::size::rounded;
use crate::stats::LiveBuffer;

/// A result whose error is usually the pool's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on a pool failed. The pool stays usable, and has lost no memory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit, even after the pool gave up all it could.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// The driver failed.
    #[error(transparent)]
    Backing(#[from] BackingError),
    /// A setting is impossible.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The stream was registered with another pool.
    #[error("the stream belongs to another pool; register it here with `Pool::stream`")]
    ForeignStream,
    /// The stream was retired.
    #[error("the stream was retired, and takes no more buffers")]
    RetiredStream,
    /// A [`RawPool`](crate::raw::RawPool) holds no buffer at that address.
    #[error("no live buffer of this pool starts at {address:#x}; is it freed already?")]
    #[non_exhaustive]
    UnknownAddress {
        /// The address that was given.
        address: u64,
    },
    /// The thread that sweeps by time did not start.
    #[error("cannot start the sweep thread: {0}")]
    Thread(std::io::Error),
    /// The CPU cannot reach the pool's memory.
    #[error("the CPU cannot reach this memory; use a pool of pinned, managed or unified memory")]
    NotHostVisible,
    /// A buffer cannot be seen as a slice of some type.
    #[error("{bytes} bytes are no whole number of aligned `{element}`")]
    #[non_exhaustive]
    SliceType {
        /// The length of the buffer.
        bytes: usize,
        /// The name of the type.
        element: &'static str,
    },
    /// A [`Capture`](crate::Capture) is open already, on that stream or for that graph memory.
    #[error("the stream or the graph memory is in a capture scope already; end that one first")]
    ScopeOpen,
    /// The `debug_memory` setting found a write outside a buffer.
    #[error(transparent)]
    Overrun(Box<Overrun>),
    /// The file of the `record` setting cannot be written. The text names it and the cause.
    #[error("cannot record to {0}")]
    Recording(String),
    /// The memory is [paused](crate::Region::pause).
    #[error("{} paused; resume it first", subject(region))]
    #[non_exhaustive]
    Paused {
        /// The name of its region, which is empty for the rest of the pool.
        region: String,
    },
    /// A region cannot be made, or cannot be paused now. The text says why.
    #[error("{0}")]
    Region(String),
    /// The host has no room for the contents of a region.
    #[error("the host has no room for {} of contents; nothing was lost", rounded(*bytes))]
    #[non_exhaustive]
    HostFull {
        /// The bytes that were to be kept.
        bytes: usize,
    },
    /// A type needs more alignment than the pool gives.
    #[error("`{element}` needs an alignment of {needs} bytes; raise the `alignment` setting")]
    #[non_exhaustive]
    Alignment {
        /// The name of the type.
        element: &'static str,
        /// Its alignment in bytes.
        needs: usize,
    },
    /// A range of elements does not lie within its buffer or view.
    #[error("{range:?} is no range within {len} elements")]
    #[non_exhaustive]
    OutOfRange {
        /// The elements that were asked for.
        range: Range<usize>,
        /// How many there are.
        len: usize,
    },
}

fn subject(region: &str) -> String {
    if region.is_empty() { "the pool is".into() } else { format!("the region {region:?} is") }
}

/// A write outside a buffer, found by [`debug_memory`](crate::Config::debug_memory).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a write to byte {offset} of {} fell outside {buffer}", buffer.bytes)]
#[non_exhaustive]
pub struct Overrun {
    /// The buffer whose guard bytes changed.
    pub buffer: LiveBuffer,
    /// The changed byte that is nearest to the buffer, counted from the buffer's first.
    pub offset: i64,
}
