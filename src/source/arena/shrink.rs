//! Giving chunks back: by age, or on demand.

use std::cmp::Reverse;
use std::ops::Range;

use super::Arena;
use super::chunks::Chunks;
use super::plan::{self, Span};
use super::scan::Search;
use super::time_slice::TimeSlice;
use crate::backing::{Backing, Driver, Result};
use crate::cache::Aging;
use crate::heap::{PerZone, Touched, Zone};
use crate::source::{Effort, Env, PageSource, Side};

/// Where to look for idle chunks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope<'a> {
    All,
    /// The same, and it collects from the heaps where pages have been since the last sweep.
    Sweep,
    /// All of these zones.
    Zones(&'a [Zone]),
    /// The blocks of these zones that have this many bytes. It may overlook a chunk that several
    /// heaps share.
    LargeBlocks(&'a [Zone], usize),
}

impl<B: Backing> Arena<B> {
    /// Ages the chunks by one sweep, and unplaces those that have become too suspect.
    pub(super) fn sweep_chunks(&mut self, env: Env<'_, B>, aging: &mut Aging) {
        // They could then be neither released nor used again.
        if self.is_stuck(env, env.streams.usage().live.peak) {
            return;
        }
        self.unplace(env, Scope::Sweep, |chunks, spans, touched| {
            let mut runs = plan::free_runs(spans).peekable();
            chunks.sweep(aging, |chunk, zone| {
                while runs.next_if(|run| run.end < chunk.end).is_some() {}
                runs.peek().is_some_and(|run| run.start <= chunk.start) && !touched[zone].any(chunk)
            })
        });
    }

    /// Unplaces idle device chunks until they make `bytes`, the most suspect first.
    /// Unless it is in the background, it then waits for the work on all the stale mappings.
    pub(super) fn unplace_idle(
        &mut self,
        env: Env<'_, B>,
        mut bytes: usize,
        effort: Effort,
    ) -> Result<()> {
        let waits = effort != Effort::Background;
        if waits {
            // The wait below releases these too.
            bytes = bytes.saturating_sub(self.leaving_bytes());
        }
        let all = self.chunks.zones(|_| true);
        let large = Scope::LargeBlocks(&all, self.range.unit);
        let scope = if effort == Effort::Thorough { Scope::All } else { large };
        self.unplace(env, scope, |chunks, spans, _| {
            let mut idle: Vec<_> =
                plan::free_runs(spans).flat_map(|run| chunks.within(run)).collect();
            idle.retain(|(_, key)| chunks.side(*key) == Side::Device);
            idle.sort_by_key(|(range, key)| Reverse((chunks.suspicion(*key), range.start)));
            let wanted = |range: &Range<usize>| {
                let before = bytes;
                bytes = bytes.saturating_sub(range.len());
                before > 0
            };
            let mut chosen: Vec<_> =
                idle.into_iter().map(|(range, _)| range).take_while(wanted).collect();
            chosen.sort_by_key(|range| range.start);
            chosen
        });
        if waits {
            self.chunks.stale_users().wait_for_reachable(env.driver)?;
        }
        Ok(())
    }

    /// Scans the map, and unplaces the idle chunks whose addresses `choose` gives in order.
    pub(super) fn unplace(
        &mut self,
        env: Env<'_, B>,
        scope: Scope<'_>,
        choose: impl FnOnce(&mut Chunks<B>, &[Span], &PerZone<Touched>) -> Vec<Range<usize>>,
    ) {
        let is_sweep = scope == Scope::Sweep;
        let (active, mut map) = (env.streams.aggregator.active.all(), self.map.lock());
        if is_sweep {
            // A heap that has been emptied still knows where its pages were.
            self.touched.values_mut().for_each(Touched::clear);
            map.heaps()
                .for_each(|heap| heap.with(|heap| self.touched.take_from(&mut heap.touched)));
        }
        let mut heaps = map.lock_heaps(active.iter().map(|cache| cache.id));
        // One heap's free blocks merge, so only several heaps can hide a chunk among small blocks.
        let least = if heaps.with_free_blocks().nth(1).is_some() { 0 } else { self.range.unit };
        let all = self.chunks.zones(|_| true);
        let (zones, min_len) = match scope {
            Scope::Sweep | Scope::All => (&all[..], least),
            Scope::Zones(zones) => (zones, least),
            Scope::LargeBlocks(zones, min_len) => (zones, min_len),
        };
        heaps.scan(Search { zone: None, zones, min_len, enough: None }, &mut self.spans);
        self.blocks_searched = self.spans.len();
        if is_sweep {
            heaps.take_touched(&mut self.touched);
        }
        let chosen = choose(&mut self.chunks, &self.spans, &self.touched);
        let claimed = heaps.claim(&self.spans, &chosen);
        drop(heaps);
        drop(map);
        claimed.iter().for_each(|pieces| self.chunks.unplace(pieces, env));
    }

    /// Turns the stale mappings whose work has passed into gaps. It records the fences that the
    /// others need, and does not wait.
    pub(super) fn unmap_passed(&mut self, driver: &Driver<B>, slice: TimeSlice) -> Result<()> {
        let mut unmapped = Vec::new();
        let outcome = self.chunks.unmap_passed(driver, slice, |stale| unmapped.push(stale));
        for run in unmapped.chunk_by(|a, b| a.end == b.start) {
            self.map.lock().add_gap(run[0].start..run[run.len() - 1].end);
        }
        outcome
    }

    /// Releases the unplaced chunks that no queued work can reach. It does not wait.
    pub(super) fn release_unplaced(&mut self, env: Env<'_, B>, slice: TimeSlice) -> Result<()> {
        let unmapped = self.unmap_passed(env.driver, slice);
        let released = self.chunks.release_unmapped(env.driver, slice);
        self.chunks.ledger.report_to(env.streams, None);
        unmapped.and(released)
    }
}
