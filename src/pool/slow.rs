//! The right to call the driver for memory and to move pages between streams.

use std::ops::Deref;

use super::crowd::Crowd;
use super::direct::Direct;
use super::release::Rest;
use super::shared::Shared;
use crate::arena::Workshop;
use crate::backing::Backing;
use crate::sync::MutexGuard;

/// The pool with its slow lock held. Hits and drops go on meanwhile, so what was seen in a lane may
/// have changed by the next look; but reserved bytes change only through this.
pub(super) struct Slow<'a, B: Backing> {
    pub shared: &'a Shared<B>,
    pub state: MutexGuard<'a, SlowState<B>>,
}

pub(super) struct SlowState<B: Backing> {
    /// Empty in a pool that has an arena.
    pub direct: Direct<B>,
    pub workshop: Option<Workshop<B>>,
    pub rest: Rest,
    pub crowd: Crowd,
}

impl<B: Backing> Shared<B> {
    pub fn slow(&self) -> Slow<'_, B> {
        Slow { shared: self, state: self.slow.lock() }
    }

    /// For work that can be left to whoever is busy, or to next time.
    pub fn try_slow(&self) -> Option<Slow<'_, B>> {
        Some(Slow { shared: self, state: self.slow.try_lock()? })
    }
}

impl<B: Backing> Deref for Slow<'_, B> {
    type Target = Shared<B>;

    fn deref(&self) -> &Shared<B> {
        self.shared
    }
}
