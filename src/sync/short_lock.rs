//! The lock of the hit path.

/// A hit or a drop never holds it across a driver call.
///
/// It costs one atomic exchange where a mutex costs two, and those are most of the price of a hit.
/// The saving is that an unlock wakes nobody, so waiters poll: briefly at full speed, then asleep,
/// which lets a holder of lower priority run.
#[derive(Debug)]
pub(crate) struct ShortLock<T: ?Sized>(spin::mutex::SpinMutex<T>);

pub(crate) type ShortGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

impl<T> ShortLock<T> {
    pub fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }
}

impl<T: ?Sized> ShortLock<T> {
    #[inline(always)]
    pub fn lock(&self) -> ShortGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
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
