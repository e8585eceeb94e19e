//! Graph capture: work that is noted instead of queued, and launched later.

use std::ops::Range;

use hashbrown::HashMap;

use super::accesses::Accesses;
use super::machine::{Extents, breach};
use super::notices::GraphLife;
use super::queues::WorkQueues;
use super::{SimDevice, SimStream};
use crate::backing::{BackingError, Notice, Result};
use crate::sync::Arc;

/// The work of a finished capture, from [`SimStream::end_capture`]. The graph is destroyed with its
/// last clone.
#[derive(Clone, Debug)]
pub struct SimGraph {
    device: SimDevice,
    nodes: Vec<GraphNode>,
    life: Arc<GraphLife>,
}

#[derive(Clone, Debug)]
pub(super) struct GraphNode {
    pub address: u64,
    pub bytes: usize,
    pub writes: bool,
    /// The physical memory at those addresses when the work was captured.
    pub extents: Extents,
}

#[derive(Default)]
pub(super) struct Captures {
    /// By number.
    running: HashMap<u64, OpenCapture>,
    /// For each captured stream, the number of its capture and its own number there.
    places: HashMap<usize, (u64, usize)>,
    begun: u64,
    /// The capture scopes that are open.
    pub expected: usize,
}

/// A capture that has begun and not ended. To find races within the graph, it queues the captured
/// work on private streams, on which nothing ever finishes.
#[derive(Default)]
struct OpenCapture {
    /// The captured streams, starting with the one that began the capture. A stream's index here is
    /// its number in `queues`.
    members: Vec<usize>,
    queues: WorkQueues,
    accesses: Accesses,
    nodes: Vec<GraphNode>,
}

impl Captures {
    fn find(&self, stream: usize) -> Option<(u64, usize)> {
        self.places.get(&stream).copied()
    }

    pub fn id(&self, stream: usize) -> Option<u64> {
        self.find(stream).map(|(id, _)| id)
    }

    fn capture(&mut self, id: u64) -> &mut OpenCapture {
        self.running.entry(id).or_default()
    }

    fn join(&mut self, id: u64, stream: usize) -> usize {
        let capture = self.capture(id);
        capture.members.push(stream);
        let member = capture.queues.add(0);
        self.places.insert(stream, (id, member));
        member
    }

    fn end(&mut self, id: u64) -> Vec<GraphNode> {
        let capture = self.running.remove(&id).unwrap_or_default();
        capture.members.iter().for_each(|stream| _ = self.places.remove(stream));
        capture.nodes
    }

    /// The number of each running capture, and the stream that it began on.
    pub fn all(&self) -> Vec<(u64, u64)> {
        self.running.iter().map(|(id, capture)| (*id, capture.members[0] as u64)).collect()
    }

    /// The number of the capture that `stream` is in, and the addresses of its work in order.
    fn addresses(&self, stream: usize) -> Option<(u64, Vec<u64>)> {
        let id = self.id(stream)?;
        let mut addresses: Vec<_> = self.running[&id].nodes.iter().map(|it| it.address).collect();
        addresses.sort_unstable();
        Some((id, addresses))
    }

    pub fn is_running(&self, id: u64) -> bool {
        self.running.contains_key(&id)
    }

    /// Refuses a call that would break a capture.
    pub fn check_none(&self) -> Result<()> {
        let is_any = self.expected > 0 || !self.running.is_empty();
        if is_any { Err(BackingError::Capturing) } else { Ok(()) }
    }

    /// Orders `waiter` after `other` in a capture, and says whether either stream is in one.
    pub fn wait(&mut self, waiter: usize, other: usize) -> Result<bool> {
        let (capture, waiter, other) = match (self.find(waiter), self.find(other)) {
            (None, None) => return Ok(false),
            (None, Some((id, other))) => (id, self.join(id, waiter), other),
            (Some((id, waiter)), Some((same, other))) if id == same => (id, waiter, other),
            _ => return breach!("stream {waiter} waits for work outside its capture"),
        };
        let queues = &mut self.capture(capture).queues;
        queues.wait(waiter, queues.end(other));
        Ok(true)
    }

