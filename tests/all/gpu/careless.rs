//! The control for tests of ordering: CUDA memory with the fences left out.

use std::ptr::NonNull;

use pagepool::backing::cuda::{Cuda, CudaFence, CudaQueue};
use pagepool::backing::{HostMemory, Mapping, Properties, StreamInfo, StreamOrder};
use pagepool::{Backing, BackingError};

/// Every fence seems to have passed, and no wait takes place.
pub struct Careless(pub Cuda);

impl Backing for Careless {
    type Stream = CudaQueue;
    type Fence = CudaFence;

    fn properties(&self) -> Properties {
        self.0.properties()
    }
    fn free_bytes(&self) -> Result<usize, BackingError> {
        self.0.free_bytes()
    }
    fn allocate(&self, bytes: usize) -> Result<u64, BackingError> {
        self.0.allocate(bytes)
    }
    unsafe fn free(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        // SAFETY: tests use it only where the free waits for the device, or the device is idle.
        unsafe { self.0.free(address, bytes) }
    }
    fn identify(&self, stream: &CudaQueue) -> Result<StreamInfo, BackingError> {
        self.0.identify(stream)
    }
    fn record(&self, stream: &CudaQueue) -> Result<CudaFence, BackingError> {
        self.0.record(stream)
    }
    fn has_passed(&self, _: &CudaFence) -> Result<bool, BackingError> {
        Ok(true)
    }
    fn stream_wait(&self, _: &CudaQueue, _: &CudaFence) -> Result<(), BackingError> {
        Ok(())
    }
    fn host_wait(&self, _: &CudaFence) -> Result<(), BackingError> {
        Ok(())
    }
    fn mapping(&self) -> Option<&dyn Mapping> {
        self.0.mapping()
    }
    fn stream_order(&self) -> Option<&dyn StreamOrder<CudaQueue>> {
        self.0.stream_order()
    }
    fn capture_id(&self, stream: &CudaQueue) -> Result<Option<u64>, BackingError> {
        self.0.capture_id(stream)
    }
}

// SAFETY: it is not, on purpose. The one test that uses this has the CPU overwrite bytes that the
// device has yet to read, and takes no slice of them.
unsafe impl HostMemory for Careless {
    fn host_pointer(&self, address: u64, bytes: usize) -> Result<NonNull<u8>, BackingError> {
        self.0.host_pointer(address, bytes)
    }
    fn wait_for_devices(&self) -> Result<(), BackingError> {
        self.0.wait_for_devices()
    }
}
