//! How an attempt comes by memory that other streams have dropped.
//!
//! Their free blocks are *collected* once their work has passed: they go to the common heap, where
//! they merge. A block is collected at most once for each drop, so a miss need not look through the
//! other heaps, and its cost does not grow with them.

use smallvec::SmallVec;

use super::Arena;
use super::attempt::Attempt;
use super::plan::Donor;
use crate::backing::{Backing, Result};
use crate::heap::{Block, Cut, Heap, HeapId};
use crate::source::{Borrow, Miss};
use crate::stream::{Snapshot, StreamState};
use crate::timeline::Epoch;

/// From this many misses of one stream in a row, it takes blocks of the common heap whole.
const HUNGRY: u32 = 16;

/// The heaps that an attempt may use, each with the latest epoch that it may take.
pub(super) type Lenders = SmallVec<[(HeapId, Epoch); 4]>;

impl<B: Backing> Arena<B> {
    /// Cuts the page from a single free block, collecting from one stream after another until there
    /// is one. It takes no scan.
    pub(super) fn take_one_block(&mut self, miss: &Miss<'_, B>) -> Result<Option<Cut>> {
        if let Some(cut) = self.take_own_or_common(miss) {
            return Ok(Some(cut));
        }
        for other in miss.env.streams.sample() {
            if self.collect(miss, &other)?
                && let Some(cut) = self.take_own_or_common(miss)
            {
                return Ok(Some(cut));
            }
        }
        Ok(None)
    }

    /// Takes the better fit of the two heaps.
    fn take_own_or_common(&mut self, miss: &Miss<'_, B>) -> Option<Cut> {
        let (ours, len, mut map) = (miss.stream.cache.id, miss.page_size, self.map.lock());
        let best_fit = |heap: &mut Heap| heap.find(len).map(|id| (id, *heap.block(id)));
        let common = map.heap(HeapId::COMMON).with(best_fit);
        let take_own = |heap: &mut Heap| {
            let is_best = |own: &Block| common.is_none_or(|(_, common)| own.len <= common.len);
            let (id, _) = best_fit(heap).filter(|(_, own)| is_best(own))?;
            heap.shares_holes = false;
            Some(heap.cut_front(id, len))
        };
        if let Some(cut) = map.heap(ours).with(take_own) {
            return Some(cut);
        }
        // The common heap changes only under the source lock.
        let ((id, block), (last, row)) = (common?, &mut self.last_borrower);
        (*row, *last) = (if *last == ours { row.saturating_add(1) } else { 0 }, ours);
        // Blocks of different heaps never merge, so a small rest comes along. Left behind, such
        // rests would cut the arena into ever shorter pieces.
        let taken = if *row >= HUNGRY || block.len <= 2 * len { block.len } else { len };
        let range = block.start..block.start + taken;
        map.heap(HeapId::COMMON).with(|common| common.surrender_part(id, range.clone()));
        let cut = Cut { address: range.start as u64, block: map.attach(ours, range) };
        map.heap(ours).with(|ours| {
            ours.shorten(cut.block, len);
            ours.shares_holes = true;
        });
        Some(cut)
    }

    /// Collects what needs no wait from `other`, and says whether there may have been any. It
    /// records the fence that the rest needs.
    fn collect(&self, miss: &Miss<'_, B>, other: &StreamState<B>) -> Result<bool> {
        let (&Miss { env, stream, .. }, idle) = (miss, other.cache.lock().idle_blocks());
        if idle.bytes == 0 || other.serial() == stream.serial() {
            return Ok(false);
        }
        other.users.has_passed(env.driver, idle.latest)?;
        let (passed, awaited) = (other.users.passed(), other.users.latest_before(&stream.timeline));
        if idle.earliest <= passed {
            self.map.lock().hand_over(other.cache.id, passed, HeapId::COMMON, Epoch::PAST);
        }
        if awaited > passed && idle.earliest <= awaited {
            // The stream waits for that epoch already, so it takes all that the wait covers.
            self.map.lock().hand_over(other.cache.id, awaited, stream.cache.id, stream.users.now());
        }
        Ok(idle.earliest <= awaited)
    }
}

impl<B: Backing> Attempt<'_, B> {
    /// Gets the heaps ready that a plan may use, with the fences that a wait for them needs.
    pub(super) fn lenders(&self) -> Result<Lenders> {
        let &Miss { env, stream, .. } = self.miss;
        let ours = stream.cache.id;
        let mut lenders = Lenders::from_iter([HeapId::COMMON, ours].map(|id| (id, Epoch::LAST)));
        let others = match self.borrow {
            Borrow::Never => Snapshot::new(),
            // The request may fail after this attempt, so it leaves no stream out.
            _ if self.growth.exact => env.streams.active(),
            _ => env.streams.sample(),
        };
        for other in others.iter().filter(|other| other.cache.id != ours) {
            self.arena.collect(self.miss, other)?;
            let idle = other.cache.lock().idle_blocks();
            if self.borrow == Borrow::AfterWait && idle.bytes > 0 {
                // Any epoch can be waited for, unless a capture keeps a fence from covering it.
                lenders.push((other.cache.id, other.users.fence(env.driver, idle.latest)?));
            }
        }
        lenders.sort_unstable();
        Ok(lenders)
    }

    /// The chunks that have no address and that the attempt may map.
    pub(super) fn usable_unplaced(&self) -> Result<Vec<Donor>> {
        let (&Miss { env, stream, .. }, mut donors) = (self.miss, Vec::new());
        if self.growth.may_move {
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
