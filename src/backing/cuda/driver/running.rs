//! The graph captures that have been seen to begin, and not yet to end.
//!
//! The driver can crash if a capture ends while another thread records an event on one of its
//! streams, or asks for its id. So an end excludes those calls.
//!
//! Driver 580 does so on an H100. A pool that cannot see captures end asks for no id, and looks at
//! the stream before it records.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use cudarc::driver::sys::CUdevice;

use crate::sync::lock;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Running {
    pub id: u64,
    /// The handle of the stream that it began on, or for a thread's default stream the thread. A
    /// capture has one more entry, with 0 here, for each other device whose streams have joined it.
    pub origin: u64,
    /// The address of that stream's context.
    pub context: usize,
    pub device: CUdevice,
}

static RUNNING: Mutex<Vec<Running>> = Mutex::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);
static ENDING: RwLock<()> = RwLock::new(());

pub(crate) fn add(capture: Running) {
    COUNT.fetch_add(1, Ordering::Release);
    all().push(capture);
}

/// Takes out the entries of these captures.
pub(crate) fn remove(ended: &[Running]) -> Vec<Running> {
    let has_ended = |it: &mut Running| ended.iter().any(|over| over.id == it.id);
    let removed: Vec<_> = all().extract_if(.., has_ended).collect();
    COUNT.fetch_sub(removed.len(), Ordering::Release);
    removed
}

/// It takes no lock.
#[inline]
pub(crate) fn is_any() -> bool {
    COUNT.load(Ordering::Acquire) > 0
}

pub(crate) fn all() -> MutexGuard<'static, Vec<Running>> {
    lock(&RUNNING)
}

pub(crate) fn find(is_it: impl Fn(&Running) -> bool) -> Option<Running> {
    all().iter().copied().find(is_it)
}

/// Runs `action` while no capture ends. It must not nest, or wait for the device.
pub(crate) fn steadily<T>(action: impl FnOnce() -> T) -> T {
    let _steady = ENDING.read().unwrap_or_else(PoisonError::into_inner);
    action()
}

/// Runs `action`, which may end a capture.
pub(crate) fn ending<T>(action: impl FnOnce() -> T) -> T {
    let _alone = ENDING.write().unwrap_or_else(PoisonError::into_inner);
    action()
}
