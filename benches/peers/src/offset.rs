//! The offset-allocator crate. It hands out offsets in one fixed range and has no lock, streams or
//! driver, so it shows what the bare bookkeeping of ranges costs.

use offset_allocator::Allocator;

use crate::Result;
use crate::events::Events;
use crate::passes::{self, Clock, Contender, Pass, Run};

/// Its offsets have 32 bits, so they count in these.
const UNIT: usize = 256;

pub struct Offsets;

impl Contender for Offsets {
    fn name(&self) -> &'static str {
        "offset-allocator"
    }

    fn start<'a>(&'a mut self, events: &'a Events) -> Result<Box<dyn Run + 'a>> {
        let nodes = u32::try_from(2 * events.slots + 8)?;
        let range = |_| (Allocator::with_max_allocs(1 << 31, nodes), 0);
        Ok(Box::new(OffsetRun { events, ranges: (0..events.streams).map(range).collect() }))
    }
}

struct OffsetRun<'a> {
    events: &'a Events,
    /// For each stream, with the highest offset that it has used.
    ranges: Vec<(Allocator, u32)>,
}

impl Run for OffsetRun<'_> {
    fn pass(&mut self, clock: Clock) -> Result<Pass> {
        let mut held = vec![None; self.events.slots];
        let nanoseconds = passes::time(self.events, clock, |event| {
            let (range, top) = &mut self.ranges[event.stream as usize];
            if let Some((_, taken)) = held[event.slot as usize].take() {
                range.free(taken);
                return Ok(());
            }
            let units = u32::try_from(event.bytes.div_ceil(UNIT))?;
            let taken = range.allocate(units).ok_or("its range is full")?;
            *top = (*top).max(taken.offset + units);
            held[event.slot as usize] = Some((event.stream, taken));
            Ok(())
        })?;
        for (stream, taken) in held.into_iter().flatten() {
            self.ranges[stream as usize].0.free(taken);
        }
        Ok(Pass { nanoseconds, in_driver: None })
    }

    fn peak_reserved(&mut self) -> Result<usize> {
        Ok(self.ranges.iter().map(|(_, top)| *top as usize * UNIT).sum())
    }
}
