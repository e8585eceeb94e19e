//! Scanning all heaps for free addresses, and claiming some of them.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use smallvec::SmallVec;

use super::map::ADMITTED;
use super::plan::{self, Span, SpanState};
use crate::cache::CacheGuard;
use crate::heap::{Bin, BlockId, Heap, HeapId, Touched};
use crate::timeline::Epoch;

/// What was claimed for one part of the addresses.
pub(super) type Pieces = SmallVec<[Span; 1]>;

/// The map with every heap locked, so that no hit or drop comes between a scan and a claim.
pub(super) struct LockedHeaps<'a> {
    /// By the ids of their heaps.
    pub caches: SmallVec<[Option<CacheGuard<'a>>; 16]>,
    pub owners: &'a mut RangeMap<usize, HeapId>,
    pub gaps: &'a mut RangeSet<usize>,
}

impl LockedHeaps<'_> {
    pub fn heap(&mut self, id: HeapId) -> &mut Heap {
        self.caches[id.0].as_mut().and_then(|cache| cache.heap.as_mut()).expect(ADMITTED)
    }

    fn get(&self, id: HeapId) -> Option<&Heap> {
        self.caches[id.0].as_ref()?.heap.as_deref()
    }

    fn all(&self) -> impl Iterator<Item = (HeapId, &Heap)> {
        (0..self.caches.len()).map(HeapId).filter_map(|id| Some((id, self.get(id)?)))
    }

    pub fn with_free_blocks(&self) -> impl Iterator<Item = HeapId> {
        self.all().filter_map(|(id, heap)| heap.free_blocks(0).next().map(|_| id))
    }

    /// Fills `spans`, in address order, with every stretch of gaps and free blocks in which one has
    /// about `min_len` bytes or more. Small blocks between live pages are thus never visited.
    pub fn scan(&self, min_len: usize, spans: &mut Vec<Span>) {
        spans.clear();
        spans.extend(self.gaps.iter().map(Span::gap));
        for (owner, heap) in self.all() {
            spans.extend(heap.free_blocks(min_len).filter_map(|id| free_span(owner, heap, id)));
        }
        spans.sort_unstable_by_key(|span| span.start);
        // Each of those seeds a walk through the smaller free blocks on either side of it.
        let seeds = spans.len();
        for seed in 0..if min_len == 0 { 0 } else { seeds } {
            let touches =
                |below: usize| below + 1 < seeds && spans[below].end == spans[below + 1].start;
            let is_open = [seed == 0 || !touches(seed - 1), !touches(seed)];
            for upwards in [false, true].into_iter().filter(|up| is_open[usize::from(*up)]) {
                let beside = |span: &Span| {
                    let neighbour = self.free_neighbour(span, upwards)?;
                    let bin = Bin::of(neighbour.end - neighbour.start);
                    (bin < Bin::of(min_len)).then_some(neighbour)
                };
                let first = beside(&spans[seed]);
                spans.extend(std::iter::successors(first, beside));
            }
        }
        // The stable sort merges what is in order already.
        spans.sort_by_key(|span| span.start);
        spans.dedup_by_key(|span| span.start);
    }

    /// The free block next to a span. One heap's free blocks merge, so it is another heap's.
    fn free_neighbour(&self, span: &Span, upwards: bool) -> Option<Span> {
        let (inside, outside) =
            if upwards { (span.end - 1, span.end) } else { (span.start, span.start - 1) };
        if let (SpanState::Free(owner, _), Some(block)) = (span.state, span.block)
            && !self.get(owner)?.is_at_border(block, upwards)
        {
            return None;
        }
        let owner = *self.owners.get(&outside)?;
        let heap = self.get(owner)?;
        free_span(owner, heap, heap.across_border(outside, inside)?)
    }

    /// Takes `parts` of the scanned `spans` off the map, and gives the pieces of each in address
    /// order. The parts are in address order and do not overlap.
    pub fn claim(&mut self, spans: &[Span], parts: &[Range<usize>]) -> Vec<Pieces> {
        // Neighbouring parts are taken as one, and from the top down: a cut leaves the block's id
        // with what lies below, so the ids in `spans` stay valid.
        for run in parts.chunk_by(|a, b| a.end == b.start).rev() {
            let run = run[0].start..run[run.len() - 1].end;
            plan::overlapping(spans, &run).rev().for_each(|(span, part)| self.take(span, part));
        }
        let pieces = |part| plan::overlapping(spans, part).map(|(span, part)| span.piece(part));
        parts.iter().map(|part| pieces(part).collect()).collect()
    }

    fn take(&mut self, span: &Span, part: Range<usize>) {
        if let (SpanState::Free(owner, _), Some(block)) = (span.state, span.block) {
            self.heap(owner).surrender_part(block, part.clone());
            self.owners.remove(part);
        } else {
            self.gaps.remove(part);
        }
    }

    /// Puts a claimed piece back as what its state says, and gives the free block that it is in.
    pub fn restore(&mut self, piece: &Span) -> Option<BlockId> {
        let SpanState::Free(owner, epoch) = piece.state else {
            self.gaps.insert(piece.start..piece.end);
            return None;
        };
        self.owners.insert(piece.start..piece.end, owner);
        let heap = self.heap(owner);
        let received = heap.receive(piece.start..piece.end);
        Some(heap.put(received, epoch))
    }

    /// Moves a heap's free blocks, up to `epoch`, to the heap that `state` names.
    pub fn hand_over(&mut self, owner: HeapId, epoch: Epoch, state: SpanState) {
        let heap = self.heap(owner);
        let spans = heap.free_blocks(0).filter_map(|id| free_span(owner, heap, id));
        for span in spans.filter(|span| span.epoch() <= epoch).collect::<Vec<_>>() {
            self.take(&span, span.start..span.end);
            self.restore(&Span { state, ..span });
        }
    }

    /// Sets `all` to where any page was returned since the last call.
    pub fn take_touched(&mut self, all: &mut Touched) {
        all.clear();
        let heaps = self.caches.iter_mut().flatten().filter_map(|cache| cache.heap.as_mut());
        heaps.for_each(|heap| all.take_from(&mut heap.touched));
    }
}

fn free_span(owner: HeapId, heap: &Heap, id: BlockId) -> Option<Span> {
    let block = heap.block(id);
    let (Range { start, end }, state) = (block.range(), SpanState::Free(owner, block.epoch()?));
    Some(Span { block: Some(id), start, end, state })
}
