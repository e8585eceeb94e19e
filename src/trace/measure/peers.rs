//! A replay through the driver's own allocators. It queues no work on the buffers.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::history::History;
use super::outline::LiveBytes;
use super::{Profile, Waste};
use crate::BackingError;
use crate::backing::Backing;
use crate::backing::cuda::CudaQueue;
use crate::backing::cuda::keeping_pool::KeepingPool;
use crate::size::MIB;
use crate::trace::replay::steady_time;
use crate::trace::rig::{Queue, Rig};
use crate::trace::stopwatch::Stopwatch;
use crate::trace::{Event, ReplayError, Trace};

/// An allocator that is not ours, on streams of type `Q`.
pub(super) trait Peer<Q> {
    /// Whether it keeps freed memory, and reuses it in stream order. If not, each free waits for
    /// the device, and all waste is rounding.
    const POOLS: bool;

    fn allocate(&self, bytes: usize, queue: &Q) -> Result<u64, BackingError>;
    /// # Safety
    ///
    /// `address` is a live allocation of these `bytes`, made on `queue`, and no work uses it.
    unsafe fn free(&self, address: u64, bytes: usize, queue: &Q) -> Result<(), BackingError>;
    /// A count that rises and falls with what it has taken from the device.
    fn used_bytes(&self) -> Result<usize, BackingError>;
}

/// One driver allocation and one free for each buffer, on either kind of device.
pub(super) struct NoPooling<'a, R>(pub &'a R);

impl<R: Rig> Peer<Queue<R>> for NoPooling<'_, R> {
    const POOLS: bool = false;

    fn allocate(&self, bytes: usize, _: &Queue<R>) -> Result<u64, BackingError> {
        self.0.device().allocate(bytes)
    }

    unsafe fn free(&self, address: u64, bytes: usize, _: &Queue<R>) -> Result<(), BackingError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.device().free(address, bytes) }
    }

    fn used_bytes(&self) -> Result<usize, BackingError> {
        self.0.used_bytes()
    }
}

impl Peer<CudaQueue> for KeepingPool {
    const POOLS: bool = true;

    fn allocate(&self, bytes: usize, queue: &CudaQueue) -> Result<u64, BackingError> {
        self.allocate(bytes, queue)
    }

    unsafe fn free(&self, address: u64, _: usize, queue: &CudaQueue) -> Result<(), BackingError> {
        // SAFETY: the only work on it is its allocation, which was on this stream.
        unsafe { self.free(address, queue) }
    }

    fn used_bytes(&self) -> Result<usize, BackingError> {
        self.reserved_bytes()
    }
}

/// It runs out of memory rather than reserve more than `room`.
pub(super) fn run<R: Rig, P: Peer<Queue<R>>>(
    trace: &Trace,
    rig: &R,
    peer: &P,
    room: usize,
) -> Result<Profile, ReplayError> {
    let mut run = Run {
        // Before the count is read, since they take device memory too.
        queues: (0..trace.streams).map(|_| rig.new_queue()).collect::<Result<_, _>>()?,
        used_at_start: peer.used_bytes()?,
        blocks: (0..trace.slots).map(|_| None).collect(),
        stopwatch: Stopwatch::new(),
        step_ends: vec![Duration::ZERO],
        reserved: 0,
        requests: 0,
        allocations: 0,
        frees: 0,
        rig,
        peer,
        room,
    };
    let (mut live_bytes, mut history) = (LiveBytes::new(trace), History::new(trace));
    for event in &trace.events {
        let live = live_bytes.after(*event);
        run.apply(*event, live)?;
        history.push(live, run.reserved);
    }
    let (peak_reserved, live) = history.fullest;
    let rounding = peak_reserved.saturating_sub(live);
    Ok(Profile {
        peak_reserved,
        waste: (!P::POOLS).then(|| Waste { live, rounding, ..Waste::default() }),
        room,
        driver_calls: run.allocations + run.frees,
        driver_time: run.driver_time(),
        steady_driver_time: steady_time(&run.step_ends, run.driver_time()),
        misses: run.allocations,
        waits: (!P::POOLS).then_some((0, run.frees)),
        ns_per_op: rig.priced_time().is_none().then(|| run.stopwatch.mean_nanoseconds()),
        history: history.slices,
        stats: None,
    })
}

