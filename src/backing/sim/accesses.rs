//! Which queued work touches which physical bytes, to catch races.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::queues::{Queues, Work};

#[derive(Clone)]
pub(super) struct Span {
    end: u64,
    /// The last write and the reads since, each with whether it writes.
    work: SmallVec<[(Work, bool); 1]>,
}

/// Spans that do not overlap, by their start.
#[derive(Default)]
pub(super) struct Accesses(BTreeMap<u64, Span>);

impl Accesses {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Some pending work that an access by `stream` would race with.
    pub fn clash(
        &self,
        queues: &Queues,
        bytes: Range<u64>,
        stream: usize,
        writes: bool,
    ) -> Option<Work> {
        let mut work = self.work_on(bytes);
        work.find(|(work, wrote)| (writes || *wrote) && !queues.precedes(*work, stream))
            .map(|w| w.0)
    }

    /// Whether any pending work touches these bytes.
    pub fn is_busy(&self, queues: &Queues, bytes: Range<u64>) -> bool {
        self.work_on(bytes).any(|(work, _)| !queues.is_done(*work))
    }

    fn work_on(&self, bytes: Range<u64>) -> impl Iterator<Item = &(Work, bool)> {
        let spans = self.0.range(..bytes.end).rev();
        spans.take_while(move |(_, span)| span.end > bytes.start).flat_map(|(_, span)| &span.work)
    }

    pub fn note(&mut self, bytes: Range<u64>, work: Work, writes: bool) {
        let mut next = bytes.start;
        let fresh = |end| Span { end, work: smallvec![(work, writes)] };
        // A write comes after all the earlier work, so it can stand for it.
        for (start, mut span) in self.forget(bytes.clone()).into_iter().filter(|_| !writes) {
            if next < start {
                self.0.insert(next, fresh(start));
            }
            next = span.end;
            span.work.retain(|(earlier, wrote)| *wrote || earlier.stream != work.stream);
            span.work.push((work, writes));
            self.0.insert(start, span);
        }
        if next < bytes.end {
            self.0.insert(next, fresh(bytes.end));
        }
    }

    pub fn forget(&mut self, bytes: Range<u64>) -> Vec<(u64, Span)> {
        self.split_at(bytes.start);
        self.split_at(bytes.end);
        self.0.extract_if(bytes, |_, _| true).collect()
    }

    fn split_at(&mut self, at: u64) {
        if let Some((_, span)) = self.0.range_mut(..at).next_back()
            && span.end > at
        {
            let tail = span.clone();
            span.end = at;
            self.0.insert(at, tail);
        }
    }
}
