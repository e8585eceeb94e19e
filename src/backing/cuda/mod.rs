//! CUDA memory, through [`cudarc`]. The driver is loaded at run time.
//!
//! ```no_run
//! use pagepool::backing::cuda::{Cuda, cudarc::driver::CudaContext};
//! use pagepool::{Config, Pool};
//!
//! // The application's own context and stream.
//! let context = CudaContext::new(0)?;
//! let queue = context.new_stream()?;
//!
//! let pool = Pool::new(Cuda::on_context(context)?, &Config::default())?;
//! let buffer = pool.allocate(64 << 20, &pool.stream(queue)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A runtime that does not use cudarc nearly always works in the primary context, which
//! [`Cuda::new`] opens. Wrap its streams with cudarc's `CudaContext::wrap_borrowed_stream`.
//!
//! From the first backing on, the crate [sees](System::blindness) some of the driver's calls,
//! whichever library makes them: captures, the end of streams, resets, peer grants, failures for
//! lack of memory, and questions about a buffer's allocation.
//!
//! - If two devices have contexts by then, each is taken to have peer access to the other. Where
//!   the calls cannot be seen, mapped memory is open to every device with a path to it.
//! - For a call that has run out, a pool waits for the work that holds its idle memory, until that
//!   work has stood still for 8 s.
//! - The driver's calls describe an arena's buffer as one allocation, which may be longer than the
//!   buffer. `cuMemRetainAllocationHandle` and `cuMulticastBindAddr` are refused, since their
//!   callers would take one chunk for the whole buffer.
//! - Setting `SYNC_MEMOPS` on such a buffer sets it for the whole context, and needs CUDA 12.1.
//!
//! [`CudaOptions`] opens pinned, managed and unified memory, and the driver's stream-ordered pools.
//!
//! This crate selects only cudarc's fallback features, so another crate, such as candle, can choose
//! the CUDA version and the way of linking. Both must use cudarc 0.19.

// Imports between the folders run one way: `watch` uses `processes`, which uses `memory`, which
// uses `streams`, and all use `driver`.
mod backing;
pub(crate) mod calls;
mod driver;
mod memory;
mod options;
mod pointer;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod processes;
mod streams;
mod system;
#[cfg(feature = "trace")]
pub(crate) mod verify;
#[doc(hidden)]
pub mod watch;

#[cfg(feature = "trace")]
pub(crate) use self::memory::host_room;
pub use cudarc;

pub use self::backing::Cuda;
#[cfg(feature = "cli")]
pub(crate) use self::memory::malloc_async::MallocAsyncPool;
pub use self::options::{Choice, CudaOptions};
pub use self::pointer::PointerInfo;
pub use self::streams::fence::CudaFence;
pub use self::streams::queue::CudaQueue;
pub use self::system::{DeviceInfo, System};
