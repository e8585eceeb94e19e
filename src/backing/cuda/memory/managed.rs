//! Managed memory, by the plain calls, and the hints for it. A context must be current for each.

use cudarc::driver::sys::{CUdevice, CUmemAttach_flags};

use crate::backing::cuda::driver::{api, library};
use crate::backing::{Advice, Location, Result};

const CPU: CUdevice = -1;

pub(crate) fn allocate(bytes: usize) -> Result<u64> {
    let (mut address, any_stream) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
    // SAFETY: `address` is valid for a write.
    unsafe { api::cuMemAllocManaged(&mut address, bytes, any_stream) }?;
    Ok(address)
}

/// The driver's number for `location`, where `own` is the backing's device.
pub(crate) fn processor(location: Location, own: CUdevice) -> Result<CUdevice> {
    match location {
        Location::Host => Ok(CPU),
        Location::Device => Ok(own),
        Location::Peer(ordinal) => library::device(ordinal),
    }
}

pub(crate) fn advise(
    at: u64,
    bytes: usize,
    advice: Advice,
    holds: bool,
    own: CUdevice,
) -> Result<()> {
    // In `CUmem_advise`, the number that takes advice back follows the one that gives it.
    let (give, location) = match advice {
        Advice::ReadMostly => (1, Location::Device),
        Advice::PreferredLocation(location) => (3, location),
        Advice::AccessedBy(location) => (5, location),
    };
    let number = give + i32::from(!holds);
    // SAFETY: the driver checks the range, and changes no contents.
    unsafe { api::cuMemAdvise(at, bytes, number, processor(location, own)?) }
}
