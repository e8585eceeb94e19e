//! Making, limiting and destroying pools.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::backing::sim::SimDevice;
use pagepool::raw::RawPool;
use pagepool::{Backing, Size};

use crate::handle::Handle;
use crate::settings::{from_environment, text_of};
use crate::status::{Outcome, guarded, invalid, pagepool_status, required};
use crate::warnings;

/// Ordinary host memory. Only `pagepool_lookup` gives it.
pub const PAGEPOOL_MEMORY_PAGEABLE: c_int = 0;
/// Memory on a device.
pub const PAGEPOOL_MEMORY_DEVICE: c_int = 1;
/// Host memory that devices can reach.
pub const PAGEPOOL_MEMORY_PINNED: c_int = 2;
/// Memory that the driver moves to whichever processor touches it.
pub const PAGEPOOL_MEMORY_MANAGED: c_int = 3;
/// Managed memory where that works, and pinned memory where it does not.
pub const PAGEPOOL_MEMORY_UNIFIED: c_int = 4;

/// A caching allocator for one kind of memory on one device.
pub struct pagepool_pool(pub(crate) AnyHandle);

impl pagepool_pool {
    /// Whether it is the parent's in a forked child, which must not drop it: the fork may have
    /// caught another thread with a lock held, or a table half changed.
    pub(crate) fn is_inherited(&self) -> bool {
        match &self.0 {
            AnyHandle::Cuda(handle) => handle.is_inherited(),
            AnyHandle::Sim(handle) => handle.is_inherited(),
        }
    }
}

pub(crate) enum AnyHandle {
    Cuda(Handle<Cuda>),
    Sim(Handle<SimDevice>),
}

/// Evaluates `$body` with the handle of a `pool` argument. It returns early for a null pool, and
/// for a lost device: in a forked child the handle's locks may be held for good.
macro_rules! with_handle {
    ($pool:expr, $handle:ident => $body:expr) => {
        match &$crate::status::required($pool, "pool")?.0 {
            $crate::pools::AnyHandle::Cuda($handle) => {
                $handle.pool().check()?;
                $body
            }
            $crate::pools::AnyHandle::Sim($handle) => {
                $handle.pool().check()?;
                $body
            }
        }
    };
}
pub(crate) use with_handle;

pub(crate) fn ordinal(device: c_int) -> Outcome<usize> {
    usize::try_from(device).map_err(|_| invalid(format!("there is no device {device}")))
}

/// Makes a pool of one `PAGEPOOL_MEMORY_*` kind on the device with that ordinal.
///
/// `settings` is null, a list such as `limit=80%, max_waste=5%`, or a TOML document. It overrides
/// the `PAGEPOOL_CONF` environment variable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_create(
    device: c_int,
    memory: c_int,
    settings: *const c_char,
    pool: Option<&mut MaybeUninit<*mut pagepool_pool>>,
) -> pagepool_status {
    guarded(|| {
        let place = required(pool, "pool")?;
        let options = match memory {
            PAGEPOOL_MEMORY_DEVICE => CudaOptions::device(),
            PAGEPOOL_MEMORY_PINNED => CudaOptions::pinned(),
            PAGEPOOL_MEMORY_MANAGED => CudaOptions::managed(),
            PAGEPOOL_MEMORY_UNIFIED => CudaOptions::unified(),
            _ => return Err(invalid(format!("{memory} is no kind of memory for a pool"))),
        };
        let mut config = from_environment()?;
        if memory != PAGEPOOL_MEMORY_DEVICE {
            // The variable serves every pool of the process, and this key is for device memory.
            config.spill = Size::Bytes(0);
        }
        // SAFETY: the header asks for null or a C string.
        let settings = unsafe { text_of(settings) }?;
        config.apply_text(settings)?;
        warnings::print(&warnings::about(settings));
        let handle = Handle::new(RawPool::new(options.open(ordinal(device)?)?, &config)?);
        place.write(Box::into_raw(Box::new(pagepool_pool(AnyHandle::Cuda(handle)))));
        Ok(())
    })
}

