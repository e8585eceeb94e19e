//! Learning of a graph's end, from a user object. The driver destroys that once the graph, its
//! copies, its executables and their launches are all gone.
//!
//! It is attached as the capture ends. Before that the graph is another thread's to change, and an
//! error may take it away.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::CUstream;

use super::captures::graph_on;
use crate::backing::cuda::driver::{api, running, within_handle};
use crate::backing::{Result, log_failure};

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, and `CU_GRAPH_USER_OBJECT_MOVE`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

type OnGone = Box<dyn FnOnce() + Send>;

/// Each with the id of its capture.
fn waiting() -> MutexGuard<'static, Vec<(u64, OnGone)>> {
    static WAITING: Mutex<Vec<(u64, OnGone)>> = Mutex::new(Vec::new());
    WAITING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(in crate::backing::cuda) fn tie(capture: u64, on_gone: OnGone) {
    let too_late = running::steadily(|| match running::find(|it| it.id == capture) {
        Some(_) => {
            waiting().push((capture, on_gone));
            None
        }
        None => Some(on_gone),
    });
    too_late.into_iter().for_each(|on_gone| on_gone());
}

fn take(capture: u64) -> Vec<OnGone> {
    waiting().extract_if(.., |(id, _)| *id == capture).map(|(_, on_gone)| on_gone).collect()
}

/// For a capture that has ended with no graph.
pub(super) fn release(capture: u64) {
    take(capture).into_iter().for_each(|on_gone| on_gone());
}

/// Gives the capture's graph all that is to be tied to it, unless the capture has failed.
///
/// # Safety
///
/// `origin` is the live stream that the capture began on, which cannot end meanwhile.
pub(super) unsafe fn attach(capture: u64, origin: CUstream) {
    unsafe extern "C" fn destroy(value: *mut c_void) {
        // SAFETY: it is the box made below, and the driver calls this once.
        unsafe { Box::from_raw(value.cast::<Vec<OnGone>>()) }.into_iter().for_each(|call| call());
    }
    if waiting().iter().all(|(id, _)| *id != capture) {
        return;
    }
    let (mut context, mut object) = (ptr::null_mut(), 0);
    let mut try_to_attach = || -> Result<()> {
        // SAFETY: the stream is live, and so are its context and the graph of an active capture.
        // The outputs are valid for a write.
        unsafe {
            api::cuStreamGetCtx(origin, &mut context)?;
            let Some(graph) = graph_on(origin)? else { return Ok(()) };
            let value = Box::into_raw(Box::new(take(capture))).cast();
            within_handle(context, || {
                api::cuUserObjectCreate(&mut object, value, destroy, 1, NO_DESTRUCTOR_SYNC)?;
                api::cuGraphRetainUserObject(graph, object, 1, MOVE)
            })
        }
    };
    // The graph's end cannot be known then, so its memory stays.
    log_failure(try_to_attach().inspect_err(|_| mem::forget(take(capture))));
}
