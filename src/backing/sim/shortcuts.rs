//! Known order between steps, which spares a search or ends it early. It is never complete, so a
//! "no" from here means only that the search must go on.

use hashbrown::HashMap;

use super::queues::Step;

#[derive(Default)]
pub(super) struct Shortcuts {
    /// By stream.
    chains: Vec<ChainPlace>,
    /// What searches have found. By an earlier and a later stream: a tick of the first that comes
    /// before a tick of the second.
    found: HashMap<(usize, usize), (u64, u64)>,
}

/// A stream's place in a chain, in which each stream has waited for the one before it.
#[derive(Clone, Copy)]
struct ChainPlace {
    /// The chain's first stream.
    first: usize,
    index: usize,
    /// The tick of its wait for the stream before it, or 0.
    joined: u64,
    /// The tick that the next stream waited for, or 0. It is no earlier than `joined`.
    awaited: u64,
}

impl Shortcuts {
    pub fn add_stream(&mut self) {
        self.chains.push(ChainPlace { first: self.chains.len(), index: 0, joined: 0, awaited: 0 });
    }

    /// Adds the waiting stream to a chain, if it is in none and the other stream ends one.
    pub fn note_wait(&mut self, wait: Step, awaited: Step) {
        let (waiter, last) = (self.chains[wait.stream], self.chains[awaited.stream]);
        let is_alone = waiter.joined == 0 && waiter.awaited == 0;
        if is_alone && last.awaited == 0 && awaited.tick >= last.joined {
            self.chains[awaited.stream].awaited = awaited.tick;
            self.chains[wait.stream] =
                ChainPlace { index: last.index + 1, joined: wait.tick, ..last };
        }
    }

    pub fn note_found(&mut self, earlier: Step, later: Step) {
        // There may be as many pairs as the square of the streams.
        if self.found.len() > 64 + 2 * self.chains.len() {
            self.found.clear();
        }
        self.found.insert((earlier.stream, later.stream), (earlier.tick, later.tick));
    }

    /// Whether `earlier` is known to come before `later`, which is on another stream.
    pub fn show(&self, earlier: Step, later: Step) -> bool {
        let spans = |(from, to)| earlier.tick <= from && to <= later.tick;
        let (from, to) = (self.chains[earlier.stream], self.chains[later.stream]);
        (from.first == to.first && from.index < to.index && spans((from.awaited, to.joined)))
            || self.found.get(&(earlier.stream, later.stream)).copied().is_some_and(spans)
    }
}
