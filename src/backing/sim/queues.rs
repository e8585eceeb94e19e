//! Streams, as counts of work queued and done, and the order between them.

use std::collections::{BTreeMap, BTreeSet};

use crate::backing::{BackingError, Result};

/// One piece of work: the `tick`th on its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WorkItem {
    pub stream: usize,
    pub tick: u64,
}

/// A set of work, as the last tick of each stream that it includes.
#[derive(Clone, Debug, Default)]
pub(super) struct VectorClock(BTreeMap<usize, u64>);

impl VectorClock {
    pub fn add(&mut self, work: WorkItem) {
        let tick = self.0.entry(work.stream).or_default();
        *tick = work.tick.max(*tick);
    }

    fn iter(&self) -> impl Iterator<Item = WorkItem> {
        self.0.iter().map(|(&stream, &tick)| WorkItem { stream, tick })
    }
}

#[derive(Default)]
struct WorkQueue {
    device: usize,
    queued: u64,
    done: u64,
    /// The work of other streams that this one waits for, directly or not.
    after: VectorClock,
    destroyed: bool,
}

#[derive(Default)]
pub(super) struct WorkQueues {
    all: Vec<WorkQueue>,
    /// The streams that have had work or a wait since their device was last synchronised.
    busy: BTreeSet<usize>,
}

impl WorkQueues {
    pub fn add(&mut self, device: usize) -> usize {
        self.all.push(WorkQueue { device, ..WorkQueue::default() });
        self.all.len() - 1
    }

    pub fn destroy(&mut self, stream: usize) {
        self.all[stream].destroyed = true;
    }

    pub fn check_alive(&self, stream: usize) -> Result<()> {
        if self.all[stream].destroyed {
            return Err(BackingError::Failed(format!("stream {stream} was destroyed")));
        }
        Ok(())
    }

    pub fn enqueue(&mut self, stream: usize) -> WorkItem {
        self.busy.insert(stream);
        self.all[stream].queued += 1;
        WorkItem { stream, tick: self.all[stream].queued }
    }

    /// All the pending work that the stream's next work comes after.
    pub fn clock(&self, stream: usize) -> VectorClock {
        let queue = &self.all[stream];
        let work = queue.after.iter().chain([WorkItem { stream, tick: queue.queued }]);
        let mut clock = VectorClock::default();
        work.filter(|work| !self.is_done(*work)).for_each(|work| clock.add(work));
        clock
    }

    pub fn is_done(&self, work: WorkItem) -> bool {
        work.tick <= self.all[work.stream].done
    }

    /// Whether `work` is over by the time that the stream's next work starts.
    pub fn precedes(&self, work: WorkItem, stream: usize) -> bool {
        let awaited = self.all[stream].after.0.get(&work.stream);
        work.stream == stream
            || self.is_done(work)
            || awaited.is_some_and(|tick| work.tick <= *tick)
    }

    pub fn all_precede(&self, clock: &VectorClock, stream: usize) -> bool {
        clock.iter().all(|work| self.precedes(work, stream))
    }

    pub fn has_passed(&self, clock: &VectorClock) -> bool {
        clock.iter().all(|work| self.is_done(work))
    }

    pub fn wait(&mut self, stream: usize, clock: &VectorClock) {
        self.busy.insert(stream);
        clock.iter().for_each(|work| self.all[stream].after.add(work));
    }

    pub fn finish(&mut self, clock: &VectorClock) {
        for WorkItem { stream, tick } in clock.iter() {
            self.all[stream].done = tick.max(self.all[stream].done);
        }
    }

    pub fn finish_device(&mut self, device: usize) {
        let streams: Vec<_> = self.busy.extract_if(.., |s| self.all[*s].device == device).collect();
        for stream in streams {
            self.finish(&self.clock(stream));
            self.all[stream].after = VectorClock::default();
        }
    }
}
