//! Telling a framework's own statistics what memory the pool has.

use std::ops::Range;
use std::sync::Mutex;

use crate::sync::lock;

/// A change in what a pool has from the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The reserved bytes have risen by this much.
    Reserved(usize),
    /// They have fallen by this much.
    Released(usize),
    /// Buffers may lie at these addresses from now on: a chunk, or one allocation of the driver's.
    Placed(Range<u64>),
    /// Such a range is no longer in use.
    Unplaced(Range<u64>),
}

pub(crate) type Watcher = Box<dyn Fn(Change) + Send>;

/// It is used under the source lock only, so nobody ever waits for its own lock.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<Vec<Watcher>>);

impl Watchers {
    pub fn add(&self, watcher: Watcher) {
        lock(&self.0).push(watcher);
    }

    pub fn tell(&self, change: Change) {
        if matches!(change, Change::Reserved(0) | Change::Released(0)) {
            return;
        }
        for watcher in lock(&self.0).iter() {
            watcher(change.clone());
        }
    }
}
