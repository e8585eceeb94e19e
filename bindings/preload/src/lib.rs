//! The library that `pagepool run` preloads. It hooks some of the CUDA driver's calls, serves
//! stream-ordered allocations from the shared pools, and passes the rest on.
//!
//! Each hook has the preconditions of the driver's call of that name. To the program the
//! shared pool is part of the device's default memory pool.
//!
//! - A buffer may be freed on any stream, thread, device or context. A second free, or a free in a
//!   capture, gives `CUDA_ERROR_INVALID_VALUE`.
//! - Reaching `limit` gives `CUDA_ERROR_OUT_OF_MEMORY`.
//! - The pool is trimmed to the release threshold only when the program calls `cuMemGetInfo` after
//!   a wait. Otherwise it keeps idle memory until a sweep or a trim.
//! - A buffer can be shared by IPC until its free, though the driver would refuse that.
//! - After a reset with `source=direct` and live buffers, the driver serves that device.
//! - A process that is killed, or that ends with `_exit`, prints no report.

#![cfg(target_os = "linux")]

mod allocate; // Which allocations are served.
mod default_pool; // Trims, figures and peer access of the driver's default pool.
mod device; // A shared pool, with what the driver has for its device.
mod driver; // The driver's own calls.
mod free;
mod launch; // The start, and what the launcher has asked for.
mod report;
mod steps; // The program's waits, which mark the steps of a recording.
