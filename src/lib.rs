#![doc = include_str!("../README.md")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pagepool, like CUDA, needs a 64-bit target");

pub mod backing;
mod cache;
mod config;
mod error;
mod graph;
mod heap;
mod host;
mod inspect;
mod pointer;
mod pool;
mod size;
mod source;
mod stats;
mod stream;
mod sync;
#[cfg(any(test, fuzzing))]
mod testing;
mod timeline;
#[cfg(feature = "trace")]
pub mod trace;
mod typed;

pub use backing::error::BackingError;
pub use backing::{Advice, Backing, Location, MemoryKind};
/// Has [`Pod`](bytemuck::Pod), the bound on the elements of a [`HostBuffer`]'s slices.
pub use bytemuck;
pub use config::{Config, ConfigError, CrossStream, Source, WasteBudget};
pub use error::{Error, OutOfMemory, Overrun, Result};
pub use host::HostBuffer;
pub use pool::{Buffer, Capture, GraphMemory, Pool, Stream};
pub use size::{ParseSizeError, Size};
pub use stats::{BucketStats, Level, LiveBuffer, Stats, Usage};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use testing::fuzzing;
pub use typed::{KernelArg, TypedBuffer, View, ViewMut};
