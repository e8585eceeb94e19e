//! Checks that a [`Backing`] keeps the trait's rules, alone and under a pool.
//!
//! ```
//! use pagepool::backing::{conformance::Suite, sim::SimDevice};
//!
//! let device = SimDevice::default();
//! Suite::new(device.clone(), [device.new_stream(), device.new_stream()]).run()?;
//! # Ok::<(), pagepool::backing::conformance::Failure>(())
//! ```

use std::fmt;

use super::{Backing, Mapping};
use crate::size::MIB;
use crate::{BackingError, Config, Pool, Source};

/// A rule that a backing broke.
#[derive(Clone, Debug, thiserror::Error)]
#[error("check `{check}` failed: {problem}")]
pub struct Failure {
    check: &'static str,
    problem: String,
}

type Outcome = Result<(), Box<dyn std::error::Error>>;
type Stall<B> = Box<dyn Fn(&<B as Backing>::Stream) -> Box<dyn FnOnce()>>;

/// Small enough that the suite never holds more than 48 MiB.
const SIZES: [usize; 8] = [1, 255, 256, 513, 70_000, MIB, MIB + 1, 5 * MIB + 3];

fn ensure(holds: bool, problem: &str) -> Outcome {
    if holds { Ok(()) } else { Err(problem.into()) }
}

fn are_disjoint(mut ranges: Vec<(u64, usize)>) -> bool {
    ranges.sort_unstable();
    ranges.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0)
}

/// The checks, for one backing. They hold at most 48 MiB, and never ask for more.
#[must_use]
pub struct Suite<B: Backing> {
    backing: B,
    streams: [B::Stream; 2],
    stall: Option<Stall<B>>,
}

impl<B: Backing<Stream: Clone> + Clone> Suite<B> {
    /// A suite for `backing`, given two different idle streams.
    pub fn new(backing: B, streams: [B::Stream; 2]) -> Self {
        Self { backing, streams, stall: None }
    }

