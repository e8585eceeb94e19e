//! Running a trace through a pool.

use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use super::report::Report;
use super::rig::{Gpu, Queue, Rig};
use super::{Event, Trace};
use crate::backing::Backing;
use crate::backing::cuda::Cuda;
use crate::backing::cuda::verify::Verifier;
use crate::backing::sim::SimDevice;
use crate::{BackingError, Buffer, Config, Error, Pool, Stream};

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

    /// Whether to fill each buffer on a GPU in stream order, and check it before its free.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Runs on a simulated device, which always checks for races. Each allocation and use queues
    /// work, and none finishes before the end of its step unless the pool waits for it.
    pub fn on_sim(&self, device: &SimDevice) -> Result<Report, ReplayError> {
        self.run(device)
    }

    /// Runs on a GPU.
    pub fn on_cuda(&self, device: &Cuda) -> Result<Report, ReplayError> {
        let verifier = self.verify.then(|| Verifier::new(device)).transpose()?;
        self.run(&Gpu { device: device.clone(), verifier })
    }

    fn run<R: Rig>(&self, rig: &R) -> Result<Report, ReplayError> {
        let mut run = Run::new(rig, self.trace, self.config)?;
        self.trace.events.iter().try_for_each(|event| run.apply(*event))?;
        run.finish(self.trace)
    }
}

struct Live<B: Backing> {
    buffer: Buffer<B>,
    seed: u64,
    /// Its own stream first.
    streams: SmallVec<[u16; 4]>,
}

struct Run<'a, R: Rig> {
    rig: &'a R,
    live: Vec<Option<Live<R::Device>>>,
    streams: Vec<(Queue<R>, Stream<R::Device>)>,
    pool: Pool<R::Device>,
    allocations: u64,
    stopwatch: Stopwatch,
    /// The driver's time at the start, and at the end of each step.
    step_ends: Vec<Duration>,
    /// The device's free bytes at the start, and at their lowest.
    free_bytes: Option<(usize, usize)>,
    /// The pool's driver time when they were last read: they change only when it does.
    observed_at: Duration,
}

impl<'a, R: Rig> Run<'a, R> {
    fn new(rig: &'a R, trace: &Trace, config: &Config) -> Result<Self, ReplayError> {
        let pool = Pool::new(rig.device().clone(), config)?;
        let mut streams = Vec::new();
        for _ in 0..trace.streams {
            let queue = rig.new_queue()?;
            streams.push((queue.clone(), pool.stream(queue)?));
        }
        Ok(Self {
            live: (0..trace.slots).map(|_| None).collect(),
            streams,
            allocations: 0,
            stopwatch: Stopwatch::new(),
            step_ends: vec![rig.driver_time(&pool)],
            free_bytes: rig.observe_free_bytes()?.map(|free| (free, free)),
            observed_at: Duration::ZERO,
            pool,
            rig,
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
                self.stopwatch.time(|| drop(buffer));
            }
            Event::Step => {
                self.rig.end_step()?;
                self.step_ends.push(self.rig.driver_time(&self.pool));
            }
        }
        Ok(())
    }

    fn allocate(&mut self, stream: u16, bytes: usize) -> Result<Live<R::Device>, ReplayError> {
        self.allocations += 1;
        let (number, step) = (self.allocations, self.step_ends.len());
        let (queue, handle) = &self.streams[usize::from(stream)];
        let buffer = self.stopwatch.time(|| self.pool.allocate(bytes, handle));
        let buffer = buffer.map_err(|error| ReplayError::Allocation { number, step, error })?;
        // Scrambled, so that no buffer's pattern is another's at some offset.
        let seed = number.wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(29);
        self.rig.fill(queue, &buffer, seed)?;
        Ok(Live { buffer, seed, streams: smallvec![stream] })
    }

    fn use_on(&mut self, slot: u32, stream: u16) -> Result<(), ReplayError> {
        let Some(live) = &mut self.live[slot as usize] else { return Ok(()) };
        let (queue, handle) = &self.streams[usize::from(stream)];
        live.buffer.use_on(handle)?;
        if !live.streams.contains(&stream) {
            // The recorded program had to order this use after the buffer was written.
            self.rig.order(queue, &self.streams[usize::from(live.streams[0])].0)?;
            live.streams.push(stream);
        }
        Ok(self.rig.check(queue, &live.buffer, live.seed)?)
    }

    fn check(&self, live: &Live<R::Device>) -> Result<(), BackingError> {
        let streams = live.streams.iter().filter(|_| self.rig.checks_before_free());
        let mut queues = streams.map(|stream| &self.streams[usize::from(*stream)].0);
        queues.try_for_each(|queue| self.rig.check(queue, &live.buffer, live.seed))
    }

    fn observe(&mut self) -> Result<(), BackingError> {
        if let Some((_, lowest)) = &mut self.free_bytes
            && self.observed_at != self.pool.driver_time()
        {
            self.observed_at = self.pool.driver_time();
            *lowest = self.rig.observe_free_bytes()?.unwrap_or(usize::MAX).min(*lowest);
        }
        Ok(())
    }

    fn finish(mut self, trace: &Trace) -> Result<Report, ReplayError> {
        let stats = self.pool.stats();
        let steps = self.step_ends.len() - 1;
        if steps == 0 {
            self.step_ends.push(self.rig.driver_time(&self.pool));
        }
        let steady = &self.step_ends[steps / 2..];
        let steady_steps = steady.len() - 1;
        self.live.iter().flatten().try_for_each(|live| self.check(live))?;
        self.rig.end_step()?;
        Ok(Report {
            device: self.pool.backing().properties().name,
            allocations: self.allocations,
            steps,
            steady_driver_time: (steady[steady_steps] - steady[0]) / steady_steps as u32,
            recorded_step_time: trace.step_time,
            ns_per_op: self.stopwatch.mean_nanoseconds(),
            observed_peak_bytes: self.free_bytes.map(|(start, lowest)| start - lowest),
            verified: self.rig.verifies(),
            stats,
        })
    }
}

/// Times the pool's calls one by one, leaving out the replay's own work between them.
struct Stopwatch {
    total: Duration,
    calls: u64,
    /// What it shows for doing nothing, which is about as much as for a hit.
    overhead_ns: f64,
}

impl Stopwatch {
    fn new() -> Self {
        let blank = || Self { total: Duration::ZERO, calls: 0, overhead_ns: 0.0 };
        let idle_run = |_| {
            let mut stopwatch = blank();
            (0..500).for_each(|_| stopwatch.time(|| ()));
            stopwatch.mean_nanoseconds()
        };
        // The lowest of several, so that noise here cannot flatter the pool.
        Self { overhead_ns: (0..8).map(idle_run).fold(f64::INFINITY, f64::min), ..blank() }
    }

    fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.total += start.elapsed();
        self.calls += 1;
        result
    }

    fn mean_nanoseconds(&self) -> f64 {
        (self.total.as_nanos() as f64 / self.calls.max(1) as f64 - self.overhead_ns).max(0.0)
    }
}
