//! Noticing that this process is a forked child.

use std::sync::atomic::{AtomicU64, Ordering};

/// The forks between the first process that watched for them and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Names the process in which something was made, more cheaply than its id would.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u64);

impl Process {
    /// For what a child may go on using.
    pub const ANY: Self = Self(u64::MAX);

    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only changes an atomic, which a forked child may do.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether we are in a child of it.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        FORKS.load(Ordering::Relaxed) > self.0
    }
}
