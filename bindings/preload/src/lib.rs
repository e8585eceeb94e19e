//! The library that `pagepool run` preloads. It exports some of the CUDA driver's calls, serves
//! stream-ordered allocations from the shared pools, and passes the rest on.
//!
//! Each exported call has the preconditions of the driver's call of that name. To the program the
//! shared pool is part of the device's default memory pool.

#![cfg(target_os = "linux")]
#![expect(non_snake_case, reason = "the functions have the driver's names")]

mod allocate; // Which allocations are served, and making room for the others.
mod captures; // Notices of graph captures.
mod default_pool; // Trims, figures and peer access of the driver's default pool.
mod device; // A shared pool, with what the driver has for its device.
mod driver; // The driver's own calls.
mod exports;
mod free;
mod launch; // What the launcher has asked for.
mod lifetime; // The end of a stream, and of a context.
mod report;
mod steps; // The program's waits, which mark the steps of a recording.
