//! A heap: one stream's part of the arena, as a chain of blocks that split and merge.
//!
//! It only keeps track of addresses. What is mapped under them is the arena's concern.

mod blocks;
mod index;
mod lookup;
mod touched;
mod zone;

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use self::blocks::Blocks;
pub(crate) use self::blocks::{Block, BlockId, BlockState};
pub(crate) use self::index::Bin;
use self::index::Index;
pub(crate) use self::touched::{RESOLUTION, Touched};
pub(crate) use self::zone::{PerZone, Zone, ZoneKind, Zones};
use crate::policy::tuning::BLOCKS_AT_ONCE;
use crate::size::MIB;
use crate::timeline::Epoch;

/// The number of a heap in its arena. It is used again once the heap's stream is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HeapId(pub usize);

impl HeapId {
    /// The heap of no stream. All the work on its blocks has passed, so any stream may take them.
    pub const COMMON: Self = Self(0);
}

/// The block that was taken for a page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub block: BlockId,
    pub address: u64,
}

/// Taking and returning a block is constant work. The blocks cover every address, and no two
/// neighbours are both free or both foreign:
///
/// ```text
/// | foreign | taken | free | taken | taken | foreign | free | taken | foreign |
/// ```
pub(crate) struct Heap {
    blocks: Blocks,
    free: PerZone<Index>,
    /// The foreign blocks by address. Hits and drops never change them.
    foreign: BTreeMap<usize, BlockId>,
    /// Blocks by the address where they once started; see [`lookup`].
    signposts: BTreeMap<usize, BlockId>,
    /// Where pages were returned since the last sweep.
    pub touched: PerZone<Touched>,
    pub idle: Idle,
    /// How many blocks are taken.
    pub pages: PerZone<usize>,
    /// The bytes that the pages of a zone may strand in all. A hit that might pass that is refused,
    /// and the miss [trades](crate::source) the chunks for smaller ones.
    pub may_strand: usize,
}

/// What a heap's free blocks come to, so that another stream's miss need not look at each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub bytes: usize,
    /// No free block has an epoch outside these bounds. Reuse does not tighten them.
    pub earliest: Epoch,
    pub latest: Epoch,
}

impl Idle {
    pub const NONE: Self = Self { bytes: 0, earliest: Epoch::LAST, latest: Epoch::PAST };

    #[inline(always)]
    pub fn add(&mut self, bytes: usize, epoch: Epoch) {
        self.bytes += bytes;
        (self.earliest, self.latest) = (self.earliest.min(epoch), self.latest.max(epoch));
    }
}

impl Heap {
    pub fn new(touched: PerZone<Touched>) -> Self {
        let mut blocks = Blocks::new();
        let all = blocks.add();
        blocks[all] = Block { len: usize::MAX, state: BlockState::Foreign, ..Block::default() };
        let foreign = BTreeMap::from([(0, all)]);
        let signposts = BTreeMap::new();
        Self {
            blocks,
            free: PerZone::default(),
            foreign,
            signposts,
            touched,
            idle: Idle::NONE,
            pages: PerZone::default(),
            may_strand: usize::MAX,
        }
    }

    /// Gives the host back the tables of a heap that has no free block.
    pub fn shrink(&mut self) {
        self.free = PerZone::default();
        self.touched.values_mut().for_each(Touched::shrink);
    }

