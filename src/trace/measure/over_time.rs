//! Live and reserved bytes over a run, in few enough points to plot.

use crate::trace::Trace;

const MAX_SLICES: usize = 200;

/// The peaks within a stretch of events, so that no spike is lost.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Slice {
    /// The most bytes that were live.
    pub live: usize,
    /// The most bytes that were reserved.
    pub reserved: usize,
}

pub(super) struct MemoryOverTime {
    pub slices: Vec<Slice>,
    /// The reserved and the live bytes at the fullest instant so far: that with the most reserved
    /// bytes, and among those the most live ones.
    pub fullest: (usize, usize),
    seen: usize,
    events: usize,
}

impl MemoryOverTime {
    pub fn new(trace: &Trace) -> Self {
        let events = trace.events.len();
        let slices = vec![Slice::default(); events.min(MAX_SLICES)];
        Self { slices, fullest: (0, 0), seen: 0, events }
    }

    /// Notes the state after the next event, and says whether it is the new `fullest`.
    pub fn push(&mut self, live: usize, reserved: usize) -> bool {
        let index = self.seen * self.slices.len() / self.events;
        let slice = &mut self.slices[index];
        *slice = Slice { live: slice.live.max(live), reserved: slice.reserved.max(reserved) };
        self.seen += 1;
        let is_fullest = (reserved, live) > self.fullest;
        self.fullest = self.fullest.max((reserved, live));
        is_fullest
    }
}
