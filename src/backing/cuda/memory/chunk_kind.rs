//! Which kind of device chunk works. Drivers report features that then fail: fabric handles need a
//! service that few hosts run, some sandboxes refuse exportable chunks, and WSL 2 makes chunks for
//! RDMA but gives no access to them.

use cudarc::driver::sys::CUdevice;

use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::api::{FABRIC, POSIX_DESCRIPTOR};
use crate::backing::cuda::driver::{AccessDesc, ChunkProperties, MemLocation, api};
use crate::backing::cuda::system::Attribute;
use crate::backing::{BackingError, Result};

const BYTES: usize = Cuda::GRANULE;

/// The kinds that the device reports, the most useful first. Memory from `cuMemAlloc` can be
/// registered with a network card and shared with other processes; chunks must ask for both.
pub(crate) fn reported(device: CUdevice) -> impl Iterator<Item = ChunkProperties> {
    let for_rdma = [(true, Attribute::RdmaWithVirtualMemory.holds(device)), (false, true)];
    let handle_types = [
        (POSIX_DESCRIPTOR | FABRIC, Attribute::FabricHandles.holds(device)),
        (POSIX_DESCRIPTOR, Attribute::PosixDescriptors.holds(device)),
        (0, true),
    ];
    offered(for_rdma).flat_map(move |for_rdma| {
        let plain = ChunkProperties::new(MemLocation::device(device), for_rdma);
        offered(handle_types).map(move |types| plain.exportable(types))
    })
}

fn offered<T>(choices: impl IntoIterator<Item = (T, bool)>) -> impl Iterator<Item = T> {
    choices.into_iter().filter_map(|(choice, is_reported)| is_reported.then_some(choice))
}

/// The first of those that can be mapped. It is [`BackingError::OutOfMemory`] if the device is too
/// full to tell. The device's context must be current, here and for [`try_mapping`].
pub(crate) fn find(device: CUdevice) -> Result<ChunkProperties> {
    let mut outcome = Err(BackingError::Unavailable("the device reports no chunks".into()));
    for kind in reported(device) {
        outcome = try_mapping(&kind, device).map(|()| kind);
        if matches!(outcome, Ok(_) | Err(BackingError::OutOfMemory | BackingError::Lost(_))) {
            break;
        }
    }
    outcome
}

/// Makes a chunk, maps it, opens it to `user`, and undoes it all.
pub(crate) fn try_mapping(kind: &ChunkProperties, user: CUdevice) -> Result<()> {
    let (mut chunk, mut address) = (0, 0);
    // SAFETY: the outputs are valid for a write, no work uses the chunk, and each step that has
    // succeeded is undone once.
    unsafe {
        api::cuMemCreate(&mut chunk, BYTES, kind, 0).check()?;
        let mapped = api::cuMemAddressReserve(&mut address, BYTES, BYTES, 0, 0).and_then(|()| {
            let opened = api::cuMemMap(address, BYTES, 0, chunk, 0).and_then(|()| {
                let opened = api::cuMemSetAccess(address, BYTES, &AccessDesc::by(user), 1);
                opened.and(api::cuMemUnmap(address, BYTES))
            });
            opened.and(api::cuMemAddressFree(address, BYTES))
        });
        // There was room for the chunk, so a lack of it after that is a refusal like any other.
        mapped.and(api::cuMemRelease(chunk)).map_err(|error| match error {
            BackingError::OutOfMemory => BackingError::Failed("a chunk cannot be mapped".into()),
            other => other,
        })
    }
}