    #[inline]
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id]
    }

    /// Takes `len` bytes from one of the free blocks, if one fits.
    ///
    /// It and [`take_back`](Self::take_back) have a second copy for regions. In the first the
    /// compiler then knows where the zone's tables lie, which saves a tenth of the instructions.
    #[inline(always)]
    pub fn take(&mut self, zone: Zone, len: usize) -> Option<Cut> {
        if zone.is_of_rest() { self.take_in(zone, len) } else { self.take_in_region(zone, len) }
    }

    #[cold]
    fn take_in_region(&mut self, zone: Zone, len: usize) -> Option<Cut> {
        self.take_in(zone, len)
    }

    #[inline(always)]
    fn take_in(&mut self, zone: Zone, len: usize) -> Option<Cut> {
        let free = self.find(zone, len)?;
        (self.blocks[free].overhang() * self.pages[zone] <= self.may_strand)
            .then(|| self.cut_front_in(zone, free, len))
    }

    /// Sets a block's [overhang](Block::overhang), after a look at its chunks or a change of them.
    pub fn set_overhang(&mut self, id: BlockId, bytes: usize) {
        self.blocks[id].overhang = (bytes / MIB) as u16;
    }

    /// Frees a page's block. Only the stream's own work, up to `epoch`, may still use it.
    #[inline]
    pub fn take_back(&mut self, block: BlockId, epoch: Epoch, used: bool) {
        match self.blocks[block].zone {
            zone if zone.is_of_rest() => self.take_back_in(zone, block, epoch, used),
            zone => self.take_back_in_region(zone, block, epoch, used),
        }
    }

    #[cold]
    fn take_back_in_region(&mut self, zone: Zone, block: BlockId, epoch: Epoch, used: bool) {
        self.take_back_in(zone, block, epoch, used);
    }

    #[inline(always)]
    fn take_back_in(&mut self, zone: Zone, block: BlockId, epoch: Epoch, used: bool) {
        if used {
            self.touched[zone].mark(self.blocks[block].range());
        }
        self.put_in(zone, block, epoch);
    }

    /// Makes the free blocks up to `epoch` foreign, and hands each to `receive`.
    pub fn surrender_up_to(&mut self, epoch: Epoch, mut receive: impl FnMut(Block)) {
        let mut kept = Idle::NONE;
        for id in self.free_blocks().collect::<SmallVec<[_; 16]>>() {
            let Block { len, used_until, .. } = self.blocks[id];
            if used_until <= epoch {
                self.cut_front(id, len);
                receive(self.surrender(id));
            } else {
                kept.add(len, used_until);
            }
        }
        self.idle = kept;
    }

    /// Makes foreign addresses a taken block.
    pub fn receive(&mut self, range: Range<usize>, zone: Zone, overhang: usize) -> BlockId {
        let mut id = self.foreign_below(range.start).expect("no mapped address is zero");
        if range.end < self.blocks[id].range().end {
            let above = self.split(id, range.end);
            self.blocks[above].state = BlockState::Foreign;
            self.foreign.insert(range.end, above);
        }
        if self.foreign.remove(&range.start).is_none() {
            id = self.split(id, range.start);
        }
        (self.blocks[id].state, self.blocks[id].zone) = (BlockState::Taken, zone);
        self.set_overhang(id, overhang);
        self.pages[zone] += 1;
        id
    }

    /// Makes a taken block foreign, and gives it as it was.
    pub fn surrender(&mut self, id: BlockId) -> Block {
        let block = self.blocks[id];
        self.pages[block.zone] -= 1;
        if let Some(right) = self.foreign.remove(&block.range().end) {
            self.join(id, right);
        }
        self.blocks[id].state = BlockState::Foreign;
        match block.left.filter(|left| self.blocks[*left].state == BlockState::Foreign) {
            Some(left) => self.join(left, id),
            None => _ = self.foreign.insert(block.start, id),
        }
        block
    }

    /// Takes the first `len` bytes of a free block, which keep its id.
    pub fn cut_front(&mut self, id: BlockId, len: usize) -> Cut {
        self.cut_front_in(self.blocks[id].zone, id, len)
    }

    /// `zone` is the block's, here and below.
    #[inline(always)]
    fn cut_front_in(&mut self, zone: Zone, id: BlockId, len: usize) -> Cut {
        let address = self.blocks[id].start as u64;
        self.unlist(zone, id);
        self.idle.bytes -= len;
        let block = &mut self.blocks[id];
        block.state = BlockState::Taken;
        self.pages[zone] += 1;
        if len < block.len {
            let (at, epoch) = (block.start + len, block.used_until);
            let rest = self.split(id, at);
            self.enlist(zone, rest, epoch);
        }
        Cut { block: id, address }
    }

    /// One of the smallest free blocks that have `len` bytes.
    #[inline(always)]
    pub fn find(&self, zone: Zone, len: usize) -> Option<BlockId> {
        let (free, bin) = (&self.free[zone], Bin::of(len));
        match free.head(bin).and_then(|head| self.best_fit(head, len)) {
            None => self.best_fit(free.head(free.first_from(bin.next())?)?, len),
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
        for id in self.list(Some(head)).take(BLOCKS_AT_ONCE) {
            let block = &self.blocks[id];
            // A block that is too short wraps around, and ranks after all that fit.
            let rank = (block.len.wrapping_sub(len) as u128) << usize::BITS | block.start as u128;
            best = std::hint::select_unpredictable(rank < best_rank, id, best);
            best_rank = best_rank.min(rank);
        }
        (self.blocks[best].len >= len).then_some(best)
    }

    /// Makes part of a free block foreign. What lies before the part keeps the block's id.
    pub fn surrender_part(&mut self, id: BlockId, part: Range<usize>) {
        let id = self.split_free(id, part.start);
        self.cut_front(id, part.len());
        self.surrender(id);
    }

    /// The part of a free block from `at` on, as a free block that the caller must cut at once.
    fn split_free(&mut self, id: BlockId, at: usize) -> BlockId {
        let Block { start, used_until, zone, .. } = self.blocks[id];
        if start == at {
            return id;
        }
        self.unlist(zone, id);
        let rest = self.split(id, at);
        self.enlist(zone, id, used_until);
        self.enlist(zone, rest, used_until);
        rest
    }

    /// Frees a taken block, and gives the id of the block that it is then part of.
    pub fn put(&mut self, id: BlockId, epoch: Epoch) -> BlockId {
        self.put_in(self.blocks[id].zone, id, epoch)
    }

    #[inline(always)]
    fn put_in(&mut self, zone: Zone, mut id: BlockId, mut epoch: Epoch) -> BlockId {
        let Block { left, right, len, .. } = self.blocks[id];
        self.pages[zone] -= 1;
        self.idle.add(len, epoch);
        if let Some(right) = right
            && let Some(theirs) = self.blocks[right].epoch()
        {
            self.unlist(zone, right);
            self.join(id, right);
            epoch = epoch.max(theirs);
        }
        if let Some(left) = left
            && let Some(theirs) = self.blocks[left].epoch()
        {
            self.unlist(zone, left);
            self.join(left, id);
            (id, epoch) = (left, epoch.max(theirs));
        }
        self.enlist(zone, id, epoch);
        id
    }

    pub fn free_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.free.zones().flat_map(|zone| self.free_blocks_in(zone, 0))
    }

    /// A zone's free blocks of about `min_len` bytes or more.
    fn free_blocks_in(&self, zone: Zone, min_len: usize) -> impl Iterator<Item = BlockId> {
        let free = &self.free[zone];
        let first = free.first_from(Bin::of(min_len));
        let bins = std::iter::successors(first, |bin| free.first_from(bin.next()));
        bins.flat_map(|bin| self.list(free.head(bin)))
    }

    /// The same, from about the largest down.
    pub fn largest_free_blocks(&self, zone: Zone, min_len: usize) -> impl Iterator<Item = BlockId> {
        let free = &self.free[zone];
        let bins = free.descending().take_while(move |bin| *bin >= Bin::of(min_len));
        bins.flat_map(|bin| self.list(free.head(bin)))
    }

    #[inline]
    fn list(&self, head: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(head, |id| self.blocks[*id].next)
    }

    /// Splits an unlisted block, and gives the id of the part from `at` on, which has no state yet.
    #[inline(always)]
    fn split(&mut self, id: BlockId, at: usize) -> BlockId {
        let rest = self.blocks.add();
        let block = &mut self.blocks[id];
        let Block { start, len, right, zone, overhang, .. } = *block;
        (block.len, block.right) = (at - start, Some(rest));
        let block = &mut self.blocks[rest];
        (block.start, block.len, block.zone) = (at, start + len - at, zone);
        block.overhang = overhang;
        (block.left, block.right) = (Some(id), right);
        self.blocks[right].left = Some(rest);
        rest
    }

    /// Makes two unlisted neighbours one block, with the id of the left.
    #[inline(always)]
    fn join(&mut self, left: BlockId, right: BlockId) {
        let Block { len, right: beyond, overhang, .. } = self.blocks[right];
        self.blocks.remove(right);
        self.blocks[beyond].left = Some(left);
        let block = &mut self.blocks[left];
        (block.len, block.right) = (block.len + len, beyond);
        block.overhang = block.overhang.max(overhang);
    }

    /// Makes an unlisted block free.
    #[inline(always)]
    fn enlist(&mut self, zone: Zone, id: BlockId, epoch: Epoch) {
        let block = &mut self.blocks[id];
        (block.state, block.used_until) = (BlockState::Free, epoch);
        let bin = Bin::of(block.len);
        let next = self.free[zone].push(bin, id);
        (block.bin, block.previous, block.next) = (bin, None, next);
        self.blocks[next].previous = Some(id);
    }

    #[inline(always)]
    fn unlist(&mut self, zone: Zone, id: BlockId) {
        let Block { bin, previous, next, .. } = self.blocks[id];
        match previous {
            Some(previous) => self.blocks[previous].next = next,
            None => self.free[zone].pop(bin, next),
        }
        self.blocks[next].previous = previous;
    }

    /// The heap's own blocks in address order, after checking the chain and the indexes.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> Vec<Block> {
        let ids: Vec<_> = self.walk(self.foreign_below(0)).collect();
        assert_eq!(ids.len(), self.blocks.count());
        for pair in ids.windows(2) {
            let [below, above] = [self.blocks[pair[0]], self.blocks[pair[1]]];
            assert!(below.len > 0 && below.range().end == above.start);
            assert_eq!(above.left, Some(pair[0]));
            assert!(below.epoch().is_none() || above.epoch().is_none());
            assert!(below.state != BlockState::Foreign || above.state != BlockState::Foreign);
        }
        let blocks = || ids.iter().map(|id| (self.blocks[*id], *id));
        let foreign = blocks().filter(|(block, _)| block.state == BlockState::Foreign);
        assert!(foreign.map(|(block, id)| (block.start, id)).eq(self.foreign.clone()));
        let is_listed =
            |block: Block| block.state == BlockState::Free && block.bin == Bin::of(block.len);
        assert!(self.free_blocks().all(|id| is_listed(self.blocks[id])));
        let free = blocks().filter(|(block, _)| block.epoch().is_some());
        for zone in self.pages.zones() {
            let count = free.clone().filter(|(block, _)| block.zone == zone).count();
            assert_eq!(self.free_blocks_in(zone, 0).count(), count);
            assert_eq!(self.largest_free_blocks(zone, 0).count(), count);
            let is_page = |block: &Block| block.state == BlockState::Taken && block.zone == zone;
            assert_eq!(blocks().filter(|(block, _)| is_page(block)).count(), self.pages[zone]);
        }
        let Idle { bytes, earliest, latest } = self.idle;
        assert_eq!(free.clone().map(|(block, _)| block.len).sum::<usize>(), bytes);
        assert!(free.into_iter().all(|(block, _)| (earliest..=latest).contains(&block.used_until)));
        let own = blocks().filter(|(block, _)| block.state != BlockState::Foreign);
        own.map(|(block, _)| block).collect()
    }
}
