//! The source lock: the right to call the driver for memory, and to move memory between streams.

use std::thread;

use super::core::Core;
use super::regions::Demand;
use crate::backing::Backing;
use crate::policy::tuning::{MARGIN_TIME, STREAMS_AT_ONCE};
use crate::policy::{Governor, Peaks};
use crate::source::{Env, PageSource};
use crate::sync::MutexGuard;

pub(super) struct SourceState<B: Backing> {
    pub source: Box<dyn PageSource<B>>,
    /// Of the periods of the sweeps that allocations have started.
    pub peaks: Peaks,
    /// The bytes that must be dropped before a drop looks for memory to release again.
    pub until_search: usize,
    /// Keeps account of the time that giving the [margin](super::margin) back has taken.
    pub margin_time: Governor,
    /// How many threads could be kept waiting for the lock instead of running.
    pub cores: u32,
    pub demand: Demand,
}

impl<B: Backing> SourceState<B> {
    pub fn new(source: Box<dyn PageSource<B>>) -> Self {
        Self {
            source,
            peaks: Peaks::default(),
            until_search: 0,
            demand: Demand::default(),
            cores: thread::available_parallelism().map_or(1, usize::from).min(STREAMS_AT_ONCE)
                as u32,
            margin_time: Governor::new(MARGIN_TIME),
        }
    }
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

    /// For work that can be left to whoever has the lock, or to next time.
    pub fn try_new(core: &'a Core<B>) -> Option<Self> {
        Some(Self { core, env: core.env(), state: core.source.try_lock()? })
    }
}
