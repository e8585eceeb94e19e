//! Calling the driver safely: loading it, making a context current, and keeping clear of graph
//! captures, forks and the process's exit.

pub mod capture;
pub mod context;
pub mod library;
pub mod lifetime;

pub(super) use self::context::{CudarcRef, call, check, failure, within, within_handle};
pub(super) use self::library::{AccessDesc, MemLocation, PoolProperties};
pub(super) use self::lifetime::Permit;
