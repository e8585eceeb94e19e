//! Whether one pending step comes before another: a search of the waits between streams.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashMap;

use super::queues::{Step, WorkQueues};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    /// To the steps that must finish earlier.
    Back,
    /// To the steps that must finish later.
    Forward,
}

/// A breadth-first walk that follows one wait at a time, and each wait at most once.
pub(super) struct Walk {
    direction: Direction,
    /// For each stream reached, the last tick of a walk back or the first of a walk forward.
    reached: HashMap<usize, u64>,
    /// The links yet to follow, as a stream and indices into its `waits` or `waiters`.
    links: VecDeque<(usize, Range<usize>)>,
    starts: Vec<Step>,
}

impl Walk {
    pub fn new(direction: Direction, starts: impl IntoIterator<Item = Step>) -> Self {
        let starts = starts.into_iter().collect();
        Self { direction, reached: HashMap::new(), links: VecDeque::new(), starts }
    }

    fn covers(&self, step: Step) -> bool {
        self.reached.get(&step.stream).is_some_and(|tick| match self.direction {
            Direction::Back => step.tick <= *tick,
            Direction::Forward => step.tick >= *tick,
        })
    }

    /// Goes to one more step, which it may have covered before. `None` at the end of the walk.
    fn advance(&mut self, queues: &WorkQueues) -> Option<Step> {
        let step = self.starts.pop().or_else(|| self.follow(queues))?;
        if queues.is_done(step) || self.covers(step) {
            return Some(step);
        }
        let (queue, old) = (&queues.all[step.stream], self.reached.insert(step.stream, step.tick));
        let links = match self.direction {
            Direction::Back => {
                let up_to = |tick| queue.waits.partition_point(|link| link.tick <= tick);
                old.map_or(0, up_to)..up_to(step.tick)
            }
            Direction::Forward => {
                let from = |tick| queue.waiters.partition_point(|link| link.tick < tick);
                from(step.tick)..old.map_or(queue.waiters.len(), from)
            }
        };
        if !links.is_empty() {
            self.links.push_back((step.stream, links));
        }
        Some(step)
    }

    /// Streams take turns, nearest link first, so that one with many links holds no other up.
    fn follow(&mut self, queues: &WorkQueues) -> Option<Step> {
        let (stream, mut links) = self.links.pop_front()?;
        let link = match self.direction {
            Direction::Back => queues.all[stream].waits[links.next_back()?],
            Direction::Forward => queues.all[stream].waiters[links.next()?],
        };
        if !links.is_empty() {
            self.links.push_back((stream, links));
        }
        Some(link.other)
    }

    /// The furthest pending step that the walk reaches on each stream.
    pub fn complete(mut self, queues: &WorkQueues) -> impl Iterator<Item = Step> + use<> {
        while self.advance(queues).is_some() {}
        self.reached.into_iter().map(|(stream, tick)| Step { stream, tick })
    }
}

/// What searches have found, so that later ones stop early: by an earlier and a later stream, a
/// tick of the first that comes before a tick of the second.
#[derive(Default)]
pub(super) struct Proofs(HashMap<(usize, usize), (u64, u64)>);

impl Proofs {
    fn show(&self, earlier: Step, later: Step) -> bool {
        let proof = self.0.get(&(earlier.stream, later.stream));
        proof.is_some_and(|&(first, second)| earlier.tick <= first && second <= later.tick)
    }
}

/// The steps that are over by the time that a stream's next step starts. Its questions share one
/// walk back, so that many of them cost no more than a walk of the whole graph.
pub(super) struct Past<'a> {
    queues: &'a mut WorkQueues,
    end: Step,
    back: Option<Walk>,
}

impl WorkQueues {
    pub fn past(&mut self, stream: usize) -> Past<'_> {
        Past { end: self.end(stream), queues: self, back: None }
    }
}

impl Past<'_> {
    pub fn includes(&mut self, step: Step) -> bool {
        let Self { queues, end, back } = self;
        if step.stream == end.stream || queues.is_done(step) || queues.proofs.show(step, *end) {
            return true;
        }
        let back = back.get_or_insert_with(|| Walk::new(Direction::Back, [*end]));
        if back.covers(step) {
            return true;
        }
        // From both ends at once: the walks meet at a stream that many wait for, within a few steps.
        let mut forward = Walk::new(Direction::Forward, [step]);
        loop {
            let Some(later) = forward.advance(queues) else { return false };
            if back.covers(later) {
                break;
            }
            let Some(earlier) = back.advance(queues) else { return false };
            if forward.covers(earlier) || queues.proofs.show(step, earlier) {
                break;
            }
        }
        queues.proofs.0.insert((step.stream, end.stream), (step.tick, end.tick));
        true
    }
}
