//! A replay through the driver's own allocators. It queues no work on the buffers.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::outline::LiveBytes;
use super::over_time::MemoryOverTime;
use super::{Profile, Waste};
use crate::backing::cuda::{CudaQueue, MallocAsyncPool};
use crate::backing::{Backing, BackingError, Result};
use crate::size::MIB;
use crate::trace::replay::device::{ReplayDevice, StreamOf};
use crate::trace::replay::steady_time;
use crate::trace::replay::stopwatch::Stopwatch;
use crate::trace::{Event, ReplayError, Trace};

/// One of the driver's own allocators, on streams of type `Q`.
pub(super) trait DriverAllocator<Q> {
    /// Whether it keeps freed memory, and reuses it in stream order. If not, each free waits for
    /// the device, and all waste is rounding.
    const POOLS: bool;

    fn allocate(&self, bytes: usize, queue: &Q) -> Result<u64>;
    /// # Safety
    ///
    /// `address` is a live allocation of these `bytes`, made on `queue`, and no work uses it.
    unsafe fn free(&self, address: u64, bytes: usize, queue: &Q) -> Result<()>;
    /// Bytes of device memory in use. Only its changes count, so it may include others' memory.
    fn used_bytes(&self) -> Result<usize>;
}

/// One driver allocation and one free for each buffer, on either kind of device.
pub(super) struct NoPooling<'a, D>(pub &'a D);

impl<D: ReplayDevice> DriverAllocator<StreamOf<D>> for NoPooling<'_, D> {
    const POOLS: bool = false;

    fn allocate(&self, bytes: usize, _: &StreamOf<D>) -> Result<u64> {
        self.0.backing().allocate(bytes)
    }

    unsafe fn free(&self, address: u64, bytes: usize, _: &StreamOf<D>) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.backing().free(address, bytes) }
    }

    fn used_bytes(&self) -> Result<usize> {
        self.0.used_bytes()
    }
}

impl DriverAllocator<CudaQueue> for MallocAsyncPool {
    const POOLS: bool = true;

    fn allocate(&self, bytes: usize, queue: &CudaQueue) -> Result<u64> {
        self.allocate(bytes, queue)
    }

    unsafe fn free(&self, address: u64, _: usize, queue: &CudaQueue) -> Result<()> {
        // SAFETY: the only work on it is its allocation, which was on this stream.
        unsafe { self.free(address, queue) }
    }

    fn used_bytes(&self) -> Result<usize> {
        self.reserved_bytes()
    }
}

/// Replays `trace` through `allocator`, and reports out of memory rather than exceed `room` bytes.
pub(super) fn run<D: ReplayDevice, A: DriverAllocator<StreamOf<D>>>(
    trace: &Trace,
    device: &D,
    allocator: &A,
    room: usize,
) -> Result<Profile, ReplayError> {
    let mut run = DriverReplay {
        // Streams take device memory too, so they are made before `used_at_start` is read.
        queues: (0..trace.streams).map(|_| device.new_queue()).collect::<Result<_, _>>()?,
        used_at_start: allocator.used_bytes()?,
        buffers: (0..trace.slots).map(|_| None).collect(),
        stopwatch: Stopwatch::new(),
        step_ends: vec![Duration::ZERO],
        reserved: 0,
        requests: 0,
        allocations: 0,
        frees: 0,
        device,
        allocator,
        room,
    };
    let (mut live_bytes, mut history) = (LiveBytes::new(trace), MemoryOverTime::new(trace));
    for event in &trace.events {
        let live = live_bytes.after(*event);
        run.apply(*event, live)?;
        history.push(live, run.reserved);
    }
    let (peak_reserved, live) = history.fullest;
    let rounding = peak_reserved.saturating_sub(live);
    Ok(Profile {
        peak_reserved,
        waste: (!A::POOLS).then(|| Waste { live, rounding, ..Waste::default() }),
        room,
        driver_calls: run.allocations + run.frees,
        driver_time: run.driver_time(),
        steady_driver_time: steady_time(&run.step_ends, run.driver_time()),
        misses: run.allocations,
        waits: (!A::POOLS).then_some((0, run.frees)),
        ns_per_op: device.priced_time().is_none().then(|| run.stopwatch.mean_nanoseconds()),
        history: history.slices,
        stats: None,
    })
}

struct DriverBuffer {
    address: u64,
    bytes: usize,
    /// The streams that use the buffer, starting with the one that it was allocated on.
    streams: SmallVec<[u16; 4]>,
}

