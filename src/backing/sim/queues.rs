//! Streams, as counts of steps queued and done, and the waits between them.
//!
//! A step is a piece of work or a wait for a step of another stream. The pending steps form a
//! graph, so memory is linear in streams and waits, and a fence is one step. Each wait is kept at
//! both of its ends, and is forgotten when it is over.

use std::collections::VecDeque;

use smallvec::{SmallVec, smallvec};

use super::machine::breach;
use super::order::{Direction, Proofs, Walk};
use super::stall::Stalls;
use crate::backing::Result;

/// The `tick`th step of a stream. Ticks start at 1, so tick 0 is always done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub stream: usize,
    pub tick: u64,
}

/// One end of a wait: the step at `tick` on this stream, and the step at the other end.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub tick: u64,
    pub other: Step,
}

#[derive(Default)]
pub(super) struct WorkQueue {
    /// `None` for a stream that only gathers the work of others, for a fence on all streams.
    device: Option<usize>,
    queued: u64,
    done: u64,
    /// The pending steps that are waits, by tick, with what each waits for.
    pub waits: VecDeque<Link>,
    /// The pending steps that others wait for, by tick, with the wait.
    pub waiters: VecDeque<Link>,
    /// Whether it is in its device's `busy`.
    is_busy: bool,
    destroyed: bool,
}

/// Every pending step of a device is on a stream in `busy`, or comes before the end of `gathered`.
#[derive(Default)]
struct DeviceQueues {
    busy: Vec<usize>,
    gathered: Option<usize>,
    /// Waits for the `gathered` of each device that can use this one's memory.
    users: Option<usize>,
}

#[derive(Default)]
pub(super) struct WorkQueues {
    pub all: Vec<WorkQueue>,
    devices: Vec<DeviceQueues>,
    pub stalls: Stalls,
    pub proofs: Proofs,
}

impl WorkQueues {
    pub fn add(&mut self, device: usize) -> usize {
        self.device(device);
        self.push(Some(device))
    }

    fn push(&mut self, device: Option<usize>) -> usize {
        self.all.push(WorkQueue { device, ..WorkQueue::default() });
        self.all.len() - 1
    }

    fn device(&mut self, device: usize) -> &mut DeviceQueues {
        if device >= self.devices.len() {
            self.devices.resize_with(device + 1, DeviceQueues::default);
        }
        &mut self.devices[device]
    }

    pub fn destroy(&mut self, stream: usize) {
        self.all[stream].destroyed = true;
    }

    pub fn check_alive(&self, stream: usize) -> Result<()> {
        if self.all[stream].destroyed {
            return breach!("stream {stream} was destroyed");
        }
        Ok(())
    }

    pub fn enqueue(&mut self, stream: usize) -> Step {
        let queue = &mut self.all[stream];
        if let Some(device) = queue.device
            && !std::mem::replace(&mut queue.is_busy, true)
        {
            self.devices[device].busy.push(stream);
        }
        queue.queued += 1;
        Step { stream, tick: queue.queued }
    }

    /// The last step queued on `stream`.
    pub fn end(&self, stream: usize) -> Step {
        Step { stream, tick: self.all[stream].queued }
    }

    /// A step behind all that `users`, the devices that reach the memory of `owner`, have queued.
    /// It looks only at the streams that have had a step since the last call.
    pub fn end_of_all(&mut self, owner: usize, users: impl Iterator<Item = usize>) -> Step {
        let all = self.device(owner).users.unwrap_or_else(|| self.push(None));
        self.devices[owner].users = Some(all);
        for user in users {
            let gathered = self.device(user).gathered.unwrap_or_else(|| self.push(None));
            self.devices[user].gathered = Some(gathered);
            while let Some(stream) = self.devices[user].busy.pop() {
                self.all[stream].is_busy = false;
                self.wait(gathered, self.end(stream));
            }
            self.wait(all, self.end(gathered));
        }
        self.end(all)
    }

    pub fn is_done(&self, step: Step) -> bool {
        step.tick <= self.all[step.stream].done
    }

    /// Puts the later steps of `stream` after `step`.
    pub fn wait(&mut self, stream: usize, step: Step) {
        let covers = |last: &Link| last.other.stream == step.stream && last.other.tick >= step.tick;
        let is_repeat = self.all[stream].waits.back().is_some_and(covers);
        if step.stream != stream && !self.is_done(step) && !is_repeat {
            let wait = self.enqueue(stream);
            self.link(wait, step);
        }
    }

    /// Makes the pending step `wait` a wait for the pending step `awaited`.
    pub fn link(&mut self, wait: Step, awaited: Step) {
        let insert = |links: &mut VecDeque<Link>, tick, other| match links.back() {
            Some(last) if last.tick > tick => {
                links.insert(links.partition_point(|link| link.tick <= tick), Link { tick, other });
            }
            _ => links.push_back(Link { tick, other }),
        };
        insert(&mut self.all[wait.stream].waits, wait.tick, awaited);
        insert(&mut self.all[awaited.stream].waiters, awaited.tick, wait);
        self.stalls.spread(wait, awaited);
    }

    /// Finishes `step` and the steps before it, but for those that a stall holds.
    pub fn finish(&mut self, step: Step) {
        if !self.stalls.hold(step) {
            return self.finish_unstalled(step);
        }
        for step in Walk::new(Direction::Back, [step]).complete(self) {
            self.finish_unstalled(self.stalls.last_free(step));
        }
    }

    fn finish_unstalled(&mut self, step: Step) {
        if self.is_done(step) {
            return;
        }
        let mut steps: SmallVec<[Step; 16]> = smallvec![step];
        while let Some(Step { stream, tick }) = steps.pop() {
            let queue = &mut self.all[stream];
            queue.done = queue.done.max(tick);
            let done = queue.done;
            while let Some(wait) = queue.waits.pop_front_if(|wait| wait.tick <= done) {
                steps.push(wait.other);
            }
            while let Some(waiter) = self.all[stream].waiters.pop_front_if(|by| by.tick <= done) {
                steps.extend(self.idle_wait(waiter.other.stream));
            }
            steps.extend(self.idle_wait(stream));
        }
    }

    /// The stream's next step, if that is a wait for what is done. A wait takes no time of its own.
    fn idle_wait(&self, stream: usize) -> Option<Step> {
        let queue = &self.all[stream];
        let wait = queue.waits.front()?;
        let step = Step { stream, tick: wait.tick };
        (wait.tick == queue.done + 1 && self.is_done(wait.other)).then_some(step)
    }

    /// The steps that all the pending steps of `device` lead up to.
    pub fn ends(&self, device: usize) -> impl Iterator<Item = Step> {
        let queues = self.devices.get(device).into_iter();
        queues.flat_map(|queues| queues.busy.iter().chain(&queues.gathered)).map(|s| self.end(*s))
    }

    /// Finishes all the steps of `device` that no stall holds.
    pub fn finish_device(&mut self, device: usize) {
        if self.stalls.any() {
            for step in Walk::new(Direction::Back, self.ends(device)).complete(self) {
                self.finish_unstalled(self.stalls.last_free(step));
            }
            return;
        }
        while let Some(stream) = self.device(device).busy.pop() {
            self.all[stream].is_busy = false;
            self.finish_unstalled(self.end(stream));
        }
        if let Some(gathered) = self.devices[device].gathered {
            self.finish_unstalled(self.end(gathered));
        }
        self.proofs = Proofs::default();
    }
}
