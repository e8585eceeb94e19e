//! Who has which addresses, and the moves of memory between them.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use smallvec::SmallVec;

use super::blocks::BlockId;
use super::holding::{Cut, Held, Holding, Owner};
use super::index::Class;
use super::plan::{self, Span, State};
use super::ranges::Ranges;
use super::touched::Touched;
use crate::sync::{Arc, ShortGuard};
use crate::timeline::Epoch;

/// Addresses that are in neither `owners` nor `gaps` are an old mapping, a graph's, or part of a
/// plan that is being carried out.
pub(super) struct Map {
    /// By the number of the owner, for those that have been given memory.
    holdings: Vec<Option<Arc<Holding>>>,
    owners: RangeMap<usize, Owner>,
    /// Nothing is mapped here.
    pub gaps: RangeSet<usize>,
}

/// What was claimed for one part of the addresses.
pub(super) type Pieces = SmallVec<[Span; 1]>;

/// The map with every holding locked, so that no hit or drop comes between a look and a claim.
pub(super) struct Frozen<'a> {
    held: SmallVec<[Option<ShortGuard<'a, Held>>; 16]>,
    owners: &'a mut RangeMap<usize, Owner>,
    gaps: &'a mut RangeSet<usize>,
}

impl Map {
    pub fn new(addresses: Range<usize>, nobody: Arc<Holding>) -> Self {
        let holdings = vec![Some(nobody)];
        Self { holdings, owners: RangeMap::new(), gaps: [addresses].into_iter().collect() }
    }

    /// Comes before a holding is given any memory.
    pub fn admit(&mut self, holding: &Arc<Holding>) {
        let number = holding.owner.0 as usize;
        if self.holdings.len() <= number {
            self.holdings.resize(number + 1, None);
        }
        self.holdings[number].get_or_insert_with(|| Arc::clone(holding));
    }

    /// Gives the blocks of an owner, all free and with no work on them, to nobody.
    pub fn dismiss(&mut self, holding: &Holding) {
        let Some(Some(_)) = self.holdings.get_mut(holding.owner.0 as usize).map(Option::take)
        else {
            return;
        };
        let Some(nobody) = &self.holdings[0] else { return };
        let (mut theirs, mut nobodys) = (holding.lock(), nobody.lock());
        let (theirs, nobodys) = (&mut theirs.ranges, &mut nobodys.ranges);
        for id in theirs.free_blocks(0).collect::<Vec<_>>() {
            let range = theirs.block(id).range();
            let taken = theirs.cut(id, range.clone());
            theirs.surrender(taken);
            let received = nobodys.receive(range.clone());
            nobodys.put(received, Epoch::PAST);
            self.owners.insert(range, Owner::NOBODY);
        }
        nobodys.touched.take_from(&mut theirs.touched);
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Arc<Holding>> {
        self.holdings.iter().flatten()
    }

    pub fn holding_at(&self, address: usize) -> Option<Arc<Holding>> {
        self.holdings[self.owners.get(&address)?.0 as usize].clone()
    }

    /// Takes a page out of its holding.
    pub fn detach(&mut self, holding: &Holding, page: BlockId) {
        self.owners.remove(holding.lock().ranges.surrender(page));
    }

    /// Makes addresses that nobody has a page of `holding`.
    pub fn attach(&mut self, holding: &Arc<Holding>, range: Range<usize>) -> BlockId {
        self.admit(holding);
        self.owners.insert(range.clone(), holding.owner);
        holding.lock().ranges.receive(range)
    }

    /// Only the holder of the map locks more than one holding, so their order does not matter.
    pub fn freeze(&mut self) -> Frozen<'_> {
        let Self { holdings, owners, gaps } = self;
        let held = holdings.iter().map(|holding| Some(holding.as_ref()?.lock())).collect();
        Frozen { held, owners, gaps }
    }

    /// The blocks of every owner, after checking them against the map.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> Vec<super::blocks::Block> {
        let (mut all, mut owners) = (Vec::new(), RangeMap::new());
        for holding in self.holdings() {
            for block in holding.lock().ranges.check_invariants() {
                assert!(!owners.overlaps(&block.range()) && !self.gaps.overlaps(&block.range()));
                owners.insert(block.range(), holding.owner);
                all.push(block);
            }
        }
        assert_eq!(owners, self.owners);
        all
    }
}

