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
use std::time::Duration;

use super::{
    Advice, AllStreams, Backing, BackupPart, HostMemory, Location, Mapping, MemoryKind, StreamOrder,
};
use crate::size::MIB;
use crate::{BackingError, Config, Error, HostBuffer, Pool, Source};

/// A rule that a backing broke.
#[derive(Clone, Debug, thiserror::Error)]
#[error("check `{check}` failed: {problem}")]
pub struct Failure {
    check: &'static str,
    problem: String,
}

type CheckResult = Result<(), Box<dyn std::error::Error>>;
type Stall<B> = Box<dyn Fn(&<B as Backing>::Stream) -> Box<dyn FnOnce()>>;

/// The sizes to allocate. They are small enough that the suite never holds more than 48 MiB.
const SIZES: [usize; 8] = [1, 255, 256, 513, 70_000, MIB, MIB + 1, 5 * MIB + 3];

const SHORT_WAIT: Duration = Duration::from_millis(2);

fn ensure(holds: bool, problem: &str) -> CheckResult {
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
    host_memory: Option<fn(&Self) -> CheckResult>,
}

impl<B: Backing<Stream: Clone> + Clone> Suite<B> {
    /// A suite for `backing`, given two different idle streams.
    pub fn new(backing: B, streams: [B::Stream; 2]) -> Self {
        Self { backing, streams, stall: None, host_memory: None }
    }

