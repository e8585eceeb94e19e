//! Pinned host memory, by the plain calls.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use rangemap::RangeMap;

use crate::backing::Result;
use crate::backing::cuda::driver::api;
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct Pinned {
    flags: u32,
    /// The device may see write-combined memory at another address than the CPU does.
    to_host: Offsets,
    to_device: Offsets,
}

/// What to add to an address to get its alias, with wrapping.
type Offsets = Mutex<RangeMap<u64, u64>>;

fn translate(offsets: &Offsets, address: u64) -> u64 {
    offsets.lock().get(&address).map_or(address, |offset| address.wrapping_add(*offset))
}

impl Pinned {
    pub fn new(write_combined: bool) -> Self {
        let mode = if write_combined { sys::CU_MEMHOSTALLOC_WRITECOMBINED } else { 0 };
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP | mode;
        Self { flags, to_host: Mutex::default(), to_device: Mutex::default() }
    }

    /// The device's address of new memory. A context must be current, here and for the free.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (mut pointer, mut address) = (ptr::null_mut::<c_void>(), 0);
        // SAFETY: both are valid for a write, and nothing has used the memory that a failure frees.
        unsafe {
            api::cuMemHostAlloc(&mut pointer, bytes, self.flags)?;
            api::cuMemHostGetDevicePointer_v2(&mut address, pointer, 0).inspect_err(|_| {
                let _ = api::cuMemFreeHost(pointer);
            })?;
        }
        self.note_alias(address, pointer.expose_provenance() as u64, bytes);
        Ok(address)
    }

    fn note_alias(&self, device: u64, host: u64, bytes: usize) {
        if host != device && bytes > 0 {
            self.to_host.lock().insert(device..device + bytes as u64, host.wrapping_sub(device));
            self.to_device.lock().insert(host..host + bytes as u64, device.wrapping_sub(host));
        }
    }

    /// # Safety
    ///
    /// `address` is a live allocation of ours, of these `bytes`, which nothing uses.
    pub unsafe fn free(&self, address: u64, bytes: usize) -> Result<()> {
        // Remove the alias first: once the memory is free, another thread may get either address.
        let host = self.host_address(address);
        if host != address && bytes > 0 {
            self.to_host.lock().remove(address..address + bytes as u64);
            self.to_device.lock().remove(host..host + bytes as u64);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { api::cuMemFreeHost(ptr::with_exposed_provenance_mut(host as usize)) }
            .inspect_err(|_| self.note_alias(address, host, bytes))
    }

    pub fn host_address(&self, on_device: u64) -> u64 {
        translate(&self.to_host, on_device)
    }

    pub fn device_address(&self, on_host: u64) -> u64 {
        translate(&self.to_device, on_host)
    }
}
