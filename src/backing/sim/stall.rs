//! Work that waits for other work that is not yet queued, as a send waits for its receive.

use hashbrown::HashMap;

use super::SimStream;
use super::machine::{Machine, breach};
use super::order::{Direction, Walk};
use super::queues::{Step, WorkQueues};
use crate::backing::Result;

/// Work that cannot finish yet, from [`SimStream::stall`]. A drop lets it finish like any other.
#[derive(Debug)]
#[must_use = "a drop ends the stall"]
pub struct SimStall {
    stream: SimStream,
    /// `None` if the stream refused the work.
    step: Option<Step>,
}

#[derive(Default)]
pub(super) struct Stalls {
    open: Vec<Step>,
    /// For each stream that is behind an open stall, the first tick that cannot finish.
    held: HashMap<usize, u64>,
}

impl Stalls {
    pub fn any(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn hold(&self, step: Step) -> bool {
        self.any() && self.last_free(step) != step
    }

    /// The last step of its stream, up to `step`, that can finish.
    pub fn last_free(&self, step: Step) -> Step {
        let tick = self.held.get(&step.stream).map_or(step.tick, |held| step.tick.min(held - 1));
        Step { tick, ..step }
    }

    /// Holds `wait`, the last step of its stream, if what it waits for is held.
    pub fn spread(&mut self, wait: Step, awaited: Step) {
        if self.hold(awaited) {
            self.held.entry(wait.stream).or_insert(wait.tick);
        }
    }

    pub fn check_host_wait(&self, step: Step) -> Result<()> {
        if self.hold(step) {
            return breach!("deadlock: the host waits for stalled work");
        }
        Ok(())
    }
}

impl WorkQueues {
    /// Queues a step that may become a wait, and gives it. The work itself is the step after.
    fn stall(&mut self, stream: usize) -> Step {
        let step = self.enqueue(stream);
        self.enqueue(stream);
        self.stalls.open.push(step);
        self.stalls.held.entry(stream).or_insert(step.tick);
        step
    }

    fn end_stall(&mut self, stall: Step) {
        self.stalls.open.retain(|open| *open != stall);
        let held = Walk::new(Direction::Forward, self.stalls.open.iter().copied()).complete(self);
        self.stalls.held = held.map(|step| (step.stream, step.tick)).collect();
    }
}

impl Machine {
    fn check_outside_capture(&self, stream: usize) -> Result<()> {
        self.queues.check_alive(stream)?;
        if self.captures.id(stream).is_some() {
            return breach!("a stall cannot involve stream {stream}, which is capturing");
        }
        Ok(())
    }

    fn make_stall_wait(&mut self, stall: Step, other: usize) -> Result<()> {
        self.check_outside_capture(other)?;
        if self.queues.past(other).includes(stall) {
            let stream = stall.stream;
            return breach!(
                "deadlock: stream {stream} waits for stream {other}, which is behind it"
            );
        }
        let end = self.queues.end(other);
        if !self.queues.is_done(end) {
            self.queues.link(stall, end);
        }
        Ok(())
    }
}

impl SimStream {
    /// Queues work that cannot finish until the stall ends; nor can any work ordered after it.
    ///
    /// Meanwhile [`host_wait_within`](crate::Backing::host_wait_within) gives up on such work at
    /// once. A host wait with no bound, or a free that waits, is a deadlock and so a breach. It is
    /// also a breach to stall a stream that is destroyed or capturing.
    pub fn stall(&self) -> SimStall {
        let mut machine = self.device.machine();
        let step = machine.check_outside_capture(self.id).map(|()| machine.queues.stall(self.id));
        SimStall {
            stream: self.clone(),
            step: machine.devices[self.device.ordinal].note(step).ok(),
        }
    }
}

impl SimStall {
    /// Makes the stalled work wait for what `other` has queued so far instead. If that is itself
    /// behind the stall it is a deadlock, and so a breach; the stall then ends as at a drop.
    pub fn end_after(self, other: &SimStream) -> Result<()> {
        let device = &self.stream.device;
        let mut machine = device.machine();
        let outcome = device.check_machine(&other.device).and_then(|()| {
            self.step.map_or(Ok(()), |stall| machine.make_stall_wait(stall, other.id))
        });
        machine.devices[device.ordinal].note(outcome)
    }
}

impl Drop for SimStall {
    fn drop(&mut self) {
        if let Some(stall) = self.step {
            self.stream.device.machine().queues.end_stall(stall);
        }
    }
}
