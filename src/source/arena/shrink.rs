//! Giving chunks back: by age, or on demand.

use std::cmp::Reverse;
use std::ops::Range;

use super::Arena;
use super::chunks::Chunks;
use super::plan::{self, Span};
use super::scan::Search;
use crate::backing::{Backing, Driver, Result};
use crate::heap::Touched;
use crate::source::{Effort, Env};

impl<B: Backing> Arena<B> {
    /// Ages the chunks by one sweep, and unplaces those that have become too suspect.
    pub(super) fn sweep_chunks(&mut self, env: Env<'_, B>) {
        let threshold = env.streams.policy.suspect_threshold;
        self.unplace(env, Effort::Thorough, true, |chunks, spans, touched| {
            let mut runs = plan::free_runs(spans).peekable();
            chunks.sweep(threshold, |chunk| {
                while runs.next_if(|run| run.end < chunk.end).is_some() {}
                runs.peek().is_some_and(|run| run.start <= chunk.start) && !touched.any(chunk)
            })
        });
    }

    /// Unplaces idle chunks of `bytes` in all, or as many as there are, the most suspect first.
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
            bytes = bytes.saturating_sub(self.chunks.unplaced_bytes());
        }
        self.unplace(env, effort, false, |chunks, spans, _| {
            let mut idle: Vec<_> =
                plan::free_runs(spans).flat_map(|run| chunks.within(run)).collect();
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

    /// Scans the map, and unplaces the idle chunks whose addresses `choose` gives in order. With
    /// `is_sweep` it also collects from the heaps where pages have been since the last sweep.
    fn unplace(
        &mut self,
        env: Env<'_, B>,
        effort: Effort,
        is_sweep: bool,
        choose: impl FnOnce(&mut Chunks<B>, &[Span], &Touched) -> Vec<Range<usize>>,
    ) {
        let (active, mut map) = (env.streams.aggregator.active.all(), self.map.lock());
        if is_sweep {
            // A heap that has been emptied still knows where its pages were.
            self.touched.clear();
            map.heaps()
                .for_each(|heap| heap.with(|heap| self.touched.take_from(&mut heap.touched)));
        }
        let mut heaps = map.lock_heaps(active.iter().map(|cache| cache.id));
        // One heap's free blocks merge, so only several heaps can hide a chunk among small blocks.
        let every_block = effort == Effort::Thorough && heaps.with_free_blocks().nth(1).is_some();
        let min_len = if every_block { 0 } else { self.policy.unit };
        heaps.scan(Search { min_len, enough: None }, &mut self.spans);
        if is_sweep {
            heaps.take_touched(&mut self.touched);
        }
        let chosen = choose(&mut self.chunks, &self.spans, &self.touched);
        let claimed = heaps.claim(&self.spans, &chosen);
        drop(heaps);
        drop(map);
        claimed.iter().for_each(|pieces| self.chunks.unplace(pieces, env.streams));
    }

    /// Turns the stale mappings whose work has passed into gaps. It records the fences that the
    /// others need, and does not wait.
    pub(super) fn unmap_passed(&mut self, driver: &Driver<B>) -> Result<()> {
        let mut unmapped = Vec::new();
        let outcome = self.chunks.unmap_passed(driver, |stale| unmapped.push(stale));
        for run in unmapped.chunk_by(|a, b| a.end == b.start) {
            self.map.lock().gaps.insert(run[0].start..run[run.len() - 1].end);
        }
        outcome
    }

    /// Releases the unplaced chunks that no queued work can reach. It does not wait.
    pub(super) fn release_unplaced(&mut self, driver: &Driver<B>) -> Result<()> {
        let unmapped = self.unmap_passed(driver);
        unmapped.and(self.chunks.release_unmapped(driver))
    }
}
