//! How an attempt comes by memory that other streams have dropped.
//!
//! Mostly one free block of some heap will do. Where there are many holes or streams, free blocks
//! whose work has passed are *collected*: they go to the common heap, where they merge. That happens at most once for each
//! drop, and a plan then need not look through the other heaps.

use smallvec::SmallVec;

use super::Arena;
use super::attempt::Attempt;
use super::plan::Donor;
use super::scan::LARGEST;
use crate::backing::{Backing, Driver, Result};
use crate::heap::{Block, Cut, HeapId, Idle};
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
            let mut others = streams.iter().filter(|other| miss.is_lender(other));
            others.try_for_each(|other| self.collect(env.driver, other))?;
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
        let row = if last == ours && !miss.has_rivals { row.saturating_add(1) } else { 0 };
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
            ours.shares_holes = !miss.has_rivals;
        });
        Some(cut)
    }

    /// Collects the free blocks of `other` whose work has passed. It records the fence that the
    /// rest need.
    fn collect(&self, driver: &Driver<B>, other: &StreamState<B>) -> Result<()> {
        let idle = other.cache.lock().idle_blocks();
        other.users.has_passed(driver, idle.latest)?;
        let passed = other.users.passed();
        if idle.bytes > 0 && idle.earliest <= passed {
            self.map.lock().hand_over(other.cache.id, passed, HeapId::COMMON, Epoch::PAST);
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
            _ if self.terms.is_thorough => env.streams.active(),
            _ => env.streams.sample(),
        };
        // A stream that loses all its idle memory at once will miss for a while. That is worth it
        // only among many holes, and not where threads would queue for those misses.
        let collects = self.arena.spans.len() >= LARGEST / 2 && !self.miss.has_rivals;
        for other in others.iter().filter(|other| self.miss.is_lender(other)) {
            if collects {
                self.arena.collect(env.driver, other)?;
            }
            let (id, users) = (other.cache.id, &other.users);
            let Idle { bytes, earliest, latest } = other.cache.lock().idle_blocks();
            if bytes == 0 {
                continue;
            }
            if self.borrow == Borrow::AfterWait {
                // Any epoch can be waited for, unless a capture keeps a fence from covering it.
                lenders.push((id, users.fence(env.driver, latest)?));
                continue;
            }
            if !collects {
                users.has_passed(env.driver, latest)?;
            }
            let safe = users.latest_before(&stream.timeline);
            if earliest <= safe && safe > users.passed() {
                // The stream waits for that epoch already, so it takes all that the wait covers. In
                // its own heap the blocks can merge, and serve hits.
                self.arena.map.lock().hand_over(id, safe, ours, stream.users.now());
            } else if earliest <= safe {
                lenders.push((id, safe));
            }
        }
        lenders.sort_unstable();
        Ok(lenders)
    }

    /// The chunks that have no address and that the attempt may map.
    pub(super) fn usable_unplaced(&self) -> Result<Vec<Donor>> {
        let (&Miss { env, stream, .. }, mut donors) = (self.miss, Vec::new());
        if self.terms.moves > 0 {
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
