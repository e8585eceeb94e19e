//! A driver may crash in a forked child, and once its own exit handler has run.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use crate::machine::require;

static PROCESS: AtomicU32 = AtomicU32::new(0);
static SHUT_DOWN: AtomicBool = AtomicBool::new(false);

pub fn start() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    extern "C" fn shut_down() {
        SHUT_DOWN.store(true, Ordering::SeqCst);
        // Time for other threads to make a call that they should not.
        std::thread::sleep(Duration::from_millis(20));
    }
    if PROCESS.swap(std::process::id(), Ordering::SeqCst) == 0 {
        atexit(shut_down);
    }
}

pub fn check(call: &str) {
    // That call only reads the thread's own state.
    let is_too_late = SHUT_DOWN.load(Ordering::SeqCst) && call != "cuCtxGetCurrent";
    require(!is_too_late, "a call after the driver has shut down");
    let process = PROCESS.load(Ordering::SeqCst);
    require(process == 0 || process == std::process::id(), "a call in a forked child");
}
