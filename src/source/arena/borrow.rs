//! Whose a free block is: its stream's, until another stream misses after the work on it has passed.
//! It is then *collected* into the common heap, where it merges with those of other streams, and
//! where any stream may cut a page from it.
//!
//! Free blocks of different heaps never merge. Without collecting, a program that makes a stream
//! for each request would leave its free memory in pieces over many heaps, and the pool would grow
//! to several times its live bytes. The price is a little more waste where a few streams keep
//! taking each other's blocks. A page that is cut from the common heap belongs to the stream that
//! asked.

use smallvec::SmallVec;

use super::Arena;
use super::attempt::Attempt;
use super::plan::Donor;
use crate::backing::{Backing, Result};
use crate::heap::{HeapId, Idle};
use crate::source::{Borrow, Miss, Outcome};
use crate::stream::Snapshot;
use crate::timeline::{Epoch, Marks};

/// The heaps that an attempt may use, each with the latest epoch that it may take.
pub(super) type Lenders = SmallVec<[(HeapId, Epoch); 4]>;

impl<B: Backing> Arena<B> {
    /// Serves a miss from one free block whose work has passed, or is the stream's own.
    pub(super) fn take_free_block(&mut self, miss: &Miss<'_, B>) -> Result<Option<Outcome<B>>> {
        let zone = miss.zone();
        let situation = self.situation(miss, zone)?;
        let tolerated = self.sizes(zone, situation).tolerated;
        match self.take_best_fit(miss, tolerated)? {
            None if self.collect(miss)? => self.take_best_fit(miss, tolerated),
            outcome => Ok(outcome),
        }
    }

    /// Collects other streams' free blocks whose work has passed, and says whether there were any.
    fn collect(&self, miss: &Miss<'_, B>) -> Result<bool> {
        let mut has_collected = false;
        for other in miss.env.streams.sample().iter().filter(|other| miss.is_other(other)) {
            let idle = other.cache.lock().idle_blocks();
            // This also records the fence that the rest need.
            other.users.has_passed(miss.env.driver, idle.latest)?;
            let passed = other.users.passed();
            if idle.bytes > 0 && idle.earliest <= passed {
                self.map.lock().hand_over(other.cache.id, passed, HeapId::COMMON, Epoch::PAST);
                has_collected = true;
            }
        }
        Ok(has_collected)
    }

    /// Cuts the page from the best fit in the stream's own heap or the common one.
    ///
    /// Chunks in that block that are larger than `tolerated` are traded instead, once their work has
    /// passed. If the thread may not wait for that, they serve as they are: taken off their
    /// addresses, they could be neither used nor released.
    fn take_best_fit(
        &mut self,
        miss: &Miss<'_, B>,
        tolerated: usize,
    ) -> Result<Option<Outcome<B>>> {
        let &Miss { env, stream, page_size: len, .. } = miss;
        let tolerated = if self.may_move { tolerated } else { usize::MAX };
        let mut accepts_any = false;
        loop {
            let mut map = self.map.lock();
            let mut heaps = map.lock_heaps([HeapId::COMMON, stream.cache.id].into_iter());
            let Some((owner, id)) = heaps.best_fit(miss.zone(), len) else { return Ok(None) };
            let block = *heaps.heap(owner).block(id);
            let is_suspect = self.range.unit + block.overhang() > tolerated;
            // A chunk that sticks out of the block is stranded already, and does not count.
            let largest = if is_suspect { self.chunks.largest_within(block.range()) } else { 0 };
            if largest <= tolerated || accepts_any {
                if is_suspect {
                    heaps
                        .heap(owner)
                        .set_overhang(id, largest.min(tolerated).saturating_sub(self.range.unit));
                }
                let cut = heaps.cut_for(stream.cache.id, owner, id, len);
                drop(heaps);
                drop(map);
                return Ok(Some(Outcome::Served(self.make_page(miss, cut, len))));
            }
            drop(heaps);
            drop(map);
            let work = Marks::one(&stream.users, block.used_until);
            work.poll(env.driver)?;
            if work.have_passed() {
                accepts_any = !self.trade_large_in(env, &block, tolerated);
                self.finish_moves(env)?;
            } else if let Some(holder) = env.throttle.wait_for(miss, work) {
                return Ok(Some(Outcome::WaitFor(holder)));
            } else {
                accepts_any = true;
            }
        }
    }
}

impl<B: Backing> Attempt<'_, B> {
    /// Gets the heaps ready that a plan may use, with the fences that a wait for them needs.
    pub(super) fn lenders(&self) -> Result<Lenders> {
        let &Miss { env, stream, .. } = self.miss;
        let ours = stream.cache.id;
        let mut lenders = Lenders::from_iter([HeapId::COMMON, ours].map(|id| (id, Epoch::LAST)));
        let others = match self.terms.borrow {
            Borrow::Never => Snapshot::new(),
            Borrow::IfPassed => env.streams.sample(),
            // The request may fail after this attempt, so it leaves no stream out.
            Borrow::AfterWait => env.streams.active(),
        };
        for other in others.iter().filter(|other| self.miss.is_other(other)) {
            let (id, users) = (other.cache.id, &other.users);
            let Idle { bytes, earliest, latest } = other.cache.lock().idle_blocks();
            let safe = match self.terms.borrow {
                _ if bytes == 0 => continue,
                // Any epoch can be waited for, unless a capture keeps a fence from covering it.
                Borrow::AfterWait => users.fence(env.driver, latest)?,
                _ => users.latest_before(&stream.timeline),
            };
            if earliest <= safe {
                lenders.push((id, safe));
            }
        }
        lenders.sort_unstable();
        Ok(lenders)
    }

    /// The chunks that have no address and that the attempt may map.
    pub(super) fn usable_unplaced(&self) -> Result<Vec<Donor>> {
        let (&Miss { env, stream, .. }, mut donors) = (self.miss, Vec::new());
        if self.terms.may_move {
            for (donor, users) in self.arena.chunks.unplaced() {
                let may_wait = self.terms.borrow == Borrow::AfterWait;
                if users.are_before(&stream.timeline) || may_wait && users.fence(env.driver)? {
                    donors.push(donor);
                }
            }
        }
        Ok(donors)
    }
}
