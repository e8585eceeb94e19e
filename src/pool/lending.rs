//! Lending pages of the common heap, for when streams keep taking each other's memory.
//!
//! A block that changes heaps costs some twenty hits, and cannot merge with its old neighbours. That
//! is a good price for a stream that then reuses it. But if buffers of many streams come and go in
//! any order, most requests pay it, and the heaps cut each other to pieces. A *lent* page stays in
//! the common heap. It is pending from its drop, and merges there once its stream's work has passed.

use crate::backing::{Backing, Counter};
use crate::cache::{Page, Request};
use crate::stream::{StreamState, Streams};

/// The allocations between two looks at whether to lend.
const PERIOD: u64 = 512;
/// It lends while at least one request in this many misses,
const MISS_ODDS: u64 = 8;
/// and the common heap has at least this many holes.
const HOLES: usize = 32;
/// A stream that misses this often in a row is alone at work, and better off with its own heap.
const ALONE: u64 = 16;

/// Threads may race for these counts, which costs only accuracy.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Lending {
    is_on: Counter,
    /// The serial of the stream that missed last, and how often in a row.
    last: Counter,
    row: Counter,
    /// The misses of streams that were not alone, since the pool had made `since` allocations.
    misses: Counter,
    since: Counter,
}

impl Lending {
    pub fn note_miss<B: Backing>(&self, stream: &StreamState<B>) {
        let row = if self.last.get() == stream.serial() { self.row.get() + 1 } else { 0 };
        self.last.set(stream.serial());
        self.row.set(row);
        self.misses.add((row < ALONE).into());
    }

    /// Turns lending on or off, if a period is over. Threads that have `rivals` would only queue for
    /// lent pages too, and get memory of their own instead.
    pub fn review<B: Backing>(&self, streams: &Streams<B>, rivals: bool) {
        let now = streams.aggregator.with(|totals| totals.allocations());
        let allocations = now.saturating_sub(self.since.get());
        if allocations >= PERIOD {
            let common = streams.common.cache.lock();
            let has_holes =
                common.heap.iter().flat_map(|heap| heap.free_blocks()).nth(HOLES).is_some();
            self.is_on
                .set((!rivals && has_holes && self.misses.get() * MISS_ODDS >= allocations).into());
            self.misses.set(0);
            self.since.set(now);
        }
    }

    /// A page of the common cache, if lending is on and that has one.
    pub fn lend<B: Backing>(&self, streams: &Streams<B>, request: Request) -> Option<Page> {
        if self.is_on.get() == 0 || self.row.get() >= ALONE {
            return None;
        }
        streams.common.cache.enter().lend(request)
    }
}
