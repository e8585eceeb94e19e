//! What the driver knows of an address.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUcontext, CUmemorytype, CUpointer_attribute};

use super::driver::{CudarcRef, Permit, api, context, library, sight, status, within_handle};
use super::{Cuda, system};
use crate::backing::{MemoryKind, Result};

/// What lies at an address, from [`Pool::pointer_info`](crate::Pool::pointer_info) or
/// [`PointerInfo::of`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PointerInfo {
    /// [`MemoryKind::Pageable`] for any address that the driver does not know.
    pub kind: MemoryKind,
    /// The ordinal of the device that has the memory, or in whose context it was made.
    pub device: Option<usize>,
    /// That device's, such as `0000:3B:00.0`.
    pub pci_bus_id: Option<String>,
    /// The start of the page or allocation around the address. For memory that another library has
    /// mapped it is that of the unbroken run of mappings; for pageable memory, the address itself.
    pub base: u64,
    /// The bytes from `base` on; 0 for pageable memory.
    pub size: usize,
    /// Whether the pool that was asked has it.
    pub pooled: bool,
    context: Option<OwningContext>,
}

#[derive(Clone, Debug)]
enum OwningContext {
    Held(CudarcRef<CudaContext>),
    /// The handle of someone else's context, which lasts as long as the memory does.
    Foreign(usize),
}

#[derive(Default)]
struct Attributes {
    memory_type: u32,
    managed: u32,
    ordinal: i32,
    context: usize,
    on_device: u64,
    range_start: u64,
    range_size: usize,
}

impl PointerInfo {
    /// Asks the driver about any address. Without a driver, all memory is pageable.
    pub fn of(address: u64) -> Result<Self> {
        let mut info = Self {
            kind: MemoryKind::Pageable,
            device: None,
            pci_bus_id: None,
            base: address,
            size: 0,
            pooled: false,
            context: None,
        };
        let Some(found) = Attributes::of(address)? else { return Ok(info) };
        info.kind = match found.memory_type {
            _ if found.managed != 0 => MemoryKind::Managed,
            host if host == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => MemoryKind::Pinned,
            _ => MemoryKind::Device,
        };
        // The ordinal names the owner, as pools and mappings belong to no context.
        info.device = usize::try_from(found.ordinal).ok();
        info.pci_bus_id =
            info.device.map(library::device).transpose()?.and_then(system::pci_bus_id);
        info.context = match (found.context, info.device) {
            (0, Some(ordinal)) => {
                Some(OwningContext::Held(CudarcRef::context(context::open(ordinal)?)))
            }
            (0, None) => None,
            (handle, _) => Some(OwningContext::Foreign(handle)),
        };
        let mut range = found.range_start..found.range_start + found.range_size as u64;
        if let Some(context) = info.context().filter(|_| found.context == 0) {
            // For a pool of host memory the driver's start is only an offset into the pool.
            let look = || match info.kind {
                MemoryKind::Pinned if !range.contains(&address) => piece_at(address),
                _ => mapped_run(address, &range),
            };
            // SAFETY: `info` holds the context.
            range = unsafe { within_handle(context, || Ok(look())) }?.unwrap_or(range);
        }
        // The range of write-combined memory may be given in the device's addresses.
        let seen_as = if range.contains(&address) { address } else { found.on_device };
        info.base = address.wrapping_sub(seen_as.wrapping_sub(range.start));
        info.size = (range.end - range.start) as usize;
        Ok(info)
    }

    pub(crate) fn pooled(backing: &Cuda, base: u64, size: usize) -> Self {
        let device = backing.device_info();
        Self {
            kind: backing.choice().kind,
            device: Some(device.ordinal),
            pci_bus_id: device.pci_bus_id.clone(),
            base,
            size,
            pooled: true,
            context: Some(OwningContext::Held(CudarcRef::context(backing.context().clone()))),
        }
    }

    /// The context to use the memory in: the one that it was made in, or for memory that has none,
    /// the primary context of its device. It lasts while both this value and the memory do.
    pub fn context(&self) -> Option<CUcontext> {
        self.context.as_ref().map(|context| match context {
            OwningContext::Held(context) => context.cu_ctx(),
            OwningContext::Foreign(handle) => ptr::with_exposed_provenance_mut(*handle),
        })
    }
}

impl Attributes {
    /// Looks `address` up, without starting the driver. `None` if it is not CUDA memory.
    fn of(address: u64) -> Result<Option<Self>> {
        use CUpointer_attribute::*;

        fn place<T>(field: &mut T) -> *mut c_void {
            ptr::from_mut(field).cast()
        }
        if library::find_driver().is_err() {
            return Ok(None);
        }
        let _permit = Permit::new()?;
        let mut found = Self::default();
        let asked = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, place(&mut found.memory_type)),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, place(&mut found.managed)),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, place(&mut found.ordinal)),
            (CU_POINTER_ATTRIBUTE_CONTEXT, place(&mut found.context)),
            (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, place(&mut found.on_device)),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, place(&mut found.range_start)),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, place(&mut found.range_size)),
        ];
        let (mut names, mut places) = (asked.map(|pair| pair.0), asked.map(|pair| pair.1));
        let (count, names, places) = (asked.len() as u32, names.as_mut_ptr(), places.as_mut_ptr());
        // SAFETY: each place has the size of its attribute. The address is looked up, not read.
        let ask = || unsafe { api::cuPointerGetAttributes(count, names, places, address) };
        // A hook would register the page.
        let asked = sight::unwatched(ask);
        match asked.code {
            // A driver that is not running has no memory, and some call an unknown address invalid.
            status::NOT_INITIALIZED
            | status::NO_DEVICE
            | status::STUB_LIBRARY
            | status::INVALID_VALUE => Ok(None),
            _ => {
                asked.check()?;
                Ok((found.memory_type != 0).then_some(found))
            }
        }
    }
}

/// The allocation or the single mapping at `address`. A context must be current.
fn piece_at(address: u64) -> Option<Range<u64>> {
    let (mut start, mut size) = (0, 0);
    // SAFETY: both are valid for a write.
    unsafe { api::cuMemGetAddressRange_v2(&mut start, &mut size, address) }.ok()?;
    Some(start..start + size as u64).filter(|piece| piece.contains(&address))
}

/// The mapped addresses around `address`. For mapped memory the driver's range is the whole
/// reservation, holes and all, while one mapping may be only a part of a buffer.
fn mapped_run(address: u64, reservation: &Range<u64>) -> Option<Range<u64>> {
    let mapping_at = |at: u64| Some(at).filter(|at| reservation.contains(at)).and_then(piece_at);
    let mut run = mapping_at(address)?;
    while let Some(before) = run.start.checked_sub(1).and_then(mapping_at) {
        run.start = before.start;
    }
    while let Some(after) = mapping_at(run.end) {
        run.end = after.end;
    }
    Some(run.start.max(reservation.start)..run.end.min(reservation.end))
}
