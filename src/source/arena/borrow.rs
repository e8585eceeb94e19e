//! How an attempt comes by memory that other streams have dropped.
//!
//! Mostly one free block of some heap will do. Before a plan, free blocks whose work has passed are
//! *collected*: they go to the common heap, where they merge. That happens at most once for each
//! drop, and a plan then need not look through the other heaps.

use smallvec::SmallVec;

use super::Arena;
use super::attempt::Attempt;
use super::plan::Donor;
use crate::backing::{Backing, Result};
use crate::heap::{Block, Cut, HeapId};
use crate::source::{Borrow, Miss};
use crate::stream::{Snapshot, StreamState};
use crate::timeline::Epoch;

/// From this many misses of one stream in a row, it takes other heaps' blocks whole.
const HUNGRY: u32 = 16;

/// The heaps that an attempt may use, each with the latest epoch that it may take.
pub(super) type Lenders = SmallVec<[(HeapId, Epoch); 4]>;

impl<B: Backing> Arena<B> {
    /// Cuts the page from the free block that fits best, of those that need no wait. It takes no
    /// scan, and looks at a bounded number of heaps.
    pub(super) fn take_one_block(&mut self, miss: &Miss<'_, B>) -> Result<Option<Cut>> {
        let (&Miss { env, stream, page_size: len, .. }, streams) = (miss, miss.streams());
        if env.streams.aggregator.active.is_crowded() {
            // Emptied heaps drop out of the sample, and make room for others.
            streams.iter().try_for_each(|other| self.collect(miss, other))?;
        }
        let best_fit = |of: &StreamState<B>| {
            of.cache.lock().heap.as_ref().and_then(|heap| Some(*heap.block(heap.find(len)?)))
        };
        let mut fits: SmallVec<[_; 8]> =
            streams.iter().filter_map(|of| Some((best_fit(of)?, of))).collect();
        fits.sort_by_key(|(block, of)| (block.len, of.serial() != stream.serial()));
        self.has_busy_fit = false;
        for (Block { used_until, .. }, of) in fits {
            let taken = if of.serial() == stream.serial() {
                self.map.lock().heap(of.cache.id).with(|heap| {
                    heap.shares_holes = false;
                    heap.take(len)
                })
            } else if of.users.has_passed(env.driver, used_until)? {
                self.take_from(of.cache.id, of.users.passed(), miss)
            } else {
                self.has_busy_fit = true;
                None
            };
            if taken.is_some() {
                return Ok(taken);
            }
        }
        Ok(None)
    }

    /// Cuts the page from another heap's best fit, unless that has been used after `passed`.
    fn take_from(&mut self, lender: HeapId, passed: Epoch, miss: &Miss<'_, B>) -> Option<Cut> {
        let (ours, len, mut map) = (miss.stream.cache.id, miss.page_size, self.map.lock());
        let (last, row) = self.last_borrower;
        let row = if last == ours { row.saturating_add(1) } else { 0 };
        let range = map.heap(lender).with(|heap| {
            let id = heap.find(len).filter(|id| heap.block(*id).used_until <= passed)?;
            let Block { start, len: whole, .. } = *heap.block(id);
            // Blocks of different heaps never merge, so a small rest comes along. Left behind, such
            // rests would cut the arena into ever shorter pieces.
            let range = start..start + if row >= HUNGRY || whole <= 2 * len { whole } else { len };
            heap.surrender_part(id, range.clone());
            Some(range)
        })?;
        self.last_borrower = (ours, row);
        let cut = Cut { address: range.start as u64, block: map.attach(ours, range) };
        map.heap(ours).with(|ours| {
            ours.shorten(cut.block, len);
            ours.shares_holes = true;
        });
        Some(cut)
    }

    /// Collects what needs no wait from `other`, and records the fence that the rest needs.
    fn collect(&self, miss: &Miss<'_, B>, other: &StreamState<B>) -> Result<()> {
        let (&Miss { env, stream, .. }, idle) = (miss, other.cache.lock().idle_blocks());
        if idle.bytes == 0 || [HeapId::COMMON, stream.cache.id].contains(&other.cache.id) {
            return Ok(());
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
        Ok(())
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
        for other in others.iter().filter(|other| ![HeapId::COMMON, ours].contains(&other.cache.id))
        {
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
