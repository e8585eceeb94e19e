//! One pool of device memory for each device, for all the libraries in a program.
//!
//! Libraries that each make a pool of their own cannot reuse each other's idle memory. These pools
//! are in the devices' primary contexts, and last as long as the process. Each linked copy of this
//! crate has its own.
//!
//! On Linux they also give their idle memory to the same user's other processes on the device: at
//! once when one of those would run out, and otherwise by [sweeps](crate::Config::sweep_interval).
//! `PAGEPOOL_NEIGHBOURS=0` turns both off.
//!
//! Those processes must be in one network namespace. One that is asked waits up to 2 s for the work
//! that holds its idle memory. One that has not answered is not waited for again until it does.
//!
//! ```no_run
//! use pagepool::{raw::RawStream, shared};
//!
//! shared::configure(|config| config.set("limit", "90%"))?;
//! let pool = shared::pool(0)?;
//! let address = pool.allocate(64 << 20, RawStream::PER_THREAD)?;
//! pool.free(address)?;
//! # Ok::<(), pagepool::Error>(())
//! ```

use std::fmt;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, OnceLock};

use crate::backing::BackingError;
#[cfg(target_os = "linux")]
use crate::backing::cuda::processes::neighbours;
use crate::backing::cuda::{Cuda, watch};
use crate::config::{Config, ConfigError};
use crate::error::Result;
use crate::raw::RawPool;
use crate::sync::lock;

/// There are shared pools for the devices below this ordinal.
pub const MAX_DEVICES: usize = 128;

static POOLS: [OnceLock<RawPool<Cuda>>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];

/// Locked while a pool is made, so that the settings cannot change meanwhile.
static CONFIG: Mutex<Option<Config>> = Mutex::new(None);

fn lock_config() -> MutexGuard<'static, Option<Config>> {
    lock(&CONFIG)
}

fn or_default(config: Option<&Config>) -> Result<Config, ConfigError> {
    if let Some(config) = config {
        return Ok(config.clone());
    }
    let mut config = Config::for_frameworks();
    config.apply_env().map(|()| config)
}

/// The settings that the shared pools have, or will have. They start as the defaults with
/// `alignment=512, undeclared_use=true`, and then `PAGEPOOL_CONF`.
pub fn config() -> Result<Config, ConfigError> {
    or_default(lock_config().as_ref())
}

/// Changes those settings. Once a shared pool is made, any real change is an error.
///
/// `change` runs under a lock, so it must not call into this module.
pub fn configure(
    change: impl FnOnce(&mut Config) -> Result<(), ConfigError>,
) -> Result<(), ConfigError> {
    let mut current = lock_config();
    let mut changed = or_default(current.as_ref())?;
    change(&mut changed)?;
    changed.validate()?;
    if current.as_ref() != Some(&changed) && POOLS.iter().any(|pool| pool.get().is_some()) {
        let problem = "the pool is in use already; give its settings before the first allocation";
        return Err(ConfigError { key: None, problem: problem.into() });
    }
    *current = Some(changed);
    // The framework's context comes before the first pool, and may lack room already.
    #[cfg(target_os = "linux")]
    neighbours::join();
    Ok(())
}

/// The shared pool of the device with this ordinal, made now if need be.
pub fn pool(ordinal: usize) -> Result<&'static RawPool<Cuda>> {
    let too_high =
        || BackingError::Unavailable(format!("there is no shared pool for device {ordinal}"));
    let slot = POOLS.get(ordinal).ok_or_else(too_high)?;
    if let Some(pool) = slot.get() {
        return Ok(pool);
    }
    #[cfg(target_os = "linux")]
    let has_neighbours = neighbours::join();
    // The device first, as that fails in a forked child, where the lock may be held for good.
    let (backing, mut current) = (Cuda::new(ordinal)?, lock_config());
    if let Some(pool) = slot.get() {
        return Ok(pool);
    }
    let config = or_default(current.as_ref())?;
    let pool = RawPool::new(backing, &config)?;
    #[cfg(target_os = "linux")]
    if has_neighbours && let Err(error) = serve_neighbours(pool.pool()) {
        // The pool is open, and its recording has begun, so it does without.
        warn(format_args!(
            "idle memory will not go back by itself, or to other processes: {error}"
        ));
    }
    *current = Some(config);
    if let Some(why) = watch::blindness().filter(|_| POOLS.iter().all(|pool| pool.get().is_none()))
    {
        warn_of_blindness(why);
    }
    Ok(slot.get_or_init(|| pool))
}

#[cfg(target_os = "linux")]
fn serve_neighbours(pool: &crate::Pool<Cuda>) -> Result<()> {
    let (device, asked, swept) = (pool.backing().context().cu_device(), pool.clone(), pool.clone());
    neighbours::serve(device, move || asked.spare_idle(), move || swept.sweep_by_time())
        .map_err(crate::Error::Thread)
}

/// On stderr, since the programs that use these pools seldom keep a log of ours.
fn warn(text: fmt::Arguments<'_>) {
    // There is nowhere to report a failure to write this.
    let _ = writeln!(io::stderr(), "pagepool: warning: {text}");
}

fn warn_of_blindness(why: &str) {
    warn(format_args!(
        "it cannot see the driver's calls: {why}. So memory stays with its \
         stream until a trim, which can take several times as much with several streams, and a \
         library that runs out is not given idle memory. To see them it needs Linux on x86-64 or \
         AArch64, leave to change its own process's code, a driver that it knows, and \
         PAGEPOOL_WATCH_DRIVER unset."
    ));
}

/// The shared pool of a device, if it has been made. It makes no CUDA context.
#[inline]
pub fn find(ordinal: usize) -> Option<&'static RawPool<Cuda>> {
    POOLS.get(ordinal)?.get()
}
