//! What a replay needs of a simulated device or a GPU, to stand in for the recorded program.

use std::time::Duration;

use super::ReplayError;
use crate::backing::cuda::verify::{Kernel, Verifier};
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::backing::sim::{SimDevice, SimStream};
use crate::backing::{AllStreams, Backing, HostMemory, MemoryKind, Result};
use crate::{Buffer, Pool};

pub(crate) type StreamOf<D> = <<D as ReplayDevice>::Backing as Backing>::Stream;
pub(crate) type FenceOf<D> = <<D as ReplayDevice>::Backing as Backing>::Fence;

/// A device that a trace can be replayed on: a backing, and the program's side of its streams.
pub(crate) trait ReplayDevice {
    type Backing: Backing<Stream: Clone> + Clone;

    fn backing(&self) -> &Self::Backing;
    fn new_queue(&self) -> Result<StreamOf<Self>>;
    /// Queues work on a buffer. The pool must know that `queue` uses the buffer.
    fn launch(
        &self,
        work: Kernel,
        queue: &StreamOf<Self>,
        on: &Buffer<Self::Backing>,
    ) -> Result<()>;
    /// Whether the free of a buffer is preceded by a [`Kernel::Check`].
    fn checks_before_free(&self) -> bool;
    /// Waits for the device, and reports what the checks found.
    fn end_step(&self) -> Result<(), ReplayError>;
    /// What the driver's memory calls have cost so far, on a simulated device. A GPU gives `None`,
    /// since its calls are timed instead.
    fn priced_time(&self) -> Option<Duration>;
    /// Lets the recorded program's time pass, on a simulated device.
    fn advance_clock(&self, _time: Duration) {}
    /// A fence behind all the work so far, on a device whose work can lag as the recorded run's did.
    fn lagging_work(&self) -> Result<Option<FenceOf<Self>>> {
        Ok(None)
    }
    /// Has the pool's next `count` waits take as long as in the recorded run, on a simulated device.
    fn slow_down_waits(&self, _count: u32, _each: Duration) {}
    /// Likewise for all its mappings, by whose time it paces its moves.
    fn slow_down_mappings(&self, _each: Duration) {}
    /// The running total of time in the driver's memory calls, priced or timed.
    fn driver_time(&self, pool: &Pool<Self::Backing>) -> Duration {
        self.priced_time().unwrap_or_else(|| pool.driver_time())
    }
    /// The bytes in use on the whole device.
    #[cfg(feature = "cli")]
    fn used_bytes(&self) -> Result<usize>;
    /// The free bytes as the real driver counts them, or `None` where they say nothing of the pool.
    fn observe_free_bytes(&self) -> Result<Option<usize>>;
    /// Puts later work on `queue` after the work on `other`.
    fn order(&self, queue: &StreamOf<Self>, other: &StreamOf<Self>) -> Result<()>;
}

/// The simulated device has no contents to check. It checks for races instead, and always does.
impl ReplayDevice for SimDevice {
    type Backing = Self;

    fn backing(&self) -> &Self {
        self
    }

    fn new_queue(&self) -> Result<SimStream> {
        Ok(self.new_stream())
    }

    fn launch(&self, kernel: Kernel, queue: &SimStream, buffer: &Buffer<Self>) -> Result<()> {
        match kernel {
            Kernel::Fill(_) => queue.write(buffer.address(), buffer.len()),
            Kernel::Check(_) => queue.read(buffer.address(), buffer.len()),
        }
    }

    /// By the trace format, only allocations and uses queue work.
    fn checks_before_free(&self) -> bool {
        false
    }

    fn end_step(&self) -> Result<(), ReplayError> {
        self.synchronize();
        self.breaches().into_iter().next().map_or(Ok(()), |rule| Err(ReplayError::Corrupted(rule)))
    }

    fn priced_time(&self) -> Option<Duration> {
        Some(SimDevice::driver_time(self))
    }

    fn advance_clock(&self, time: Duration) {
        SimDevice::advance_clock(self, time);
    }

    fn lagging_work(&self) -> Result<Option<FenceOf<Self>>> {
        self.can_record_all().then(|| self.record_all()).transpose()
    }

    fn slow_down_waits(&self, count: u32, each: Duration) {
        SimDevice::slow_down_waits(self, count, each);
    }

    fn slow_down_mappings(&self, each: Duration) {
        SimDevice::slow_down_mappings(self, each);
    }

    #[cfg(feature = "cli")]
    fn used_bytes(&self) -> Result<usize> {
        Ok(SimDevice::used_bytes(self))
    }

    fn observe_free_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn order(&self, queue: &SimStream, other: &SimStream) -> Result<()> {
        queue.wait_for(other)
    }
}

/// A real device. Work is queued on the buffers only if there is a verifier.
pub(crate) struct Gpu {
    pub device: Cuda,
    pub verifier: Option<Verifier>,
}

impl ReplayDevice for Gpu {
    type Backing = Cuda;

    fn backing(&self) -> &Cuda {
        &self.device
    }

    fn new_queue(&self) -> Result<CudaQueue> {
        self.device.new_queue()
    }

    fn launch(&self, kernel: Kernel, queue: &CudaQueue, buffer: &Buffer<Cuda>) -> Result<()> {
        let Some(verifier) = &self.verifier else { return Ok(()) };
        // SAFETY: the buffer is live and aligned, and the pool keeps it for this stream's work.
        unsafe { verifier.launch(kernel, queue, buffer.address(), buffer.len()) }
    }

    fn checks_before_free(&self) -> bool {
        self.verifier.is_some()
    }

    fn end_step(&self) -> Result<(), ReplayError> {
        let Some(verifier) = &self.verifier else { return Ok(self.device.wait_for_devices()?) };
        match verifier.wrong_words()? {
            0 => Ok(()),
            words => {
                Err(ReplayError::Corrupted(format!("{words} words lost what was written to them")))
            }
        }
    }

    fn priced_time(&self) -> Option<Duration> {
        None
    }

    #[cfg(feature = "cli")]
    fn used_bytes(&self) -> Result<usize> {
        Ok(self.device.device_info().memory.saturating_sub(self.device.free_bytes()?))
    }

    fn observe_free_bytes(&self) -> Result<Option<usize>> {
        // Pinned and managed memory do not lower the device's free bytes when they are allocated.
        let shows = self.device.choice().kind == MemoryKind::Device;
        shows.then(|| self.device.free_bytes()).transpose()
    }

    fn order(&self, queue: &CudaQueue, other: &CudaQueue) -> Result<()> {
        self.device.stream_wait(queue, &self.device.record(other)?)
    }
}
