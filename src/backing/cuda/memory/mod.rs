//! The driver's ways to allocate memory, one in each file, and the room that the host has for it.

mod backup;
pub mod chunk_kind;
pub mod device;
pub mod driver_pool;
pub mod host_room;
#[cfg(feature = "cli")]
pub mod malloc_async;
pub mod managed;
pub mod mapping;
pub mod pinned;
