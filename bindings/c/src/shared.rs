//! One pool of device memory for each device, for all the libraries in a process.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use pagepool::Config;
use pagepool::backing::cuda::Cuda;

use crate::handle::Handle;
use crate::pools::{AnyHandle, ordinal, pagepool_pool};
use crate::settings::{from_environment, with_text};
use crate::shards::lock;
use crate::status::pagepool_status::PAGEPOOL_BAD_CONFIG;
use crate::status::{Failure, Outcome, guarded, invalid, pagepool_status, required};

/// The shared pools are for the devices below this ordinal.
pub const PAGEPOOL_MAX_DEVICES: usize = 128;

static POOLS: [OnceLock<Box<pagepool_pool>>; PAGEPOOL_MAX_DEVICES] =
    [const { OnceLock::new() }; PAGEPOOL_MAX_DEVICES];

/// Locked while a pool is made, so that the settings cannot change meanwhile.
static CONFIG: Mutex<Option<Config>> = Mutex::new(None);

fn or_default(config: Option<&Config>) -> Outcome<Config> {
    let mut base = Config::default();
    // What PyTorch, CuPy and the driver give, so kernels may have come to rely on it.
    base.alignment = 512;
    // Their own allocators leave memory with its stream, so programs use it on others unannounced.
    base.undeclared_use = true;
    config.cloned().map_or_else(|| from_environment(base), Ok)
}

pub(crate) fn config() -> Outcome<Config> {
    or_default(lock(&CONFIG).as_ref())
}

pub(crate) fn is_shared(pool: *const pagepool_pool) -> bool {
    POOLS.iter().filter_map(OnceLock::get).any(|shared| ptr::eq(&**shared, pool))
}

/// Changes the settings of the shared pools, which start as `alignment=512, undeclared_use=true`
/// and then `PAGEPOOL_CONF`. Once one of them is made, any real change is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_configure_shared(settings: *const c_char) -> pagepool_status {
    guarded(|| {
        let mut current = lock(&CONFIG);
        // SAFETY: the header asks for null or a C string.
        let changed = Some(unsafe { with_text(or_default(current.as_ref())?, settings) }?);
        if changed != *current && POOLS.iter().any(|pool| pool.get().is_some()) {
            let problem =
                "the pool is in use already; give its settings before the first allocation";
            return Err(Failure(PAGEPOOL_BAD_CONFIG, problem.into()));
        }
        *current = changed;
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
            // First, as it fails in a forked child, where the lock may be held for good.
            let (backing, mut current) = (Cuda::new(ordinal)?, lock(&CONFIG));
            if slot.get().is_none() {
                let config = or_default(current.as_ref())?;
                let handle = Handle::new(backing, config.clone())?;
                *current = Some(config);
                slot.get_or_init(|| Box::new(pagepool_pool(AnyHandle::Cuda(handle))));
            }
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