/// Makes a pool on a simulated device of `capacity` bytes, for tests without a GPU. Its addresses
/// have no contents.
///
/// Each allocation and use queues work, which is pending until the pool waits for it or
/// `pagepool_finish_simulated_work` is called. A capture scope stands for the capture too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_create_simulated(
    capacity: usize,
    settings: *const c_char,
    pool: Option<&mut MaybeUninit<*mut pagepool_pool>>,
) -> pagepool_status {
    guarded(|| {
        let place = required(pool, "pool")?;
        // SAFETY: the header asks for null or a C string.
        let (pool, warnings) = simulated(capacity, unsafe { text_of(settings) }?)?;
        warnings::print(&warnings);
        place.write(Box::into_raw(Box::new(pool)));
        Ok(())
    })
}

/// Gives the warnings about the settings too.
pub(crate) fn simulated(capacity: usize, settings: &str) -> Outcome<(pagepool_pool, Vec<String>)> {
    let device = SimDevice::new(capacity);
    if capacity == 0 || device.properties().capacity != capacity {
        return Err(invalid("`capacity` must be above zero, and 64 TiB at most"));
    }
    let mut config = from_environment()?;
    config.apply_text(settings)?;
    let handle = Handle::new(RawPool::new(device, &config)?);
    Ok((pagepool_pool(AnyHandle::Sim(handle)), warnings::about(settings)))
}

/// Synchronises a simulated device.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_finish_simulated_work(pool: Option<&pagepool_pool>) -> pagepool_status {
    guarded(|| {
        let AnyHandle::Sim(handle) = &required(pool, "pool")?.0 else {
            return Err(invalid("the pool is not on a simulated device"));
        };
        handle.pool().check()?;
        handle.pool().backing().synchronize();
        Ok(())
    })
}

/// Frees a pool with all its buffers and graph memory, and waits for their work. No other call on
/// it may be under way, or come later. Null is ignored, and a shared pool is refused. In a
/// forked child it leaves the parent's pool alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_destroy(pool: *mut pagepool_pool) -> pagepool_status {
    guarded(|| {
        if crate::shared::is_shared(pool) {
            return Err(invalid("a shared pool lasts as long as the process; trim it instead"));
        }
        // SAFETY: the header asks for null or a pool.
        if unsafe { pool.as_ref() }.is_some_and(|pool| !pool.is_inherited()) {
            // SAFETY: it came from `Box::into_raw`, and the caller gives up the only use of it.
            drop(unsafe { Box::from_raw(pool) });
        }
        Ok(())
    })
}

/// Gives back memory that no buffer or graph needs, until at most `keep` bytes are reserved, and
/// waits for the work on it. `released` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_trim(
    pool: Option<&pagepool_pool>,
    keep: usize,
    released: Option<&mut MaybeUninit<usize>>,
) -> pagepool_status {
    guarded(|| {
        let bytes = with_handle!(pool, handle => handle.pool().trim_to(keep))?;
        released.map(|place| place.write(bytes));
        Ok(())
    })
}

/// Limits the pool to `bytes`, or with `SIZE_MAX` lifts that again. It never raises the pool past
/// its `limit` setting. Idle memory above the limit goes back at once.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_set_limit(
    pool: Option<&pagepool_pool>,
    bytes: usize,
) -> pagepool_status {
    guarded(|| with_handle!(pool, handle => handle.limit.set(handle.pool(), bytes)))
}

/// Lets the kernels of another device use the pool's memory, present and future. Its streams still
/// cannot be given to this pool.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_allow_peer(
    pool: Option<&pagepool_pool>,
    device: c_int,
) -> pagepool_status {
    guarded(|| {
        let AnyHandle::Cuda(handle) = &required(pool, "pool")?.0 else {
            return Err(invalid("a simulated device has no peers"));
        };
        Ok(handle.pool().backing().allow_peer(Cuda::new(ordinal(device)?)?.context())?)
    })
}

/// Marks the end of a step in the file of the `record` setting, and brings that up to date. Without
/// the setting it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_end_step(pool: Option<&pagepool_pool>) -> pagepool_status {
    guarded(|| Ok(with_handle!(pool, handle => handle.pool().end_step())?))
}
