//! What the commands print and write.

pub mod file;
pub mod progress;
pub mod table;
pub mod text;