struct DriverReplay<'a, D: ReplayDevice, A: DriverAllocator<StreamOf<D>>> {
    device: &'a D,
    allocator: &'a A,
    room: usize,
    queues: Vec<StreamOf<D>>,
    /// The live buffers, by slot. A buffer of zero bytes is left out.
    buffers: Vec<Option<DriverBuffer>>,
    used_at_start: usize,
    reserved: usize,
    requests: u64,
    allocations: u64,
    frees: u64,
    stopwatch: Stopwatch,
    step_ends: Vec<Duration>,
}

impl<D: ReplayDevice, A: DriverAllocator<StreamOf<D>>> DriverReplay<'_, D, A> {
    fn apply(&mut self, event: Event, live: usize) -> Result<(), ReplayError> {
        match event {
            Event::Allocate { slot, stream, bytes } => {
                self.requests += 1;
                let (number, step) = (self.requests, self.step_ends.len());
                self.allocate(slot, stream, bytes, live).map_err(|error| {
                    ReplayError::Allocation { number, step, error: error.into() }
                })?;
            }
            Event::Use { slot, stream } => self.use_on(slot, stream)?,
            Event::Free { slot } => self.free(slot)?,
            // With no work on the buffers the device cannot lag.
            Event::Step { .. } => {
                self.device.end_step()?;
                self.step_ends.push(self.driver_time());
            }
            Event::Progress { .. } => {}
        }
        Ok(())
    }

    fn allocate(&mut self, slot: u32, stream: u16, bytes: usize, live: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // An unpooled request above 1 MiB always takes new memory, so it can be refused now. Any
        // other may fit in memory that the driver already has, which shows only after the call.
        let grows = !A::POOLS && bytes > MIB;
        if live > self.room || (grows && bytes > self.room - self.reserved.min(self.room)) {
            return Err(BackingError::OutOfMemory);
        }
        let queue = &self.queues[usize::from(stream)];
        let address = self.stopwatch.time(|| self.allocator.allocate(bytes, queue))?;
        self.buffers[slot as usize] =
            Some(DriverBuffer { address, bytes, streams: smallvec![stream] });
        self.allocations += 1;
        self.observe()?;
        if self.reserved > self.room { Err(BackingError::OutOfMemory) } else { Ok(()) }
    }

    fn use_on(&mut self, slot: u32, stream: u16) -> Result<()> {
        if let Some(DriverBuffer { streams, .. }) = &mut self.buffers[slot as usize]
            && A::POOLS
            && !streams.contains(&stream)
        {
            let [user, own] = [stream, streams[0]].map(|stream| &self.queues[usize::from(stream)]);
            self.device.order(user, own)?;
            streams.push(stream);
        }
        Ok(())
    }

    fn free(&mut self, slot: u32) -> Result<()> {
        let Some(buffer) = &self.buffers[slot as usize] else { return Ok(()) };
        let own = &self.queues[usize::from(buffer.streams[0])];
        // A program has to put a stream-ordered free behind the buffer's other streams.
        for other in &buffer.streams[1..] {
            self.device.order(own, &self.queues[usize::from(*other)])?;
        }
        // SAFETY: the buffer is live and from that stream, and no work was queued on it.
        let free = || unsafe { self.allocator.free(buffer.address, buffer.bytes, own) };
        self.stopwatch.time(free)?;
        self.buffers[slot as usize] = None;
        self.frees += 1;
        self.observe()
    }

    fn observe(&mut self) -> Result<()> {
        self.reserved = self.allocator.used_bytes()?.saturating_sub(self.used_at_start);
        Ok(())
    }

    fn driver_time(&self) -> Duration {
        self.device.priced_time().unwrap_or(self.stopwatch.total())
    }
}

/// Frees what is still live, even after an error, since the next run needs the memory.
impl<D: ReplayDevice, A: DriverAllocator<StreamOf<D>>> Drop for DriverReplay<'_, D, A> {
    fn drop(&mut self) {
        for DriverBuffer { address, bytes, streams } in self.buffers.drain(..).flatten() {
            let own = &self.queues[usize::from(streams[0])];
            // SAFETY: as in `free`.
            if let Err(error) = unsafe { self.allocator.free(address, bytes, own) } {
                tracing::warn!(%error, "a buffer of the replay was not freed");
            }
        }
        if let Err(error) = self.device.end_step() {
            tracing::warn!(%error, "the replay's last frees may not have taken place");
        }
    }
}