    /// Adds the checks that need pending work. `stall` queues work that does not finish before the
    /// function it returns is called.
    pub fn with_stall<R: FnOnce() + 'static>(
        self,
        stall: impl Fn(&B::Stream) -> R + 'static,
    ) -> Self {
        Self { stall: Some(Box::new(move |stream| Box::new(stall(stream)))), ..self }
    }

    /// Adds the checks of [`HostMemory`], which write to host-visible memory and read it back.
    pub fn with_host_memory(self) -> Self
    where
        B: HostMemory,
    {
        Self { host_memory: Some(Self::host_access), ..self }
    }

    /// Runs the checks, up to the first that fails. If the backing has [`AllStreams`], they wait for
    /// all its streams, and no other thread may capture a graph or expect to meanwhile.
    pub fn run(&self) -> Result<(), Failure> {
        let check = |check, outcome: CheckResult| {
            outcome.map_err(|problem| Failure { check, problem: problem.to_string() })
        };
        check("properties", self.properties())?;
        check("allocations", self.allocations())?;
        check("stream identity", self.identity())?;
        check("fences on idle streams", self.idle_fences())?;
        if let Some(stall) = &self.stall {
            check("fences behind work", self.pending_fences(stall))?;
        }
        check("bounded waits", self.bounded_waits())?;
        if let Some(all) = self.backing.all_streams() {
            check("all streams", self.all_streams(all))?;
            check("all streams, with a capture expected", self.all_streams_refuse(all))?;
        }
        if let Some(mapping) = self.backing.mapping() {
            check("mapping", self.mappings(mapping))?;
            check("host chunks", self.host_chunks(mapping))?;
            check("backups", self.backups(mapping))?;
            check("under an arena", self.pooled(Source::Arena))?;
        }
        if let Some(ordered) = self.backing.stream_order() {
            check("stream order", self.stream_order(ordered))?;
        }
        check("copies and hints", self.copies_and_hints())?;
        check("fills and reads", self.fills_and_reads())?;
        if let Some(host_access) = self.host_memory {
            check("host access", host_access(self))?;
        }
        check("under a direct pool", self.pooled(Source::Direct))
    }

    fn properties(&self) -> CheckResult {
        let properties = self.backing.properties();
        properties.validate()?;
        ensure(properties == self.backing.properties(), "they change between calls")?;
        ensure(self.backing.free_bytes()? <= properties.capacity, "more is free than there is")
    }

    fn allocations(&self) -> CheckResult {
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
        // Free from another thread, since a pool frees on whichever thread drops the last buffer.
        std::thread::scope(|scope| {
            // SAFETY: each was allocated above with this size, and no work has used it.
            let free = |&(address, bytes): &(u64, usize)| unsafe { backing.free(address, bytes) };
            let freed = scope.spawn(move || held.iter().try_for_each(free)).join();
            Ok(freed.map_err(|_| "a free panicked")??)
        })
    }

    fn identity(&self) -> CheckResult {
        let [first, second] = &self.streams;
        let id = |stream| self.backing.identify(stream).map(|info| info.id);
        let copy = first.clone();
        ensure(id(first)? == id(&copy)?, "one stream has two ids")?;
        ensure(self.backing.capture_id(first)?.is_none(), "an idle stream is capturing")?;
        ensure(id(first)? != id(second)?, "two streams share an id")
    }

    fn idle_fences(&self) -> CheckResult {
        let fence = self.backing.record(&self.streams[0])?;
        self.backing.stream_wait(&self.streams[1], &fence)?;
        self.backing.host_wait(&fence)?;
        ensure(self.backing.has_passed(&fence)?, "a fence has not passed after a host wait")
    }

    fn pending_fences(&self, stall: &Stall<B>) -> CheckResult {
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

    /// Runs `action` with work pending on `stream`, if the suite can stall one.
    fn while_stalled<T>(&self, stream: &B::Stream, action: impl FnOnce() -> T) -> T {
        let resume = self.stall.as_ref().map(|stall| stall(stream));
        let outcome = action();
        resume.into_iter().for_each(|resume| resume());
        outcome
    }

    fn bounded_waits(&self) -> CheckResult {
        let (backing, stream) = (&self.backing, &self.streams[0]);
        let wait = |fence: &B::Fence, patience| {
            let ended = backing.host_wait_within(fence, patience)?.is_some();
            ensure(!ended || backing.has_passed(fence)?, "a wait ended ahead of its fence")
                .map(|()| ended)
        };
        // Either answer is right here: the wait itself may be what finishes simulated work.
        let fence = self.while_stalled(stream, || {
            let fence = backing.record(stream)?;
            wait(&fence, SHORT_WAIT).map(|_| fence)
        })?;
        // The work of a mock may finish only for this call.
        backing.host_wait(&fence)?;
        ensure(wait(&fence, Duration::ZERO)?, "a wait gave up on a fence that has passed")
    }

    fn all_streams(&self, all: &dyn AllStreams<B::Fence>) -> CheckResult {
        let (backing, [first, second]) = (&self.backing, &self.streams);
        let can_record = all.can_record_all();
        for (busy, idle) in [(first, second), (second, first)] {
            let fence = self.while_stalled(busy, || backing.record(busy))?;
            all.wait_for_all()?;
            ensure(backing.has_passed(&fence)?, "a wait for all streams left work pending")?;
            if can_record {
                self.fence_on_all(all, busy, idle)?;
            }
        }
        ensure(can_record == all.can_record_all(), "`can_record_all` changes between calls")
    }

    fn fence_on_all(
        &self,
        all: &dyn AllStreams<B::Fence>,
        busy: &B::Stream,
        idle: &B::Stream,
    ) -> CheckResult {
        let backing = &self.backing;
        let earlier = all.record_all()?;
        backing.host_wait(&earlier)?;
        let (own, fence) =
            self.while_stalled(busy, || -> Result<_, Box<dyn std::error::Error>> {
                let (own, fence) = (backing.record(busy)?, all.record_all()?);
                ensure(backing.has_passed(&earlier)?, "later work held an earlier fence back")?;
                if self.stall.is_some() {
                    ensure(
                        !backing.has_passed(&fence)?,
                        "a fence on all streams missed some work",
                    )?;
                    backing.stream_wait(idle, &fence)?;
                    ensure(!backing.has_passed(&backing.record(idle)?)?, "a stream did not wait")?;
                }
                Ok((own, fence))
            })?;
        backing.host_wait(&fence)?;
        ensure(backing.has_passed(&fence)?, "a fence has not passed after a host wait")?;
        ensure(backing.has_passed(&own)?, "a fence on all streams missed some work")?;
        Ok(self.finish(idle)?)
    }

    fn all_streams_refuse(&self, all: &dyn AllStreams<B::Fence>) -> CheckResult {
        let (backing, stream) = (&self.backing, &self.streams[0]);
        let refusal = Some(BackingError::Capturing);
        backing.expect_capture(stream, true);
        let refused = !all.can_record_all() || all.record_all().err() == refusal;
        backing.expect_capture(stream, false);
        ensure(refused, "a call did not answer `Capturing`")?;
        Ok(all.wait_for_all()?)
    }

    fn mappings(&self, mapping: &dyn Mapping) -> CheckResult {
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

    fn host_chunks(&self, mapping: &dyn Mapping) -> CheckResult {
        let (backing, size) = (&self.backing, self.backing.properties().granule.max(2 * MIB));
        if let Err(BackingError::Unavailable(_)) = mapping.room_for_host_chunks() {
            let refused =
                matches!(mapping.create_host_chunk(size), Err(BackingError::Unavailable(_)));
            return ensure(refused, "the check refuses them, but making one is not `Unavailable`");
        }
        mapping.room_for_host_chunks()?;
        let on_host = match mapping.create_host_chunk(size) {
            // A host that is short of memory breaks no rule.
            Err(BackingError::OutOfMemory) => return Ok(()),
            other => other?,
        };
        let on_device = mapping.create_chunk(size)?;
        ensure(on_device != on_host, "two chunks share a handle")?;
        let start = mapping.reserve_addresses(3 * size)?;
        let [border, alias] = [1, 2].map(|index| start + index * size as u64);
        let mut seen = [0; 2];
        // SAFETY: as in `mappings`. The fill and the read lie in mapped memory that nothing else
        // uses, and are done when they return.
        let outcome = unsafe {
            mapping.map(start, on_device, size)?;
            mapping.map(border, on_host, size)?;
            mapping.map(alias, on_host, size)?;
            let filled = backing.fill(border - 2, 4, 7);
            let outcome = filled.and_then(|()| backing.read(alias, &mut seen));
            [start, border, alias].into_iter().try_for_each(|at| mapping.unmap(at, size))?;
            mapping.release_chunk(on_device, size)?;
            mapping.release_chunk(on_host, size)?;
            mapping.release_addresses(start, 3 * size)?;
            outcome
        };
        match outcome {
            Err(BackingError::Unavailable(_)) => Ok(()),
            other => ensure(other.map(|()| seen)? == [7; 2], "a host chunk missed a fill"),
        }
    }

    fn backups(&self, mapping: &dyn Mapping) -> CheckResult {
        let (backing, size) = (&self.backing, self.backing.properties().granule.max(2 * MIB));
        let mut backup = match mapping.create_backup(size) {
            Err(BackingError::Unavailable(_) | BackingError::OutOfMemory) => return Ok(()),
            other => other?,
        };
        let (start, chunk) = (mapping.reserve_addresses(size)?, mapping.create_chunk(size)?);
        let parts = [BackupPart { address: start + 1, offset: 5, bytes: 2 }];
        let mut seen = [0; 4];
        // SAFETY: as in `host_chunks`. The part lies in the chunk and in the backup.
        let outcome = unsafe {
            mapping.map(start, chunk, size)?;
            let saved = backing.fill(start, 4, 7).and_then(|()| backup.save(&parts));
            let restored = saved
                .and_then(|()| backing.fill(start, 4, 9))
                .and_then(|()| backup.restore(&parts));
            let outcome = restored.and_then(|()| backing.read(start, &mut seen));
            mapping.unmap(start, size)?;
            mapping.release_chunk(chunk, size)?;
            mapping.release_addresses(start, size)?;
            outcome
        };
        match outcome {
            Err(BackingError::Unavailable(_)) => Ok(()),
            other => ensure(
                other.map(|()| seen)? == [9, 7, 7, 9],
                "it restored other bytes than it saved",
            ),
        }
    }

    fn finish(&self, stream: &B::Stream) -> Result<(), BackingError> {
        self.backing.host_wait(&self.backing.record(stream)?)
    }

    fn stream_order(&self, ordered: &dyn StreamOrder<B::Stream>) -> CheckResult {
        let (backing, stream) = (&self.backing, &self.streams[0]);
        let resume = self.stall.as_ref().map(|stall| stall(stream));
        let queue = || -> Result<_, Box<dyn std::error::Error>> {
            let before = backing.record(stream)?;
            let [first, second] = [ordered.allocate_on(MIB, stream)?, backing.allocate(MIB)?];
            let third = ordered.allocate_on(MIB, stream)?;
            let apart = are_disjoint(vec![(first, MIB), (second, MIB), (third, MIB)]);
            ensure(apart, "two allocations overlap")?;
            // SAFETY: both were allocated above, no later than this point, and no work uses them.
            unsafe {
                ordered.free_on(first, MIB, stream)?;
                ordered.free_on(second, MIB, stream)?;
            }
            let waited = resume.is_some() && backing.has_passed(&before)?;
            ensure(!waited, "a call waited for the device").map(|()| third)
        };
        let third = queue();
        resume.into_iter().for_each(|resume| resume());
        self.finish(stream)?;
        // SAFETY: its allocation has taken place, and no work uses it.
        unsafe { backing.free(third?, MIB) }?;
        Ok(ordered.release_freed()?)
    }

    fn copies_and_hints(&self) -> CheckResult {
        let (backing, stream) = (&self.backing, &self.streams[0]);
        let [from, to] = [backing.allocate(MIB)?, backing.allocate(MIB)?];
        if backing.properties().kind == MemoryKind::Managed {
            for location in [Location::Device, Location::Host] {
                backing.prefetch(from, MIB, location, stream)?;
                let placed = [Advice::PreferredLocation(location), Advice::AccessedBy(location)];
                for advice in placed.into_iter().chain([Advice::ReadMostly]) {
                    backing.advise(from, MIB, advice, true)?;
                    backing.advise(from, MIB, advice, false)?;
                }
            }
        }
        // SAFETY: these are two allocations that nothing else uses, freed once the copy is done.
        unsafe {
            match backing.copy(from, to, MIB, stream) {
                Ok(()) | Err(BackingError::Unavailable(_)) => self.finish(stream)?,
                Err(error) => return Err(error.into()),
            }
            Ok(backing.free(from, MIB).and(backing.free(to, MIB))?)
        }
    }

    fn fills_and_reads(&self) -> CheckResult {
        let (backing, mut seen) = (&self.backing, [0; 4]);
        let address = backing.allocate(4096)?;
        // SAFETY: every range lies in the allocation, which nothing else uses.
        let outcome = unsafe {
            let filled = backing.fill(address, 4096, 1).and(backing.fill(address + 301, 2, 2));
            let outcome = filled.and_then(|()| backing.read(address + 300, &mut seen));
            backing.free(address, 4096)?;
            outcome
        };
        match outcome {
            Err(BackingError::Unavailable(_)) => Ok(()),
            other => ensure(other.map(|()| seen)? == [1, 2, 2, 1], "a read missed a fill"),
        }
    }

    fn host_access(&self) -> CheckResult
    where
        B: HostMemory,
    {
        let config = Config { source: Source::Direct, ..Config::default() };
        let pool = Pool::new(self.backing.clone(), &config)?;
        let stream = pool.stream(self.streams[0].clone())?;
        if !self.backing.properties().host_visible {
            let refused = HostBuffer::zeroed(&pool, 1, &stream);
            return ensure(matches!(refused, Err(Error::NotHostVisible)), "the CPU was let in");
        }
        let fill = |(mark, bytes)| HostBuffer::from_slice(&pool, &vec![mark; bytes], &stream);
        let buffers = (1_u8..).zip(SIZES).map(fill).collect::<Result<Vec<_>, _>>()?;
        self.backing.wait_for_devices()?;
        for (mark, buffer) in (1_u8..).zip(&buffers) {
            let aligned = buffer.host_pointer().addr().get().is_multiple_of(256);
            ensure(aligned, "a host pointer is less aligned than its address")?;
            let kept = buffer.to_vec::<u8>(..)?.iter().all(|byte| *byte == mark);
            ensure(kept, "memory lost what the CPU wrote")?;
        }
        Ok(())
    }

    fn pooled(&self, source: Source) -> CheckResult {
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
