//! The pool's locks and atomics, in one place so that loom can swap them.

mod fork;
#[cfg(not(all(test, feature = "loom")))]
mod short_lock;

#[cfg(not(all(test, feature = "loom")))]
use std::sync as inner;
pub(crate) use std::sync::Arc;
use std::sync::{PoisonError, TryLockError};

pub(crate) use inner::MutexGuard;
pub(crate) use inner::atomic::{AtomicBool, AtomicU64, Ordering};
#[cfg(all(test, feature = "loom"))]
use loom::sync as inner;

pub(crate) use self::fork::Process;
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use self::short_lock::{ShortGuard, ShortLock};
#[cfg(all(test, feature = "loom"))]
pub(crate) use self::{Mutex as ShortLock, MutexGuard as ShortGuard};

/// A number for this thread that no other thread will ever have, nor any stream as its handle.
pub(crate) fn this_thread() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1 << 63);
    thread_local!(static THREAD: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
    THREAD.try_with(|thread| *thread).unwrap_or(0)
}

/// Locks a standard mutex, as a static needs, and ignores poison: a panic on one thread must not
/// fail every later call.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mutex that ignores poison: buffers are dropped while threads unwind, and must still get home.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T: ?Sized>(inner::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(inner::Mutex::new(value))
    }
}

impl<T: ?Sized> Mutex<T> {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It ignores poison too, and guards no data.
#[derive(Debug, Default)]
pub(crate) struct RwLock(inner::RwLock<()>);

pub(crate) type ReadGuard<'a> = inner::RwLockReadGuard<'a, ()>;

impl RwLock {
    pub fn read(&self) -> ReadGuard<'_> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> inner::RwLockWriteGuard<'_, ()> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
