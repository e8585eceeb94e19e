//! Streams, as counts of work queued and done, and the order between them.

use std::collections::{BTreeMap, BTreeSet};

use crate::backing::BackingError;

/// One piece of work: the `tick`th on its stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub stream: usize,
    pub tick: u64,
}

/// A set of work, as the last tick of each stream that it includes.
#[derive(Clone, Debug, Default)]
pub(super) struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn add(&mut self, work: Work) {
        let tick = self.0.entry(work.stream).or_default();
        *tick = work.tick.max(*tick);
    }

    fn iter(&self) -> impl Iterator<Item = Work> {
        self.0.iter().map(|(&stream, &tick)| Work { stream, tick })
    }
}

#[derive(Default)]
struct Queue {
    device: usize,
    queued: u64,
    done: u64,
    /// The work of other streams that this one waits for, directly or not.
    after: Clock,
    destroyed: bool,
}

#[derive(Default)]
pub(super) struct Queues {
    all: Vec<Queue>,
    /// Those that have had work or a wait since their device was last synchronised.
    busy: BTreeSet<usize>,
}

impl Queues {
    pub fn add(&mut self, device: usize) -> usize {
        self.all.push(Queue { device, ..Queue::default() });
        self.all.len() - 1
    }

    pub fn destroy(&mut self, stream: usize) {
        self.all[stream].destroyed = true;
    }

    pub fn check_alive(&self, stream: usize) -> Result<(), BackingError> {
        if self.all[stream].destroyed {
            return Err(BackingError::Failed(format!("stream {stream} was destroyed")));
        }
        Ok(())
    }

    pub fn enqueue(&mut self, stream: usize) -> Work {
        self.busy.insert(stream);
        self.all[stream].queued += 1;
        Work { stream, tick: self.all[stream].queued }
    }

    /// All the pending work that the stream's next work comes after.
    pub fn clock(&self, stream: usize) -> Clock {
        let queue = &self.all[stream];
        let work = queue.after.iter().chain([Work { stream, tick: queue.queued }]);
        let mut clock = Clock::default();
        work.filter(|work| !self.is_done(*work)).for_each(|work| clock.add(work));
        clock
    }

    pub fn is_done(&self, work: Work) -> bool {
        work.tick <= self.all[work.stream].done
    }

    /// Whether `work` is over by the time that the stream's next work starts.
    pub fn precedes(&self, work: Work, stream: usize) -> bool {
        let awaited = self.all[stream].after.0.get(&work.stream);
        work.stream == stream
            || self.is_done(work)
            || awaited.is_some_and(|tick| work.tick <= *tick)
    }

    pub fn all_precede(&self, clock: &Clock, stream: usize) -> bool {
        clock.iter().all(|work| self.precedes(work, stream))
    }

    pub fn has_passed(&self, clock: &Clock) -> bool {
        clock.iter().all(|work| self.is_done(work))
    }

    pub fn wait(&mut self, stream: usize, clock: &Clock) {
        self.busy.insert(stream);
        clock.iter().for_each(|work| self.all[stream].after.add(work));
    }

    pub fn finish(&mut self, clock: &Clock) {
        for Work { stream, tick } in clock.iter() {
            self.all[stream].done = tick.max(self.all[stream].done);
        }
    }

    pub fn finish_device(&mut self, device: usize) {
        let streams: Vec<_> = self.busy.extract_if(.., |s| self.all[*s].device == device).collect();
        for stream in streams {
            self.finish(&self.clock(stream));
            self.all[stream].after = Clock::default();
        }
    }
}
