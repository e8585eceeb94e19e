//! What C reads of a pool: its stats, and what lies at an address.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pagepool::{Buffer, MemoryKind, Stats};

use crate::device::Device;
use crate::handle::Handle;
use crate::internal::tensors;
use crate::pools::{self, AnyHandle, pagepool_pool, with_handle};
use crate::status::{Outcome, guarded, invalid, keep, pagepool_status, required};

/// A pool's figures. Peaks are since it was made, or since `pagepool_reset_peaks`.
#[repr(C)]
#[cfg_attr(feature = "python", derive(pyo3::IntoPyObject))]
pub struct pagepool_stats {
    /// Bytes asked for by buffers that are not freed.
    pub live: u64,
    /// Their peak.
    pub peak_live: u64,
    /// Bytes taken from the driver.
    pub reserved: u64,
    /// Their peak.
    pub peak_reserved: u64,
    /// Reserved bytes that are idle.
    pub cached: u64,
    /// Reserved bytes that wait for the device before they can be reused or released.
    pub pending: u64,
    /// Reserved bytes that no buffer has, but that graph memory keeps.
    pub kept_for_graphs: u64,
    /// The most that the pool may reserve now: its limit, or else `capacity`.
    pub limit: u64,
    /// The bytes of the device; for pinned memory, of the host.
    pub capacity: u64,
    /// Requests served from memory that the pool had ready.
    pub hits: u64,
    /// Requests that needed a memory call of the driver.
    pub misses: u64,
    /// Pieces of memory taken from the driver.
    pub driver_allocations: u64,
    /// Pieces of memory given back to the driver.
    pub driver_frees: u64,
    /// Times the arena mapped a chunk at a new address.
    pub chunk_moves: u64,
    /// Sweeps run.
    pub sweeps: u64,
    /// Times the pool made one stream wait for another.
    pub stream_waits: u64,
    /// Times the pool blocked the host on the device.
    pub host_waits: u64,
    /// Wall time in the driver's memory calls and in host waits.
    pub driver_nanoseconds: u64,
    /// The graph captures that are running now, or have a scope open.
    pub open_captures: u64,
    /// Host memory that stands in for the device's, by the `spill` setting. It is not `reserved`.
    pub spilled: u64,
    /// Its peak.
    pub peak_spilled: u64,
    /// Requests that the device had no room for, and that were served by spilling.
    pub spills: u64,
    /// Bytes in the pages that other libraries have asked the driver about, which stay in place.
    pub registered: u64,
    /// Bytes that pauses have given to the device. They are not `reserved`, but still `live` or `cached`.
    pub paused: u64,
    /// Host memory that holds the contents of paused buffers, or is kept for the next pause.
    pub backups: u64,
}

/// What lies at an address.
#[repr(C)]
pub struct pagepool_pointer_info {
    /// The start of the buffer around it, or else of the page or the driver's allocation.
    pub base: *mut c_void,
    /// The bytes from `base` on; 0 for pageable memory.
    pub bytes: usize,
    /// One of `PAGEPOOL_MEMORY_*`.
    pub memory: c_int,
    /// The ordinal of its device, or -1.
    pub device: c_int,
    /// 1 if it is this pool's memory, and else 0.
    pub pooled: c_int,
    /// 1 if it is in a live buffer of this pool, and else 0.
    pub live: c_int,
}

/// Fills the first `size` bytes of `*stats`. Give `sizeof *stats`, so that the struct can grow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_get_stats(
    pool: Option<&pagepool_pool>,
    stats: *mut pagepool_stats,
    size: usize,
) -> pagepool_status {
    // SAFETY: the header asks for `size` bytes to write to.
    guarded(|| unsafe {
        fill(stats, size, &with_handle!(pool, handle => stats_of(handle, &handle.pool().stats())))
    })
}

/// The figures of the pool and of each bucket, as a table for people. The text lasts until this
/// thread's next call of this function.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_summary(
    pool: Option<&pagepool_pool>,
    text: Option<&mut MaybeUninit<*const c_char>>,
) -> pagepool_status {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    guarded(|| {
        let table = with_handle!(pool, handle => handle.pool().stats().to_string());
        required(text, "text")?.write(keep(&TEXT, &table));
        Ok(())
    })
}

