//! The driver's handles for sharing an allocation between processes, which it has for memory of
//! `cuMemAlloc` only. A page of an arena gets a ticket in such a handle.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard};

use super::pointers::{self, Allocation};
use super::{Hook, unwatched};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::api::{self, Handle};
use crate::backing::cuda::driver::status::{
    INVALID_CONTEXT, INVALID_VALUE, OUT_OF_MEMORY, SUCCESS,
};
use crate::backing::cuda::driver::{capture, context, lifetime};
use crate::backing::cuda::processes::{Import, is_ticket, ticket_for};
use crate::backing::{AllStreams, BackingError, Result};
use crate::sync::lock;

/// `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`, the only flag, which the driver insists on.
const LAZY_PEER_ACCESS: u32 = 1;

/// One opening of a handle, which one close undoes.
struct Opened {
    context: usize,
    import: Import,
}

fn opened() -> MutexGuard<'static, Vec<Opened>> {
    static OPENED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());
    lock(&OPENED)
}

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuIpcGetMemHandle] (place: *mut Handle, at: u64) |call| {
            match pointers::register(at).filter(|it| !it.is_imported && !place.is_null()) {
                // SAFETY: the caller promises room for a handle.
                Some(page) => status_of(handle_of(&page).map(|it| unsafe { place.write(it) })),
                None => call.pass(),
            }
        };

        [cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2] (place: *mut u64, handle: Handle, flags: u32)
        |call| {
            if !is_ticket(&handle.0) || place.is_null() || flags != LAZY_PEER_ACCESS {
                return call.pass();
            }
            let Some((context, ordinal)) = current() else { return INVALID_CONTEXT };
            let address = unwatched(|| open(handle, context, ordinal));
            // SAFETY: the caller promises a place to write to.
            status_of(address.map(|address| unsafe { place.write(address) }))
        };

        [cuIpcCloseMemHandle] (at: u64) |call| close(at).map_or_else(call.original, status_of);
    }
}

/// A status cannot carry the reason, and the callers keep no log of ours.
fn status_of(outcome: Result<()>) -> u32 {
    let Err(error) = outcome else { return SUCCESS };
    // There is nowhere to report a failure to write this.
    let _ = writeln!(io::stderr(), "pagepool: warning: CUDA IPC has failed: {error}");
    if error == BackingError::OutOfMemory { OUT_OF_MEMORY } else { INVALID_VALUE }
}

fn handle_of(page: &Allocation) -> Result<Handle> {
    let mut handle = Handle([0; 64]);
    handle.0.copy_from_slice(&ticket_for(&page.backing, &page.registration)?.to_bytes());
    Ok(handle)
}

/// The calling thread's context, and the ordinal of its device.
fn current() -> Option<(usize, usize)> {
    let context = context::current().ok().filter(|it| !it.is_null())?;
    Some((context.addr(), context::current_device().ok()? as usize))
}

fn open(handle: Handle, context: usize, ordinal: usize) -> Result<u64> {
    let import = Import::open(ordinal, &handle.0, None)?;
    let address = import.address();
    opened().push(Opened { context, import });
    Ok(address)
}

/// `None` if the address is not of a ticket. Like the driver it waits for the device, as the
/// program may next tell the sender that it has finished.
fn close(address: u64) -> Option<Result<()>> {
    let (context, mut all) = (context::current().map_or(0, |it| it.addr()), opened());
    // Several handles may start here. The longer ones cover whichever was meant.
    let here = all.iter().enumerate().filter(|(_, it)| it.import.address() == address);
    let (index, _) = here.min_by_key(|(_, it)| (it.import.end(), it.context != context))?;
    let Opened { import, .. } = all.swap_remove(index);
    drop(all);
    let waited = wait_for_users(import.device(), context);
    if waited.is_err() {
        // Memory that is not unmapped cannot fault.
        std::mem::forget(import);
    }
    Some(waited.or_else(|error| if lifetime::check().is_err() { Ok(()) } else { Err(error) }))
}

fn wait_for_users(device: &Cuda, current: usize) -> Result<()> {
    device.wait_for_all()?;
    if ![0, device.context().cu_ctx().addr()].contains(&current) {
        // SAFETY: the call takes no pointer.
        let wait = || capture::relaxed(|| unsafe { api::cuCtxSynchronize() }.check_capture());
        capture::unless_expected(device.context(), wait)?;
    }
    Ok(())
}

/// Closes the handles of a context that has ended, with its work.
pub(super) fn close_all_of(context: usize) {
    let closed: Vec<_> = opened().extract_if(.., |it| it.context == context).collect();
    drop(closed);
}
