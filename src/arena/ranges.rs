//! One owner's addresses, as a chain of blocks. Taking and returning one is constant work.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;

use slab::Slab;

use super::index::{Class, Index};
use super::touched::Touched;
use crate::timeline::Epoch;

/// The blocks of a class that are compared for the best fit.
const CANDIDATES: usize = 6;

/// It means something only in the [`Ranges`] that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId(NonZeroU32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// A page.
    Taken,
    /// Mapped and idle, but for the owner's work up to the epoch.
    Free(Epoch),
    /// Not this owner's.
    Foreign,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub start: usize,
    pub len: usize,
    pub state: Use,
    /// Its neighbours by address.
    pub left: Option<BlockId>,
    pub right: Option<BlockId>,
    /// Its neighbours in the list of its size class, if it is free.
    previous: Option<BlockId>,
    next: Option<BlockId>,
}

impl Block {
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    #[inline]
    pub fn epoch(&self) -> Option<Epoch> {
        match self.state {
            Use::Free(epoch) => Some(epoch),
            Use::Taken | Use::Foreign => None,
        }
    }
}

#[derive(Default)]
struct Blocks(Slab<Block>);

impl Blocks {
    /// Blocks are at least 256 bytes of mapped memory, or lie between such, so the ids cover 1 TiB
    /// of the smallest buffers, for which the host would need some 200 GiB.
    #[inline]
    fn insert(&mut self, block: Block) -> BlockId {
        let key = u32::try_from(self.0.insert(block) + 1).ok().and_then(NonZeroU32::new);
        BlockId(key.expect("fewer than 2^32 blocks"))
    }

    #[inline]
    fn remove(&mut self, id: BlockId) -> Block {
        self.0.remove(id.0.get() as usize - 1)
    }
}

impl std::ops::Index<BlockId> for Blocks {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.0[id.0.get() as usize - 1]
    }
}

impl std::ops::IndexMut<BlockId> for Blocks {
    #[inline]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.0[id.0.get() as usize - 1]
    }
}

/// The blocks cover every address. No two neighbours are both free, or both foreign.
pub(super) struct Ranges {
    blocks: Blocks,
    free: Index,
    /// By their start. Hits and drops never change these, so they lead to a block by its address.
    foreign: BTreeMap<usize, BlockId>,
    /// Where pages were returned since the last sweep.
    pub touched: Touched,
}

impl Ranges {
    pub fn new(touched: Touched) -> Self {
        let (mut blocks, (left, right, previous, next)) = (Blocks::default(), Default::default());
        let (start, len, state) = (0, usize::MAX, Use::Foreign);
        let all = blocks.insert(Block { start, len, state, left, right, previous, next });
        Self { blocks, free: Index::new(), foreign: BTreeMap::from([(0, all)]), touched }
    }

    pub fn len(&self) -> usize {
        self.blocks.0.len()
    }