/// Sets each peak to its current value.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_reset_peaks(pool: Option<&pagepool_pool>) -> pagepool_status {
    guarded(|| {
        with_handle!(pool, handle => handle.pool().reset_peaks());
        Ok(())
    })
}

/// Says what lies at any address: this pool's memory, other CUDA memory, or ordinary host memory.
/// Give `sizeof *info` as `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_lookup(
    pool: Option<&pagepool_pool>,
    pointer: *const c_void,
    info: *mut pagepool_pointer_info,
    size: usize,
) -> pagepool_status {
    guarded(|| {
        let address = pointer.addr() as u64;
        let buffer = with_handle!(pool, handle => handle.raw.buffer_at(address));
        let buffer = buffer.or_else(|| {
            let span =
                |tensor: &Buffer<_>| tensor.address()..tensor.address() + tensor.len() as u64;
            tensors::with_tensor_at(pool?, address, span).filter(|span| span.contains(&address))
        });
        let buffer = buffer.map(|buffer| (buffer.start, buffer.count()));
        let (kind, device, pooled, around) = match &required(pool, "pool")?.0 {
            AnyHandle::Cuda(handle) => {
                let found = handle.pool().pointer_info(address)?;
                (found.kind, found.device, found.pooled, (found.base, found.size))
            }
            AnyHandle::Sim(handle) => match handle.pool().page_at(address) {
                Some(page) => (MemoryKind::Device, Some(0), true, (page.start, page.count())),
                None => (MemoryKind::Pageable, None, false, (address, 0)),
            },
        };
        let (base, bytes) = buffer.unwrap_or(around);
        let found = pagepool_pointer_info {
            base: ptr::with_exposed_provenance_mut(base as usize),
            bytes,
            memory: match kind {
                MemoryKind::Device => pools::PAGEPOOL_MEMORY_DEVICE,
                MemoryKind::Pinned => pools::PAGEPOOL_MEMORY_PINNED,
                MemoryKind::Managed => pools::PAGEPOOL_MEMORY_MANAGED,
                _ => pools::PAGEPOOL_MEMORY_PAGEABLE,
            },
            device: device.map_or(-1, |ordinal| ordinal as c_int),
            pooled: pooled.into(),
            live: buffer.is_some().into(),
        };
        // SAFETY: the header asks for `size` bytes to write to.
        unsafe { fill(info, size, &found) }
    })
}

pub(crate) fn stats_of<D: Device>(handle: &Handle<D>, stats: &Stats) -> pagepool_stats {
    let capacity = handle.pool().backing().properties().capacity;
    let total = stats.total;
    pagepool_stats {
        live: total.live.now as u64,
        peak_live: total.live.peak as u64,
        reserved: total.reserved.now as u64,
        peak_reserved: total.reserved.peak as u64,
        cached: total.cached.now as u64,
        pending: total.pending.now as u64,
        kept_for_graphs: stats.kept_for_graphs.now as u64,
        limit: handle.limit.whole(handle.pool()).unwrap_or(capacity) as u64,
        capacity: capacity as u64,
        hits: total.hits,
        misses: total.misses,
        driver_allocations: total.driver_allocations,
        driver_frees: total.driver_frees,
        chunk_moves: stats.chunk_moves,
        sweeps: stats.sweeps,
        stream_waits: stats.stream_waits,
        host_waits: stats.host_waits,
        driver_nanoseconds: stats.driver_time.as_nanos() as u64,
        open_captures: handle.pool().open_captures() as u64,
        spilled: stats.spilled.now as u64,
        peak_spilled: stats.spilled.peak as u64,
        spills: stats.spills,
        registered: stats.registered as u64,
        paused: stats.paused as u64,
        backups: stats.backups as u64,
    }
}

/// Writes as much of `value` as the caller's version of the struct has, and zeros for any more.
///
/// # Safety
///
/// `target` is null, or valid for writes of `size` bytes.
pub(crate) unsafe fn fill<T>(target: *mut T, size: usize, value: &T) -> Outcome {
    if target.is_null() {
        return Err(invalid("the struct to fill is null"));
    }
    let target = target.cast::<u8>();
    // SAFETY: both stay within `size` bytes, and `value` is a local that the caller cannot reach.
    unsafe {
        target.write_bytes(0, size);
        target.copy_from_nonoverlapping(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}
