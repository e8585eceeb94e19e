//! Calling the driver safely: loading it, making a context current, and keeping clear of graph
//! captures, forks and the process's exit.

pub mod capture;
pub mod context;
pub mod library;
pub mod lifetime;
