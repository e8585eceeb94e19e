//! Running a trace through a pool.

pub(super) mod device;
mod report;
pub(super) mod stopwatch;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use self::device::{FenceOf, Gpu, ReplayDevice, StreamOf};
pub use self::report::Report;
use self::stopwatch::Stopwatch;
use super::{Event, Trace};
use crate::backing::Backing;
use crate::backing::cuda::Cuda;
use crate::backing::cuda::verify::{Kernel, Verifier};
use crate::backing::sim::SimDevice;
use crate::{BackingError, Buffer, Config, Error, Pool, Stream};

/// With fewer steps than this, a pool is taken to be still warming up in the second half.
pub(super) const SETTLED_STEPS: usize = 10;

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The pool could not be made, or the device failed.
    #[error(transparent)]
    Pool(#[from] Error),
    /// An allocation failed.
    #[error("allocation {number}, in step {step}: {error}")]
    #[non_exhaustive]
    Allocation {
        /// Counted from 1.
        number: u64,
        /// Counted from 1.
        step: usize,
        /// What the pool said.
        error: Error,
    },
    /// A buffer lost its contents, or could have.
    #[error("verification failed: {0}")]
    Corrupted(String),
}

impl From<BackingError> for ReplayError {
    fn from(error: BackingError) -> Self {
        Self::Pool(error.into())
    }
}

/// A trace and the settings to run it with. Each run makes a new pool.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Replay<'a> {
    trace: &'a Trace,
    config: &'a Config,
    verify: bool,
}

impl<'a> Replay<'a> {
    /// A replay that does not touch the buffers on a GPU.
    pub fn new(trace: &'a Trace, config: &'a Config) -> Self {
        Self { trace, config, verify: false }
    }

    /// Whether to check that no live buffers overlap, and on a GPU also to fill each in stream
    /// order and check it before its free.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Runs on a simulated device, which always checks for races. Each allocation and use queues
    /// work, and unless the pool waits for it none finishes before the end of its step, or in a
    /// recording before it did in the live run. The device's clock runs at the trace's
    /// [step time](Trace::step_time), if it has one.
    pub fn on_sim(&self, device: &SimDevice) -> Result<Report, ReplayError> {
        self.run(device, |_, _| {})
    }

    /// Runs on a GPU.
    pub fn on_cuda(&self, device: &Cuda) -> Result<Report, ReplayError> {
        let verifier = self.verify.then(|| Verifier::new(device)).transpose()?;
        self.run(&Gpu { device: device.clone(), verifier }, |_, _| {})
    }

    /// Runs the trace. `watch` sees the pool after each event, and its time is not counted.
    pub(super) fn run<D: ReplayDevice>(
        &self,
        device: &D,
        mut watch: impl FnMut(Event, &Pool<D::Backing>),
    ) -> Result<Report, ReplayError> {
        let mut run = PoolReplay::new(device, self)?;
        device.slow_down_mappings(self.trace.recorded.mapping_time());
        run.begin_step();
        let outcome = self
            .trace
            .events
            .iter()
            .try_for_each(|event| run.apply(*event).map(|()| watch(*event, &run.pool)));
        // The device is the caller's, who may use it again.
        device.slow_down_mappings(Duration::ZERO);
        device.slow_down_waits(0, Duration::ZERO);
        outcome.and_then(|()| run.finish(self.trace))
    }
}

/// The mean time of a step in the second half of a run. `step_ends` has a running total of time, at
/// the start and at the end of each step. A run without steps counts as one, up to `end`.
pub(super) fn steady_time(step_ends: &[Duration], end: Duration) -> Duration {
    let steps = step_ends.len() - 1;
    match steps - steps / 2 {
        0 => end - step_ends[0],
        steady => (step_ends[steps] - step_ends[steps / 2]) / steady as u32,
    }
}

/// What a run of `steps` took beyond the steady time for each.
pub(super) fn warm_up_time(total: Duration, steady: Duration, steps: usize) -> Duration {
    total.saturating_sub(steady.saturating_mul(steps as u32))
}

fn time_per_allocation(trace: &Trace) -> Option<Duration> {
    let count = |is: fn(&&Event) -> bool| trace.events.iter().filter(is).count().max(1) as f64;
    let steps = count(|event| matches!(event, Event::Step { .. }));
    let allocations = count(|event| matches!(event, Event::Allocate { .. }));
    Duration::try_from_secs_f64(trace.step_time?.as_secs_f64() * steps / allocations).ok()
}

