//! Files that a release stored must still open whole and mean the same.
//!
//! Each folder has what the version or commit of that name wrote. Users have such files, so when a
//! test fails, fix the reader and leave the file as it is.

mod settings;
mod traces;
