//! Stands in for `linux/` on every other platform.

use super::Original;

/// # Safety
///
/// Nothing is asked: it is unsafe only because the real one is.
pub unsafe fn install(_function: usize, _to: usize, _original: &Original) -> Result<(), String> {
    Err("that takes Linux with glibc, on x86-64 or AArch64".into())
}
