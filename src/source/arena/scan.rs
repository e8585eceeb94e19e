//! Scanning heaps for free addresses, and claiming some of them.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use smallvec::SmallVec;

use super::map::ADMITTED;
use super::plan::{self, Span, SpanState};
use crate::cache::CacheGuard;
use crate::heap::{BlockId, Cut, Heap, HeapId, PerZone, RESOLUTION, Touched, Zone};
use crate::policy::tuning::HOLES_AT_ONCE;

/// What was claimed for one part of the addresses.
pub(super) type Pieces = SmallVec<[Span; 1]>;

/// What a scan must find.
#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    /// The zone in which a page is wanted. Elsewhere only chunks are, so gaps do not count.
    pub zone: Option<Zone>,
    /// The zones whose free blocks count.
    pub zones: &'a [Zone],
    /// Smaller free blocks count only beside a larger one or a gap.
    pub min_len: usize,
    /// With a bound, a heap's [`HOLES_AT_ONCE`] largest blocks will do once they come to this many bytes.
    pub enough: Option<usize>,
}

/// The map with some heaps locked, so that no hit or drop comes between a scan and a claim.
pub(super) struct LockedHeaps<'a> {
    /// In the order of their ids.
    pub caches: SmallVec<[(HeapId, CacheGuard<'a>); 4]>,
    pub owners: &'a mut RangeMap<usize, HeapId>,
    pub gaps: &'a mut PerZone<RangeSet<usize>>,
}

impl LockedHeaps<'_> {
    pub fn heap(&mut self, id: HeapId) -> &mut Heap {
        let index = self.caches.binary_search_by_key(&id, |(id, _)| *id).ok();
        index.and_then(|index| self.caches[index].1.heap.as_mut()).expect(ADMITTED)
    }

    fn get(&self, id: HeapId) -> Option<&Heap> {
        let index = self.caches.binary_search_by_key(&id, |(id, _)| *id).ok()?;
        self.caches[index].1.heap.as_deref()
    }

    fn all(&self) -> impl Iterator<Item = (HeapId, &Heap)> {
        self.caches.iter().filter_map(|(id, cache)| Some((*id, cache.heap.as_deref()?)))
    }

    pub fn with_free_blocks(&self) -> impl Iterator<Item = HeapId> {
        self.all().filter_map(|(id, heap)| (heap.idle.bytes > 0).then_some(id))
    }

    /// The free block that fits `len` bytes best. Among equals it is that of the last heap.
    pub fn best_fit(&self, zone: Zone, len: usize) -> Option<(HeapId, BlockId)> {
        let fits =
            self.all().filter_map(|(owner, heap)| Some((owner, heap, heap.find(zone, len)?)));
        let best =
            fits.min_by_key(|(owner, heap, id)| (heap.block(*id).len, std::cmp::Reverse(*owner)));
        best.map(|(owner, _, id)| (owner, id))
    }

    /// Makes the first `len` bytes of a free block of `owner` a page of `taker`.
    pub fn cut_for(&mut self, taker: HeapId, owner: HeapId, id: BlockId, len: usize) -> Cut {
        let cut = self.heap(owner).cut_front(id, len);
        if owner == taker {
            return cut;
        }
        let block = self.heap(owner).surrender(cut.block);
        self.owners.insert(block.range(), taker);
        Cut { block: self.heap(taker).receive(block.range(), block.zone, block.overhang()), ..cut }
    }

    /// Fills `spans`, in address order, with the stretches of gaps and free blocks that `search`
    /// asks for. Small blocks between live pages are thus never visited.
    pub fn scan(
        &self,
        Search { zone: wanted, zones, min_len, enough }: Search<'_>,
        spans: &mut Vec<Span>,
    ) {
        spans.clear();
        for (zone, (owner, heap)) in
            zones.iter().flat_map(|&zone| self.all().map(move |heap| (zone, heap)))
        {
            let is_for_chunks = enough.is_some() && Some(zone) != wanted;
            let least = if is_for_chunks { min_len.max(RESOLUTION) } else { min_len };
            let (mut bytes, blocks) = (0, heap.largest_free_blocks(zone, least));
            for (count, span) in blocks.filter_map(|id| free_span(owner, heap, id)).enumerate() {
                if count >= HOLES_AT_ONCE && enough.is_some_and(|enough| bytes >= enough) {
                    break;
                }
                bytes += span.end - span.start;
                spans.push(span);
            }
        }
        if let Some(zone) = wanted {
            let (gaps, span) = (&self.gaps[zone], |gap| Span::gap(gap, zone));
            if enough.is_some() && gaps.len() > 2 * HOLES_AT_ONCE {
                // Those beside the blocks, some for a page with no block in it, and the last.
                let beside = spans.iter().flat_map(|span| [span.start - 1, span.end]);
                let beside: Vec<_> = beside.filter_map(|at| gaps.get(&at)).map(span).collect();
                spans.extend(gaps.iter().take(HOLES_AT_ONCE).chain(gaps.last()).map(span));
                spans.extend(beside);
            } else {
                spans.extend(gaps.iter().map(span));
            }
        }
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup_by_key(|span| span.start);
        // Each of those seeds a walk through the smaller free blocks on either side of it.
        let seeds = spans.len();
        for seed in 0..if min_len == 0 && enough.is_none() { 0 } else { seeds } {
            let touches =
                |below: usize| below + 1 < seeds && spans[below].end == spans[below + 1].start;
            let is_open = [seed == 0 || !touches(seed - 1), !touches(seed)];
            for upwards in [false, true].into_iter().filter(|up| is_open[usize::from(*up)]) {
                let mut last = spans[seed];
                while let Some(next) = self.free_neighbour(&last, upwards)
                    && spans[..seeds].binary_search_by_key(&next.start, |seed| seed.start).is_err()
                {
                    spans.push(next);
                    last = next;
                }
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
            self.gaps[span.zone].remove(part);
        }
    }

    /// Puts a claimed piece back as what its state says, and gives the free block that it is in.
    pub fn restore(&mut self, piece: &Span, overhang: usize) -> Option<BlockId> {
        let SpanState::Free(owner, epoch) = piece.state else {
            self.gaps[piece.zone].insert(piece.start..piece.end);
            return None;
        };
        self.owners.insert(piece.start..piece.end, owner);
        let heap = self.heap(owner);
        let received = heap.receive(piece.start..piece.end, piece.zone, overhang);
        Some(heap.put(received, epoch))
    }

    /// Adds where any page was returned to these heaps since the last call.
    pub fn take_touched(&mut self, all: &mut PerZone<Touched>) {
        let heaps = self.caches.iter_mut().filter_map(|(_, cache)| cache.heap.as_mut());
        heaps.for_each(|heap| all.take_from(&mut heap.touched));
    }
}

fn free_span(owner: HeapId, heap: &Heap, id: BlockId) -> Option<Span> {
    let block = heap.block(id);
    let (Range { start, end }, state) = (block.range(), SpanState::Free(owner, block.epoch()?));
    Some(Span { block: Some(id), start, end, zone: block.zone, state })
}
