//! Turns allocations and frees by address into a trace. The recording may have begun mid-run.

use hashbrown::HashMap;

use super::builder::{Builder, MAX_STREAMS};
use super::room::{LiveCount, MakeRoom, try_push};
use super::{Problem, counted};
use crate::size::rounded;
use crate::trace::Trace;

#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    Allocate(Allocation),
    Free(Allocation),
    EndStep,
    /// The recorded run's own allocator has this many bytes from now on.
    Reserved(u64),
}

#[derive(Default)]
pub(super) struct History {
    /// The changes in order, each with the number of its line or entry in the file.
    changes: Vec<(u64, Change)>,
    /// What was live after the last change, if the file says.
    pub live_at_end: Vec<Allocation>,
    pub reserved_at_start: Option<u64>,
    pub failed_requests: usize,
    live: LiveCount,
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn push(&mut self, place: u64, change: Change) -> Result<(), String> {
        match change {
            Change::Allocate(_) => self.live.allocated()?,
            Change::Free(_) => self.live.freed(),
            Change::EndStep | Change::Reserved(_) => {}
        }
        try_push(&mut self.changes, (place, change))
    }

    /// Builds the trace. If the changes contradict each other, the error has the line or entry at
    /// fault, and ends with `gaps`: a hint at how this kind of file can lose events.
    pub fn to_trace(&self, gaps: &str) -> Result<Trace, Problem> {
        let mut builder = Builder::new(MAX_STREAMS);
        let earlier = self.live_at_start().map_err(|problem| (None, problem))?;
        builder.recorded.earlier_buffers = earlier.len();
        // The stream of each live address.
        let mut live = HashMap::new();
        let first = self.reserved_at_start.map(Change::Reserved).into_iter();
        let first = first.chain(earlier.iter().copied().map(Change::Allocate)).map(|c| (None, c));
        for (place, change) in first.chain(self.changes.iter().map(|(at, c)| (Some(*at), *c))) {
            live.make_room(1).map_err(|problem| (place, problem))?;
            match change {
                Change::Allocate(Allocation { address, bytes, stream }) => {
                    match live.insert(address, stream) {
                        None => builder.allocate(address, bytes, stream),
                        Some(_) => {
                            Err(format!("{address:#x} is allocated while it is live; {gaps}"))
                        }
                    }
                }
                Change::Free(Allocation { address, stream, .. }) => match live.remove(&address) {
                    None => Err(format!("{address:#x} is freed twice; {gaps}")),
                    Some(own) if own == stream => builder.free(address),
                    // A free is ordered on the stream that it names, so that stream used it too.
                    Some(_) => builder.use_on(address, stream).and_then(|()| builder.free(address)),
                },
                Change::EndStep => builder.end_step(),
                Change::Reserved(bytes) => builder.reserved(bytes),
            }
            .map_err(|problem| (place, problem))?;
        }
        let trace = builder.finish().map_err(|problem| (None, problem))?;
        Ok(Trace { notes: self.notes(&earlier), ..trace })
    }

    /// The buffers that were live before the recording began: those that are freed without having
    /// been allocated, and those that are live at the end and never mentioned.
    pub fn live_at_start(&self) -> Result<Vec<Allocation>, String> {
        let mentions = self.changes.iter().filter_map(|(_, change)| match change {
            Change::Allocate(block) => Some((block, false)),
            Change::Free(block) => Some((block, true)),
            Change::EndStep | Change::Reserved(_) => None,
        });
        let (mut seen, mut blocks) = (HashMap::new(), Vec::new());
        for (block, was_live) in mentions.chain(self.live_at_end.iter().map(|block| (block, true)))
        {
            seen.make_room(1)?;
            if seen.insert(block.address, ()).is_none() && was_live {
                try_push(&mut blocks, *block)?;
            }
        }
        // The order of their allocation is unknown. Address order is the best guess at it.
        blocks.sort_unstable_by_key(|block| block.address);
        Ok(blocks)
    }

    fn notes(&self, earlier: &[Allocation]) -> Vec<String> {
        let count = |is: fn(&Change) -> bool| self.changes.iter().filter(|(_, c)| is(c)).count();
        let mut notes = Vec::new();
        if !earlier.is_empty() {
            notes.push(format!(
                "the history starts mid-run: it has {}, after {} ({}) live before it",
                counted(count(|change| matches!(change, Change::Allocate(_))), "allocation"),
                counted(earlier.len(), "buffer"),
                rounded(
                    earlier.iter().map(|block| block.bytes as usize).fold(0, usize::saturating_add)
                ),
            ));
        }
        if self.failed_requests > 0 {
            notes.push(format!("left out {}", counted(self.failed_requests, "failed request")));
        }
        if count(|change| matches!(change, Change::EndStep)) == 0 {
            notes.push(
                "no ends of steps are recorded, so driver time includes the warm-up, and the \
                 simulated device may overstate the waits and memory of several streams"
                    .into(),
            );
        }
        notes
    }
}
