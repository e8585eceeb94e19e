//! How an allocator is timed.

use std::time::{Duration, Instant};

use crate::Result;
use crate::events::{Event, Events};

/// The warm passes, whose median counts.
const WARM_PASSES: usize = 5;

/// An allocator in the comparison.
pub trait Contender {
    fn name(&self) -> &'static str;
    /// An empty allocator for these events. It gives its memory back when it is dropped.
    fn start<'a>(&'a mut self, events: &'a Events) -> Result<Box<dyn Run + 'a>>;
}

pub trait Run {
    /// Goes through the events once. Then, off the clock, it frees the buffers that are left and
    /// waits for the device.
    fn pass(&mut self, clock: Clock) -> Result<Pass>;
    fn peak_reserved(&mut self) -> Result<usize>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Clock {
    WholePass,
    EachEvent,
}

impl Clock {
    /// The events, out of `count`, for each time that it gives.
    pub fn batch(self, count: usize) -> usize {
        if self == Self::EachEvent { 1 } else { count }
    }
}

pub struct Pass {
    /// One time for the pass, or one for each event.
    pub nanoseconds: Vec<u64>,
    /// The part of it that the allocator says it spent in the driver.
    pub in_driver: Option<Duration>,
}

/// Times `apply` on every event.
#[inline(always)]
pub fn time(
    events: &Events,
    clock: Clock,
    mut apply: impl FnMut(Event) -> Result<()>,
) -> Result<Vec<u64>> {
    let batch = clock.batch(events.all.len());
    let mut times = vec![u64::MAX; events.all.len() / batch];
    for (events, time) in events.all.chunks(batch).zip(&mut times) {
        let start = Instant::now();
        for event in events {
            apply(*event)?;
        }
        *time = start.elapsed().as_nanos() as u64;
    }
    Ok(times)
}

/// What one round gives. Times are in nanoseconds.
pub struct Figures {
    pub cold_pass: f64,
    pub cold_reserved_over_live: f64,
    /// The peak over the cold and the warm passes, since an allocator may buy speed by growing.
    pub warm_reserved_over_live: f64,
    pub warm: f64,
    pub warm_outside_driver: Option<f64>,
    pub cold_latency: Latency,
    pub warm_latency: Latency,
}

/// Of single operations, with one reading of the clock in each.
#[derive(Clone, Copy)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub worst: f64,
    /// The peak up to the end of the pass that was timed.
    pub reserved_over_live: f64,
}

impl Latency {
    fn of_next_pass(run: &mut dyn Run, events: &Events) -> Result<Self> {
        let mut times = run.pass(Clock::EachEvent)?.nanoseconds;
        let reserved_over_live = reserved_over_live(run, events)?;
        times.sort_unstable();
        let at = |percent: usize| times[(times.len() - 1) * percent / 100] as f64;
        Ok(Self { p50: at(50), p99: at(99), worst: at(100), reserved_over_live })
    }
}

fn reserved_over_live(run: &mut dyn Run, events: &Events) -> Result<f64> {
    Ok(run.peak_reserved()? as f64 / events.peak_live as f64)
}

pub fn measure(contender: &mut dyn Contender, events: &Events) -> Result<Figures> {
    let mut run = contender.start(events)?;
    let cold_pass = run.pass(Clock::WholePass)?.nanoseconds[0] as f64;
    let cold_reserved_over_live = reserved_over_live(run.as_mut(), events)?;
    let warm = (0..WARM_PASSES).map(|_| run.pass(Clock::WholePass));
    let mut warm = warm.collect::<Result<Vec<_>>>()?;
    let warm_reserved_over_live = reserved_over_live(run.as_mut(), events)?;
    warm.sort_by_key(|pass| pass.nanoseconds[0]);
    let Pass { nanoseconds, in_driver } = &warm[WARM_PASSES / 2];
    let (whole, count) = (nanoseconds[0] as f64, events.all.len() as f64);
    drop(run);

    // Reading the clock costs as much as an operation, so latencies get passes of their own.
    let mut run = contender.start(events)?;
    Ok(Figures {
        cold_pass,
        cold_reserved_over_live,
        warm_reserved_over_live,
        warm: whole / count,
        warm_outside_driver: in_driver.map(|time| (whole - time.as_nanos() as f64) / count),
        cold_latency: Latency::of_next_pass(run.as_mut(), events)?,
        warm_latency: Latency::of_next_pass(run.as_mut(), events)?,
    })
}
