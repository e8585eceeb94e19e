//! Pinned host memory, by the plain calls.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;

use crate::backing::cuda::driver::context::call;
use crate::backing::{BackingError, Result};
use crate::size::MIB;
use crate::sync::Mutex;

/// Allocations from this size on are checked against the host's free memory first. Beside the time
/// to pin that much, the check costs little.
const CHECKED_SIZE: usize = 2 * MIB;

#[derive(Debug)]
pub(crate) struct Pinned {
    flags: u32,
    aliases: Mutex<Aliases>,
}

/// The allocations that the device sees at another address than the CPU does, as it may
/// write-combined ones. Each map gives the other address and the size.
#[derive(Debug, Default)]
struct Aliases {
    by_device: BTreeMap<u64, (u64, usize)>,
    by_host: BTreeMap<u64, (u64, usize)>,
}

fn translate(aliases: &BTreeMap<u64, (u64, usize)>, address: u64) -> u64 {
    let below = aliases.range(..=address).next_back();
    let alias = below.filter(|(start, (_, bytes))| address - **start < *bytes as u64);
    alias.map_or(address, |(start, (other, _))| other + (address - start))
}

impl Pinned {
    pub fn new(write_combined: bool) -> Self {
        let mode = if write_combined { sys::CU_MEMHOSTALLOC_WRITECOMBINED } else { 0 };
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP | mode;
        Self { flags, aliases: Mutex::default() }
    }

    /// The device's address of new memory. A context must be current, here and for the free.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (mut pointer, mut address) = (ptr::null_mut::<c_void>(), 0);
        // SAFETY: both are valid for a write, and nothing has used the memory that a failure frees.
        unsafe {
            call!(cuMemHostAlloc(&mut pointer, bytes, self.flags))?;
            call!(cuMemHostGetDevicePointer_v2(&mut address, pointer, 0)).inspect_err(|_| {
                sys::cuMemFreeHost(pointer);
            })?;
        }
        let host = pointer.expose_provenance() as u64;
        if host != address {
            self.add_alias(address, host, bytes);
        }
        Ok(address)
    }

    fn add_alias(&self, on_device: u64, on_host: u64, bytes: usize) {
        let mut aliases = self.aliases.lock();
        aliases.by_device.insert(on_device, (on_host, bytes));
        aliases.by_host.insert(on_host, (on_device, bytes));
    }

    /// # Safety
    ///
    /// `address` is a live allocation of ours, which nothing uses.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        // Remove the alias first: once the memory is free, another thread may get either address.
        let mut aliases = self.aliases.lock();
        let alias = aliases.by_device.remove(&address);
        let host = alias.map_or(address, |(host, _)| host);
        aliases.by_host.remove(&host);
        drop(aliases);
        // SAFETY: the caller's promise is passed on.
        let freed =
            unsafe { call!(cuMemFreeHost(ptr::with_exposed_provenance_mut(host as usize))) };
        if let (Err(_), Some((_, bytes))) = (&freed, alias) {
            self.add_alias(address, host, bytes);
        }
        freed
    }

    pub fn host_address(&self, on_device: u64) -> u64 {
        translate(&self.aliases.lock().by_device, on_device)
    }

    pub fn device_address(&self, on_host: u64) -> u64 {
        translate(&self.aliases.lock().by_host, on_host)
    }
}

/// The host's available and total memory, within a container's limit.
pub(crate) fn free_and_total() -> Result<(usize, usize)> {
    let unknown = |why| BackingError::Failed(format!("cannot tell the host's memory: {why}"));
    let mut system = sysinfo::System::new().map_err(|error| unknown(error.to_string()))?;
    system.refresh_memory();
    let (mut free, mut total) = (system.available_memory(), system.total_memory());
    if total == 0 {
        return Err(unknown("the system reports none".into()));
    }
    if let Some(group) = system.cgroup_limits() {
        // Not its `free_memory`, which counts the page cache as used.
        free = free.min(group.total_memory.saturating_sub(group.rss));
        total = total.min(group.total_memory);
    }
    Ok((free as usize, total as usize))
}

/// Refuses more than the host has free, since the system may kill the process rather than refuse.
pub(crate) fn check_room(bytes: usize) -> Result<()> {
    if bytes >= CHECKED_SIZE && free_and_total().is_ok_and(|(free, _)| bytes > free) {
        return Err(BackingError::OutOfMemory);
    }
    Ok(())
}