struct LiveSlot<B: Backing> {
    buffer: Buffer<B>,
    seed: u64,
    /// The streams that use the buffer, starting with the one that it was allocated on.
    streams: SmallVec<[u16; 4]>,
}

/// The state of one replay through a pool.
struct PoolReplay<'a, D: ReplayDevice> {
    device: &'a D,
    live: Vec<Option<LiveSlot<D::Backing>>>,
    /// The end of each live buffer by its address, if the run verifies.
    extents: Option<BTreeMap<u64, u64>>,
    queues: Vec<StreamOf<D>>,
    /// The pool's handle for each stream. It is held only from the stream's first event to its
    /// last, as a program with short-lived streams would hold it.
    handles: Vec<Option<Stream<D::Backing>>>,
    events_left: Vec<usize>,
    pool: Pool<D::Backing>,
    allocations: u64,
    /// The recorded program's time between two allocations.
    tick: Option<Duration>,
    stopwatch: Stopwatch,
    /// What the device's calls had cost before the pool opened.
    priced_before: Duration,
    /// The driver's time at the start, and at the end of each step.
    step_ends: Vec<Duration>,
    /// The ends of the steps that the device has yet to finish, oldest first.
    unfinished: VecDeque<FenceOf<D>>,
    /// The recorded waits of this step and the later ones.
    waits: &'a [(usize, u32, Duration)],
    /// The device's free bytes at the start, and at their lowest.
    free_bytes: Option<(usize, usize)>,
    /// The pool's driver time when `free_bytes` was last read. Only a driver call changes the free
    /// bytes, so they need no new reading until this time has moved on.
    observed_at: Duration,
}

impl<'a, D: ReplayDevice> PoolReplay<'a, D> {
    fn new(
        device: &'a D,
        &Replay { trace, config, verify }: &Replay<'a>,
    ) -> Result<Self, ReplayError> {
        let priced_before = device.priced_time().unwrap_or_default();
        // `record` may still be set from the recorded run, and would overwrite this very trace.
        let pool = Pool::new(device.backing().clone(), &Config { record: None, ..config.clone() })?;
        let mut events_left = vec![0; trace.streams];
        for event in &trace.events {
            if let Event::Allocate { stream, .. } | Event::Use { stream, .. } = event {
                events_left[usize::from(*stream)] += 1;
            }
        }
        Ok(Self {
            live: (0..trace.slots).map(|_| None).collect(),
            extents: verify.then(BTreeMap::new),
            // Streams take device memory. Making all of them now keeps that out of the pool's peak.
            queues: (0..trace.streams).map(|_| device.new_queue()).collect::<Result<_, _>>()?,
            handles: vec![None; trace.streams],
            events_left,
            allocations: 0,
            tick: time_per_allocation(trace),
            stopwatch: Stopwatch::new(),
            priced_before,
            step_ends: vec![device.driver_time(&pool)],
            unfinished: VecDeque::new(),
            // Without a step time they would be weighed by the host's clock.
            waits: if trace.step_time.is_some() { &trace.recorded.waits } else { &[] },
            free_bytes: device.observe_free_bytes()?.map(|free| (free, free)),
            observed_at: Duration::ZERO,
            pool,
            device,
        })
    }

    fn apply(&mut self, event: Event) -> Result<(), ReplayError> {
        match event {
            Event::Allocate { slot, stream, bytes } => {
                self.live[slot as usize] = Some(self.allocate(stream, bytes)?);
                self.observe()?;
            }
            Event::Use { slot, stream } => self.use_on(slot, stream)?,
            Event::Free { slot } => {
                let live = self.live[slot as usize].take();
                live.iter().try_for_each(|live| self.check(live))?;
                let buffer = live.map(|live| live.buffer);
                if let Some((extents, buffer)) = self.extents.as_mut().zip(buffer.as_ref()) {
                    extents.remove(&buffer.address());
                }
                self.stopwatch.time(|| drop(buffer));
            }
            Event::Step { is_synchronised } => self.end_step(is_synchronised)?,
            Event::Progress { behind } => {
                let finished = self.unfinished.len().saturating_sub(behind as usize);
                let latest = self.unfinished.drain(..finished).next_back();
                latest.iter().try_for_each(|fence| self.device.backing().host_wait(fence))?;
            }
        }
        Ok(())
    }

    fn begin_step(&mut self) {
        let (mut count, mut each) = (0, Duration::ZERO);
        if let [(step, own_count, own_each), later @ ..] = self.waits
            && *step < self.step_ends.len()
        {
            (count, each, self.waits) = (*own_count, *own_each, later);
        }
        self.device.slow_down_waits(count, each);
    }

