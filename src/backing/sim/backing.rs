//! The simulated device as a pool sees it.

use std::ptr::NonNull;
use std::time::Duration;

use super::memory::ALIGNMENT;
use super::{Call, GRANULE, SimDevice, SimFence, SimStream, prices};
use crate::backing::{
    Advice, AllStreams, Backing, HostMemory, Location, Mapping, MemoryKind, Notices, Properties,
    Result, StreamInfo, StreamOrder,
};
use crate::size::rounded;

impl Backing for SimDevice {
    type Stream = SimStream;
    type Fence = SimFence;

    fn properties(&self) -> Properties {
        let options = &self.options;
        Properties {
            name: format!("sim:{} (simulated, {})", self.ordinal, rounded(options.capacity)),
            capacity: options.capacity,
            alignment: ALIGNMENT,
            granule: GRANULE,
            free_waits: options.free_waits,
            host_visible: options.host_visible,
            kind: options.memory,
            lost_at_fork: true,
            margin: options.margin,
        }
    }

    /// It is no [`Call`], so it is neither counted nor priced, and uses up no injected fault.
    fn check_not_lost(&self) -> Result<()> {
        self.machine.check_process()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.call(Call::FreeBytes, |machine| {
            let device = &mut machine.devices[self.ordinal];
            device.driver_time += prices::FREE_BYTES.of(0);
            Ok(match device.options.memory {
                MemoryKind::Managed => device.options.capacity.saturating_sub(device.touched),
                _ => device.memory.available(),
            })
        })
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.call(Call::Allocate, |machine| machine.allocate(self.ordinal, bytes))
    }

    unsafe fn free(&self, address: u64, bytes: usize) -> Result<()> {
        self.call(Call::Free, |machine| machine.free(self.ordinal, address, bytes, None))
    }

    fn identify(&self, stream: &SimStream) -> Result<StreamInfo> {
        self.check_stream(&*self.machine()?, stream)?;
        Ok(StreamInfo::new(stream.id as u64))
    }

    fn record(&self, stream: &SimStream) -> Result<SimFence> {
        self.call(Call::Record, |machine| {
            self.check_eager(machine, stream)?;
            Ok(self.fence(machine.queues.end(stream.id)))
        })
    }

    fn has_passed(&self, fence: &SimFence) -> Result<bool> {
        self.call(Call::HasPassed, |machine| {
            self.check_machine(&fence.machine).map(|()| machine.queues.is_done(fence.step))
        })
    }

    fn stream_wait(&self, stream: &SimStream, fence: &SimFence) -> Result<()> {
        self.call(Call::StreamWait, |machine| {
            self.check_eager(machine, stream)?;
            self.check_machine(&fence.machine).map(|()| machine.queues.wait(stream.id, fence.step))
        })
    }

    fn host_wait(&self, fence: &SimFence) -> Result<()> {
        self.call(Call::HostWait, |machine| {
            self.check_machine(&fence.machine)?;
            machine.queues.stalls.check_host_wait(fence.step)?;
            machine.queues.finish(fence.step);
            Ok(())
        })
    }

    fn host_wait_within(&self, fence: &SimFence, _: Duration) -> Result<Option<Duration>> {
        self.call(Call::HostWait, |machine| {
            self.check_machine(&fence.machine)?;
            if machine.queues.stalls.hold(fence.step) {
                return Ok(None);
            }
            machine.queues.finish(fence.step);
            let (left, each) = &mut machine.devices[self.ordinal].slow_waits;
            let time = if *left > 0 { *each } else { Duration::ZERO };
            *left = left.saturating_sub(1);
            Ok(Some(time))
        })
    }

    fn clock(&self) -> Option<Duration> {
        self.with_state(|device| Some(device.program_time?.saturating_add(device.driver_time)))
    }

    fn all_streams(&self) -> Option<&dyn AllStreams<SimFence>> {
        Some(self)
    }

    fn notices(&self) -> Option<&dyn Notices<SimStream>> {
        Some(self)
    }

