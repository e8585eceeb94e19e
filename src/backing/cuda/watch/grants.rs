//! Peer access that other libraries enable. The driver's grant leaves mapped memory out, so the
//! backings make their own. None is taken back.

use std::collections::BTreeSet;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use cudarc::driver::sys::CUdevice;

use super::{Hook, backings};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::status::{self, PEER_ACCESS_ALREADY_ENABLED, SUCCESS};
use crate::backing::cuda::driver::{CudarcRef, api, context, resets, sight, within_handle};
use crate::backing::cuda::memory::device::has_path;
use crate::backing::{BackingError, Result, log_failure};
use crate::sync::lock;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Grant {
    user: CUdevice,
    owner: CUdevice,
}

fn grants() -> MutexGuard<'static, BTreeSet<Grant>> {
    static GRANTS: Mutex<BTreeSet<Grant>> = Mutex::new(BTreeSet::new());
    lock(&GRANTS)
}

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuCtxEnablePeerAccess] (owner: usize, flags: u32) |call| enable(owner, call.pass());
    }
}

fn enable(owner: usize, by_driver: u32) -> u32 {
    if ![SUCCESS, PEER_ACCESS_ALREADY_ENABLED].contains(&by_driver) {
        return by_driver;
    }
    // The caller must not be left to think that it can reach memory which it cannot.
    match follow(owner).inspect_err(|error| tracing::warn!(%error, "cannot grant peer access")) {
        Ok(()) | Err(BackingError::Lost(_)) => by_driver,
        Err(BackingError::OutOfMemory) => status::OUT_OF_MEMORY,
        Err(_) => status::UNKNOWN,
    }
}

fn follow(owner: usize) -> Result<()> {
    let mut grant = Grant { user: 0, owner: 0 };
    // SAFETY: the outputs are valid for a write, and the driver has just accepted the context.
    unsafe {
        api::cuCtxGetDevice(&mut grant.user)?;
        let owner = ptr::with_exposed_provenance_mut(owner);
        within_handle(owner, || api::cuCtxGetDevice(&mut grant.owner))?;
    }
    // Noted first, so that a backing which is being opened either is in the list or finds it here.
    grants().insert(grant);
    backings().iter().try_for_each(|backing| apply(grant, backing))
}

fn apply(Grant { user, owner }: Grant, backing: &Cuda) -> Result<()> {
    if backing.context().cu_device() != owner || user == owner {
        return Ok(());
    }
    // Only a primary context can be kept alive for its fences, and none is made for that.
    let peer = resets::is_active(user)?.then(|| context::open(user as usize)).transpose()?;
    backing.follow_grant(user, peer.map(CudarcRef::context).as_deref())
}

/// Opens a new backing to the devices that have access to its own, or that might get it unseen.
pub(super) fn apply_to(backing: &Cuda) -> Result<()> {
    if let Some(mapper) = backing.mapper().filter(|_| !sight::sees()) {
        let owner = backing.context().cu_device();
        for user in devices().filter(|user| can_reach(*user, owner)) {
            log_failure(mapper.grant_if_possible(user));
        }
    }
    let known = grants().clone();
    known.into_iter().try_for_each(|grant| apply(grant, backing))
}

/// The driver cannot be asked which grants were made before the hooks were set. Any may have been,
/// between the devices that had a context by then.
pub(super) fn assume_earlier_ones() {
    let active: Vec<_> =
        devices().filter(|device| resets::is_active(*device) == Ok(true)).collect();
    let pairs =
        active.iter().flat_map(|&user| active.iter().map(move |&owner| Grant { user, owner }));
    let possible: Vec<_> = pairs.filter(|grant| can_reach(grant.user, grant.owner)).collect();
    grants().extend(possible);
}

fn can_reach(user: CUdevice, owner: CUdevice) -> bool {
    user != owner && has_path(user, owner) == Ok(true)
}

/// None before the driver has started.
fn devices() -> impl Iterator<Item = CUdevice> {
    let mut count = 0;
    // SAFETY: `count` is valid for a write.
    0..unsafe { api::cuDeviceGetCount(&mut count) }.map_or(0, |()| count)
}
