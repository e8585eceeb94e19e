//! Questions about an address, answered as for memory of `cuMemAlloc`.
//!
//! The driver would describe one chunk, or all of an arena's addresses. Here the allocation is the
//! buffer's page. Who asks for it may rely on it, so asking registers the page.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use super::{Hook, backings};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::status::{INVALID_VALUE, SUCCESS};
use crate::backing::cuda::driver::{api, within};
use crate::backing::cuda::processes::imported_at;
use crate::backing::{MemoryKind, Notice, Registration, Result};

// The numbers of `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const P2P_TOKENS: u32 = 5;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;
const MEMORY_BLOCK_ID: u32 = 20;

/// `CU_CTX_SYNC_MEMOPS`.
const CONTEXT_SYNCS_MEMOPS: u32 = 0x80;

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuMemGetAddressRange_v2] (start: *mut u64, bytes: *mut u64, at: u64) |call| {
            let outputs = [(RANGE_START, start.cast()), (RANGE_SIZE, bytes.cast())];
            // SAFETY: the caller promises that each output is null or valid for a write.
            unsafe { correct(call.pass(), outputs, at) }
        };

        [cuPointerGetAttribute] (place: *mut c_void, attribute: u32, at: u64) |call| {
            // SAFETY: the caller promises room for the attribute.
            unsafe { correct(call.pass(), [(attribute, place)], at) }
        };

        [cuPointerGetAttributes]
        (count: u32, attributes: *const u32, places: *const *mut c_void, at: u64) |call| {
            // SAFETY: the caller promises arrays of `count`, and room for each attribute. They are
            // read only once the driver has accepted them.
            unsafe {
                let output = |index| (*attributes.add(index), *places.add(index));
                correct(call.pass(), (0..count as usize).map(output), at)
            }
        };

        [cuPointerSetAttribute] (value: *const u8, attribute: u32, at: u64) |call| {
            let by_driver = call.pass();
            match register(at).filter(|_| attribute == SYNC_MEMOPS && !value.is_null()) {
                // SAFETY: the caller promises a flag. Only its lowest byte is read.
                Some(found) if unsafe { *value } == 0 || found.sync_memops().is_ok() => SUCCESS,
                _ => by_driver,
            }
        };

        // A network card is about to get the range. That is rounded outwards, so its middle is the
        // surest to lie in the buffer.
        [cuMemGetHandleForAddressRange] (handle: usize, at: u64, bytes: u64, kind: u32, flags: u64)
        |call| {
            register(at.wrapping_add(bytes / 2));
            call.pass()
        };

        // Their callers would take one chunk for the whole buffer. They expect this refusal, as it
        // is how they tell memory of `cuMemAlloc`.
        [cuMemRetainAllocationHandle] (handle: usize, at: u64) |call| refuse(at, call.original);

        [cuMulticastBindAddr] (group: u64, offset: usize, at: u64, bytes: usize, flags: u64)
        |call| refuse(at, call.original);

        [cuMulticastBindAddr_v2]
        (group: u64, device: i32, offset: usize, at: u64, bytes: usize, flags: u64)
        |call| refuse(at, call.original);
    }
}

/// The backing that has mapped memory at `address`.
fn mapper_of(address: u64) -> Option<Cuda> {
    backings().into_iter().find(|it| it.mapper().is_some_and(|mapper| mapper.has(address)))
}

fn refuse(address: u64, by_driver: impl Fn() -> u32) -> u32 {
    if mapper_of(address).is_some() { INVALID_VALUE } else { by_driver() }
}

/// A page or an import in mapped memory.
pub(super) struct Allocation {
    pub backing: Cuda,
    pub registration: Arc<Registration>,
    pub is_imported: bool,
}

/// Registers the page at `address`, if a pool has one. `None` if the driver's answers are right for
/// it, as they are for a direct pool's.
pub(super) fn register(address: u64) -> Option<Allocation> {
    let found = Cell::new(None);
    let answer = |registration| found.set(Some(registration));
    for backing in backings().iter().filter(|it| it.0.properties.kind == MemoryKind::Device) {
        backing.0.listeners.tell(&Notice::Registering { address, answer: &answer });
    }
    let (backing, page) = (mapper_of(address)?, found.take());
    let is_imported = page.is_none();
    Some(Allocation { backing, registration: page.or_else(|| imported_at(address))?, is_imported })
}

impl Allocation {
    fn context_flags(&self) -> Result<u32> {
        let mut flags = 0;
        // SAFETY: `flags` is valid for a write.
        within(self.backing.context(), || unsafe { api::cuCtxGetFlags(&mut flags) })?;
        Ok(flags)
    }

    /// Mapped memory has no such flag of its own, so it is set for the whole context.
    fn sync_memops(&self) -> Result<()> {
        let flags = self.context_flags()? | CONTEXT_SYNCS_MEMOPS;
        // SAFETY: the call takes no pointer.
        within(self.backing.context(), || unsafe { api::cuCtxSetFlags(flags) })
    }

    /// `None` if the driver's is right.
    fn value_of(&self, attribute: u32) -> Option<Value> {
        let Registration { addresses, id } = &*self.registration;
        let granule = Cuda::GRANULE as u64;
        let mapping = addresses.start / granule * granule..addresses.end.next_multiple_of(granule);
        Some(match attribute {
            SYNC_MEMOPS => Value::Flag(self.context_flags().ok()? & CONTEXT_SYNCS_MEMOPS != 0),
            BUFFER_ID | MEMORY_BLOCK_ID => Value::Number(*id),
            IS_LEGACY_IPC_CAPABLE => Value::Flag(!self.is_imported),
            RANGE_START => Value::Number(addresses.start),
            RANGE_SIZE => Value::Number(addresses.end - addresses.start),
            ALLOWED_HANDLE_TYPES => Value::Number(0),
            MAPPING_SIZE => Value::Number(mapping.end - mapping.start),
            MAPPING_START => Value::Number(mapping.start),
            _ => return None,
        })
    }
}

enum Value {
    Flag(bool),
    Number(u64),
}

/// Overwrites what the driver has answered with `status`, and gives that.
///
/// # Safety
///
/// Each place is null, or has room for its attribute.
#[inline]
unsafe fn correct(
    status: u32,
    outputs: impl IntoIterator<Item = (u32, *mut c_void)>,
    address: u64,
) -> u32 {
    if status != SUCCESS {
        return status;
    }
    let mut allocation = None;
    for (attribute, place) in outputs.into_iter().filter(|(_, place)| !place.is_null()) {
        let value = match attribute {
            // The runtime asks this of any pointer, so it registers nothing.
            // SAFETY: the driver has just written a context there.
            CONTEXT if unsafe { place.cast::<u64>().read_unaligned() } == 0 => {
                mapper_of(address).map(|it| Value::Number(it.context().cu_ctx().addr() as u64))
            }
            P2P_TOKENS..=BUFFER_ID
            | IS_LEGACY_IPC_CAPABLE..=RANGE_SIZE
            | ALLOWED_HANDLE_TYPES
            | MAPPING_SIZE..=MEMORY_BLOCK_ID => {
                let allocation = allocation.get_or_insert_with(|| register(address));
                allocation.as_ref().and_then(|allocation| allocation.value_of(attribute))
            }
            _ => None,
        };
        // SAFETY: each value is as wide as the one that the driver has just written there.
        unsafe {
            match value {
                Some(Value::Flag(flag)) => place.cast::<u32>().write_unaligned(flag.into()),
                Some(Value::Number(number)) => place.cast::<u64>().write_unaligned(number),
                None => {}
            }
        }
    }
    status
}
