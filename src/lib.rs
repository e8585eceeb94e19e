#![doc = include_str!("../README.md")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("pagepool, like CUDA, needs a 64-bit target");

mod arena;
pub mod backing;
mod config;
mod error;
mod pointer;
mod pool;
mod recorder;
mod size;
mod stats;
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
pub use pool::{Buffer, Capture, GraphMemory, HostBuffer, Pool, Stream};
pub use size::{ParseSizeError, Size};
pub use stats::{BucketStats, Level, LiveBuffer, Stats, Usage};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use testing::fuzzing;
pub use typed::{KernelArg, TypedBuffer, View, ViewMut};
