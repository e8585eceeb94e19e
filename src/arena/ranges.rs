//! One owner's addresses, as a chain of blocks. Taking and returning one is constant work.

use std::collections::BTreeMap;
use std::ops::Range;

use super::blocks::{Block, BlockId, Blocks, Use};
use super::index::{Class, Index};
use super::touched::Touched;
use crate::timeline::Epoch;

/// The blocks of a class that are compared for the best fit.
const CANDIDATES: usize = 6;

/// The blocks cover every address. No two neighbours are both free, or both foreign.
pub(crate) struct Ranges {
    blocks: Blocks,
    free: Index,
    /// By their start. Hits and drops never change these, so they lead to a block by its address.
    foreign: BTreeMap<usize, BlockId>,
    /// Where pages were returned since the last sweep.
    pub(super) touched: Touched,
}

impl Ranges {
    pub(super) fn new(touched: Touched) -> Self {
        let mut blocks = Blocks::new();
        let all = blocks.add();
        blocks[all] = Block { len: usize::MAX, state: Use::Foreign, ..Block::default() };
        Self { blocks, free: Index::new(), foreign: BTreeMap::from([(0, all)]), touched }
    }

    /// The most blocks that it has had at once.
    pub(super) fn most_blocks(&self) -> usize {
        self.blocks.places()
    }

