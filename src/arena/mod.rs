//! The arena: pages are cut from one range of addresses, and chunks of physical memory are kept
//! under the parts that need them.
//!
//! Taking and returning a range touches only [`ranges`], under a lock that no driver call holds.
//! Everything else needs the [`Workshop`], which the pool keeps under its slow lock.

mod addresses;
mod chunks;
mod finder;
mod index;
mod plan;
mod ranges;
mod serve;
mod shrink;
mod touched;

use self::addresses::Addresses;
use self::chunks::Chunks;
pub(crate) use self::chunks::Tally;
use self::finder::Finder;
pub(crate) use self::plan::Terms;
pub(crate) use self::ranges::{BlockId, Owner};
use self::ranges::{Ranges, Span, State};
pub(crate) use self::serve::{Asker, Outcome};
pub(crate) use self::shrink::Search;
use crate::backing::{Backing, Properties};
use crate::driver::Driver;
use crate::error::BackingError;
use crate::sync::{Arc, Mutex, ShortLock};
use crate::timeline::{Epoch, Marks, Timeline};

/// A range for a page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub block: BlockId,
    pub address: u64,
}

impl From<Span> for Cut {
    #[inline]
    fn from(span: Span) -> Self {
        Self { block: span.id, address: span.start as u64 }
    }
}

pub(crate) struct Arena {
    ranges: ShortLock<Ranges>,
    /// Locked before `ranges`.
    finder: Mutex<Finder>,
    /// Chunks, their addresses and the gaps between them are multiples of this power of two.
    pub unit: usize,
}

/// The arena's state that only slow paths use.
pub(crate) struct Workshop<B: Backing> {
    addresses: Addresses,
    chunks: Chunks<B>,
    /// The last survey, kept to save the heap a call.
    spans: Vec<Span>,
    /// Whether the last request failed for want of addresses.
    pub lacked_addresses: bool,
}

/// An arena with all that its slow paths need.
pub(crate) struct Work<'a, B: Backing> {
    pub arena: &'a Arena,
    pub shop: &'a mut Workshop<B>,
    pub driver: &'a Driver<B>,
    pub owners: Owners<'a, B>,
}

/// Gives the timeline of an owner.
pub(crate) struct Owners<'a, B: Backing>(pub &'a dyn Fn(Owner) -> Option<Arc<Timeline<B>>>);

impl<B: Backing> Owners<'_, B> {
    /// Adds the work that may still use a block that was free.
    fn add_users(&self, state: State, users: &mut Marks<B>) {
        if let State::Free(owner, epoch) = state
            && let Some(timeline) = self.0(owner)
        {
            users.add(&timeline, epoch);
        }
    }
}

impl Arena {
    pub fn unit(properties: &Properties, alignment: usize) -> usize {
        properties.granule.max(alignment).max(touched::RESOLUTION)
    }

    /// Reserves addresses for up to `memory` bytes; `None` if the process has too few left.
    pub fn new<B: Backing>(
        driver: &Driver<B>,
        memory: usize,
        unit: usize,
    ) -> Result<Option<(Self, Workshop<B>)>, BackingError> {
        let mut addresses = Addresses::new(memory, unit);
        let Some(range) = addresses.reserve(driver)? else { return Ok(None) };
        let ranges = ShortLock::new(Ranges::new(range));
        let arena = Self { ranges, finder: Mutex::default(), unit };
        Ok(Some((
            arena,
            Workshop {
                addresses,
                chunks: Chunks::new(),
                spans: Vec::new(),
                lacked_addresses: false,
            },
        )))
    }

    /// A range that `owner` can use at once, if one of its free blocks fits.
    #[inline]
    pub fn take(&self, owner: Owner, len: usize) -> Option<Cut> {
        self.ranges.lock().take(owner, len).map(Cut::from)
    }

    /// Takes a range back. Only work on `owner`, up to `epoch`, may still use it.
    #[inline]
    pub fn put(&self, block: BlockId, owner: Owner, epoch: Epoch, used: bool) {
        let mut ranges = self.ranges.lock();
        if used {
            let Span { start, end, .. } = ranges.span(block);
            ranges.touched.mark(start..end);
        }
        ranges.put(block, State::Free(owner, epoch));
    }

    /// The page or the free block that `address` lies in.
    pub fn block_at(&self, address: u64) -> Option<std::ops::Range<u64>> {
        let block = self.finder.lock().find(&self.ranges, address as usize)?;
        Some(block.start as u64..block.end as u64)
    }

    /// Frees the number of an owner that has no pages and will get none, if its work has passed.
    pub fn forget<B: Backing>(
        &self,
        driver: &Driver<B>,
        owner: Owner,
        timeline: &Timeline<B>,
    ) -> Result<bool, BackingError> {
        let latest = self.ranges.lock().owned_by(owner).map(|span| span.epoch()).max();
        let latest = latest.unwrap_or(Epoch::PAST);
        let passed = timeline.has_passed(driver, latest)?;
        if passed {
            self.ranges.lock().hand_over(owner, latest, State::Free(Owner::NOBODY, Epoch::PAST));
        }
        Ok(passed)
    }

    /// The bytes in free blocks, after checking the blocks and the chunks against each other.
    #[cfg(test)]
    pub fn check_invariants<B: Backing>(&self, shop: &Workshop<B>) -> usize {
        let spans = self.ranges.lock().check_invariants();
        shop.chunks.check_invariants(&spans);
        spans
            .iter()
            .filter(|span| matches!(span.state, State::Free(..)))
            .map(|span| span.end - span.start)
            .sum()
    }
}

impl<B: Backing> Workshop<B> {
    pub fn tally(&self) -> Tally {
        self.chunks.tally
    }

    /// The blocks that the last search had to look at.
    pub fn surveyed(&self) -> usize {
        self.spans.len()
    }

    /// Gives the addresses back, unless driver failures have left chunks behind.
    pub fn close(self, driver: &Driver<B>) -> Result<(), BackingError> {
        if !self.chunks.all.is_empty() {
            return Ok(());
        }
        // SAFETY: without chunks nothing is mapped.
        unsafe { self.addresses.release(driver) }
    }
}

/// The runs of neighbouring free blocks, whoever owns them.
fn free_runs(spans: &[Span]) -> impl Iterator<Item = std::ops::Range<usize>> {
    let is_free = |span: &Span| span.state != State::Gap;
    let runs = spans.chunk_by(move |a, b| a.end == b.start && is_free(a) && is_free(b));
    runs.filter(move |run| is_free(&run[0])).map(|run| run[0].start..run[run.len() - 1].end)
}

/// Takes `parts` of the surveyed `spans`, and gives the blocks of each in address order. The parts
/// are in address order and do not overlap.
fn claim(ranges: &mut Ranges, spans: &[Span], parts: &[std::ops::Range<usize>]) -> Vec<Vec<Span>> {
    // From the top down, as a cut leaves a block's id to what lies below it.
    let claim_part = |part| {
        let mut blocks: Vec<_> = plan::overlapping(spans, part)
            .rev()
            .map(|(span, part)| ranges.cut(span.id, part))
            .collect();
        blocks.reverse();
        blocks
    };
    let mut claimed: Vec<_> = parts.iter().rev().map(claim_part).collect();
    claimed.reverse();
    claimed
}
