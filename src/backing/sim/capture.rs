//! Graph capture: work that is noted instead of queued, and launched later.

use std::ops::Range;

use super::accesses::Accesses;
use super::machine::{Extents, breach};
use super::queues::WorkQueues;
use super::{SimDevice, SimStream};
use crate::backing::{BackingError, Result};

/// The work of a finished capture, from [`SimStream::end_capture`].
#[derive(Clone, Debug)]
pub struct SimGraph {
    device: SimDevice,
    nodes: Vec<GraphNode>,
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
    running: Vec<OpenCapture>,
    begun: u64,
    /// The capture scopes that are open.
    pub expected: usize,
}

/// A capture that has begun and not ended. To find races within the graph, it queues the captured
/// work on private streams, on which nothing ever finishes.
#[derive(Default)]
struct OpenCapture {
    id: u64,
    /// The captured streams, starting with the one that began the capture. A stream's index here is
    /// its number in `queues`.
    members: Vec<usize>,
    queues: WorkQueues,
    accesses: Accesses,
    nodes: Vec<GraphNode>,
}

impl OpenCapture {
    fn join(&mut self, stream: usize) -> usize {
        self.members.push(stream);
        self.queues.add(0)
    }
}

impl Captures {
    /// The index of the stream's capture, and its number there.
    fn find(&self, stream: usize) -> Option<(usize, usize)> {
        let place =
            |capture: &OpenCapture| capture.members.iter().position(|member| *member == stream);
        self.running.iter().enumerate().find_map(|(index, capture)| Some((index, place(capture)?)))
    }

    pub fn id(&self, stream: usize) -> Option<u64> {
        self.find(stream).map(|(index, _)| self.running[index].id)
    }

    pub fn are_in_the_way(&self) -> bool {
        self.expected > 0 || !self.running.is_empty()
    }

    /// Refuses a call on all streams. CUDA can refuse one only if it was told of the capture.
    pub fn check_none(&self) -> Result<()> {
        if self.expected > 0 {
            return Err(BackingError::Capturing);
        }
        if !self.running.is_empty() {
            return breach!("a call on all streams breaks a capture that was not expected");
        }
        Ok(())
    }

    /// Orders `waiter` after `other` in a capture, and says whether either stream is in one.
    pub fn wait(&mut self, waiter: usize, other: usize) -> Result<bool> {
        let (capture, waiter, other) = match (self.find(waiter), self.find(other)) {
            (None, None) => return Ok(false),
            (None, Some((index, other))) => (index, self.running[index].join(waiter), other),
            (Some((index, waiter)), Some((same, other))) if index == same => (index, waiter, other),
            _ => return breach!("stream {waiter} waits for work outside its capture"),
        };
        let queues = &mut self.running[capture].queues;
        queues.wait(waiter, queues.end(other));
        Ok(true)
    }

    /// Adds work to the capture that `stream` is in.
    pub fn add(&mut self, stream: usize, node: GraphNode) -> Result<()> {
        let Some((index, member)) = self.find(stream) else { return Ok(()) };
        let OpenCapture { queues, accesses, nodes, .. } = &mut self.running[index];
        let mut past = queues.past(member);
        let clashes = |(_, physical): &(u64, Range<u64>)| {
            accesses.clash(&mut past, physical.clone(), node.writes).is_some()
        };
        if node.extents.iter().any(clashes) {
            return breach!("a graph races with itself for the memory at {:#x}", node.address);
        }
        let work = queues.enqueue(member);
        node.extents.iter().for_each(|(_, bytes)| accesses.note(bytes.clone(), work, node.writes));
        nodes.push(node);
        Ok(())
    }
}

impl SimStream {
    /// Makes this stream's later work, and that of the streams that come to wait for it, part of a
    /// graph instead of queuing it. A race within the graph is a breach.
    pub fn begin_capture(&self) -> Result<()> {
        let mut machine = self.device.machine();
        let outcome = machine.queues.check_alive(self.id).and_then(|()| {
            let captures = &mut machine.captures;
            if captures.id(self.id).is_some() {
                return breach!("stream {} is capturing already", self.id);
            }
            captures.begun += 1;
            let mut capture = OpenCapture { id: captures.begun, ..OpenCapture::default() };
            capture.join(self.id);
            captures.running.push(capture);
            Ok(())
        });
        machine.devices[self.device.ordinal].note(outcome)
    }

    /// Ends the capture that began on this stream.
    pub fn end_capture(&self) -> Result<SimGraph> {
        let mut machine = self.device.machine();
        let outcome = match machine.captures.find(self.id) {
            Some((index, 0)) => Ok(machine.captures.running.remove(index).nodes),
            _ => breach!("no capture began on stream {}", self.id),
        };
        let nodes = machine.devices[self.device.ordinal].note(outcome)?;
        Ok(SimGraph { device: self.device.clone(), nodes })
    }
}

impl SimGraph {
    /// Queues the graph's work on `stream`. Besides what [`SimStream::write`] refuses, it is a
    /// breach if other memory has come to lie at one of the graph's addresses.
    pub fn launch(&self, stream: &SimStream) -> Result<()> {
        let (mut machine, ordinal) = (stream.device.machine(), stream.device.ordinal);
        let launch = |node: &GraphNode| {
            let GraphNode { address, bytes, writes, .. } = *node;
            if machine.extents(ordinal, address, bytes)? != node.extents {
                return breach!("a graph finds other memory at {address:#x} than it had");
            }
            machine.launch(stream, address, bytes, writes)
        };
        let outcome = stream.device.check_machine(&self.device);
        let outcome = outcome.and_then(|()| self.nodes.iter().try_for_each(launch));
        machine.devices[ordinal].note(outcome)
    }
}
