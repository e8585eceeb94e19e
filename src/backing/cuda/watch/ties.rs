//! Learning of a graph's end, from a user object. The driver destroys that once the graph, its
//! copies, its executables and their launches are all gone.
//!
//! It is attached as the capture ends. Before that the graph is another thread's to change, and an
//! error may take it away.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{mem, ptr};

use cudarc::driver::sys::CUstream;

use super::Hook;
use super::captures::graph_on;
use crate::backing::cuda::driver::running::{self, Running};
use crate::backing::cuda::driver::{api, within_handle};
use crate::backing::{Result, log_failure, poll_within};
use crate::sync::lock;

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, and `CU_GRAPH_USER_OBJECT_MOVE`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

/// Now and then the driver reports on a thread of its own, which has to be woken first.
const PATIENCE: Duration = Duration::from_millis(20);

type OnGone = Box<dyn FnOnce() + Send>;

/// What a user object holds.
struct Attached {
    to: Running,
    on_gone: Mutex<Vec<OnGone>>,
}

/// Each with the id of its capture.
static WAITING: Mutex<Vec<(u64, OnGone)>> = Mutex::new(Vec::new());
static ATTACHED: Mutex<Vec<Weak<Attached>>> = Mutex::new(Vec::new());

/// The executables that have been destroyed, less the reports since. Not all had a user object.
static REPORTS_DUE: AtomicUsize = AtomicUsize::new(0);

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuGraphExecDestroy] (graph: usize) |call| {
            REPORTS_DUE.fetch_add(1, Ordering::Relaxed);
            call.pass()
        };
    }
}

/// Gives the driver a moment for the reports that may be due.
pub(super) fn await_reports() {
    log_failure(poll_within(PATIENCE, || Ok(REPORTS_DUE.load(Ordering::Acquire) == 0)));
    REPORTS_DUE.store(0, Ordering::Relaxed);
}

pub(super) fn tie(capture: u64, on_gone: OnGone) {
    let too_late = running::steadily(|| match running::find(|it| it.id == capture) {
        Some(_) => {
            lock(&WAITING).push((capture, on_gone));
            None
        }
        None => Some(on_gone),
    });
    too_late.into_iter().for_each(|on_gone| on_gone());
}

fn take(capture: u64) -> Vec<OnGone> {
    lock(&WAITING).extract_if(.., |(id, _)| *id == capture).map(|(_, on_gone)| on_gone).collect()
}

/// Follows the end of a capture. If it has made a graph that could not be tied, the end of that
/// cannot be known, and so its memory stays.
pub(super) fn finish(capture: u64, has_loose_graph: bool) {
    let left = take(capture).into_iter();
    if has_loose_graph { left.for_each(mem::forget) } else { left.for_each(|on_gone| on_gone()) }
}

/// For graphs that have gone with their context. The driver keeps their user objects.
pub(super) fn release(is_it: impl Fn(&Running) -> bool) {
    let all: Vec<_> = lock(&ATTACHED).iter().filter_map(Weak::upgrade).collect();
    all.iter().filter(|attached| is_it(&attached.to)).for_each(|attached| attached.report());
}

impl Attached {
    fn report(&self) {
        let all = mem::take(&mut *lock(&self.on_gone));
        all.into_iter().for_each(|on_gone| on_gone());
        _ = REPORTS_DUE
            .fetch_update(Ordering::Release, Ordering::Relaxed, |due| due.checked_sub(1));
    }
}

/// Gives the capture's graph all that is to be tied to it, unless the capture has failed.
///
/// # Safety
///
/// `origin` is the live stream that the capture began on, which cannot end meanwhile.
pub(super) unsafe fn attach(capture: Running, origin: CUstream) -> Result<()> {
    unsafe extern "C" fn destroy(value: *mut c_void) {
        // SAFETY: it is the reference made below, and the driver calls this once.
        unsafe { Arc::from_raw(value.cast::<Attached>()) }.report();
    }
    if lock(&WAITING).iter().all(|(id, _)| *id != capture.id) {
        return Ok(());
    }
    // SAFETY: the caller's promise is passed on.
    let Some(graph) = (unsafe { graph_on(origin) })? else { return Ok(()) };
    let attached = Arc::new(Attached { to: capture, on_gone: Mutex::default() });
    let (value, mut object) = (Arc::into_raw(Arc::clone(&attached)).cast_mut().cast(), 0);
    // SAFETY: the stream is live, and so are its context and the graph of an active capture.
    // `object` is valid for a write.
    unsafe {
        within_handle(ptr::with_exposed_provenance_mut(capture.context), || {
            api::cuUserObjectCreate(&mut object, value, destroy, 1, NO_DESTRUCTOR_SYNC)?;
            api::cuGraphRetainUserObject(graph, object, 1, MOVE)
        })
    }?;
    *lock(&attached.on_gone) = take(capture.id);
    let mut all = lock(&ATTACHED);
    // Only when the list is full, so that many graphs take no quadratic time.
    if all.len() == all.capacity() {
        all.retain(|earlier| earlier.strong_count() > 0);
    }
    all.push(Arc::downgrade(&attached));
    Ok(())
}