impl Frozen<'_> {
    fn of(&mut self, owner: Owner) -> &mut Ranges {
        &mut self.held[owner.0 as usize].as_mut().expect("whoever has memory was admitted").ranges
    }

    fn all(&self) -> impl Iterator<Item = (Owner, &Ranges)> {
        (0..).zip(&self.held).filter_map(|(n, held)| Some((Owner(n), &held.as_ref()?.ranges)))
    }

    /// Those that have free blocks.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.all().filter_map(|(owner, ranges)| ranges.free_blocks(0).next().map(|_| owner))
    }

    /// Fills `spans`, in address order, with every stretch of gaps and free blocks in which one has
    /// about `min_len` bytes or more. Crumbs between live pages are thus never visited.
    pub fn survey(&self, min_len: usize, spans: &mut Vec<Span>) {
        spans.clear();
        spans.extend(self.gaps.iter().map(Span::gap));
        for (owner, ranges) in self.all() {
            spans.extend(ranges.free_blocks(min_len).filter_map(|id| free_span(owner, ranges, id)));
        }
        spans.sort_unstable_by_key(|span| span.start);
        let seeds = spans.len();
        for seed in 0..if min_len == 0 { 0 } else { seeds } {
            let touches =
                |below: usize| below + 1 < seeds && spans[below].end == spans[below + 1].start;
            let is_open = [seed == 0 || !touches(seed - 1), !touches(seed)];
            for upwards in [false, true].into_iter().filter(|up| is_open[usize::from(*up)]) {
                let beside = |span: &Span| {
                    let neighbour = self.free_neighbour(span, upwards)?;
                    let class = Class::of(neighbour.end - neighbour.start);
                    (class < Class::of(min_len)).then_some(neighbour)
                };
                let first = beside(&spans[seed]);
                spans.extend(std::iter::successors(first, beside));
            }
        }
        // The stable sort merges what is in order already.
        spans.sort_by_key(|span| span.start);
        spans.dedup_by_key(|span| span.start);
    }

    /// One owner's free blocks merge, so such a neighbour lies across a border.
    fn free_neighbour(&self, span: &Span, upwards: bool) -> Option<Span> {
        let (inside, outside) =
            if upwards { (span.end - 1, span.end) } else { (span.start, span.start - 1) };
        if let (State::Free(owner, _), Some(block)) = (span.state, span.block)
            && !self.held[owner.0 as usize].as_ref()?.ranges.is_at_border(block, upwards)
        {
            return None;
        }
        let owner = *self.owners.get(&outside)?;
        let ranges = &self.held[owner.0 as usize].as_ref()?.ranges;
        free_span(owner, ranges, ranges.across_border(outside, inside)?)
    }

    /// Takes `parts` of the surveyed `spans` off the map, and gives the pieces of each in address
    /// order. The parts are in address order and do not overlap.
    pub fn claim(&mut self, spans: &[Span], parts: &[Range<usize>]) -> Vec<Pieces> {
        // Neighbours go as one. From the top down, as a cut leaves a block's id to what lies below.
        for run in parts.chunk_by(|a, b| a.end == b.start).rev() {
            let run = run[0].start..run[run.len() - 1].end;
            plan::overlapping(spans, &run).rev().for_each(|(span, part)| self.lift(span, part));
        }
        let pieces = |part| plan::overlapping(spans, part).map(|(span, part)| span.piece(part));
        parts.iter().map(|part| pieces(part).collect()).collect()
    }

    fn lift(&mut self, span: &Span, part: Range<usize>) {
        if let (State::Free(owner, _), Some(block)) = (span.state, span.block) {
            let ranges = self.of(owner);
            let taken = ranges.cut(block, part.clone());
            ranges.surrender(taken);
            self.owners.remove(part);
        } else {
            self.gaps.remove(part);
        }
    }

    /// Puts a claimed piece back as what its state says, and gives the free block that it is in.
    pub fn restore(&mut self, piece: &Span) -> Option<BlockId> {
        let State::Free(owner, epoch) = piece.state else {
            self.gaps.insert(piece.start..piece.end);
            return None;
        };
        self.owners.insert(piece.start..piece.end, owner);
        let ranges = self.of(owner);
        let received = ranges.receive(piece.start..piece.end);
        Some(ranges.put(received, epoch))
    }

    pub fn cut_front(&mut self, owner: Owner, free: BlockId, len: usize) -> Cut {
        self.of(owner).take_from(free, len)
    }

    /// Gives `state` to the owner's free blocks up to `epoch`.
    pub fn hand_over(&mut self, owner: Owner, epoch: Epoch, state: State) {
        let ranges = self.of(owner);
        let spans = ranges.free_blocks(0).filter_map(|id| free_span(owner, ranges, id));
        for span in spans.filter(|span| span.epoch() <= epoch).collect::<Vec<_>>() {
            self.lift(&span, span.start..span.end);
            self.restore(&Span { state, ..span });
        }
    }

    /// Sets `all` to where any page was returned since the last call.
    pub fn take_touched(&mut self, all: &mut Touched) {
        all.clear();
        self.held.iter_mut().flatten().for_each(|held| all.take_from(&mut held.ranges.touched));
    }
}

fn free_span(owner: Owner, ranges: &Ranges, id: BlockId) -> Option<Span> {
    let block = ranges.block(id);
    let (Range { start, end }, state) = (block.range(), State::Free(owner, block.epoch()?));
    Some(Span { block: Some(id), start, end, state })
}
