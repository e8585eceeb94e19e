//! A backing that gets one thing wrong on purpose.

use std::ptr::NonNull;
use std::time::Duration;

use pagepool::backing::{HostMemory, Mapping, Properties, StreamInfo, StreamOrder};
use pagepool::{Backing, BackingError, MemoryKind};

use super::MIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    Overlaps,
    OverstatesAlignment,
    OverstatesGranule,
    HidesFromTheHost,
    OneId,
    FencesPassAtOnce,
    SkipsStreamWaits,
    StreamsVanish,
    /// Nothing but what all quirks have in common: it says nothing of captures, or of other code.
    Silent,
    /// A wait with a time limit takes 600 ms, though no real time goes by.
    Slow,
    /// Every fence seems to have passed, and no wait takes place. It is the control for tests of
    /// ordering. Only this quirk passes on the optional parts of a backing.
    Careless,
}

#[derive(Clone)]
pub struct Quirky<B>(pub B, pub Quirk);

impl<B: Backing> Backing for Quirky<B> {
    type Stream = B::Stream;
    type Fence = B::Fence;

    fn properties(&self) -> Properties {
        let mut properties = self.0.properties();
        match self.1 {
            Quirk::OverstatesAlignment => properties.alignment = 4096,
            Quirk::OverstatesGranule => properties.granule = 16 * MIB,
            Quirk::HidesFromTheHost => properties.kind = MemoryKind::Pinned,
            _ => {}
        }
        properties
    }
    fn free_bytes(&self) -> Result<usize, BackingError> {
        self.0.free_bytes()
    }
    fn allocate(&self, bytes: usize) -> Result<u64, BackingError> {
        self.0.allocate(if self.1 == Quirk::Overlaps { 1 } else { bytes })
    }
    unsafe fn free(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        // SAFETY: tests use it only where the free waits for the device, or the device is idle or
        // simulated.
        unsafe { self.0.free(address, bytes) }
    }
    fn identify(&self, stream: &B::Stream) -> Result<StreamInfo, BackingError> {
        let mut info =
            if self.1 == Quirk::OneId { StreamInfo::new(0) } else { self.0.identify(stream)? };
        info.fence_at_drop |= self.1 == Quirk::StreamsVanish;
        Ok(info)
    }
    fn record(&self, stream: &B::Stream) -> Result<B::Fence, BackingError> {
        self.0.record(stream)
    }
    fn has_passed(&self, fence: &B::Fence) -> Result<bool, BackingError> {
        Ok(matches!(self.1, Quirk::FencesPassAtOnce | Quirk::Careless)
            || self.0.has_passed(fence)?)
    }
    fn stream_wait(&self, stream: &B::Stream, fence: &B::Fence) -> Result<(), BackingError> {
        let skips = matches!(self.1, Quirk::SkipsStreamWaits | Quirk::Careless);
        if skips { Ok(()) } else { self.0.stream_wait(stream, fence) }
    }
    fn host_wait(&self, fence: &B::Fence) -> Result<(), BackingError> {
        if self.1 == Quirk::Careless { Ok(()) } else { self.0.host_wait(fence) }
    }
    fn host_wait_within(
        &self,
        fence: &B::Fence,
        patience: Duration,
    ) -> Result<Option<Duration>, BackingError> {
        let slow = Duration::from_millis(600);
        match self.1 {
            Quirk::Careless => Ok(Some(Duration::ZERO)),
            Quirk::Slow if patience < slow => Ok(None),
            Quirk::Slow => self.0.host_wait(fence).map(|()| Some(slow)),
            _ => self.0.host_wait_within(fence, patience),
        }
    }
    fn clock(&self) -> Option<Duration> {
        self.0.clock()
    }
    fn mapping(&self) -> Option<&dyn Mapping> {
        self.0.mapping().filter(|_| self.1 == Quirk::Careless)
    }
    fn stream_order(&self) -> Option<&dyn StreamOrder<B::Stream>> {
        self.0.stream_order().filter(|_| self.1 == Quirk::Careless)
    }
    fn is_capturing(&self, stream: &B::Stream) -> Result<bool, BackingError> {
        Ok(self.1 == Quirk::Careless && self.0.is_capturing(stream)?)
    }
    fn capture_id(&self, stream: &B::Stream) -> Result<Option<u64>, BackingError> {
        if self.1 == Quirk::Careless { self.0.capture_id(stream) } else { Ok(None) }
    }
}

// SAFETY: it is not, on purpose. The one test that uses this has the CPU overwrite bytes that the
// device has yet to read, and takes no slice of them.
unsafe impl<B: HostMemory> HostMemory for Quirky<B> {
    fn host_pointer(&self, address: u64, bytes: usize) -> Result<NonNull<u8>, BackingError> {
        self.0.host_pointer(address, bytes)
    }
    fn wait_for_devices(&self) -> Result<(), BackingError> {
        self.0.wait_for_devices()
    }
}
