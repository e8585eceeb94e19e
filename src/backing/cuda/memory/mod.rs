//! The driver's ways to allocate memory, one in each file.

pub mod device;
pub mod driver_pool;
#[cfg(feature = "cli")]
pub mod malloc_async;
pub mod managed;
pub mod mapping;
pub mod pinned;
