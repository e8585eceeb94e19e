//! A shared pool, with what the driver has for its device.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use pagepool::backing::cuda::{Cuda, watch};
use pagepool::lock;
use pagepool::raw::RawPool;
use pagepool::shared::{self, MAX_DEVICES};

use crate::driver::{self, Handle, Status, output, within};
use crate::launch;
use crate::report::{self, Reason};

/// By ordinal. `None` is for a device whose pool could not be made.
static DEVICES: [OnceLock<Option<Device>>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// No later entry has been filled.
static END: AtomicUsize = AtomicUsize::new(0);

/// Held while a device is opened, so that it misses no grant of peer access.
pub fn opening() -> MutexGuard<'static, ()> {
    static OPENING: Mutex<()> = Mutex::new(());
    lock(&OPENING)
}

pub struct Device {
    pub ordinal: i32,
    pub raw: &'static RawPool<Cuda>,
    /// The primary context, which the pool keeps alive.
    pub context: Handle,
    pub default_pool: Handle,
    /// The buffers that have been freed since the pool was lost, and that it still lists.
    freed_since_loss: Mutex<BTreeSet<u64>>,
    /// Whether the program has waited for the device since it last asked what is free.
    pub has_waited: AtomicBool,
    /// Whether anything has been served since the last mark of a recording.
    pub is_in_step: AtomicBool,
    /// The peaks of live and reserved bytes before the program last reset them.
    pub earlier_peaks: [AtomicUsize; 2],
}

impl Device {
    /// The devices that have a pool.
    #[inline]
    pub fn all() -> impl Iterator<Item = &'static Self> {
        DEVICES[..END.load(Ordering::Acquire)].iter().filter_map(|slot| slot.get()?.as_ref())
    }

    #[inline]
    pub fn find(context: Handle) -> Option<&'static Self> {
        Self::all().find(|device| device.context == context)
    }

    /// The device whose primary context this is, opened now if need be.
    ///
    /// # Safety
    ///
    /// The context is live.
    #[inline]
    pub unsafe fn of(context: Handle) -> Result<&'static Self, Reason> {
        // SAFETY: the caller's promise is passed on.
        Self::find(context).map_or_else(|| unsafe { Self::of_new(context) }, Ok)
    }

    #[cold]
    unsafe fn of_new(context: Handle) -> Result<&'static Self, Reason> {
        // SAFETY: the caller promises the context.
        let (ordinal, primary) = unsafe { device_and_primary(context) }?;
        if primary != Some(context) {
            return Err(Reason::OwnContext);
        }
        let slot = DEVICES.get(ordinal as usize).ok_or(Reason::Failure)?;
        let _opening = opening();
        slot.get_or_init(|| {
            let warn = |error| report::warn(format_args!("cuda:{ordinal} is not served: {error}"));
            Self::open(ordinal, context).map_err(warn).ok()
        });
        END.fetch_max(ordinal as usize + 1, Ordering::Release);
        Self::find(context).ok_or(Reason::Failure)
    }

    fn open(ordinal: i32, context: Handle) -> Result<Self, Box<dyn Error>> {
        if let Some(why) = watch::blindness() {
            return Err(why.into());
        }
        // SAFETY: the output is valid for a write.
        let default_pool =
            output(|pool| unsafe { driver::cuDeviceGetDefaultMemPool(pool, ordinal) })?;
        shared::configure(|config| config.apply_toml(launch::settings()))?;
        let raw = shared::pool(ordinal as usize)?;
        raw.pool().make_drops_final();
        // What was passed to the driver may have left idle memory in its pool.
        raw.pool().set_reclaim_hook(move |_| {
            // SAFETY: a default pool is never destroyed.
            let _ = unsafe { driver::cuMemPoolTrimTo(default_pool, 0) };
            false
        });
        let device = Self {
            ordinal,
            raw,
            context,
            default_pool,
            freed_since_loss: Mutex::default(),
            has_waited: AtomicBool::new(false),
            is_in_step: AtomicBool::new(false),
            earlier_peaks: Default::default(),
        };
        device.copy_peer_access().map(|()| device)
    }

    /// The device whose pool has `address`, in a live buffer or not, for a free of that address.
    pub fn freeing(address: u64) -> Option<&'static Self> {
        Self::all().find(|device| match device.raw.pool().check() {
            Ok(()) => device.raw.pool().page_at(address).is_some(),
            // A reset may have taken the memory, and the driver then uses its addresses again.
            Err(_) => {
                let mut freed = lock(&device.freed_since_loss);
                device.raw.buffer_at(address).is_some() && freed.insert(address)
            }
        })
    }
}

/// The ordinal of the context's device, and that device's primary context if it is active.
///
/// # Safety
///
/// The context is live.
unsafe fn device_and_primary(context: Handle) -> Result<(i32, Option<Handle>), Status> {
    // SAFETY: the caller promises the context, the outputs are valid for a write, and the release
    // undoes the retain.
    unsafe {
        let device = within(context, || output(|device| driver::cuCtxGetDevice(device)))?;
        // Retaining an inactive primary context would make one, which takes time and memory.
        if output(|active| driver::cuDevicePrimaryCtxGetState(device, &mut 0, active))? == 0 {
            return Ok((device, None));
        }
        let primary = output(|primary| driver::cuDevicePrimaryCtxRetain(primary, device))?;
        driver::cuDevicePrimaryCtxRelease_v2(device).check()?;
        Ok((device, Some(primary)))
    }
}
