//! The user's last chance to free memory before a request fails.

use std::thread::{self, ThreadId};

use crate::error::OutOfMemory;
use crate::sync::{Arc, Mutex};

type Hook = dyn Fn(&OutOfMemory) -> bool + Send + Sync;

/// More rounds than any real cache needs; it stops a hook that always claims to have helped.
const MAX_ROUNDS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Reclaim {
    hook: Mutex<Option<Arc<Hook>>>,
    /// The threads that are in the hook. An allocation that it makes must not call it again.
    running: Mutex<Vec<ThreadId>>,
}

/// Takes a thread off the list when its hook returns or panics.
struct Leave<'a>(&'a Reclaim, ThreadId);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.running.lock().retain(|thread| *thread != self.1);
    }
}

impl Reclaim {
    pub fn set(&self, hook: Arc<Hook>) {
        let old = self.hook.lock().replace(hook);
        // It may own buffers, so it goes only once the lock has.
        drop(old);
    }

    /// Calls the hook for the `round`th time in one request, and gives its answer if it ran.
    pub fn run(&self, report: &OutOfMemory, round: usize) -> Option<bool> {
        let hook = self.hook.lock().clone().filter(|_| round < MAX_ROUNDS)?;
        let thread = thread::current().id();
        if self.running.lock().contains(&thread) {
            return None;
        }
        self.running.lock().push(thread);
        let _leave = Leave(self, thread);
        Some(hook(report))
    }
}
