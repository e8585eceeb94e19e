//! Calls on a device's default memory pool, which cover the shared pool too.

use std::error::Error;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering;

use pagepool::backing::cuda::Cuda;

use crate::device::{self, Device};
use crate::driver::{self, Handle, Status, output};
use crate::report;

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED_NOW: u32 = 7;
const USED_PEAK: u32 = 8;

const LOCATION_DEVICE: i32 = 1;

/// The device whose default pool this is, if the driver's part of a call on it has succeeded.
fn after(status: Status, pool: Handle) -> Option<&'static Device> {
    Device::usable().find(|device| status == Status::SUCCESS && device.default_pool == pool)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolTrimTo(pool: Handle, keep: usize) -> Status {
    // SAFETY: the program's promises are passed on.
    let status = unsafe { driver::cuMemPoolTrimTo(pool, keep) };
    if let Some(device) = after(status, pool) {
        device.trim_to(keep);
    }
    status
}

/// At each wait the driver trims its pool to the release threshold, and programs size their caches
/// by what is free after that. Ours is trimmed only once a program looks.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status {
    // SAFETY: the output is valid for a write.
    let current = output(|ordinal| unsafe { driver::cuCtxGetDevice(ordinal) });
    if let Some(device) = Device::usable().find(|device| Ok(device.ordinal) == current)
        && device.has_waited.swap(false, Ordering::Relaxed)
        // SAFETY: a default pool is never destroyed, and this attribute is a 64-bit count.
        && let Ok(threshold) = output(|threshold: &mut u64| unsafe {
            let value = ptr::from_mut(threshold).cast();
            driver::cuMemPoolGetAttribute(device.default_pool, RELEASE_THRESHOLD, value)
        })
    {
        device.trim_to(threshold.try_into().unwrap_or(usize::MAX));
    }
    // SAFETY: the program's promises are passed on.
    unsafe { driver::cuMemGetInfo_v2(free, total) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolGetAttribute(pool: Handle, which: u32, value: *mut c_void) -> Status {
    // SAFETY: the program's promises are passed on.
    let status = unsafe { driver::cuMemPoolGetAttribute(pool, which, value) };
    let Some(device) = after(status, pool) else { return status };
    let usage = device.raw.pool().stats().total;
    let ours = match which {
        RESERVED_NOW => usage.reserved.now,
        RESERVED_PEAK => usage.reserved.peak,
        USED_NOW => usage.live.now,
        USED_PEAK => usage.live.peak,
        _ => return status,
    };
    // SAFETY: these attributes are 64-bit counts, and the driver has just written one there.
    unsafe { *value.cast::<u64>() += ours as u64 };
    status
}

/// Setting a peak resets it. The pool resets both together.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAttribute(
    pool: Handle,
    which: u32,
    value: *const c_void,
) -> Status {
    // SAFETY: the program's promises are passed on.
    let status = unsafe { driver::cuMemPoolSetAttribute(pool, which, value) };
    if let Some(device) = after(status, pool).filter(|_| matches!(which, RESERVED_PEAK | USED_PEAK))
    {
        for (earlier, peak) in device.earlier_peaks.iter().zip(device.peaks()) {
            earlier.fetch_max(peak, Ordering::Relaxed);
        }
        device.raw.pool().reset_peaks();
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAccess(
    pool: Handle,
    access: *const c_void,
    count: usize,
) -> Status {
    // SAFETY: the program's promises are passed on.
    let status = unsafe { driver::cuMemPoolSetAccess(pool, access, count) };
    let _opening = (status == Status::SUCCESS).then(device::opening);
    match after(status, pool).map(Device::copy_peer_access) {
        Some(Err(error)) => {
            report::warn(format_args!("cannot grant peer access: {error}"));
            Status::UNKNOWN
        }
        _ => status,
    }
}

impl Device {
    fn trim_to(&self, keep: usize) {
        if let Err(error) = self.raw.pool().trim_finished_to(keep) {
            report::warn_of(&error);
        }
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
                self.has_peers.store(true, Ordering::Release);
                self.raw.pool().backing().allow_peer(Cuda::new(peer as usize)?.context())?;
            }
        }
        Ok(())
    }
}
