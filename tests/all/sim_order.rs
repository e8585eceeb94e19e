//! The simulated device's order of work, against a model that keeps every step and every edge.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use pagepool::Backing;
use pagepool::backing::AllStreams;
use pagepool::backing::sim::{SimDevice, SimFence, SimStall};

use crate::support::random;

const BYTES: usize = 24;

#[derive(Default)]
struct Node {
    after: Vec<usize>,
    /// Work that is not done. A wait or a fence has none of its own.
    pending: bool,
    stalled: bool,
    bytes: Range<usize>,
    writes: bool,
}

struct Model {
    nodes: Vec<Node>,
    /// The last node of each stream.
    ends: Vec<usize>,
}

impl Model {
    fn push(&mut self, stream: usize, mut node: Node) -> usize {
        node.after.push(self.ends[stream]);
        self.ends[stream] = self.nodes.len();
        self.nodes.push(node);
        self.ends[stream]
    }

    fn past(&self, ends: &[usize]) -> BTreeSet<usize> {
        let (mut seen, mut next) = (BTreeSet::new(), ends.to_vec());
        while let Some(node) = next.pop() {
            if seen.insert(node) {
                next.extend(&self.nodes[node].after);
            }
        }
        seen
    }

    fn any(&self, ends: &[usize], test: fn(&Node) -> bool) -> bool {
        self.past(ends).into_iter().any(|node| test(&self.nodes[node]))
    }

    fn finish(&mut self, ends: &[usize]) {
        for node in self.past(ends) {
            if self.nodes[node].pending {
                self.nodes[node].pending = self.any(&[node], |node| node.stalled);
            }
        }
    }

    fn races(&self, stream: usize, new: &Node) -> bool {
        let past = self.past(&[self.ends[stream]]);
        self.nodes.iter().enumerate().any(|(index, old)| {
            let overlaps = old.bytes.start < new.bytes.end && new.bytes.start < old.bytes.end;
            overlaps && old.pending && (old.writes || new.writes) && !past.contains(&index)
        })
    }
}

/// Runs a random program, and gives how many of its accesses were accepted and refused.
fn compare(seed: u64) -> [usize; 2] {
    let (mut pick, device) = (random(seed), SimDevice::default());
    let address = device.allocate(BYTES).unwrap();
    let streams: Vec<_> = (0..2 + pick(24)).map(|_| device.new_stream()).collect();
    let mut model = Model { nodes: vec![Node::default()], ends: vec![0; streams.len()] };
    let mut fences: Vec<(SimFence, Vec<usize>)> = vec![(device.record_all().unwrap(), vec![])];
    let mut stalls: Vec<(SimStall, usize)> = Vec::new();
    // Programs differ in how much they write, and in how many kinds of step they have.
    let (write_one_in, kinds, mut counts) = (1 << pick(6), [14, 17, 20, 21][pick(4)], [0; 2]);
    for _ in 0..250 {
        let (one, other) = (pick(streams.len()), pick(streams.len()));
        let (fence, fenced) = &fences[pick(fences.len())];
        assert_eq!(device.has_passed(fence), Ok(!model.any(fenced, |node| node.pending)), "{seed}");
        match pick(kinds) {
            0..6 => {
                let (start, writes) = (pick(BYTES), pick(write_one_in) == 0);
                let bytes = start..BYTES.min(start + 1 + pick(8));
                let (at, length, on) = (address + start as u64, bytes.len(), &streams[one]);
                let outcome = if writes { on.write(at, length) } else { on.read(at, length) };
                let node = Node { pending: true, bytes, writes, ..Node::default() };
                assert_eq!(outcome.is_err(), model.races(one, &node), "{seed}");
                counts[usize::from(outcome.is_err())] += 1;
                if outcome.is_ok() {
                    model.push(one, node);
                }
            }
            6..11 => {
                streams[one].wait_for(&streams[other]).unwrap();
                model.push(one, Node { after: vec![model.ends[other]], ..Node::default() });
            }
            11 => {
                device.stream_wait(&streams[one], fence).unwrap();
                model.push(one, Node { after: fenced.clone(), ..Node::default() });
            }
            12 => fences.push((device.record(&streams[one]).unwrap(), vec![model.ends[one]])),
            13 => fences.push((device.record_all().unwrap(), model.ends.clone())),
            14 => {
                let ended = device.host_wait_within(fence, Duration::ZERO).unwrap().is_some();
                assert_eq!(ended, !model.any(fenced, |node| node.stalled), "{seed}");
                if ended {
                    model.finish(fenced);
                }
            }
            15 => {
                streams[one].synchronize();
                model.finish(&[model.ends[one]]);
            }
            17 => {
                let node = Node { pending: true, stalled: true, ..Node::default() };
                stalls.push((streams[one].stall(), model.push(one, node)));
            }
            18 | 19 if !stalls.is_empty() => {
                let (stall, node) = stalls.swap_remove(pick(stalls.len()));
                let deadlocks = model.past(&[model.ends[other]]).contains(&node);
                assert_eq!(stall.end_after(&streams[other]).is_err(), deadlocks, "{seed}");
                model.nodes[node].stalled = false;
                model.nodes[node].after.extend((!deadlocks).then_some(model.ends[other]));
            }
            20 => {
                device.synchronize();
                model.finish(&model.ends.clone());
            }
            _ => {}
        }
    }
    counts
}

#[test]
fn races_fences_and_deadlocks_are_exactly_those_of_the_model() {
    let add = |sum: [usize; 2], more: [usize; 2]| [sum[0] + more[0], sum[1] + more[1]];
    let [accepted, refused] = (1..=300).map(compare).fold([0; 2], add);
    assert!(accepted > 2000 && refused > 2000, "{accepted} accepted, {refused} refused");
}