    fn mapping(&self) -> Option<&dyn Mapping> {
        self.options.mapping.then_some(self)
    }

    fn stream_order(&self) -> Option<&dyn StreamOrder<SimStream>> {
        self.options.stream_ordered.then_some(self)
    }

    unsafe fn copy(&self, from: u64, to: u64, bytes: usize, stream: &SimStream) -> Result<()> {
        self.call(Call::Copy, |machine| {
            self.check_stream(machine, stream)?;
            machine.launch(stream, from, bytes, false)?;
            machine.launch(stream, to, bytes, true)
        })
    }

    fn capture_id(&self, stream: &SimStream) -> Result<Option<u64>> {
        self.call(Call::CaptureId, |machine| {
            self.check_stream(machine, stream).map(|()| machine.captures.id(stream.id))
        })
    }

    fn expect_capture(&self, _: &SimStream, expected: bool) {
        let Ok(mut machine) = self.machine() else { return };
        let count = &mut machine.captures.expected;
        *count = if expected { *count + 1 } else { count.saturating_sub(1) };
    }

    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        self.call(Call::Fill, |machine| machine.fill(self.ordinal, address, bytes, value))
    }

    unsafe fn read(&self, address: u64, target: &mut [u8]) -> Result<()> {
        self.call(Call::Read, |machine| machine.read(self.ordinal, address, target))
    }

    fn prefetch(&self, address: u64, bytes: usize, to: Location, stream: &SimStream) -> Result<()> {
        self.call(Call::Prefetch, |machine| {
            self.check_stream(machine, stream)?;
            if machine.captures.id(stream.id).is_some() {
                return Ok(());
            }
            let region = machine.devices[self.ordinal].managed_region(address, bytes)?;
            // A prefetch races with nothing, but the memory must not be freed before it is done.
            let work = machine.queues.enqueue(stream.id);
            region.users.add(work, &machine.queues);
            region.prefetched = Some(to);
            Ok(())
        })
    }

    fn advise(&self, address: u64, bytes: usize, advice: Advice, holds: bool) -> Result<()> {
        self.call(Call::Advise, |machine| {
            let region = machine.devices[self.ordinal].managed_region(address, bytes)?;
            region.advice.retain(|given| match (given, advice) {
                (Advice::PreferredLocation(_), Advice::PreferredLocation(_)) => false,
                _ => *given != advice,
            });
            region.advice.extend(holds.then_some(advice));
            Ok(())
        })
    }
}

impl StreamOrder<SimStream> for SimDevice {
    fn allocate_on(&self, bytes: usize, stream: &SimStream) -> Result<u64> {
        self.call(Call::AllocateOn, |machine| {
            self.check_eager(machine, stream)?;
            let address = machine.allocate(self.ordinal, bytes)?;
            // The allocation is queued as a write, so that work that does not wait for it races.
            machine.launch(stream, address, bytes, true)?;
            Ok(address)
        })
    }

    unsafe fn free_on(&self, address: u64, bytes: usize, stream: &SimStream) -> Result<()> {
        self.call(Call::FreeOn, |machine| {
            self.check_eager(machine, stream)?;
            machine.free(self.ordinal, address, bytes, Some(stream.id))
        })
    }

    fn release_freed(&self) -> Result<()> {
        self.call(Call::ReleaseFreed, |_| Ok(()))
    }
}

// SAFETY: each allocation has contents of its own on the heap, from the first request for them
// until its free. Simulated work never touches them, so no fence can be too early.
unsafe impl HostMemory for SimDevice {
    fn host_pointer(&self, address: u64, bytes: usize) -> Result<NonNull<u8>> {
        self.machine()?.devices[self.ordinal].host_pointer(address, bytes)
    }

    fn wait_for_devices(&self) -> Result<()> {
        self.call(Call::WaitForDevices, |machine| {
            machine.captures.check_none()?;
            machine.wait_for_all(self.ordinal)
        })
    }
}