    #[inline]
    pub(super) fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id]
    }

    /// For an id that may be out of date, and so name another block or none.
    pub(super) fn get(&self, id: BlockId) -> Option<&Block> {
        Some(&self.blocks[id]).filter(|block| block.state != Use::Vacant)
    }

    /// The last foreign block that starts at or below `address`.
    pub(super) fn foreign_below(&self, address: usize) -> Option<BlockId> {
        self.foreign.range(..=address).next_back().map(|(_, id)| *id)
    }

    /// The owner's block that has `address`, given that `beside`, the next one up or down, is
    /// foreign.
    pub(super) fn across_border(&self, address: usize, beside: usize) -> Option<BlockId> {
        let foreign = &self.blocks[self.foreign_below(beside)?];
        let id = if beside < address { foreign.right } else { foreign.left };
        id.filter(|id| self.blocks[*id].range().contains(&address))
    }

    /// Whether the next block up or down is foreign.
    pub(super) fn is_at_border(&self, id: BlockId, upwards: bool) -> bool {
        let Block { left, right, .. } = self.blocks[id];
        self.blocks[if upwards { right } else { left }].state == Use::Foreign
    }

    /// Makes foreign addresses a taken block.
    pub(super) fn receive(&mut self, range: Range<usize>) -> BlockId {
        let mut id = self.foreign_below(range.start).expect("no mapped address is zero");
        if range.end < self.blocks[id].range().end {
            let above = self.split(id, range.end);
            self.blocks[above].state = Use::Foreign;
            self.foreign.insert(range.end, above);
        }
        if self.foreign.remove(&range.start).is_none() {
            id = self.split(id, range.start);
        }
        self.blocks[id].state = Use::Taken;
        id
    }

    /// Makes a taken block foreign.
    pub(super) fn surrender(&mut self, id: BlockId) -> Range<usize> {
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

    /// Takes the first `len` bytes of a free block, which keep its id.
    #[inline(always)]
    pub(super) fn cut_front(&mut self, id: BlockId, len: usize) {
        self.unlist(id);
        let block = &mut self.blocks[id];
        block.state = Use::Taken;
        if len < block.len {
            let (at, epoch) = (block.start + len, block.used_until);
            let rest = self.split(id, at);
            self.enlist(rest, epoch);
        }
    }

    /// One of the smallest free blocks that have `len` bytes.
    #[inline(always)]
    pub(super) fn find(&self, len: usize) -> Option<BlockId> {
        let class = Class::of(len);
        match self.free.head(class).and_then(|head| self.best_fit(head, len)) {
            None => self.best_fit(self.free.head(self.free.first_from(class.next())?)?, len),
            id => id,
        }
    }

    /// The smallest and then the lowest of the first blocks in a list that have `len` bytes.
    #[inline(always)]
    fn best_fit(&self, head: BlockId, len: usize) -> Option<BlockId> {
        let first = &self.blocks[head];
        // Most lists have one block.
        if first.next.is_none() {
            return (first.len >= len).then_some(head);
        }
        let (mut best, mut best_rank) = (head, u128::MAX);
        for id in self.list(Some(head)).take(CANDIDATES) {
            let block = &self.blocks[id];
            // A block that is too short wraps around, and ranks after all that fit.
            let rank = (block.len.wrapping_sub(len) as u128) << usize::BITS | block.start as u128;
            best = std::hint::select_unpredictable(rank < best_rank, id, best);
            best_rank = best_rank.min(rank);
        }
        (self.blocks[best].len >= len).then_some(best)
    }

    /// Takes part of a free block. What lies before the part keeps the block's id.
    pub(super) fn cut(&mut self, mut id: BlockId, part: Range<usize>) -> BlockId {
        let Block { start, used_until, .. } = self.blocks[id];
        if start < part.start {
            self.unlist(id);
            let rest = self.split(id, part.start);
            self.enlist(id, used_until);
            self.enlist(rest, used_until);
            id = rest;
        }
        self.cut_front(id, part.len());
        id
    }

    /// Frees all but the first `len` bytes of a taken block, whose earlier work has passed.
    pub(super) fn shorten(&mut self, id: BlockId, len: usize) {
        let block = &self.blocks[id];
        if len < block.len {
            let rest = self.split(id, block.start + len);
            self.put(rest, Epoch::PAST);
        }
    }

    /// Frees a taken block, and gives the id of the block that it is then part of.
    #[inline(always)]
    pub(super) fn put(&mut self, mut id: BlockId, mut epoch: Epoch) -> BlockId {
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
        self.enlist(id, epoch);
        id
    }

    /// The free blocks of about `min_len` bytes or more.
    pub(super) fn free_blocks(&self, min_len: usize) -> impl Iterator<Item = BlockId> {
        let first = self.free.first_from(Class::of(min_len));
        let classes = std::iter::successors(first, |class| self.free.first_from(class.next()));
        classes.flat_map(|class| self.list(self.free.head(class)))
    }

    #[inline]
    fn list(&self, head: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(head, |id| self.blocks[*id].next)
    }

    /// Splits an unlisted block, and gives the id of the part from `at` on. The caller gives that
    /// a state.
    #[inline(always)]
    fn split(&mut self, id: BlockId, at: usize) -> BlockId {
        let rest = self.blocks.add();
        let block = &mut self.blocks[id];
        let Block { start, len, right, .. } = *block;
        (block.len, block.right) = (at - start, Some(rest));
        let block = &mut self.blocks[rest];
        (block.start, block.len) = (at, start + len - at);
        (block.left, block.right) = (Some(id), right);
        self.blocks[right].left = Some(rest);
        rest
    }

    /// Makes two unlisted neighbours one block, with the id of the left.
    #[inline(always)]
    fn join(&mut self, left: BlockId, right: BlockId) {
        let Block { len, right: beyond, .. } = self.blocks[right];
        self.blocks.remove(right);
        self.blocks[beyond].left = Some(left);
        let block = &mut self.blocks[left];
        (block.len, block.right) = (block.len + len, beyond);
    }

    /// Makes an unlisted block free.
    #[inline(always)]
    fn enlist(&mut self, id: BlockId, epoch: Epoch) {
        let block = &mut self.blocks[id];
        (block.state, block.used_until) = (Use::Free, epoch);
        let class = Class::of(block.len);
        let next = self.free.push(class, id);
        (block.class, block.previous, block.next) = (class, None, next);
        self.blocks[next].previous = Some(id);
    }

    #[inline(always)]
    fn unlist(&mut self, id: BlockId) {
        let Block { class, previous, next, .. } = self.blocks[id];
        match previous {
            Some(previous) => self.blocks[previous].next = next,
            None => self.free.pop(class, next),
        }
        self.blocks[next].previous = previous;
    }

    /// The owner's blocks in address order, after checking the chain and the indexes.
    #[cfg(any(test, fuzzing))]
    pub(super) fn check_invariants(&self) -> Vec<Block> {
        let ids: Vec<_> =
            std::iter::successors(self.foreign_below(0), |id| self.blocks[*id].right).collect();
        assert_eq!(ids.len(), self.blocks.count());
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
        let is_listed =
            |block: Block| block.state == Use::Free && block.class == Class::of(block.len);
        assert!(self.free_blocks(0).all(|id| is_listed(self.blocks[id])));
        let free = blocks().filter(|(block, _)| block.epoch().is_some());
        assert_eq!(self.free_blocks(0).count(), free.count());
        blocks().map(|(block, _)| block).filter(|block| block.state != Use::Foreign).collect()
    }
}
