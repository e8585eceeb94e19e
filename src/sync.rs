//! The pool's locks and atomics, in one place so that a model checker can swap them.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
pub(crate) use std::sync::{Arc, MutexGuard};
use std::sync::{PoisonError, TryLockError};

/// A mutex that ignores poison: buffers are dropped while threads unwind, and must still get home.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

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

/// A lock for the hit path, never held across a driver call.
///
/// It costs one atomic exchange where a mutex costs two, and those are most of the price of a hit.
/// The saving is that an unlock wakes nobody, so waiters poll: briefly at full speed, then asleep,
/// which lets a holder of lower priority run.
#[derive(Debug)]
pub(crate) struct ShortLock<T>(spin::mutex::SpinMutex<T>);

pub(crate) type ShortGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

impl<T> ShortLock<T> {
    pub fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> ShortGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<ShortGuard<'_, T>> {
        self.0.try_lock()
    }

    #[cold]
    fn wait(&self) -> ShortGuard<'_, T> {
        let mut round = 0_u32;
        loop {
            match round {
                0..7 => (0..1 << round).for_each(|_| std::hint::spin_loop()),
                7..20 => std::thread::yield_now(),
                _ => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
            round = round.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
        }
    }
}
