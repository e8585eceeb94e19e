//! How an attempt comes by memory that other streams have dropped.
//!
//! Their free blocks are *collected* once their work has passed: they go to the common heap, where
//! they merge. A block is collected at most once for each drop, so a miss need not look through the
//! other heaps, and its cost does not grow with them.

use smallvec::SmallVec;

use super::attempt::Attempt;
use super::plan::Donor;
use crate::backing::{Backing, Result};
use crate::heap::{Cut, Heap, HeapId};
use crate::source::{Borrow, Miss};
use crate::stream::{Snapshot, StreamState};
use crate::timeline::Epoch;

/// From this many misses of one stream in a row, it takes blocks of the common heap whole.
const HUNGRY: u32 = 16;

/// The heaps that an attempt may use, each with the latest epoch that it may take.
pub(super) type Lenders = SmallVec<[(HeapId, Epoch); 4]>;

impl<B: Backing> Attempt<'_, B> {
    /// Cuts the page from a single free block, collecting from one stream after another until there
    /// is one. It takes no scan.
    pub(super) fn take_one_block(&mut self) -> Result<Option<Cut>> {
        if let Some(cut) = self.take_own_or_common() {
            return Ok(Some(cut));
        }
        for other in self.others() {
            if self.collect(&other)?
                && let Some(cut) = self.take_own_or_common()
            {
                return Ok(Some(cut));
            }
        }
        Ok(None)
    }

    fn take_own_or_common(&mut self) -> Option<Cut> {
        let (ours, len, mut map) = (self.miss.stream.cache.id, self.len, self.arena.map.lock());
        if let Some(cut) = map.heap(ours).with(|heap| heap.take(len)) {
            return Some(cut);
        }
        let (last, row) = &mut self.arena.last_borrower;
        let is_hungry = *last == ours && *row >= HUNGRY;
        let take = |common: &mut Heap| {
            let id = common.find(len)?;
            // Blocks of different heaps never merge, so a small rest comes along. Left behind, such
            // rests would cut the arena into ever shorter pieces.
            let whole = common.block(id).len;
            Some(common.cut_front(id, if is_hungry || whole <= 2 * len { whole } else { len }))
        };
        let cut = map.heap(HeapId::COMMON).with(take)?;
        (*row, *last) = (if *last == ours { row.saturating_add(1) } else { 1 }, ours);
        let range = map.heap(HeapId::COMMON).with(|common| common.surrender(cut.block));
        let block = map.attach(ours, range);
        map.heap(ours).with(|ours| ours.shorten(block, len));
        Some(Cut { block, ..cut })
    }

    /// The other streams to look at: all that matter for an attempt that must not fail.
    fn others(&self) -> Snapshot<B> {
        let Miss { env, stream, .. } = self.miss;
        let mut others = match self.borrow {
            Borrow::Never => Snapshot::new(),
            _ if self.is_exact() => env.streams.active(),
            _ => env.streams.sample(),
        };
        others.retain(|other| other.serial() != stream.serial());
        others
    }

    /// Collects what needs no wait from `other`, and says whether there may have been any. It
    /// records the fence that the rest needs.
    fn collect(&self, other: &StreamState<B>) -> Result<bool> {
        let (&Miss { env, stream, .. }, idle) = (self.miss, other.cache.lock().idle_blocks());
        if idle.bytes == 0 {
            return Ok(false);
        }
        other.users.has_passed(env.driver, idle.latest)?;
        let (passed, awaited) = (other.users.passed(), other.users.latest_before(&stream.timeline));
        if idle.earliest <= passed {
            self.arena.map.lock().hand_over(other.cache.id, passed, HeapId::COMMON, Epoch::PAST);
        }
        if awaited > passed && idle.earliest <= awaited {
            // The stream waits for that epoch already, so it takes all that the wait covers.
            let (ours, now) = (stream.cache.id, stream.users.now());
            self.arena.map.lock().hand_over(other.cache.id, awaited, ours, now);
        }
        Ok(idle.earliest <= awaited)
    }

    /// Gets the heaps ready that a plan may use, with the fences that a wait for them needs.
    pub(super) fn lenders(&self) -> Result<Lenders> {
        let ours = self.miss.stream.cache.id;
        let mut lenders = Lenders::from_iter([HeapId::COMMON, ours].map(|id| (id, Epoch::LAST)));
        // Without growth, the search for one block has just collected from them all.
        for other in self.others().iter().filter(|_| self.growth.is_some()) {
            self.collect(other)?;
            let idle = other.cache.lock().idle_blocks();
            if self.borrow == Borrow::AfterWait && idle.bytes > 0 {
                // Any epoch can be waited for, unless a capture keeps a fence from covering it.
                lenders
                    .push((other.cache.id, other.users.fence(self.miss.env.driver, idle.latest)?));
            }
        }
        lenders.sort_unstable();
        Ok(lenders)
    }

    /// The chunks that have no address and that the attempt may map.
    pub(super) fn usable_unplaced(&self) -> Result<Vec<Donor>> {
        let (&Miss { env, stream, .. }, mut donors) = (self.miss, Vec::new());
        if self.growth.is_some_and(|growth| growth.may_move) {
            for (donor, users) in self.arena.chunks.unplaced() {
                let may_wait = self.borrow == Borrow::AfterWait;
                if users.are_before(&stream.timeline) || may_wait && users.fence(env.driver)? {
                    donors.push(donor);
                }
            }
        }
        Ok(donors)
    }
}
