//! One stream's part of the arena. It has a lock of its own, so that streams do not meet on hits.
//!
//! The owner keeps its own state under the same lock, so that a hit takes only one.

use std::ops::{Deref, DerefMut, Range};

use super::blocks::BlockId;
use super::finder::Finder;
use super::ranges::Ranges;
use super::touched::Touched;
use crate::sync::{Mutex, ShortGuard, ShortLock};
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

impl Ranges {
    /// A range from one of the free blocks, if one fits.
    ///
    /// This and `take_back` are faster as calls: only then does the compiler know that writing a
    /// block leaves the table's own fields alone.
    #[inline(never)]
    pub fn take(&mut self, len: usize) -> Option<Cut> {
        let free = self.find(len)?;
        Some(self.take_from(free, len))
    }

    /// Takes the first `len` bytes of a free block.
    #[inline(always)]
    pub(super) fn take_from(&mut self, free: BlockId, len: usize) -> Cut {
        let address = self.block(free).start as u64;
        self.cut_front(free, len);
        Cut { block: free, address }
    }

    /// Takes a range back. Only the owner's work, up to `epoch`, may still use it.
    #[inline(never)]
    pub fn take_back(&mut self, block: BlockId, epoch: Epoch, used: bool) {
        if used {
            self.touched.mark(self.block(block).range());
        }
        self.put(block, epoch);
    }

    /// The latest epoch of any free block.
    pub fn latest(&self) -> Epoch {
        self.free_blocks(0).filter_map(|id| self.block(id).epoch()).max().unwrap_or(Epoch::PAST)
    }
}

/// A stream's pages, and the free blocks that it can use without a fence. The arena knows nothing
/// of `T`, the owner's state.
#[repr(align(128))]
pub(crate) struct Holding<T: ?Sized = dyn Send> {
    pub(super) owner: Owner,
    /// Locked before `held`.
    finder: Mutex<Finder>,
    held: ShortLock<Held<T>>,
}

/// What a holding's lock guards. It stands in for the owner's state.
pub(crate) struct Held<T: ?Sized = dyn Send> {
    pub ranges: Ranges,
    pub own: T,
}

impl<T> Holding<T> {
    pub(super) fn new(owner: Owner, touched: Touched, own: T) -> Self {
        let held = ShortLock::new(Held { ranges: Ranges::new(touched), own });
        Self { owner, finder: Mutex::default(), held }
    }

    /// One that is in no arena, and so never has a range.
    pub fn apart(own: T) -> Self {
        Self::new(Owner::NOBODY, Touched::new(&(0..0)), own)
    }
}

impl<T: ?Sized> Holding<T> {
    #[inline(always)]
    pub fn lock(&self) -> ShortGuard<'_, Held<T>> {
        self.held.lock()
    }

    pub fn try_lock(&self) -> Option<ShortGuard<'_, Held<T>>> {
        self.held.try_lock()
    }
}

impl Holding {
    pub(super) fn block_at(&self, address: usize) -> Option<Range<usize>> {
        self.finder.lock().find(self, address)
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.own
    }
}

impl<T> DerefMut for Held<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.own
    }
}
