//! The arena: pages are cut from one range of addresses, and chunks of physical memory are kept
//! under the parts that need them.
//!
//! Taking and returning a range touches only the stream's own [`Holding`]. The [`Map`] moves memory
//! between holdings, and no driver call is made under either lock. Everything else needs the
//! [`Workshop`], which the pool keeps under its slow lock.

mod addresses;
mod blocks;
mod chunks;
mod finder;
mod holding;
mod index;
mod map;
mod plan;
mod ranges;
mod serve;
mod shrink;
mod touched;

use std::ops::Range;

use self::addresses::Addresses;
pub(crate) use self::blocks::BlockId;
use self::chunks::Chunks;
pub(crate) use self::chunks::Tally;
pub(crate) use self::holding::{Cut, Held, Holding, Owner};
use self::map::Map;
pub(crate) use self::plan::Terms;
use self::plan::{Span, State};
pub(crate) use self::serve::{Asker, Outcome};
pub(crate) use self::shrink::Search;
use self::touched::Touched;
use crate::backing::{Backing, BackingError, Driver, Properties};
use crate::sync::{Arc, Mutex};
use crate::timeline::{Marks, Timeline};

pub(crate) struct Arena {
    /// Locked before any holding.
    map: Mutex<Map>,
    /// What each holding's bitmap starts as.
    untouched: Touched,
    /// Chunks, their addresses and the gaps between them are multiples of this power of two.
    pub unit: usize,
}

/// The arena's state that only slow paths use.
pub(crate) struct Workshop<B: Backing> {
    addresses: Addresses,
    chunks: Chunks<B>,
    /// The last survey and the last sweep's bitmap, kept to save the heap a call.
    spans: Vec<Span>,
    touched: Touched,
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
        let untouched = Touched::new(&range);
        let nobody = Arc::new(Holding::new(Owner::NOBODY, untouched.clone(), ()));
        let map = Mutex::new(Map::new(range, nobody));
        let arena = Self { map, untouched: untouched.clone(), unit };
        Ok(Some((
            arena,
            Workshop {
                addresses,
                chunks: Chunks::new(),
                spans: Vec::new(),
                touched: untouched,
                lacked_addresses: false,
            },
        )))
    }

    /// An empty holding. No other that is yet to be [forgotten](Self::forget) has this owner.
    pub fn new_holding<T>(&self, owner: Owner, own: T) -> Holding<T> {
        Holding::new(owner, self.untouched.clone(), own)
    }

    /// Takes a page out of its holding. The arena leaves its memory alone until it is attached.
    pub fn detach(&self, holding: &Holding, page: BlockId) {
        self.map.lock().detach(holding, page);
    }

    /// Makes detached memory a page of `holding`.
    pub fn attach(&self, holding: &Arc<Holding>, address: u64, len: usize) -> BlockId {
        self.map.lock().attach(holding, address as usize..address as usize + len)
    }

    /// The page or the free block that `address` lies in.
    pub fn block_at(&self, address: u64) -> Option<Range<u64>> {
        let holding = self.map.lock().holding_at(address as usize)?;
        let block = holding.block_at(address as usize)?;
        Some(block.start as u64..block.end as u64)
    }

    /// Frees the number of an owner that has no pages and will get none, if its work has passed.
    /// It does not ask the driver.
    pub fn forget<B: Backing>(&self, holding: &Holding, timeline: &Timeline<B>) -> bool {
        let passed = holding.lock().ranges.latest() <= timeline.passed();
        if passed {
            self.map.lock().dismiss(holding);
        }
        passed
    }

    /// The bytes in free blocks and those that are detached, after checking the blocks and the
    /// chunks against each other.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants<B: Backing>(&self, shop: &Workshop<B>) -> (usize, usize) {
        let map = self.map.lock();
        let blocks = map.check_invariants();
        let (placed, mapped) = shop.chunks.check_invariants();
        assert!(blocks.iter().all(|block| placed.gaps(&block.range()).next().is_none()));
        assert!(mapped.iter().all(|range| !map.gaps.overlaps(range)));
        let covered: usize = mapped.iter().chain(map.gaps.iter()).map(Range::len).sum();
        assert_eq!(covered, shop.addresses.usable());
        let free = blocks.iter().filter(|block| block.epoch().is_some()).map(|block| block.len);
        (free.sum(), shop.tally().placed - blocks.iter().map(|block| block.len).sum::<usize>())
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
fn free_runs(spans: &[Span]) -> impl Iterator<Item = Range<usize>> {
    let is_free = |span: &Span| span.state != State::Gap;
    let runs = spans.chunk_by(move |a, b| a.end == b.start && is_free(a) && is_free(b));
    runs.filter(move |run| is_free(&run[0])).map(|run| run[0].start..run[run.len() - 1].end)
}