    fn end_step(&mut self, is_synchronised: bool) -> Result<(), ReplayError> {
        match if is_synchronised { None } else { self.device.lagging_work()? } {
            Some(fence) => self.unfinished.push_back(fence),
            None => {
                self.unfinished.clear();
                self.device.end_step()?;
            }
        }
        self.step_ends.push(self.device.driver_time(&self.pool));
        self.begin_step();
        Ok(())
    }

    /// The handle for one event on a stream.
    fn handle(&mut self, stream: u16) -> Result<Stream<D::Backing>, Error> {
        let index = usize::from(stream);
        let handle = match self.handles[index].take() {
            Some(handle) => handle,
            None => self.pool.stream(self.queues[index].clone())?,
        };
        self.events_left[index] -= 1;
        self.handles[index] = (self.events_left[index] > 0).then(|| handle.clone());
        Ok(handle)
    }

    fn allocate(&mut self, stream: u16, bytes: usize) -> Result<LiveSlot<D::Backing>, ReplayError> {
        self.allocations += 1;
        self.tick.into_iter().for_each(|tick| self.device.advance_clock(tick));
        let (number, step) = (self.allocations, self.step_ends.len());
        let handle = self.handle(stream)?;
        let buffer = self.stopwatch.time(|| self.pool.allocate(bytes, &handle));
        let buffer = buffer.map_err(|error| ReplayError::Allocation { number, step, error })?;
        if let Some(extents) = self.extents.as_mut().filter(|_| bytes > 0) {
            let (start, end) = (buffer.address(), buffer.address() + bytes as u64);
            if extents.range(..end).next_back().is_some_and(|(_, other_end)| *other_end > start) {
                let problem = format!("allocation {number} overlaps a live buffer");
                return Err(ReplayError::Corrupted(problem));
            }
            extents.insert(start, end);
        }
        // Scrambled, so that no buffer's pattern is another's at some offset.
        let seed = number.wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(29);
        self.device.launch(Kernel::Fill(seed), &self.queues[usize::from(stream)], &buffer)?;
        Ok(LiveSlot { buffer, seed, streams: smallvec![stream] })
    }

    fn use_on(&mut self, slot: u32, stream: u16) -> Result<(), ReplayError> {
        let handle = self.handle(stream)?;
        let Some(live) = &mut self.live[slot as usize] else { return Ok(()) };
        let queue = &self.queues[usize::from(stream)];
        live.buffer.use_on(&handle)?;
        if !live.streams.contains(&stream) {
            // The recorded program had to order this use after the buffer was written.
            self.device.order(queue, &self.queues[usize::from(live.streams[0])])?;
            live.streams.push(stream);
        }
        Ok(self.device.launch(Kernel::Check(live.seed), queue, &live.buffer)?)
    }

    fn check(&self, live: &LiveSlot<D::Backing>) -> Result<(), BackingError> {
        let streams = live.streams.iter().filter(|_| self.device.checks_before_free());
        let mut queues = streams.map(|stream| &self.queues[usize::from(*stream)]);
        queues
            .try_for_each(|queue| self.device.launch(Kernel::Check(live.seed), queue, &live.buffer))
    }

    fn observe(&mut self) -> Result<(), BackingError> {
        if let Some((_, lowest)) = &mut self.free_bytes
            && self.observed_at != self.pool.driver_time()
        {
            self.observed_at = self.pool.driver_time();
            *lowest = self.device.observe_free_bytes()?.unwrap_or(usize::MAX).min(*lowest);
        }
        Ok(())
    }

    fn finish(self, trace: &Trace) -> Result<Report, ReplayError> {
        let stats = self.pool.stats();
        let steps = self.step_ends.len() - 1;
        let end = self.device.driver_time(&self.pool);
        let driver_time = end - self.priced_before;
        let steady_driver_time = steady_time(&self.step_ends, end);
        self.live.iter().flatten().try_for_each(|live| self.check(live))?;
        self.device.end_step()?;
        let properties = self.pool.backing().properties();
        Ok(Report {
            device: properties.name,
            memory: properties.kind,
            contents_checked: self.device.checks_before_free(),
            allocations: self.allocations,
            steps,
            driver_time,
            steady_driver_time,
            warm_up_driver_time: (steps >= SETTLED_STEPS)
                .then(|| warm_up_time(driver_time, steady_driver_time, steps)),
            recorded_step_time: trace.step_time,
            ns_per_op: self.stopwatch.mean_nanoseconds(),
            observed_peak_bytes: self.free_bytes.map(|(start, lowest)| start - lowest),
            verified: self.extents.is_some(),
            stats,
        })
    }
}
