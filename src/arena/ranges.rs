//! The arena's addresses, as a chain of blocks. Taking and returning one is constant work.

use std::num::NonZeroU32;
use std::ops::Range;

use slab::Slab;

use super::index::{Class, Index};
use super::touched::Touched;
use crate::timeline::Epoch;

/// The blocks of a class that are compared for the best fit.
const CANDIDATES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId(NonZeroU32);

/// A stream, as the arena numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(pub u32);

impl Owner {
    /// Has the free memory of streams that are gone, all of whose work has passed.
    pub const NOBODY: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A page, an old mapping, or part of a plan that is being carried out.
    Taken,
    /// Mapped and idle, but for its owner's work up to the epoch.
    Free(Owner, Epoch),
    /// Nothing is mapped here.
    Gap,
}

impl State {
    /// The state of two neighbours as one block. Free blocks of different streams stay apart, so
    /// that each stream can reuse its own without a fence.
    #[inline]
    fn merged(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Free(owner, a), Self::Free(same, b)) if owner == same => {
                Some(Self::Free(owner, a.max(b)))
            }
            (Self::Gap, Self::Gap) => Some(Self::Gap),
            _ => None,
        }
    }

    /// Gaps are listed in the first index, and each owner's free blocks in its own.
    #[inline]
    fn index(self) -> Option<usize> {
        match self {
            Self::Taken => None,
            Self::Gap => Some(0),
            Self::Free(owner, _) => Some(owner.0 as usize + 1),
        }
    }
}

/// A block as it was when it was looked at.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub id: BlockId,
    pub start: usize,
    pub end: usize,
    pub state: State,
}

