//! Tests that need the crate's private parts. No ordinary build has this module.

#[cfg(any(fuzzing, not(feature = "loom")))]
pub mod fuzzing;
#[cfg(all(test, feature = "loom"))]
mod interleavings;
