//! Real memory behind a simulated allocation, made when the CPU first asks for it.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use super::memory::ALIGNMENT;
use crate::error::BackingError;

#[derive(Default)]
pub(super) struct Contents(Option<(NonNull<u8>, Layout)>);

// SAFETY: it owns the memory, and only hands out raw pointers to it.
unsafe impl Send for Contents {}

impl Contents {
    /// The byte at `offset`, which is below `size`, the same at every call.
    pub fn at(&mut self, offset: usize, size: usize) -> Result<NonNull<u8>, BackingError> {
        if self.0.is_none() {
            let layout = Layout::from_size_align(size.max(1), ALIGNMENT).ok();
            // SAFETY: the size is above zero.
            let new =
                |layout| Some((NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout));
            self.0 = layout.and_then(new);
        }
        let (start, _) = self.0.ok_or(BackingError::OutOfMemory)?;
        Ok(start.map_addr(|start| start.saturating_add(offset)))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        if let Some((start, layout)) = self.0 {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}
