//! One stream's part of the arena. It has a lock of its own, so that streams do not meet on hits.

use std::ops::Range;

use super::finder::Finder;
use super::ranges::{BlockId, Ranges};
use super::touched::Touched;
use crate::sync::{Mutex, ShortLock};
use crate::timeline::Epoch;

/// A stream, as the arena numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(pub u32);

impl Owner {
    /// Has the free memory of streams that are gone, all of whose work has passed.
    pub const NOBODY: Self = Self(0);
}

/// A range for a page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub block: BlockId,
    pub address: u64,
}

impl Cut {
    /// Takes the first `len` bytes of a free block.
    #[inline]
    pub(super) fn front_of(ranges: &mut Ranges, free: BlockId, len: usize) -> Self {
        let address = ranges.block(free).start as u64;
        Self { block: ranges.cut_front(free, len), address }
    }
}

/// A stream's pages, and the free blocks that it can use without a fence.
#[repr(align(128))]
pub(crate) struct Holding {
    pub(super) owner: Owner,
    pub(super) ranges: ShortLock<Ranges>,
    /// Locked before `ranges`.
    finder: Mutex<Finder>,
}

impl Holding {
    pub(super) fn new(owner: Owner, touched: Touched) -> Self {
        Self { owner, ranges: ShortLock::new(Ranges::new(touched)), finder: Mutex::default() }
    }

    /// A range from one of the free blocks, if one fits.
    #[inline]
    pub fn take(&self, len: usize) -> Option<Cut> {
        let mut ranges = self.ranges.lock();
        let free = ranges.find(len)?;
        Some(Cut::front_of(&mut ranges, free, len))
    }

    /// Takes a range back. Only the owner's work, up to `epoch`, may still use it.
    #[inline]
    pub fn put(&self, block: BlockId, epoch: Epoch, used: bool) {
        let mut ranges = self.ranges.lock();
        if used {
            let range = ranges.block(block).range();
            ranges.touched.mark(range);
        }
        ranges.put(block, epoch);
    }

    /// The latest epoch of any free block.
    pub fn latest(&self) -> Epoch {
        let ranges = self.ranges.lock();
        ranges.free_blocks(0).filter_map(|id| ranges.block(id).epoch()).max().unwrap_or(Epoch::PAST)
    }

    pub(super) fn block_at(&self, address: usize) -> Option<Range<usize>> {
        self.finder.lock().find(&self.ranges, address)
    }
}
