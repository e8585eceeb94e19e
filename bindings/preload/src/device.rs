//! A shared pool, with what the driver has for its device.

use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pagepool::backing::cuda::Cuda;
use pagepool::raw::{RawPool, RawStream};
use pagepool::shared::{self, MAX_DEVICES};

use crate::driver::{self, Handle, Status, output, within};
use crate::launch;
use crate::report::{self, Reason};

const NON_BLOCKING: u32 = 1;

/// By ordinal. `None` is for a device whose pool could not be made.
static DEVICES: [OnceLock<Option<Device>>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// No later entry has been filled.
static END: AtomicUsize = AtomicUsize::new(0);

/// Held while a device is opened, so that it misses no grant of peer access.
pub fn opening() -> MutexGuard<'static, ()> {
    static OPENING: Mutex<()> = Mutex::new(());
    OPENING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Device {
    pub ordinal: i32,
    pub raw: &'static RawPool<Cuda>,
    /// The primary context, which the pool keeps alive.
    pub context: Handle,
    pub default_pool: Handle,
    /// A stream that waits for streams of other contexts, on the pool's behalf.
    pub relay: Handle,
    /// Set once a context has been reset in which the pool has events.
    pub was_reset: AtomicBool,
    /// Whether the pool is open to another device, and so has events in that one's context too.
    pub has_peers: AtomicBool,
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

    /// Those whose pool may still call the driver.
    #[inline]
    pub fn usable() -> impl Iterator<Item = &'static Self> {
        Self::all().filter(|device| !device.was_reset.load(Ordering::Acquire))
    }

    #[inline]
    pub fn find(context: Handle) -> Option<&'static Self> {
        Self::usable().find(|device| device.context == context)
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

    /// Like [`of`](Self::of), for any context of the device.
    ///
    /// # Safety
    ///
    /// The context is live.
    pub unsafe fn around(context: Handle) -> Option<&'static Self> {
        // SAFETY: the caller promises the context, and the primary one is active.
        unsafe { Self::of(device_and_primary(context).ok()?.1?).ok() }
    }

    fn open(ordinal: i32, context: Handle) -> Result<Self, Box<dyn Error>> {
        // SAFETY: the output is valid for a write.
        let default_pool =
            output(|pool| unsafe { driver::cuDeviceGetDefaultMemPool(pool, ordinal) })?;
        shared::configure(|config| config.apply_toml(launch::settings()))?;
        let raw = shared::pool(ordinal as usize)?;
        // What was passed to the driver may have left idle memory in its pool.
        raw.pool().set_reclaim_hook(move |_| {
            // SAFETY: a default pool is never destroyed.
            let _ = unsafe { driver::cuMemPoolTrimTo(default_pool, 0) };
            false
        });
        // SAFETY: the pool keeps the context alive, and the output is valid for a write.
        let relay =
            unsafe { within(context, || output(|s| driver::cuStreamCreate(s, NON_BLOCKING))) }?;
        let (was_reset, has_peers, has_waited, is_in_step, earlier_peaks) = Default::default();
        let device = Self {
            ordinal,
            raw,
            context,
            default_pool,
            relay,
            was_reset,
            has_peers,
            has_waited,
            is_in_step,
            earlier_peaks,
        };
        device.copy_peer_access().map(|()| device)
    }

    /// The pool's name for a stream.
    ///
    /// # Safety
    ///
    /// It is a live stream of this device's primary context.
    #[inline]
    pub unsafe fn stream(&self, handle: Handle) -> RawStream {
        // SAFETY: the caller promises the context, and `cuStreamDestroy_v2` retires the stream.
        let stream = unsafe { RawStream::new(handle.pointer()) };
        // The CUDA runtime could destroy it unseen. Drivers before CUDA 12.5 cannot allow for that.
        let _ = self.raw.allow_destruction(stream);
        stream
    }

    /// The device whose pool has `address`, in a live buffer or not. After a reset the driver may
    /// use such addresses again, so then only a live buffer counts.
    pub fn owning(address: u64) -> Option<&'static Self> {
        Self::all().find(|device| match device.was_reset.load(Ordering::Acquire) {
            true => device.raw.buffer_at(address).is_some(),
            false => device.raw.pool().page_at(address).is_some(),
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
