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
    /// Those that stand for buffers which were live before its history began.
    pub earlier_buffers: u64,
    /// Its ends of steps.
    pub steps: usize,
    /// Those at which the recording says that the device was behind the host.
    pub unsynchronised_steps: usize,
    /// Its streams.
    pub streams: usize,
    /// The most bytes that are live at once.
    pub peak_live: usize,
    /// The sum of each stream's own such peak: what it takes if no memory passes between streams.
    pub stream_peaks: usize,
    /// The bytes of the largest allocation.
    pub largest: usize,
    /// The bytes of all allocations.
    pub total: usize,
}

impl Outline {
    /// Counts the trace's events, without replaying them.
    pub fn of(trace: &Trace) -> Self {
        let mut outline =
            Self { events: trace.events.len(), streams: trace.streams, ..Self::default() };
        let (mut live, mut owners) = (LiveBytes::new(trace), vec![(0, 0); trace.slots]);
        // The live bytes of each stream, and their peak.
        let mut streams = vec![(0_usize, 0); trace.streams];
        for event in &trace.events {
            outline.peak_live = outline.peak_live.max(live.after(*event));
            match *event {
                Event::Allocate { slot, stream, bytes } => {
                    outline.allocations += 1;
                    outline.largest = outline.largest.max(bytes);
                    outline.total = outline.total.saturating_add(bytes);
                    owners[slot as usize] = (usize::from(stream), bytes);
                    let (now, peak) = &mut streams[usize::from(stream)];
                    *now = now.saturating_add(bytes);
                    *peak = (*peak).max(*now);
                }
                Event::Free { slot } => {
                    let (stream, bytes) = owners[slot as usize];
                    streams[stream].0 = streams[stream].0.saturating_sub(bytes);
                }
                Event::Step { is_synchronised } => {
                    outline.steps += 1;
                    outline.unsynchronised_steps += usize::from(!is_synchronised);
                }
                Event::Use { .. } | Event::Progress { .. } => {}
            }
        }
        outline.earlier_buffers = trace.recorded.earlier_buffers as u64;
        outline.stream_peaks = streams.iter().fold(0, |sum, (_, peak)| sum.saturating_add(*peak));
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
            Event::Use { .. } | Event::Step { .. } | Event::Progress { .. } => {}
        }
        self.sum.try_into().unwrap_or(usize::MAX)
    }
}
