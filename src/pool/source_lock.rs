//! The source lock: the right to call the driver for memory, and to move memory between streams.

use super::core::Core;
use super::miss::Contention;
use super::release::Backoff;
use super::stride::{Kind, Stride};
use crate::backing::Backing;
use crate::source::{Env, PageSource};
use crate::sync::MutexGuard;

pub(super) struct SourceState<B: Backing> {
    pub source: Box<dyn PageSource<B>>,
    pub contention: Contention,
    pub backoff: Backoff,
    pub stride: Stride,
}

/// The pool with its source locked. Its three jobs have a file each: [`miss`](super::miss),
/// [`release`](super::release) and [`sweep`](super::sweep).
pub(super) struct SourceLock<'a, B: Backing> {
    pub core: &'a Core<B>,
    pub env: Env<'a, B>,
    pub state: MutexGuard<'a, SourceState<B>>,
}

impl<'a, B: Backing> SourceLock<'a, B> {
    pub fn new(core: &'a Core<B>) -> Self {
        Self { core, env: core.env(), state: core.source.lock() }
    }

    /// The reserved bytes that are not on their way back to the driver.
    pub fn kept(&self) -> usize {
        self.env.streams.reserved().saturating_sub(self.state.source.leaving_bytes())
    }

    /// The kind of memory that a page of `bucket` takes.
    pub fn kind(&self, bucket: u16) -> Kind {
        (!self.env.pages.can_split()).then_some(bucket)
    }

    /// For work that can be left to whoever has the lock, or to next time.
    pub fn try_new(core: &'a Core<B>) -> Option<Self> {
        Some(Self { core, env: core.env(), state: core.source.try_lock()? })
    }
}
