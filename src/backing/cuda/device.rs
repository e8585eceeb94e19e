//! Device memory.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result};

use super::context::{self, Held, call, failure, within};
use super::fence::{CudaFence, Events};
use super::mapping::{self, Mapper};
use super::stream::CudaQueue;
use crate::backing::{Backing, Mapping, Properties, StreamInfo};
use crate::error::BackingError;
use crate::size::MIB;

/// The memory of one CUDA device.
///
/// Any thread may use it: each call makes its context current, and restores the caller's.
#[derive(Clone, Debug)]
pub struct Cuda {
    context: Held<CudaContext>,
    events: Arc<Events>,
    mapper: Option<Mapper>,
    properties: Properties,
}

impl Cuda {
    pub(super) const GRANULE: usize = 2 * MIB;

    /// Device memory in the primary context of device `ordinal`, which the CUDA runtime uses too.
    /// Without a driver or such a device the error is [`BackingError::Unavailable`].
    pub fn new(ordinal: usize) -> Result<Self, BackingError> {
        Self::on_context(context::open(ordinal)?)
    }

    /// Device memory in a context that the application already has.
    pub fn on_context(context: Arc<CudaContext>) -> Result<Self, BackingError> {
        let context = Held::context(context);
        // Not `context.name()`, which would consume an error that the application has yet to see.
        let name = result::device::get_name(context.cu_device());
        let name = name.map_err(|error| failure("cuDeviceGetName", error))?;
        let properties = Properties {
            name: format!("cuda:{} ({name})", context.ordinal()),
            capacity: free_and_total(&context)?.1,
            alignment: 256,
            granule: Self::GRANULE,
            free_waits: true,
            host_visible: false,
        };
        let can_map = within(&context, || Ok(mapping::is_supported(&context, Self::GRANULE)))?;
        let mapper = can_map.then(|| Mapper(context.clone()));
        Ok(Self { events: Events::new(context.clone()), mapper, context, properties })
    }

    /// The context, to make streams in.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    fn check_context(&self, queue: &CudaQueue) -> Result<(), BackingError> {
        if queue.stream().context().cu_ctx() == self.context.cu_ctx() {
            return Ok(());
        }
        let name = &self.properties.name;
        Err(BackingError::Failed(format!("the stream is not of this context on {name}")))
    }
}

fn free_and_total(context: &CudaContext) -> Result<(usize, usize), BackingError> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both are valid for a write.
    within(context, || unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
    Ok((free, total))
}

impl Backing for Cuda {
    type Stream = CudaQueue;
    type Fence = CudaFence;

    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn free_bytes(&self) -> Result<usize, BackingError> {
        Ok(free_and_total(&self.context)?.0)
    }

    fn allocate(&self, bytes: usize) -> Result<u64, BackingError> {
        let mut address = 0;
        // SAFETY: `address` is valid for a write.
        within(&self.context, || unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _bytes: usize) -> Result<(), BackingError> {
        // SAFETY: the caller promises that this is a live allocation of ours, which nothing uses.
        within(&self.context, || unsafe { call!(cuMemFree_v2(address)) })
    }

    fn identify(&self, queue: &CudaQueue) -> Result<StreamInfo, BackingError> {
        self.check_context(queue)?;
        if queue.is_another_threads() {
            let problem =
                "this is another thread's default stream; each thread must register its own";
            return Err(BackingError::Failed(problem.into()));
        }
        Ok(queue.info())
    }

    fn record(&self, queue: &CudaQueue) -> Result<CudaFence, BackingError> {
        self.check_context(queue)?;
        self.events.record(queue)
    }

    fn has_passed(&self, fence: &CudaFence) -> Result<bool, BackingError> {
        fence.has_passed()
    }

    fn stream_wait(&self, queue: &CudaQueue, fence: &CudaFence) -> Result<(), BackingError> {
        fence.hold_back(queue)
    }

    fn host_wait(&self, fence: &CudaFence) -> Result<(), BackingError> {
        fence.wait()
    }

    fn mapping(&self) -> Option<&dyn Mapping> {
        self.mapper.as_ref().map(|mapper| mapper as _)
    }
}
