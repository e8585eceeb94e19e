//! Whose pointer is this? A pool's own records first, and then the driver's.

use crate::backing::BackingError;
use crate::backing::cuda::{Cuda, PointerInfo};
use crate::error::Result;
use crate::pool::Pool;

impl Pool<Cuda> {
    /// What lies at any address: a buffer of this pool, other CUDA memory, or ordinary host memory.
    ///
    /// For the pool's own memory it makes no driver call, and base and size are those of the
    /// [page](Self::page_at). For the rest it is [`PointerInfo::of`], which sees another pool's
    /// buffers only as parts of the driver's allocations.
    pub fn pointer_info(&self, address: u64) -> Result<PointerInfo> {
        // In a forked child the backing's locks must not be taken either.
        if self.core().driver.is_in_child() {
            return Err(BackingError::forked().into());
        }
        let backing = self.backing();
        let on_device = backing.device_address(address);
        let Some(page) = self.page_at(on_device) else { return Ok(PointerInfo::of(address)?) };
        let base = address - (on_device - page.start);
        Ok(PointerInfo::pooled(backing, base, (page.end - page.start) as usize))
    }
}
