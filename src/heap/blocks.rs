//! The records of one heap's blocks, in a table that reuses its slots.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut, Range};

use super::Zone;
use super::index::Bin;
use crate::size::MIB;
use crate::timeline::Epoch;

/// The slot of a block. It means something only in the heap that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId(NonZeroU32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum BlockState {
    /// A slot in the table that has no block.
    #[default]
    Vacant,
    /// A page.
    Taken,
    /// Mapped and idle, but for the stream's work up to `used_until`.
    Free,
    /// Addresses that are not this heap's.
    Foreign,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Block {
    pub start: usize,
    pub len: usize,
    pub state: BlockState,
    /// Zones never touch, so blocks that merge are of one. A foreign block's means nothing.
    pub zone: Zone,
    /// In MiB: a bound on how much larger than a granule the chunks under it are.
    pub(super) overhang: u16,
    /// Its neighbours by address.
    pub left: Option<BlockId>,
    pub right: Option<BlockId>,
    /// This field and those below mean something only while the block is free.
    pub used_until: Epoch,
    pub bin: Bin,
    /// Its neighbours in the list of its bin.
    pub previous: Option<BlockId>,
    pub next: Option<BlockId>,
}

impl Block {
    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The most that a page here can strand beyond what a driver allocation would, in bytes.
    #[inline(always)]
    pub fn overhang(&self) -> usize {
        usize::from(self.overhang) * MIB
    }

    /// For a free block, the stream's last work that may still use it; `None` for any other.
    #[inline(always)]
    pub fn epoch(&self) -> Option<Epoch> {
        (self.state == BlockState::Free).then_some(self.used_until)
    }
}

/// Indexing by `None` gives a scratch record that stays vacant, so that a change to a neighbour
/// need not ask whether there is one. Such branches are hard to predict.
pub(super) struct Blocks {
    records: Vec<Block>,
    /// The first vacant slot. Vacant slots are chained by `next`.
    vacant: Option<BlockId>,
}

impl Blocks {
    pub fn new() -> Self {
        Self { records: vec![Block::default()], vacant: None }
    }

    #[cfg(any(test, fuzzing))]
    pub fn count(&self) -> usize {
        self.records.iter().filter(|block| block.state != BlockState::Vacant).count()
    }

    /// The most blocks that there have been at once.
    pub fn slots(&self) -> usize {
        self.records.len() - 1
    }

    /// A slot whose record the caller must fill in.
    #[inline(always)]
    pub fn add(&mut self) -> BlockId {
        let id = self.vacant.unwrap_or_else(|| self.grow());
        self.vacant = self[id].next;
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, id: BlockId) {
        let next = self.vacant.replace(id);
        (self[id].state, self[id].next) = (BlockState::Vacant, next);
    }

    /// Blocks are at least 256 bytes of mapped memory, or lie between such, so the ids cover 1 TiB
    /// of the smallest buffers, for which the host would need some 200 GiB.
    #[cold]
    fn grow(&mut self) -> BlockId {
        let count = self.records.len();
        if count == self.records.capacity() {
            // Doubling would make this the largest part of what a live buffer costs the host.
            self.records.reserve_exact(count / 4 + 16);
        }
        self.records.push(Block::default());
        BlockId(
            u32::try_from(count).ok().and_then(NonZeroU32::new).expect("fewer than 2^32 blocks"),
        )
    }
}

#[inline(always)]
fn slot(id: impl Into<Option<BlockId>>) -> usize {
    id.into().map_or(0, |id| id.0.get()) as usize
}

impl<I: Into<Option<BlockId>>> Index<I> for Blocks {
    type Output = Block;

    #[inline(always)]
    fn index(&self, id: I) -> &Block {
        &self.records[slot(id)]
    }
}

impl<I: Into<Option<BlockId>>> IndexMut<I> for Blocks {
    #[inline(always)]
    fn index_mut(&mut self, id: I) -> &mut Block {
        &mut self.records[slot(id)]
    }
}
