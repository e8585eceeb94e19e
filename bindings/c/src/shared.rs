//! One pool of device memory for each device, for all the libraries in a process.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, OnceLock};

use pagepool::shared;

use crate::handle::Handle;
use crate::pools::{AnyHandle, ordinal, pagepool_pool};
use crate::settings::text_of;
use crate::status::{Outcome, guarded, invalid, pagepool_status, required};
use crate::warnings;

/// The shared pools are for the devices below this ordinal.
pub const PAGEPOOL_MAX_DEVICES: usize = 128;

const _: () = assert!(PAGEPOOL_MAX_DEVICES == shared::MAX_DEVICES);

/// C's handle for each of the library's shared pools.
static POOLS: [OnceLock<Arc<pagepool_pool>>; PAGEPOOL_MAX_DEVICES] =
    [const { OnceLock::new() }; PAGEPOOL_MAX_DEVICES];

pub(crate) fn is_shared(pool: *const pagepool_pool) -> bool {
    POOLS.iter().filter_map(OnceLock::get).any(|shared| ptr::eq(&**shared, pool))
}

/// Changes the settings of the shared pools, which start as `alignment=512, undeclared_use=true`
/// and then `PAGEPOOL_CONF`. Once one of them is made, any real change is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_configure_shared(settings: *const c_char) -> pagepool_status {
    guarded(|| {
        // SAFETY: the header asks for null or a C string.
        warnings::print(&configure(unsafe { text_of(settings) }?)?);
        Ok(())
    })
}

/// Gives the warnings about the settings.
pub(crate) fn configure(settings: &str) -> Outcome<Vec<String>> {
    shared::configure(|config| config.apply_text(settings))?;
    Ok(warnings::about(settings))
}

/// The pool of device memory that all users of this library in the process share, made now if need
/// be. It lasts as long as the process.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_shared(
    device: c_int,
    pool: Option<&mut MaybeUninit<*mut pagepool_pool>>,
) -> pagepool_status {
    guarded(|| {
        required(pool, "pool")?.write(Arc::as_ptr(self::pool(device)?).cast_mut());
        Ok(())
    })
}

pub(crate) fn pool(device: c_int) -> Outcome<&'static Arc<pagepool_pool>> {
    let ordinal = ordinal(device)?;
    let too_high = || invalid(format!("there is no shared pool for device {device}"));
    let slot = POOLS.get(ordinal).ok_or_else(too_high)?;
    if let Some(pool) = slot.get() {
        return Ok(pool);
    }
    let raw = shared::pool(ordinal)?;
    warnings::print(&warnings::about(""));
    // A forked child must not wait for a thread that was filling the slot.
    raw.pool().check()?;
    Ok(slot.get_or_init(|| Arc::new(pagepool_pool(AnyHandle::Cuda(Handle::new(raw.clone()))))))
}

/// The shared pool of a device if it has been made, and else null. It makes no CUDA context.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_find_shared(device: c_int) -> *mut pagepool_pool {
    find(device).map_or(ptr::null_mut(), |pool| Arc::as_ptr(pool).cast_mut())
}

pub(crate) fn find(device: c_int) -> Option<&'static Arc<pagepool_pool>> {
    POOLS.get(usize::try_from(device).ok()?)?.get()
}
