#![doc = include_str!("tour.md")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pagepool, like CUDA, needs a 64-bit target");

pub mod backing; // Where memory comes from: the trait, CUDA, and a simulated device.
mod cache; // One stream's size buckets of exclusive pages, expected sizes and suspicion.
mod config;
mod error;
mod graph; // The memory that CUDA graphs keep.
mod heap; // One stream's part of the arena, in blocks that split and merge.
mod host; // Buffers that the CPU can read and write.
mod inspect; // Guards, tracking and recording.
mod pointer;
mod policy; // The governor, the other rules, and every constant that tunes them.
mod pool; // The handles, and the paths of a hit, a miss, a drop and a sweep. Start here.
pub mod raw; // Buffers by address, and streams by handle.
mod region; // The names and options of regions.
pub mod shared; // One pool for each device.
mod size;
mod source; // The two sources of pages, the waste budget and the ceiling.
mod stats;
mod stream; // The pool's streams, and the pages that wait for them.
mod sync;
#[cfg(any(test, fuzzing))]
mod testing;
mod timeline; // Epochs and fences: what has finished on a stream.
#[cfg(feature = "trace")]
pub mod trace;
mod typed; // Typed buffers for cudarc.
#[cfg(feature = "trace")]
mod unpack; // Gzip and text encodings, for every file that is read.

pub use backing::error::BackingError;
pub use backing::{Advice, Backing, Location, MemoryKind, OtherProcess};
/// Has [`Pod`](bytemuck::Pod), the bound on the elements of a [`HostBuffer`].
pub use bytemuck;
pub use config::{Config, ConfigError, CrossStream, Source, WasteBudget};
pub use error::{Error, OutOfMemory, Overrun, Result};
pub use host::HostBuffer;
pub use pool::{Buffer, Capture, GraphMemory, Pool, Region, Stream};
pub use region::RegionOptions;
pub use size::{ParseSizeError, Size};
pub use stats::{BucketStats, Holder, Level, LiveBuffer, RegionStats, Stats, Usage};
#[doc(hidden)]
pub use sync::lock; // For the bindings.
#[cfg(fuzzing)]
#[doc(hidden)]
pub use testing::fuzzing;
pub use typed::{KernelArg, TypedBuffer, View, ViewMut};

/// Has `cargo test` compile the manual's examples, and run those that need no GPU.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/guide/embed.md")]
    struct Embed;
    #[doc = include_str!("../docs/reference/graphs.md")]
    struct Graphs;
    #[doc = include_str!("../docs/reference/memory.md")]
    struct Memory;
}