impl Span {
    pub fn epoch(&self) -> Epoch {
        match self.state {
            State::Free(_, epoch) => epoch,
            State::Taken | State::Gap => Epoch::PAST,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Block {
    start: usize,
    len: usize,
    state: State,
    /// Its neighbours by address.
    left: Option<BlockId>,
    right: Option<BlockId>,
    /// Its neighbours in the list of its size class, unless it is taken.
    previous: Option<BlockId>,
    next: Option<BlockId>,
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

/// The blocks cover the arena, and no two neighbours could be merged.
pub(super) struct Ranges {
    blocks: Blocks,
    indexes: Vec<Index>,
    /// Each range of addresses with its lowest block, which no split or join takes the id from.
    reservations: Vec<(Range<usize>, BlockId)>,
    /// Where pages were returned since the last sweep.
    pub touched: Touched,
}

impl Ranges {
    pub fn new(addresses: Range<usize>) -> Self {
        let touched = Touched::new(&addresses);
        let (blocks, indexes, reservations) = Default::default();
        let mut ranges = Self { blocks, indexes, reservations, touched };
        ranges.add(addresses);
        ranges
    }

    /// Adds a gap, which must not touch the addresses that are here already.
    pub fn add(&mut self, addresses: Range<usize>) {
        let (start, len, state) = (addresses.start, addresses.len(), State::Taken);
        let (left, right, previous, next) = Default::default();
        let gap = self.blocks.insert(Block { start, len, state, left, right, previous, next });
        self.put(gap, State::Gap);
        self.reservations.push((addresses, gap));
    }

    pub fn len(&self) -> usize {
        self.blocks.0.len()
    }

    /// The start of the chain that covers `address`.
    pub fn first_block_for(&self, address: usize) -> Option<Span> {
        let (_, first) = self.reservations.iter().find(|(range, _)| range.contains(&address))?;
        Some(self.span(*first))
    }

    /// The next block by address.
    pub fn after(&self, id: BlockId) -> Option<Span> {
        self.blocks[id].right.map(|right| self.span(right))
    }

    /// For an id that may be out of date, and so name another block or none.
    pub fn get(&self, id: BlockId) -> Option<Span> {
        self.blocks.0.contains(id.0.get() as usize - 1).then(|| self.span(id))
    }

    #[inline]
    pub fn span(&self, id: BlockId) -> Span {
        let Block { start, len, state, .. } = self.blocks[id];
        Span { id, start, end: start + len, state }
    }

    /// Takes `len` bytes from the start of one of the owner's smallest free blocks that has them.
    #[inline]
    pub fn take(&mut self, owner: Owner, len: usize) -> Option<Span> {
        Some(self.cut_front(self.find(owner, len)?.id, len))
    }

    /// Takes the first `len` bytes of a free block.
    #[inline]
    pub fn cut_front(&mut self, id: BlockId, len: usize) -> Span {
        let start = self.blocks[id].start;
        self.cut(id, start..start + len)
    }

    /// The block that [`take`](Self::take) would cut from.
    #[inline(always)]
    pub fn find(&self, owner: Owner, len: usize) -> Option<Span> {
        let index = self.indexes.get(State::Free(owner, Epoch::PAST).index()?)?;
        let class = Class::of(len);
        let id = match self.best_fit(index.head(class), len) {
            Some(id) => id,
            None => self.best_fit(index.head(index.first_from(class.next())?), len)?,
        };
        Some(self.span(id))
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

    /// Takes part of a block that is not taken. The result has the state that the part had. What
    /// lies before the part keeps the block's id.
    #[inline]
    pub fn cut(&mut self, mut id: BlockId, part: Range<usize>) -> Span {
        let Span { start, end, state, .. } = self.span(id);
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
        self.blocks[id].state = State::Taken;
        Span { id, start: part.start, end: part.end, state }
    }

    /// Returns a taken block, and gives the id of the block that it is then part of.
    #[inline]
    pub fn put(&mut self, mut id: BlockId, mut state: State) -> BlockId {
        let Block { left, right, .. } = self.blocks[id];
        if let Some(right) = right
            && let Some(merged) = state.merged(self.blocks[right].state)
        {
            self.unlist(right);
            self.join(id, right);
            state = merged;
        }
        if let Some(left) = left
            && let Some(merged) = state.merged(self.blocks[left].state)
        {
            self.unlist(left);
            self.join(left, id);
            (id, state) = (left, merged);
        }
        self.blocks[id].state = state;
        self.enlist(id);
        id
    }

    /// The owner's free blocks.
    pub fn owned_by(&self, owner: Owner) -> impl Iterator<Item = Span> {
        let index =
            State::Free(owner, Epoch::PAST).index().and_then(|index| self.indexes.get(index));
        index.into_iter().flat_map(|index| self.listed(index, 0)).map(|id| self.span(id))
    }

    /// Gives `state` to the owner's free blocks up to `epoch`.
    pub fn hand_over(&mut self, owner: Owner, epoch: Epoch, state: State) {
        let covered: Vec<_> = self.owned_by(owner).filter(|span| span.epoch() <= epoch).collect();
        for Span { id, start, end, .. } in covered {
            let taken = self.cut(id, start..end);
            self.put(taken.id, state);
        }
    }

    /// Those that have free blocks.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let indexes = (0..).zip(self.indexes.iter().skip(1));
        indexes.filter(|(_, index)| index.first_from(Class::of(0)).is_some()).map(|(n, _)| Owner(n))
    }

    /// Fills `spans`, in address order, with every stretch of blocks that are not taken in which
    /// one has about `min_len` bytes or more. Crumbs between live pages are thus never visited.
    pub fn survey(&self, min_len: usize, spans: &mut Vec<Span>) {
        spans.clear();
        spans.extend(
            self.indexes
                .iter()
                .flat_map(|index| self.listed(index, min_len))
                .map(|id| self.span(id)),
        );
        let is_crumb = |id: &BlockId| {
            let Block { len, state, .. } = self.blocks[*id];
            state != State::Taken && len < min_len && Class::of(len) != Class::of(min_len)
        };
        for seed in 0..spans.len() {
            for step in [|block: &Block| block.left, |block: &Block| block.right] {
                let beside = |id: &BlockId| step(&self.blocks[*id]).filter(is_crumb);
                let crumbs = std::iter::successors(beside(&spans[seed].id), beside);
                spans.extend(crumbs.map(|id| self.span(id)));
            }
        }
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup_by_key(|span| span.start);
    }

    #[inline]
    fn list(&self, head: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(head, |id| self.blocks[*id].next)
    }

    fn listed(&self, index: &Index, min_len: usize) -> impl Iterator<Item = BlockId> {
        let first = index.first_from(Class::of(min_len));
        let classes = std::iter::successors(first, |class| index.first_from(class.next()));
        classes.flat_map(|class| self.list(index.head(class)))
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
        let Some(index) = block.state.index() else { return };
        if self.indexes.len() <= index {
            self.indexes.resize_with(index + 1, Index::new);
        }
        let (index, class) = (&mut self.indexes[index], Class::of(block.len));
        (block.previous, block.next) = (None, index.head(class));
        if let Some(next) = block.next {
            self.blocks[next].previous = Some(id);
        }
        index.set_head(class, Some(id));
    }

    #[inline]
    fn unlist(&mut self, id: BlockId) {
        let Block { len, state, previous, next, .. } = self.blocks[id];
        let Some(index) = state.index() else { return };
        match previous {
            Some(previous) => self.blocks[previous].next = next,
            None => self.indexes[index].set_head(Class::of(len), next),
        }
        if let Some(next) = next {
            self.blocks[next].previous = previous;
        }
    }

    /// Every block in address order, after checking the chain and the indexes.
    #[cfg(test)]
    pub fn check_invariants(&self) -> Vec<Span> {
        let ids =
            self.blocks.0.iter().map(|(key, _)| BlockId(NonZeroU32::new(key as u32 + 1).unwrap()));
        let mut spans: Vec<_> = ids.map(|id| self.span(id)).collect();
        spans.sort_by_key(|span| span.start);
        assert!(spans.iter().all(|span| span.start < span.end));
        for pair in spans.windows(2).filter(|pair| self.blocks[pair[0].id].right.is_some()) {
            assert_eq!(pair[0].end, pair[1].start);
            assert_eq!(self.blocks[pair[0].id].right, Some(pair[1].id));
            assert_eq!(self.blocks[pair[1].id].left, Some(pair[0].id));
            assert_eq!(pair[0].state.merged(pair[1].state), None);
        }
        let mut listed = 0;
        for (number, index) in self.indexes.iter().enumerate() {
            for block in self.listed(index, 0).map(|id| &self.blocks[id]) {
                assert_eq!(block.state.index(), Some(number));
                listed += 1;
            }
        }
        assert_eq!(listed, spans.iter().filter(|span| span.state != State::Taken).count());
        spans
    }
}
