//! The options that several commands share, and opening what they name.

pub mod config;
pub mod device;
pub mod traces;