    /// Adds work to the capture that `stream` is in.
    pub fn add(&mut self, stream: usize, node: GraphNode) -> Result<()> {
        let Some((id, member)) = self.find(stream) else { return Ok(()) };
        let OpenCapture { queues, accesses, nodes, .. } = self.capture(id);
        let mut past = queues.past(member);
        let clashes = |(_, physical): &(u64, Range<u64>)| {
            accesses.clash(&mut past, physical.clone(), node.writes).is_some()
        };
        if node.extents.iter().any(clashes) {
            return breach!("a graph races with itself for the memory at {:#x}", node.address);
        }
        let work = queues.enqueue(member);
        node.extents
            .iter()
            .for_each(|(_, bytes)| accesses.note(queues, bytes.clone(), work, node.writes));
        nodes.push(node);
        Ok(())
    }
}

impl SimStream {
    /// Makes this stream's later work, and that of the streams that come to wait for it, part of a
    /// graph instead of queuing it. A race within the graph is a breach.
    pub fn begin_capture(&self) -> Result<()> {
        self.device.report_gone_graphs();
        self.device.tell(&Notice::CaptureNear);
        let mut machine = self.device.machine()?;
        let outcome = machine.queues.check_alive(self.id).and_then(|()| {
            let captures = &mut machine.captures;
            if captures.id(self.id).is_some() {
                return breach!("stream {} is capturing already", self.id);
            }
            captures.begun += 1;
            captures.join(captures.begun, self.id);
            Ok(captures.begun)
        });
        let capture = machine.devices[self.device.ordinal].note(outcome)?;
        drop(machine);
        self.device.tell(&Notice::CaptureBegan { capture, origin: self.id as u64 });
        Ok(())
    }

    /// Ends the capture that began on this stream.
    pub fn end_capture(&self) -> Result<SimGraph> {
        let ending = self.device.machine()?.captures.addresses(self.id);
        if let Some((capture, addresses)) = &ending {
            self.device.tell(&Notice::CaptureEnding { capture: *capture, addresses });
        }
        let mut machine = self.device.machine()?;
        let outcome = match machine.captures.find(self.id) {
            Some((id, 0)) => Ok((id, machine.captures.end(id))),
            _ => breach!("no capture began on stream {}", self.id),
        };
        let (id, nodes) = machine.devices[self.device.ordinal].note(outcome)?;
        drop(machine);
        self.device.tell(&Notice::CaptureEnded(id));
        Ok(SimGraph { device: self.device.clone(), nodes, life: GraphLife::new(&self.device, id) })
    }
}

impl SimGraph {
    /// Queues the graph's work on `stream`. Besides what [`SimStream::write`] refuses, it is a
    /// breach if other memory has come to lie at one of the graph's addresses, unless that was
    /// [vacated](crate::backing::Mapping::vacate) for it.
    pub fn launch(&self, stream: &SimStream) -> Result<()> {
        let (mut machine, ordinal) = (stream.device.machine()?, stream.device.ordinal);
        let launch = |node: &GraphNode| {
            let GraphNode { address, bytes, writes, .. } = *node;
            let vacated = &machine.devices[ordinal].mapped.vacated;
            if machine.extents(ordinal, address, bytes)? != node.extents
                && !vacated.overlaps(&(address..address + bytes as u64))
            {
                return breach!("a graph finds other memory at {address:#x} than it had");
            }
            machine.launch(stream, address, bytes, writes)
        };
        let outcome = stream.device.check_machine(&self.device.machine);
        let outcome = outcome.and_then(|()| self.nodes.iter().try_for_each(launch));
        if outcome.is_ok() {
            let end = machine.queues.end(stream.id);
            machine.ties.note_launch(self.life.capture, end);
        }
        machine.devices[ordinal].note(outcome)
    }
}
