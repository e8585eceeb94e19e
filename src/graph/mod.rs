//! CUDA graphs: which streams are capturing for which graph, and the memory that graphs keep.
//!
//! A graph has the addresses of its buffers built in, and may run at any time until it is released.
//! So their pages cannot go back to a cache when they are dropped.

mod claims;
mod free_pages;
mod memory;
mod scopes;
mod unscoped;

pub(crate) use self::claims::Claims;
pub(crate) use self::free_pages::Fit;
pub(crate) use self::memory::{Graph, keep};
pub(crate) use self::scopes::{InCapture, Scope, Scopes, Tie};
pub(crate) use self::unscoped::{DeviceWait, Unscoped, wait_for_device};
