//! When the driver must be left alone: in a forked child, and once the process is exiting. Calls
//! may crash then, so they are refused, and the memory goes back with the process.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::backing::{BackingError, Result};
use crate::sync::Process;

/// How long an exit waits for calls on other threads. One may be waiting for a stream that hangs.
const PATIENCE: Duration = Duration::from_secs(2);

static STARTED_IN: OnceLock<Process> = OnceLock::new();
static EXITING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);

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
    while !is_in_child() && CALLS.load(Ordering::SeqCst) > 0 && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn is_in_child() -> bool {
    STARTED_IN.get().is_some_and(|process| process.is_ancestor())
}

/// The right to call the driver. An exit waits for it to be dropped.
pub(crate) struct Permit(());

impl Permit {
    pub fn new() -> Result<Self> {
        if is_in_child() {
            return Err(BackingError::forked());
        }
        CALLS.fetch_add(1, Ordering::SeqCst);
        let permit = Self(());
        if EXITING.load(Ordering::SeqCst) {
            return Err(BackingError::Lost("it is exiting".into()));
        }
        Ok(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, Ordering::SeqCst);
    }
}
