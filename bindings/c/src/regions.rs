//! Regions, which C knows by their names.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pagepool::raw::RawStream;
use pagepool::{Region, RegionOptions, RegionStats};

use crate::device::Device;
use crate::figures::fill;
use crate::handle::Handle;
use crate::pools::{pagepool_pool, with_handle};
use crate::status::{Failure, Outcome, guarded, invalid, pagepool_status, required};

/// A pause lets the region's contents go, and so needs no time and no host memory.
pub const PAGEPOOL_REGION_DISCARD: c_int = 1;
/// Under the `spill` setting, the region's memory goes to the host in place of the rest.
pub const PAGEPOOL_REGION_COLD: c_int = 2;

/// Where the memory of one region is, in bytes.
#[repr(C)]
#[cfg_attr(feature = "python", derive(pyo3::IntoPyObject))]
pub struct pagepool_region_stats {
    /// Asked for by its buffers, wherever they lie.
    pub live: u64,
    /// On the device.
    pub reserved: u64,
    /// In host memory that stands in for the device's.
    pub spilled: u64,
    /// What a resume has to take from the device again.
    pub paused: u64,
    /// The host memory that holds its contents, or is kept for the next pause.
    pub backup: u64,
    /// 1 if it is paused, and else 0.
    pub is_paused: u64,
}

impl From<&RegionStats> for pagepool_region_stats {
    fn from(stats: &RegionStats) -> Self {
        Self {
            live: stats.live as u64,
            reserved: stats.reserved as u64,
            spilled: stats.spilled as u64,
            paused: stats.paused as u64,
            backup: stats.backup as u64,
            is_paused: stats.is_paused.into(),
        }
    }
}

/// # Safety
///
/// `name` is null, or a C string that outlives the result.
unsafe fn name_of<'a>(name: *const c_char) -> Outcome<&'a str> {
    // SAFETY: the caller promises a C string.
    let name = required((!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }), "region")?;
    name.to_str().map_err(|_| invalid("the region's name is not UTF-8"))
}

fn unknown(name: &str) -> Failure {
    invalid(format!("this pool has no region {name:?}"))
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn find<D: Device>(handle: &Handle<D>, name: *const c_char) -> Outcome<Option<Region<D>>> {
    if name.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise is passed on.
    let name = unsafe { name_of(name) }?;
    handle.pool().find_region(name).map(Some).ok_or_else(|| unknown(name))
}

/// Makes a region: a name for some of a pool's buffers. `flags` is 0, or `PAGEPOOL_REGION_*` joined
/// with `|`. Making it again with the same flags does no harm. The empty name stands for the
/// buffers that are in no region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_create_region(
    pool: Option<&pagepool_pool>,
    name: *const c_char,
    flags: c_int,
) -> pagepool_status {
    guarded(|| {
        if flags & !(PAGEPOOL_REGION_DISCARD | PAGEPOOL_REGION_COLD) != 0 {
            return Err(invalid(format!("{flags} are no flags of a region")));
        }
        let options = RegionOptions::default().discard(flags & PAGEPOOL_REGION_DISCARD != 0);
        let options = options.cold(flags & PAGEPOOL_REGION_COLD != 0);
        // SAFETY: the header asks for a C string.
        let name = unsafe { name_of(name) }?;
        with_handle!(pool, handle => Ok(handle.pool().region(name, options).map(drop)?))
    })
}

/// `pagepool_allocate`, in the region of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_allocate_in(
    pool: Option<&pagepool_pool>,
    region: *const c_char,
    bytes: usize,
    stream: *mut c_void,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagepool_status {
    guarded(|| {
        let place = required(pointer, "pointer")?;
        let address = with_handle!(pool, handle => {
            // SAFETY: the header asks for a C string, and for such a stream.
            let (region, stream) = unsafe { (find(handle, region)?, RawStream::new(stream)) };
            handle.allocate_in(&required(region, "region")?, bytes, stream)?
        });
        place.write(ptr::with_exposed_provenance_mut(address as usize));
        Ok(())
    })
}

/// Waits for all queued work, and gives the memory of a region to the device; with null, that of
/// the whole pool. Addresses stay, and contents go to the host unless the region discards them.
///
/// No other thread may use that memory or allocate in it during the call, and no work may use it
/// until the resume. Its buffers may be freed. After an error nothing is paused or lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_pause(
    pool: Option<&pagepool_pool>,
    region: *const c_char,
) -> pagepool_status {
    // SAFETY: the header asks for null or a C string, and for what a pause needs.
    guarded(|| unsafe {
        with_handle!(pool, handle => {
            Ok(find(handle, region)?.map_or_else(|| handle.pool().pause(), |it| it.pause())?)
        })
    })
}

/// Undoes the pause of a region, or with null of all that is paused. After an error the contents
/// are whole, and the call can be tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_resume(
    pool: Option<&pagepool_pool>,
    region: *const c_char,
) -> pagepool_status {
    guarded(|| {
        with_handle!(pool, handle => {
            // SAFETY: the header asks for null or a C string.
            let region = unsafe { find(handle, region) }?;
            Ok(region.map_or_else(|| handle.pool().resume(), |it| it.resume())?)
        })
    })
}

/// Under the `spill` setting, puts cold memory on the host in place of the rest, and brings it back
/// when there is room. Call it once in each step. It moves the memory of one region, or with null
/// any, and no other thread may use that or allocate in it during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_rebalance(
    pool: Option<&pagepool_pool>,
    region: *const c_char,
) -> pagepool_status {
    // SAFETY: the header asks for null or a C string, and for what a rebalancing needs.
    guarded(|| unsafe {
        with_handle!(pool, handle => {
            Ok(find(handle, region)?.map_or_else(|| handle.pool().rebalance(), |it| it.rebalance())?)
        })
    })
}

/// Whether the host memory of a pause stays after the resume, to make the next pause quicker.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_keep_backups(
    pool: Option<&pagepool_pool>,
    keep: c_int,
) -> pagepool_status {
    guarded(|| with_handle!(pool, handle => Ok(handle.pool().set_keep_backups(keep != 0)?)))
}

/// Fills the first `size` bytes of `*stats` for the region of that name. Give `sizeof *stats`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_get_region_stats(
    pool: Option<&pagepool_pool>,
    region: *const c_char,
    stats: *mut pagepool_region_stats,
    size: usize,
) -> pagepool_status {
    guarded(|| {
        // SAFETY: the header asks for a C string.
        let name = unsafe { name_of(region) }?;
        let all = with_handle!(pool, handle => handle.pool().stats().regions);
        let found = all.iter().find(|it| it.name == name).ok_or_else(|| unknown(name))?;
        // SAFETY: the header asks for `size` bytes to write to.
        unsafe { fill(stats, size, &found.into()) }
    })
}
