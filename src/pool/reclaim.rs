//! The user's last chance to free memory before a request fails.

use std::cell::Cell;

use crate::error::OutOfMemory;
use crate::sync::{Arc, Mutex};

type Hook = dyn Fn(&OutOfMemory) -> bool + Send + Sync;

/// More rounds than any real cache needs; it stops a hook that always claims to have helped.
const MAX_ROUNDS: usize = 1 << 16;

thread_local! {
    /// An allocation made by a hook must not call the hook again.
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(super) struct Reclaim {
    hook: Mutex<Option<Arc<Hook>>>,
}

impl Reclaim {
    pub fn set(&self, hook: Arc<Hook>) {
        let old = self.hook.lock().replace(hook);
        // It may own buffers, so it goes only once the lock has.
        drop(old);
    }

    /// Calls the hook for the `round`th time in one request, and says whether to try again.
    pub fn run(&self, shortage: &OutOfMemory, round: usize) -> bool {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                IN_HOOK.set(false);
            }
        }

        let hook = self.hook.lock().clone();
        let Some(hook) = hook.filter(|_| round < MAX_ROUNDS) else { return false };
        if IN_HOOK.replace(true) {
            return false;
        }
        let _leave = Leave;
        hook(shortage)
    }
}
