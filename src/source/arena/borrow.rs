//! Which memory of other streams an attempt may use, and the short cut for when one block will do.

use smallvec::SmallVec;

use super::attempt::Attempt;
use super::map::HeapRef;
use super::plan::{Donor, SpanState};
use crate::backing::{Backing, Result};
use crate::heap::{Cut, Heap, HeapId};
use crate::source::{Borrow, Miss};
use crate::timeline::Epoch;

/// From this many spans on, a scan of the map costs more than a worse choice of block.
const MANY_SPANS: usize = 200;

impl<B: Backing> Attempt<'_, B> {
    /// Cuts the page from a single free block of any heap, if that needs no wait. It takes no scan,
    /// so a stream can use up the memory that another has left at a constant cost for each page.
    pub(super) fn take_one_block(&self) -> Result<Option<Cut>> {
        let (&Miss { env, stream, .. }, map, len) = (self.miss, &self.arena.map, self.len);
        let best_fit = |heap: &HeapRef| {
            let block = heap.with(|heap| heap.find(len).map(|id| *heap.block(id)))?;
            Some((block, heap.clone()))
        };
        let mut fits: SmallVec<[_; 4]> = map.lock().heaps().filter_map(best_fit).collect();
        fits.sort_by_key(|(block, _)| block.len);
        for (best, heap) in fits {
            let (is_ours, mut safe) = (heap.id == stream.heap_id, best.used_until);
            if !is_ours
                && let Some(timeline) = env.streams.timeline_of(heap.id)
                && !timeline.has_passed(env.driver, safe)?
            {
                if self.arena.spans.len() < MANY_SPANS {
                    continue;
                }
                // Rather than scan, look among some of the heap's other blocks for an older one.
                safe = timeline.passed();
            }
            let take = |heap: &mut Heap| {
                let others = if safe < best.used_until { MANY_SPANS } else { 0 };
                let candidates =
                    heap.find(len).into_iter().chain(heap.free_blocks(len).take(others));
                let mut candidates = candidates.map(|id| (id, *heap.block(id)));
                let (id, block) = candidates.find(|(_, b)| b.len >= len && b.used_until <= safe)?;
                drop(candidates);
                // Blocks of different heaps never merge, so a small rest comes along. Left behind,
                // such rests would cut the arena into ever shorter pieces.
                let taken = if !is_ours && block.len <= 2 * len { block.len } else { len };
                Some(heap.cut_front(id, taken))
            };
            let Some(mut cut) = heap.with(take) else { continue };
            if !is_ours {
                let mut map = map.lock();
                let range = map.detach(heap.id, cut.block);
                cut.block = map.attach(stream.heap_id, range);
                map.heap(stream.heap_id).with(|ours| ours.shorten(cut.block, len));
            }
            return Ok(Some(cut));
        }
        Ok(None)
    }

    /// For each other heap with useful free blocks, the latest epoch that the attempt may take. It
    /// records the fences for that, and takes over the blocks that the stream waits for already.
    pub(super) fn prepare_to_borrow(&mut self) -> Result<Vec<(HeapId, Epoch)>> {
        let (&Miss { env, stream, .. }, min_len) = (self.miss, self.least_useful());
        let mut latest: Vec<(HeapId, Epoch)> = Vec::new();
        if self.borrow == Borrow::Never {
            return Ok(latest);
        }
        let mut map = self.arena.map.lock();
        let heaps = map.lock_heaps();
        if heaps.with_free_blocks().all(|heap| heap == stream.heap_id) {
            return Ok(latest);
        }
        heaps.scan(min_len, &mut self.arena.spans);
        drop(heaps);
        drop(map);
        for span in &self.arena.spans {
            if let SpanState::Free(heap, epoch) = span.state
                && heap != stream.heap_id
            {
                match latest.iter_mut().find(|(known, _)| *known == heap) {
                    Some((_, known)) => *known = epoch.max(*known),
                    None => latest.push((heap, epoch)),
                }
            }
        }
        for (heap, epoch) in &mut latest {
            let Some(timeline) = env.streams.timeline_of(*heap) else { continue };
            if self.borrow == Borrow::AfterWait {
                // Any epoch can be waited for, unless a capture keeps a fence from covering it.
                *epoch = timeline.fence(env.driver, *epoch)?;
                continue;
            }
            timeline.has_passed(env.driver, *epoch)?;
            *epoch = timeline.latest_before(&stream.timeline);
            if *epoch > timeline.passed() {
                // The stream waits for that epoch already, so it takes all that the wait covers. In
                // its own heap the blocks can merge, and serve hits.
                let ours = SpanState::Free(stream.heap_id, stream.timeline.now());
                self.arena.map.lock().lock_heaps().hand_over(*heap, *epoch, ours);
            }
        }
        Ok(latest)
    }

    /// The chunks that have no address and that the attempt may map.
    pub(super) fn usable_unplaced(&self) -> Result<Vec<Donor>> {
        let (&Miss { env, stream, .. }, mut donors) = (self.miss, Vec::new());
        if self.growth.is_some_and(|growth| growth.may_move) {
            for (donor, users) in self.arena.chunks.unplaced() {
                let may_wait = self.borrow == Borrow::AfterWait;
                if users.are_before(&stream.timeline) || may_wait && users.fence(env.driver)? {
                    donors.push(donor);
                }
            }
        }
        Ok(donors)
    }
}
