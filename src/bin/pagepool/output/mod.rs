//! What the commands print and write.

pub mod file;
pub mod table;
pub mod text;