    #[inline]
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id]
    }

    /// For an id that may be out of date, and so name another block or none.
    pub fn get(&self, id: BlockId) -> Option<&Block> {
        self.blocks.0.get(id.0.get() as usize - 1)
    }

    /// The last foreign block that starts at or below `address`.
    pub fn foreign_below(&self, address: usize) -> Option<BlockId> {
        self.foreign.range(..=address).next_back().map(|(_, id)| *id)
    }

    /// The owner's block that has `address`, given that `beside`, the next one up or down, is
    /// foreign.
    pub fn across_border(&self, address: usize, beside: usize) -> Option<BlockId> {
        let foreign = &self.blocks[self.foreign_below(beside)?];
        let id = if beside < address { foreign.right } else { foreign.left };
        id.filter(|id| self.blocks[*id].range().contains(&address))
    }

    /// Makes foreign addresses a taken block.
    pub fn receive(&mut self, range: Range<usize>) -> BlockId {
        let mut id = self.foreign_below(range.start).expect("no mapped address is zero");
        if range.end < self.blocks[id].range().end {
            let above = self.split(id, range.end);
            self.foreign.insert(range.end, above);
        }
        if self.foreign.remove(&range.start).is_none() {
            id = self.split(id, range.start);
        }
        self.blocks[id].state = Use::Taken;
        id
    }

    /// Makes a taken block foreign.
    pub fn surrender(&mut self, id: BlockId) -> Range<usize> {
        let block = self.blocks[id];
        if let Some(right) = self.foreign.remove(&block.range().end) {
            self.join(id, right);
        }
        self.blocks[id].state = Use::Foreign;
        match block.left.filter(|left| self.blocks[*left].state == Use::Foreign) {
            Some(left) => self.join(left, id),
            None => _ = self.foreign.insert(block.start, id),
        }
        block.range()
    }

    /// Takes the first `len` bytes of a free block.
    #[inline]
    pub fn cut_front(&mut self, id: BlockId, len: usize) -> BlockId {
        let start = self.blocks[id].start;
        self.cut(id, start..start + len)
    }

    /// One of the smallest free blocks that have `len` bytes.
    #[inline(always)]
    pub fn find(&self, len: usize) -> Option<BlockId> {
        let (index, class) = (&self.free, Class::of(len));
        match self.best_fit(index.head(class), len) {
            None => self.best_fit(index.head(index.first_from(class.next())?), len),
            id => id,
        }
    }

    /// The smallest and then the lowest of the first blocks in a list that have `len` bytes.
    #[inline(always)]
    fn best_fit(&self, head: Option<BlockId>, len: usize) -> Option<BlockId> {
        let (mut best, mut best_rank) = (None, (usize::MAX, 0));
        for id in self.list(head).take(CANDIDATES) {
            let block = &self.blocks[id];
            if block.len >= len && (block.len, block.start) < best_rank {
                (best, best_rank) = (Some(id), (block.len, block.start));
            }
        }
        best
    }

    /// Takes part of a free block. What lies before the part keeps the block's id.
    #[inline]
    pub fn cut(&mut self, mut id: BlockId, part: Range<usize>) -> BlockId {
        let Range { start, end } = self.blocks[id].range();
        self.unlist(id);
        if start < part.start {
            let rest = self.split(id, part.start);
            self.enlist(id);
            id = rest;
        }
        if part.end < end {
            let rest = self.split(id, part.end);
            self.enlist(rest);
        }
        self.blocks[id].state = Use::Taken;
        id
    }

    /// Frees a taken block, and gives the id of the block that it is then part of.
    #[inline]
    pub fn put(&mut self, mut id: BlockId, mut epoch: Epoch) -> BlockId {
        let Block { left, right, .. } = self.blocks[id];
        if let Some(right) = right
            && let Some(theirs) = self.blocks[right].epoch()
        {
            self.unlist(right);
            self.join(id, right);
            epoch = epoch.max(theirs);
        }
        if let Some(left) = left
            && let Some(theirs) = self.blocks[left].epoch()
        {
            self.unlist(left);
            self.join(left, id);
            (id, epoch) = (left, epoch.max(theirs));
        }
        self.blocks[id].state = Use::Free(epoch);
        self.enlist(id);
        id
    }

    /// The free blocks of about `min_len` bytes or more.
    pub fn free_blocks(&self, min_len: usize) -> impl Iterator<Item = BlockId> {
        let first = self.free.first_from(Class::of(min_len));
        let classes = std::iter::successors(first, |class| self.free.first_from(class.next()));
        classes.flat_map(|class| self.list(self.free.head(class)))
    }

    #[inline]
    fn list(&self, head: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(head, |id| self.blocks[*id].next)
    }

    /// Splits an unlisted block, and gives the id of the part from `at` on.
    #[inline]
    fn split(&mut self, id: BlockId, at: usize) -> BlockId {
        let block = self.blocks[id];
        let rest = Block { start: at, len: block.start + block.len - at, left: Some(id), ..block };
        let rest = self.blocks.insert(rest);
        if let Some(right) = block.right {
            self.blocks[right].left = Some(rest);
        }
        let block = &mut self.blocks[id];
        (block.len, block.right) = (at - block.start, Some(rest));
        rest
    }

    /// Makes two unlisted neighbours one block, with the id of the left.
    #[inline]
    fn join(&mut self, left: BlockId, right: BlockId) {
        let gone = self.blocks.remove(right);
        if let Some(beyond) = gone.right {
            self.blocks[beyond].left = Some(left);
        }
        let block = &mut self.blocks[left];
        (block.len, block.right) = (block.len + gone.len, gone.right);
    }

    #[inline]
    fn enlist(&mut self, id: BlockId) {
        let block = &mut self.blocks[id];
        let class = Class::of(block.len);
        (block.previous, block.next) = (None, self.free.head(class));
        if let Some(next) = block.next {
            self.blocks[next].previous = Some(id);
        }
        self.free.set_head(class, Some(id));
    }

    #[inline]
    fn unlist(&mut self, id: BlockId) {
        let Block { len, previous, next, .. } = self.blocks[id];
        match previous {
            Some(previous) => self.blocks[previous].next = next,
            None => self.free.set_head(Class::of(len), next),
        }
        if let Some(next) = next {
            self.blocks[next].previous = previous;
        }
    }

    /// The owner's blocks in address order, after checking the chain and the indexes.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> Vec<Block> {
        let ids: Vec<_> =
            std::iter::successors(self.foreign_below(0), |id| self.blocks[*id].right).collect();
        assert_eq!(ids.len(), self.len());
        for pair in ids.windows(2) {
            let [below, above] = [self.blocks[pair[0]], self.blocks[pair[1]]];
            assert!(below.len > 0 && below.range().end == above.start);
            assert_eq!(above.left, Some(pair[0]));
            assert!(below.epoch().is_none() || above.epoch().is_none());
            assert!(below.state != Use::Foreign || above.state != Use::Foreign);
        }
        let blocks = || ids.iter().map(|id| (self.blocks[*id], *id));
        let foreign = blocks().filter(|(block, _)| block.state == Use::Foreign);
        assert!(foreign.map(|(block, id)| (block.start, id)).eq(self.foreign.clone()));
        assert!(self.free_blocks(0).all(|id| self.blocks[id].epoch().is_some()));
        let free = blocks().filter(|(block, _)| block.epoch().is_some());
        assert_eq!(self.free_blocks(0).count(), free.count());
        blocks().map(|(block, _)| block).filter(|block| block.state != Use::Foreign).collect()
    }
}
