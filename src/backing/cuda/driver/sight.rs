//! Whether the driver's calls are being watched, and which of them are the pool's own.

use std::cell::Cell;
use std::sync::OnceLock;

/// Decided once, before the first backing is opened.
pub(crate) static SIGHT: OnceLock<Result<(), String>> = OnceLock::new();

thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

pub(crate) fn sees() -> bool {
    matches!(SIGHT.get(), Some(Ok(())))
}

/// Runs `action`, whose calls go straight to the driver. A hook would lead them back into a pool
/// whose locks the caller may hold.
pub fn unwatched<T>(action: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OWN.set(self.0);
        }
    }
    let _restore = Restore(IS_OWN.replace(true));
    action()
}

#[inline]
pub(crate) fn is_own_call() -> bool {
    IS_OWN.get()
}
