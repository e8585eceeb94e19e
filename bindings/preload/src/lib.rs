//! The library that `pagepool run` preloads. It hooks some of the CUDA driver's calls, serves
//! stream-ordered allocations from the shared pools, and passes the rest on.
//!
//! Each hook has the preconditions of the driver's call of that name. To the program the
//! shared pool is part of the device's default memory pool.

#![cfg(target_os = "linux")]

mod allocate; // Which allocations are served.
mod default_pool; // Trims, figures and peer access of the driver's default pool.
mod device; // A shared pool, with what the driver has for its device.
mod driver; // The driver's own calls.
mod free;
mod launch; // The start, and what the launcher has asked for.
mod report;
mod steps; // The program's waits, which mark the steps of a recording.
