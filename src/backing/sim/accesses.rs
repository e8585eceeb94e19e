//! Which queued work touches which physical bytes, to catch races.

use std::ops::Range;

use rangemap::RangeMap;

use super::order::Past;
use super::queues::{Step, WorkQueues};
use super::readers::Readers;

#[derive(Default)]
pub(super) struct Accesses(RangeMap<u64, Access>);

/// The last write of a range of bytes, and the reads since.
#[derive(Clone, Default, PartialEq, Eq)]
struct Access {
    write: Option<Step>,
    reads: Readers,
}

impl Access {
    /// The work that a write must come after, or with `writes` false a read.
    fn rivals(&self, writes: bool) -> impl Iterator<Item = Step> {
        self.write.into_iter().chain(self.reads.iter().take_while(move |_| writes))
    }
}

impl Accesses {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Some pending work that an access after `past` would race with.
    pub fn clash(&self, past: &mut Past<'_>, bytes: Range<u64>, writes: bool) -> Option<Step> {
        let mut rivals = self.0.overlapping(bytes).flat_map(|(_, access)| access.rivals(writes));
        rivals.find(|work| !past.includes(*work))
    }

    /// Whether any pending work touches these bytes.
    pub fn is_busy(&self, queues: &WorkQueues, bytes: Range<u64>) -> bool {
        let mut all = self.0.overlapping(bytes).flat_map(|(_, access)| access.rivals(true));
        all.any(|work| !queues.is_done(work))
    }

    /// Records an access that has no [`clash`](Self::clash).
    pub fn note(&mut self, queues: &WorkQueues, bytes: Range<u64>, work: Step, writes: bool) {
        // A write comes after all the earlier work, so it replaces that. A read is added to it.
        if writes {
            return self.0.insert(bytes, Access { write: Some(work), ..Access::default() });
        }
        let clip = |range: &Range<u64>| range.start.max(bytes.start)..range.end.min(bytes.end);
        let known = self.0.overlapping(&bytes).map(|(range, access)| (clip(range), access.clone()));
        let untouched = self.0.gaps(&bytes).map(|range| (range, Access::default()));
        for (range, Access { write, reads }) in known.chain(untouched).collect::<Vec<_>>() {
            self.0.insert(range, Access { write, reads: reads.with(work, queues) });
        }
    }

    pub fn forget(&mut self, bytes: Range<u64>) {
        self.0.remove(bytes);
    }
}
