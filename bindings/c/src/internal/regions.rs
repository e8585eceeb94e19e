//! The region that a thread's tensors and arrays go into, on whichever device they are.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use pagepool::raw::RawStream;
use pagepool::{Backing, Pool, Region, RegionOptions};

use super::tensors::on_cuda;
use crate::pools::pagepool_pool;
use crate::status::{Outcome, guarded, invalid, pagepool_status};

/// A region of any pool. Python makes one for each name, and none is ever dropped.
pub struct pagepool_region {
    pub(crate) name: String,
    pub(crate) options: RegionOptions,
}

impl pagepool_region {
    pub(crate) fn of<B: Backing>(&self, pool: &Pool<B>) -> Outcome<Region<B>> {
        Ok(pool.region(&self.name, self.options)?)
    }
}

/// Where a thread's new memory goes.
#[derive(Clone, Copy)]
pub(crate) struct Current {
    pub buffers: Option<&'static pagepool_region>,
    /// For the private pools that PyTorch begins.
    pub pools: Option<&'static pagepool_region>,
}

/// Spares a program that has no regions the look at a thread's own storage.
static ARE_USED: AtomicBool = AtomicBool::new(false);

thread_local!(static CURRENT: Cell<Current> = const { Cell::new(Current::NONE) });

impl Current {
    const NONE: Self = Self { buffers: None, pools: None };

    #[inline(always)]
    pub fn get() -> Self {
        if ARE_USED.load(Ordering::Relaxed) { Self::of_thread() } else { Self::NONE }
    }

    #[inline(never)]
    fn of_thread() -> Self {
        CURRENT.get()
    }

    #[cfg(feature = "python")]
    pub fn set(self) {
        ARE_USED.store(true, Ordering::Relaxed);
        CURRENT.set(self);
    }
}

/// The region of the calling thread's new private pools, or null.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_region_for_pools() -> Option<&'static pagepool_region> {
    Current::get().pools
}

/// Fails if a private pool of `region` cannot take a tensor that is `wanted` in some region.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_check_region(
    pool: &pagepool_pool,
    region: &pagepool_region,
    wanted: Option<&pagepool_region>,
) -> pagepool_status {
    guarded(|| {
        if let Some(wanted) = wanted.filter(|it| region.options.discard && !it.options.discard) {
            return Err(invalid(format!(
                "the region {:?} keeps its contents, but this tensor is for a CUDA graph's pool \
                 or a MemPool of the region {:?}, which discards them",
                wanted.name, region.name
            )));
        }
        Ok(region.of(on_cuda(pool)?.pool())?.check_not_paused()?)
    })
}

/// Like `pagepool_allocate_in`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_allocate_in(
    pool: &pagepool_pool,
    region: &pagepool_region,
    bytes: usize,
    stream: *mut c_void,
    pointer: &mut MaybeUninit<*mut c_void>,
) -> pagepool_status {
    guarded(|| {
        // SAFETY: `pagepool.h` asks for such a stream.
        let (handle, stream) = (on_cuda(pool)?, unsafe { RawStream::new(stream) });
        let address = handle.allocate_in(&region.of(handle.pool())?, bytes, stream)?;
        pointer.write(ptr::with_exposed_provenance_mut(address as usize));
        Ok(())
    })
}
