//! Calling the driver safely: loading it, making a context current, and keeping clear of graph
//! captures, forks and the process's exit.

pub mod api;
pub mod capture;
pub mod context;
pub mod divert;
pub mod library;
pub mod lifetime;
pub mod resets;
pub mod running;
pub mod sight;
pub mod status;
pub mod switch;

pub(super) use self::api::{AccessDesc, ChunkProperties, MemLocation, PoolProperties};
pub(super) use self::context::{CudarcRef, within, within_handle};
pub(super) use self::lifetime::Permit;
pub(super) use self::status::{Status, failure};
