//! What differs between a GPU and the simulated device.

use pagepool::backing::cuda::Cuda;
use pagepool::backing::sim::SimDevice;
use pagepool::raw::{RawBacking, RawPool, RawStream};

use crate::status::Outcome;

/// C has no way to queue work on the simulated device or to capture it, so these stand in.
pub(crate) trait Device: RawBacking + Sized {
    fn simulate_use(_pool: &RawPool<Self>, _address: u64, _stream: RawStream) -> Outcome {
        Ok(())
    }

    fn simulate_capture(_queue: &Self::Stream, _running: bool) -> Outcome {
        Ok(())
    }
}

impl Device for Cuda {}

impl Device for SimDevice {
    /// A read, since nothing here could order a write against the caller's other streams.
    fn simulate_use(pool: &RawPool<Self>, address: u64, stream: RawStream) -> Outcome {
        let Some(buffer) = pool.buffer_at(address) else { return Ok(()) };
        Ok(pool.stream(stream)?.queue().read(address, buffer.count())?)
    }

    fn simulate_capture(queue: &Self::Stream, running: bool) -> Outcome {
        Ok(if running { queue.begin_capture() } else { queue.end_capture().map(drop) }?)
    }
}
