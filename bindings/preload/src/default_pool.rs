//! Calls on a device's default memory pool, which cover the shared pool too.

use std::error::Error;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering;

use pagepool::backing::cuda::Cuda;
use pagepool::backing::cuda::watch::Hook;
use pagepool::driver_hooks;

use crate::device::{self, Device};
use crate::driver::{self, Handle, Status, output};
use crate::report;

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED_NOW: u32 = 7;
const USED_PEAK: u32 = 8;

const LOCATION_DEVICE: i32 = 1;

pub fn hooks() -> impl Iterator<Item = Hook> {
    driver_hooks! {
        [cuMemPoolTrimTo] (pool: Handle, keep: usize) |call| {
            then_ours(call.pass(), pool, |device| device.trim_to(keep))
        };

        [cuMemGetInfo_v2] (free: usize, total: usize) |call| {
            trim_to_threshold();
            call.pass()
        };

        [cuMemPoolGetAttribute] (pool: Handle, which: u32, value: *mut c_void) |call| {
            // SAFETY: the driver has just written the attribute there.
            then_ours(call.pass(), pool, |device| unsafe { device.add_to_attribute(which, value) })
        };

        // Setting a peak resets it. The pool resets both together.
        [cuMemPoolSetAttribute] (pool: Handle, which: u32, value: usize) |call| {
            let is_peak = matches!(which, RESERVED_PEAK | USED_PEAK);
            then_ours(call.pass(), pool, |device| if is_peak { device.reset_peaks() })
        };

        [cuMemPoolSetAccess] (pool: Handle, access: usize, count: usize) |call| {
            follow_grant(call.pass(), pool)
        };
    }
}

/// Does our part of a call on a default pool, if the driver's part has succeeded.
fn then_ours(status: u32, pool: Handle, ours: impl FnOnce(&'static Device)) -> u32 {
    let is_its =
        |device: &&Device| Status(status) == Status::SUCCESS && device.default_pool == pool;
    Device::all().find(is_its).map(ours);
    status
}

/// At each wait the driver trims its pool to the release threshold, and programs size their caches
/// by what is free after that. Ours is trimmed only once a program looks.
fn trim_to_threshold() {
    // SAFETY: the output is valid for a write.
    let current = || output(|ordinal| unsafe { driver::cuCtxGetDevice(ordinal) });
    if let Some(device) = Device::all().find(|device| Ok(device.ordinal) == current())
        && device.has_waited.swap(false, Ordering::Relaxed)
        // SAFETY: a default pool is never destroyed, and this attribute is a 64-bit count.
        && let Ok(threshold) = output(|threshold: &mut u64| unsafe {
            let value = ptr::from_mut(threshold).cast();
            driver::cuMemPoolGetAttribute(device.default_pool, RELEASE_THRESHOLD, value)
        })
    {
        device.trim_to(threshold.try_into().unwrap_or(usize::MAX));
    }
}

fn follow_grant(status: u32, pool: Handle) -> u32 {
    let (_opening, mut granted) = (device::opening(), Ok(()));
    then_ours(status, pool, |device| granted = device.copy_peer_access());
    let Err(error) = granted else { return status };
    report::warn(format_args!("cannot grant peer access: {error}"));
    Status::UNKNOWN.0
}

impl Device {
    fn trim_to(&self, keep: usize) {
        if let Err(error) = self.raw.pool().trim_finished_to(keep) {
            report::warn_of(&error);
        }
    }

    /// # Safety
    ///
    /// `value` holds the default pool's attribute `which`, and is valid for a write.
    unsafe fn add_to_attribute(&self, which: u32, value: *mut c_void) {
        let usage = self.raw.pool().stats().total;
        let ours = match which {
            RESERVED_NOW => usage.reserved.now,
            RESERVED_PEAK => usage.reserved.peak,
            USED_NOW => usage.live.now,
            USED_PEAK => usage.live.peak,
            _ => return,
        };
        // SAFETY: these attributes are 64-bit counts, and the caller promises the place.
        unsafe { *value.cast::<u64>() += ours as u64 };
    }

    fn reset_peaks(&self) {
        for (earlier, peak) in self.earlier_peaks.iter().zip(self.peaks()) {
            earlier.fetch_max(peak, Ordering::Relaxed);
        }
        self.raw.pool().reset_peaks();
    }

    /// The peaks of live and reserved bytes, whatever the program has reset.
    pub fn peaks(&self) -> [usize; 2] {
        let usage = self.raw.pool().stats().total;
        let [live, reserved] =
            self.earlier_peaks.each_ref().map(|peak| peak.load(Ordering::Relaxed));
        [live.max(usage.live.peak), reserved.max(usage.reserved.peak)]
    }

    /// Opens the shared pool to each device that may use the default pool. No grant is taken back.
    pub fn copy_peer_access(&self) -> Result<(), Box<dyn Error>> {
        // SAFETY: the output is valid for a write.
        let count = output(|count| unsafe { driver::cuDeviceGetCount(count) })?;
        for peer in (0..count).filter(|peer| *peer != self.ordinal) {
            let place = [LOCATION_DEVICE, peer];
            // SAFETY: a default pool is never destroyed, and `place` is a `CUmemLocation`.
            let get = |flags: &mut _| unsafe {
                driver::cuMemPoolGetAccess(flags, self.default_pool, &place)
            };
            if output(get)? != 0 {
                self.raw.pool().backing().allow_peer(Cuda::new(peer as usize)?.context())?;
            }
        }
        Ok(())
    }
}
