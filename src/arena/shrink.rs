//! Giving chunks back: by age, or on demand.

use std::cmp::Reverse;
use std::ops::Range;

use super::map::Frozen;
use super::{Span, Work, free_runs};
use crate::backing::{Backing, BackingError};
use crate::timeline::Marks;

/// How hard to look for idle chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// For callers that come often. It may miss a chunk that is all crumbs of different streams.
    Quick,
    Thorough,
}

impl Search {
    /// One owner's free blocks merge, so only several owners can hide a chunk among crumbs.
    fn survey(self, all: &Frozen<'_>, unit: usize, spans: &mut Vec<Span>) {
        let crumbs_count = self == Self::Thorough && all.owners().nth(1).is_some();
        all.survey(if crumbs_count { 0 } else { unit }, spans);
    }
}

impl<B: Backing> Work<'_, B> {
    /// Ages the chunks by one sweep, and lifts those that reach `threshold`.
    pub fn sweep(&mut self, threshold: u8) {
        let (chunks, spans) = (&mut self.shop.chunks, &mut self.shop.spans);
        let mut map = self.arena.map.lock();
        let mut all = map.freeze();
        Search::Thorough.survey(&all, self.arena.unit, spans);
        let touched = &mut self.shop.touched;
        all.take_touched(touched);
        let mut runs = free_runs(spans).peekable();
        let mut expired = Vec::new();
        for (&start, &key) in &chunks.placed {
            let chunk = &mut chunks.all[key];
            let end = start + chunk.size;
            while runs.next_if(|run| run.end < end).is_some() {}
            let idle =
                runs.peek().is_some_and(|run| run.start <= start) && !touched.any(start..end);
            if std::mem::take(&mut chunk.new) {
                continue;
            }
            chunk.suspicion = if idle {
                chunk.suspicion.saturating_add(1)
            } else {
                chunk.suspicion.saturating_sub(1)
            };
            if idle && chunk.suspicion >= threshold {
                expired.push(start..end);
            }
        }
        drop(runs);
        chunks.tally.swept += expired.len() as u64;
        let claimed = all.claim(spans, &expired);
        drop(all);
        drop(map);
        claimed.iter().for_each(|blocks| self.lift(blocks));
    }

    /// Lifts idle chunks of `bytes` in all, or as many as there are, the most suspect first.
    pub fn lift_idle(&mut self, mut bytes: usize, search: Search) {
        let (chunks, spans) = (&self.shop.chunks, &mut self.shop.spans);
        let mut map = self.arena.map.lock();
        let mut all = map.freeze();
        search.survey(&all, self.arena.unit, spans);
        let mut idle: Vec<_> = free_runs(spans).flat_map(|run| chunks.within(run)).collect();
        idle.sort_by_key(|(range, key)| Reverse((chunks.all[*key].suspicion, range.start)));
        let wanted = |range: &Range<usize>| {
            let before = bytes;
            bytes = bytes.saturating_sub(range.len());
            before > 0
        };
        let mut chosen: Vec<_> =
            idle.into_iter().map(|(range, _)| range).take_while(wanted).collect();
        chosen.sort_by_key(|range| range.start);
        let claimed = all.claim(spans, &chosen);
        drop(all);
        drop(map);
        claimed.iter().for_each(|blocks| self.lift(blocks));
    }

    /// Makes a chunk loose, given the claimed blocks that cover it.
    pub(super) fn lift(&mut self, blocks: &[Span]) {
        let mut users = Marks::new();
        blocks.iter().for_each(|block| self.owners.add_users(block.state, &mut users));
        self.shop.chunks.lift(blocks[0].start, users);
    }

    /// Turns the old addresses whose work has passed into gaps. It records the fences that the
    /// others need, and does not wait.
    pub fn unmap_passed(&mut self) -> Result<(), BackingError> {
        let mut unmapped = Vec::new();
        let outcome = self.shop.chunks.unmap_passed(self.driver, |old| unmapped.push(old));
        for run in unmapped.chunk_by(|a, b| a.end == b.start) {
            self.arena.map.lock().gaps.insert(run[0].start..run[run.len() - 1].end);
        }
        outcome
    }

    /// Releases the loose chunks that no queued work can reach. It does not wait.
    pub fn release_passed(&mut self) -> Result<(), BackingError> {
        let unmapped = self.unmap_passed();
        unmapped.and(self.shop.chunks.release_unmapped(self.driver))
    }

    /// Releases every loose chunk and old address that no capture keeps out of reach, and blocks
    /// for as long as that takes.
    pub fn release_all(&mut self) -> Result<(), BackingError> {
        self.shop.chunks.vacated_users().wait_for_reachable(self.driver)?;
        self.release_passed()
    }
}
