//! One pool of device memory for each device, for all the libraries in a process.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use pagepool::shared;

use crate::handle::Handle;
use crate::pools::{AnyHandle, ordinal, pagepool_pool};
use crate::settings::text_of;
use crate::status::{guarded, invalid, pagepool_status, required};
use crate::warnings::warn_about;

/// The shared pools are for the devices below this ordinal.
pub const PAGEPOOL_MAX_DEVICES: usize = 128;

const _: () = assert!(PAGEPOOL_MAX_DEVICES == shared::MAX_DEVICES);

/// C's handle for each of the library's shared pools.
static POOLS: [OnceLock<Box<pagepool_pool>>; PAGEPOOL_MAX_DEVICES] =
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
        let text = unsafe { text_of(settings) }?;
        shared::configure(|config| config.apply_text(text))?;
        warn_about(text);
        Ok(())
    })
}

/// The pool of device memory that all users of this library in the process share, made now if need
/// be. It lasts as long as the process.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_shared(
    device: c_int,
    pool: Option<&mut MaybeUninit<*mut pagepool_pool>>,
) -> pagepool_status {
    guarded(|| {
        let (place, ordinal) = (required(pool, "pool")?, ordinal(device)?);
        let too_high = || invalid(format!("there is no shared pool for device {device}"));
        let slot = POOLS.get(ordinal).ok_or_else(too_high)?;
        if slot.get().is_none() {
            let raw = shared::pool(ordinal)?;
            warn_about("");
            // A forked child must not wait for a thread that was filling the slot.
            raw.pool().check()?;
            slot.get_or_init(|| Box::new(pagepool_pool(AnyHandle::Cuda(Handle::new(raw.clone())))));
        }
        place.write(pagepool_find_shared(device));
        Ok(())
    })
}

/// The shared pool of a device if it has been made, and else null. It makes no CUDA context.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_find_shared(device: c_int) -> *mut pagepool_pool {
    let pool = usize::try_from(device).ok().and_then(|ordinal| POOLS.get(ordinal)?.get());
    pool.map_or(ptr::null_mut(), |pool| ptr::from_ref(&**pool).cast_mut())
}
