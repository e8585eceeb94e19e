//! When the driver must be left alone: in a forked child, and once the process is exiting. Calls
//! may crash then, so they are refused, and the memory goes back with the process.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::backing::{BackingError, Result};
use crate::sync::{Process, this_thread};

/// How long an exit waits for calls on other threads. One may be waiting for a stream that hangs.
const PATIENCE: Duration = Duration::from_secs(2);

static STARTED_IN: OnceLock<Process> = OnceLock::new();
static EXITING: AtomicBool = AtomicBool::new(false);
/// The calls in progress. Threads count in different places, so that they do not contend.
static CALLS: [Counter; 64] = [const { Counter(AtomicUsize::new(0)) }; 64];

#[repr(align(128))]
struct Counter(AtomicUsize);

/// Starts watching for the exit and for forks. Call it after the driver has started: exit handlers
/// run in reverse order, and ours must run before the driver's.
pub(crate) fn watch() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    STARTED_IN.get_or_init(|| {
        atexit(at_exit);
        Process::current()
    });
}

extern "C" fn at_exit() {
    EXITING.store(true, Ordering::SeqCst);
    let start = Instant::now();
    let is_busy = || CALLS.iter().any(|calls| calls.0.load(Ordering::SeqCst) > 0);
    while !is_in_child() && is_busy() && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[inline]
pub(crate) fn is_in_child() -> bool {
    STARTED_IN.get().is_some_and(|process| process.is_ancestor())
}

/// Fails if the driver must be left alone. Unlike a [`Permit`], it does not hold an exit back.
pub(crate) fn check() -> Result<()> {
    if is_in_child() {
        return Err(BackingError::forked());
    }
    if EXITING.load(Ordering::SeqCst) {
        return Err(BackingError::Lost("it is exiting".into()));
    }
    Ok(())
}

/// The right to call the driver. An exit waits for it to be dropped.
pub(crate) struct Permit(&'static Counter);

impl Permit {
    pub fn new() -> Result<Self> {
        let permit = Self(&CALLS[this_thread() as usize % CALLS.len()]);
        // Count before the check: an exit then either sees this call, or is seen by it.
        permit.0.0.fetch_add(1, Ordering::SeqCst);
        check().map(|()| permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::SeqCst);
    }
}