struct Block {
    address: u64,
    bytes: usize,
    /// Its own stream first.
    streams: SmallVec<[u16; 4]>,
}

struct Run<'a, R: Rig, P: Peer<Queue<R>>> {
    rig: &'a R,
    peer: &'a P,
    room: usize,
    queues: Vec<Queue<R>>,
    /// By slot. An empty buffer has none.
    blocks: Vec<Option<Block>>,
    used_at_start: usize,
    reserved: usize,
    requests: u64,
    allocations: u64,
    frees: u64,
    stopwatch: Stopwatch,
    step_ends: Vec<Duration>,
}

impl<R: Rig, P: Peer<Queue<R>>> Run<'_, R, P> {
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
            Event::Step => {
                self.rig.end_step()?;
                self.step_ends.push(self.driver_time());
            }
        }
        Ok(())
    }

    fn allocate(
        &mut self,
        slot: u32,
        stream: u16,
        bytes: usize,
        live: usize,
    ) -> Result<(), BackingError> {
        if bytes == 0 {
            return Ok(());
        }
        // Only the driver knows whether a pool or a shared block has room, so that is checked after.
        let grows = !P::POOLS && bytes > MIB;
        if live > self.room || (grows && bytes > self.room - self.reserved.min(self.room)) {
            return Err(BackingError::OutOfMemory);
        }
        let queue = &self.queues[usize::from(stream)];
        let address = self.stopwatch.time(|| self.peer.allocate(bytes, queue))?;
        self.blocks[slot as usize] = Some(Block { address, bytes, streams: smallvec![stream] });
        self.allocations += 1;
        self.observe()?;
        if self.reserved > self.room { Err(BackingError::OutOfMemory) } else { Ok(()) }
    }

    fn use_on(&mut self, slot: u32, stream: u16) -> Result<(), BackingError> {
        if let Some(Block { streams, .. }) = &mut self.blocks[slot as usize]
            && P::POOLS
            && !streams.contains(&stream)
        {
            let [user, own] = [stream, streams[0]].map(|stream| &self.queues[usize::from(stream)]);
            self.rig.order(user, own)?;
            streams.push(stream);
        }
        Ok(())
    }

    fn free(&mut self, slot: u32) -> Result<(), BackingError> {
        let Some(block) = &self.blocks[slot as usize] else { return Ok(()) };
        let own = &self.queues[usize::from(block.streams[0])];
        // A program has to put a stream-ordered free behind the buffer's other streams.
        for other in &block.streams[1..] {
            self.rig.order(own, &self.queues[usize::from(*other)])?;
        }
        // SAFETY: the block is live and from that stream, and no work was queued on it.
        self.stopwatch.time(|| unsafe { self.peer.free(block.address, block.bytes, own) })?;
        self.blocks[slot as usize] = None;
        self.frees += 1;
        self.observe()
    }

    fn observe(&mut self) -> Result<(), BackingError> {
        self.reserved = self.peer.used_bytes()?.saturating_sub(self.used_at_start);
        Ok(())
    }

    fn driver_time(&self) -> Duration {
        self.rig.priced_time().unwrap_or(self.stopwatch.total())
    }
}

/// However the run ended, the next one needs the memory.
impl<R: Rig, P: Peer<Queue<R>>> Drop for Run<'_, R, P> {
    fn drop(&mut self) {
        for Block { address, bytes, streams } in self.blocks.drain(..).flatten() {
            let own = &self.queues[usize::from(streams[0])];
            // SAFETY: as in `free`.
            if let Err(error) = unsafe { self.peer.free(address, bytes, own) } {
                tracing::warn!(%error, "a buffer of the replay was not freed");
            }
        }
        if let Err(error) = self.rig.end_step() {
            tracing::warn!(%error, "the replay's last frees may not have taken place");
        }
    }
}
