//! What a trace asks of any allocator.

use crate::trace::{Event, Trace};

/// A trace in a few numbers. Sums of bytes stop at the largest number.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Outline {
    /// Lines that are not comments.
    pub events: usize,
    /// Its allocations.
    pub allocations: u64,
    /// Its ends of steps.
    pub steps: usize,
    /// The most bytes that are live at once.
    pub peak_live: usize,
    /// The bytes of the largest allocation.
    pub largest: usize,
    /// The bytes of all allocations.
    pub total: usize,
}

impl Outline {
    /// Counts the trace's events, without replaying them.
    pub fn of(trace: &Trace) -> Self {
        let mut outline = Self { events: trace.events.len(), ..Self::default() };
        let mut live = LiveBytes::new(trace);
        for event in &trace.events {
            outline.peak_live = outline.peak_live.max(live.after(*event));
            outline.steps += usize::from(*event == Event::Step);
            if let Event::Allocate { bytes, .. } = *event {
                outline.allocations += 1;
                outline.largest = outline.largest.max(bytes);
                outline.total = outline.total.saturating_add(bytes);
            }
        }
        outline
    }
}

/// Follows the live bytes through a trace.
pub(super) struct LiveBytes {
    by_slot: Vec<usize>,
    /// 128 bits wide, since a trace's sizes may add up to more than 64 bits hold.
    sum: u128,
}

impl LiveBytes {
    pub fn new(trace: &Trace) -> Self {
        Self { by_slot: vec![0; trace.slots], sum: 0 }
    }

    pub fn after(&mut self, event: Event) -> usize {
        match event {
            Event::Allocate { slot, bytes, .. } => {
                self.by_slot[slot as usize] = bytes;
                self.sum += bytes as u128;
            }
            Event::Free { slot } => self.sum -= self.by_slot[slot as usize] as u128,
            Event::Use { .. } | Event::Step => {}
        }
        self.sum.try_into().unwrap_or(usize::MAX)
    }
}