    /// Adds the checks that need pending work. `stall` queues work that does not finish before the
    /// function it returns is called.
    pub fn with_stall<R: FnOnce() + 'static>(
        self,
        stall: impl Fn(&B::Stream) -> R + 'static,
    ) -> Self {
        Self { stall: Some(Box::new(move |stream| Box::new(stall(stream)))), ..self }
    }

    /// Runs the checks, up to the first that fails.
    pub fn run(&self) -> Result<(), Failure> {
        let check = |check, outcome: Outcome| {
            outcome.map_err(|problem| Failure { check, problem: problem.to_string() })
        };
        check("properties", self.properties())?;
        check("allocations", self.allocations())?;
        check("stream identity", self.identity())?;
        check("fences on idle streams", self.idle_fences())?;
        if let Some(stall) = &self.stall {
            check("fences behind work", self.pending_fences(stall))?;
        }
        if let Some(mapping) = self.backing.mapping() {
            check("mapping", self.mappings(mapping))?;
            check("under an arena", self.pooled(Source::Arena))?;
        }
        check("under a direct pool", self.pooled(Source::Direct))
    }

    fn properties(&self) -> Outcome {
        let properties = self.backing.properties();
        properties.validate()?;
        ensure(properties == self.backing.properties(), "they change between calls")?;
        ensure(self.backing.free_bytes()? <= properties.capacity, "more is free than there is")
    }

    fn allocations(&self) -> Outcome {
        let backing = &self.backing;
        let allocate = |bytes| Ok::<_, BackingError>((backing.allocate(bytes)?, bytes));
        let held = SIZES.into_iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
        let alignment = backing.properties().alignment as u64;
        ensure(held.iter().all(|(address, _)| *address != 0), "an address is null")?;
        ensure(
            held.iter().all(|(at, _)| at % alignment == 0),
            "an address is not aligned as promised",
        )?;
        ensure(are_disjoint(held.clone()), "two allocations overlap")?;
        // From another thread, since a pool frees wherever the last buffer is dropped.
        std::thread::scope(|scope| {
            // SAFETY: each was allocated above with this size, and no work has used it.
            let free = |&(address, bytes): &(u64, usize)| unsafe { backing.free(address, bytes) };
            let freed = scope.spawn(move || held.iter().try_for_each(free)).join();
            Ok(freed.map_err(|_| "a free panicked")??)
        })
    }

    fn identity(&self) -> Outcome {
        let [first, second] = &self.streams;
        let id = |stream| self.backing.identify(stream).map(|info| info.id);
        let copy = first.clone();
        ensure(id(first)? == id(&copy)?, "one stream has two ids")?;
        ensure(id(first)? != id(second)?, "two streams share an id")
    }

    fn idle_fences(&self) -> Outcome {
        let fence = self.backing.record(&self.streams[0])?;
        self.backing.stream_wait(&self.streams[1], &fence)?;
        self.backing.host_wait(&fence)?;
        ensure(self.backing.has_passed(&fence)?, "a fence has not passed after a host wait")
    }

    fn pending_fences(&self, stall: &Stall<B>) -> Outcome {
        let (backing, [stalled, waiter]) = (&self.backing, &self.streams);
        let earlier = backing.record(stalled)?;
        backing.host_wait(&earlier)?;
        let resume = stall(stalled);
        let while_stalled = || {
            let fence = backing.record(stalled)?;
            ensure(!backing.has_passed(&fence)?, "a fence passed ahead of the work before it")?;
            ensure(backing.has_passed(&earlier)?, "later work held an earlier fence back")?;
            backing.stream_wait(waiter, &fence)?;
            drop(fence);
            let behind = backing.record(waiter)?;
            ensure(!backing.has_passed(&behind)?, "a stream did not wait").map(|()| behind)
        };
        let behind = while_stalled();
        resume();
        let behind = behind?;
        backing.host_wait(&behind)?;
        ensure(backing.has_passed(&behind)?, "a fence has not passed after a host wait")
    }

    fn mappings(&self, mapping: &dyn Mapping) -> Outcome {
        let size = self.backing.properties().granule.max(2 * MIB);
        let start = mapping.reserve_addresses(4 * size)?;
        let aligned = start.is_multiple_of(self.backing.properties().granule as u64);
        ensure(start != 0 && aligned, "a reservation is not aligned to the granule")?;
        let [first, second] = [mapping.create_chunk(size)?, mapping.create_chunk(size)?];
        ensure(first != second, "two chunks share a handle")?;
        let elsewhere = start + 2 * size as u64;
        // SAFETY: the chunks and addresses were made above, each mapping is undone before its
        // address or its chunk goes, and no work uses any of it.
        unsafe {
            mapping.map(start, first, size)?;
            mapping.map(elsewhere, first, size)?;
            mapping.unmap(start, size)?;
            mapping.map(start, second, size)?;
            mapping.unmap(start, size)?;
            mapping.unmap(elsewhere, size)?;
            mapping.release_chunk(first, size)?;
            mapping.release_chunk(second, size)?;
            Ok(mapping.release_addresses(start, 4 * size)?)
        }
    }

    fn pooled(&self, source: Source) -> Outcome {
        let pool = Pool::new(self.backing.clone(), &Config { source, ..Config::default() })?;
        for stream in &self.streams {
            let stream = pool.stream(stream.clone())?;
            let allocate = |bytes| pool.allocate(bytes, &stream);
            let buffers = SIZES.into_iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
            let ranges = buffers.iter().map(|buffer| (buffer.address(), buffer.len()));
            ensure(are_disjoint(ranges.collect()), "two buffers overlap")?;
        }
        pool.trim()?;
        ensure(pool.stats().total.reserved.now == 0, "a trim left memory reserved")
    }
}

impl<B: Backing> fmt::Debug for Suite<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite").field("stalls", &self.stall.is_some()).finish_non_exhaustive()
    }
}
