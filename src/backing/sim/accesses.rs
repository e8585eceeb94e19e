//! Which queued work touches which physical bytes, to catch races.

use std::ops::Range;

use rangemap::RangeMap;
use smallvec::{SmallVec, smallvec};

use super::order::Past;
use super::queues::{Step, WorkQueues};

/// For each range of bytes, the last write and the reads since, each with whether it writes.
#[derive(Default)]
pub(super) struct Accesses(RangeMap<u64, SmallVec<[(Step, bool); 1]>>);

impl Accesses {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Some pending work that an access after `past` would race with.
    pub fn clash(&self, past: &mut Past<'_>, bytes: Range<u64>, writes: bool) -> Option<Step> {
        let mut races = |(work, wrote): &&_| (writes || *wrote) && !past.includes(*work);
        let clashes =
            self.0.overlapping(bytes).filter_map(|(_, work)| work.iter().find(&mut races));
        clashes.fold(None, |_, (work, _)| Some(*work))
    }

    /// Whether any pending work touches these bytes.
    pub fn is_busy(&self, queues: &WorkQueues, bytes: Range<u64>) -> bool {
        self.0.overlapping(bytes).flat_map(|(_, work)| work).any(|(work, _)| !queues.is_done(*work))
    }

    /// Records an access that has no [`clash`](Self::clash).
    pub fn note(&mut self, bytes: Range<u64>, work: Step, writes: bool) {
        // A write comes after all the earlier work, so it replaces that. A read is added to it.
        let earlier = self.0.overlapping(&bytes).take_while(|_| !writes);
        let earlier: Vec<_> = earlier.map(|(range, all)| (range.clone(), all.clone())).collect();
        self.0.insert(bytes.clone(), smallvec![(work, writes)]);
        for (range, mut all) in earlier {
            all.retain(|(other, wrote)| *wrote || other.stream != work.stream);
            all.push((work, writes));
            self.0.insert(range.start.max(bytes.start)..range.end.min(bytes.end), all);
        }
    }

    pub fn forget(&mut self, bytes: Range<u64>) {
        self.0.remove(bytes);
    }
}
