//! The simulated device's own rules, and the conformance suite.

use std::time::Duration;

use pagepool::backing::conformance::Suite;
use pagepool::backing::cuda::Cuda;
use pagepool::backing::sim::{Call, Fault, SimDevice, SimFence, SimOptions, SimStream};
use pagepool::backing::{AllStreams, Mapping, Properties, StreamInfo};
use pagepool::{Backing, BackingError, MemoryKind};

use crate::support::quirky::{Quirk, Quirky};
use crate::support::{GIB, KIB, MIB, device_with, pool_on};

fn suite<B: Backing<Stream = SimStream> + Clone>(backing: B, device: &SimDevice) -> Suite<B> {
    Suite::new(backing, [device.new_stream(), device.new_stream()]).with_stall(|stream| {
        stream.write(0, 0).unwrap();
        || ()
    })
}

#[test]
fn the_simulated_device_conforms_within_48_mib() {
    let variants: [fn(&mut SimOptions); 7] = [
        |_| (),
        |o| o.mapping = false,
        |o| o.free_waits = false,
        |o| o.host_visible = true,
        |o| o.stream_ordered = true,
        |o| o.context_fence = false,
        |o| o.host_memory = 0,
    ];
    for memory in [MemoryKind::Device, MemoryKind::Managed, MemoryKind::Pinned] {
        for variant in variants {
            let device = device_with(|options| {
                (options.capacity, options.memory) = (48 * MIB, memory);
                variant(options);
            });
            suite(device.clone(), &device).with_host_memory().run().unwrap();
            assert_eq!(
                (device.used_bytes(), device.host_bytes(), device.breaches()),
                (0, 0, vec![])
            );
        }
    }
}

#[test]
fn the_suite_names_what_a_backing_gets_wrong() {
    for (quirk, problem) in [
        (Quirk::Overlaps, "two allocations overlap"),
        (Quirk::OverstatesAlignment, "not aligned"),
        (Quirk::HidesFromTheHost, "must be host_visible"),
        (Quirk::OneId, "share an id"),
        (Quirk::FencesPassAtOnce, "passed ahead of the work"),
        (Quirk::SkipsStreamWaits, "did not wait"),
    ] {
        let device = SimDevice::default();
        let failure = suite(Quirky(device.clone(), quirk), &device).run().unwrap_err();
        assert!(failure.to_string().contains(problem), "{failure}");
    }
}

#[test]
fn the_simulated_device_conforms_with_work_that_cannot_finish() {
    let device = SimDevice::default();
    let suite = Suite::new(device.clone(), [device.new_stream(), device.new_stream()]);
    let suite = suite.with_stall(|stream| {
        let stall = stream.stall();
        || drop(stall)
    });
    suite.run().unwrap();
    assert_eq!(device.breaches(), [""; 0]);
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    EndsWaitsEarly,
    GivesUpWaits,
    SkipsWaitsForAll,
    FencesOneStream,
    IgnoresCaptures,
}

/// A backing with a flaw in its bounded wait or its calls on all streams.
#[derive(Clone)]
struct Flawed(SimDevice, Flaw);

impl Backing for Flawed {
    type Stream = SimStream;
    type Fence = SimFence;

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
        // SAFETY: the caller's promises are passed on.
        unsafe { self.0.free(address, bytes) }
    }
    fn identify(&self, stream: &SimStream) -> Result<StreamInfo, BackingError> {
        self.0.identify(stream)
    }
    fn record(&self, stream: &SimStream) -> Result<SimFence, BackingError> {
        self.0.record(stream)
    }
    fn has_passed(&self, fence: &SimFence) -> Result<bool, BackingError> {
        self.0.has_passed(fence)
    }
    fn stream_wait(&self, stream: &SimStream, fence: &SimFence) -> Result<(), BackingError> {
        self.0.stream_wait(stream, fence)
    }
    fn host_wait(&self, fence: &SimFence) -> Result<(), BackingError> {
        self.0.host_wait(fence)
    }
    fn host_wait_within(
        &self,
        fence: &SimFence,
        patience: Duration,
    ) -> Result<Option<Duration>, BackingError> {
        match self.1 {
            Flaw::EndsWaitsEarly => Ok(Some(Duration::ZERO)),
            Flaw::GivesUpWaits => Ok(None),
            _ => self.0.host_wait_within(fence, patience),
        }
    }
    fn expect_capture(&self, stream: &SimStream, expected: bool) {
        self.0.expect_capture(stream, expected && self.1 != Flaw::IgnoresCaptures);
    }
    fn all_streams(&self) -> Option<&dyn AllStreams<SimFence>> {
        Some(self)
    }
}

impl AllStreams<SimFence> for Flawed {
    fn can_record_all(&self) -> bool {
        true
    }
    fn record_all(&self) -> Result<SimFence, BackingError> {
        match self.1 {
            Flaw::FencesOneStream => self.0.record(&self.0.new_stream()),
            _ => self.0.record_all(),
        }
    }
    fn wait_for_all(&self) -> Result<(), BackingError> {
        if self.1 == Flaw::SkipsWaitsForAll { Ok(()) } else { self.0.wait_for_all() }
    }
}

#[test]
fn the_suite_names_flaws_in_bounded_waits_and_calls_on_all_streams() {
    for (flaw, problem) in [
        (Flaw::EndsWaitsEarly, "ended ahead of its fence"),
        (Flaw::GivesUpWaits, "gave up on a fence that has passed"),
        (Flaw::SkipsWaitsForAll, "left work pending"),
        (Flaw::FencesOneStream, "missed some work"),
        (Flaw::IgnoresCaptures, "did not answer `Capturing`"),
    ] {
        let device = SimDevice::default();
        let failure = suite(Flawed(device.clone(), flaw), &device).run().unwrap_err();
        assert!(failure.to_string().contains(problem), "{failure}");
    }
}

#[test]
fn a_stream_that_can_vanish_is_fenced_at_each_drop() {
    let device = SimDevice::default();
    let pool = pool_on(Quirky(device.clone(), Quirk::StreamsVanish), "");
    let write = |queue: &SimStream| {
        let buffer = pool.allocate(GIB, &pool.stream(queue.clone()).unwrap()).unwrap();
        queue.write(buffer.address(), GIB).unwrap();
        buffer.address()
    };
    let first = device.new_stream();
    let address = write(&first);
    first.destroy();
    assert_eq!(write(&device.new_stream()), address);
}

#[test]
fn a_large_allocation_that_comes_back_misaligned_is_padded() {
    let device = SimDevice::default();
    device.allocate(2 * MIB).unwrap();
    let pool = pool_on(Quirky(device.clone(), Quirk::OverstatesGranule), "alignment=16MiB");
    let queue = device.new_stream();
    let buffer = pool.allocate(32 * MIB, &pool.stream(queue.clone()).unwrap()).unwrap();
    assert_eq!(buffer.address() % (16 * MIB as u64), 0);
    queue.write(buffer.address(), buffer.len()).unwrap();
}

#[test]
fn a_missing_driver_or_gpu_is_an_error() {
    assert!(matches!(Cuda::new(4096), Err(BackingError::Unavailable(_))));
}

#[test]
fn allocations_are_rounded_and_packed_as_the_driver_does() {
    for (bytes, count, used) in
        [(1, 4096, 2), (513, 2049, 4), (MIB, 2, 2), (MIB + 1, 2, 4), (5 * MIB + 1, 1, 6)]
    {
        let device = SimDevice::new(6 * MIB);
        (0..count).for_each(|_| _ = device.allocate(bytes).unwrap());
        assert_eq!(device.used_bytes(), used * MIB);
        assert_eq!(device.allocate(4 * MIB + 1), Err(BackingError::OutOfMemory));
    }
}

#[test]
fn calls_cost_what_was_measured() {
    let device = SimDevice::default();
    let cost = |call: &dyn Fn()| {
        let before = device.driver_time();
        call();
        device.driver_time() - before
    };
    // SAFETY: the simulated device has no memory to misuse.
    let pair = |bytes| unsafe { device.free(device.allocate(bytes).unwrap(), bytes).unwrap() };
    assert_eq!(cost(&|| pair(2 * MIB)), Duration::from_micros(36 + 30));
    assert_eq!(cost(&|| pair(4 * GIB)), Duration::from_micros(296 + 1797));
    let (address, chunk) =
        (device.reserve_addresses(GIB).unwrap(), device.create_chunk(16 * MIB).unwrap());
    // SAFETY: as above.
    let remap = || unsafe {
        device.map(address, chunk, 16 * MIB).and(device.unmap(address, 16 * MIB)).unwrap()
    };
    assert_eq!(cost(&remap), Duration::from_micros(42));
}

#[test]
fn work_is_pending_until_something_waits_for_it() {
    let device = SimDevice::default();
    let (stream, other) = (device.new_stream(), device.new_stream());
    let passed = |stream| device.has_passed(&device.record(stream).unwrap()).unwrap();
    let address = device.allocate(KIB).unwrap();
    assert!(passed(&stream));
    stream.write(address, KIB).unwrap();
    other.wait_for(&stream).unwrap();
    assert!(!passed(&stream) && !passed(&other));
    other.synchronize();
    assert!(passed(&stream));

    stream.write(address, KIB).unwrap();
    // SAFETY: the simulated device has no memory to misuse.
    unsafe { device.free(address, KIB).unwrap() };
    assert!(passed(&stream), "a free waits for the device");
}

#[test]
fn devices_have_their_own_memory_and_work_but_can_wait_for_each_other() {
    let first = SimDevice::default();
    let second = first.add_device(&SimOptions::default());
    let (here, there) = (first.new_stream(), second.new_stream());
    let address = first.allocate(GIB).unwrap();
    assert_eq!(second.used_bytes(), 0);
    assert!(there.write(address, 1).is_err() && second.record(&here).is_err());

    here.write(address, 1).unwrap();
    let fence = first.record(&here).unwrap();
    second.synchronize();
    assert!(!first.has_passed(&fence).unwrap());
    second.stream_wait(&there, &fence).unwrap();
    second.synchronize();
    assert!(first.has_passed(&fence).unwrap());
}

#[test]
fn a_fault_strikes_the_calls_that_it_names() {
    let device = SimDevice::default();
    device.inject(Fault::on(Call::Allocate).after(1).times(2));
    let outcomes = [(); 4].map(|()| device.free_bytes().is_ok() && device.allocate(GIB).is_ok());
    assert_eq!(outcomes, [true, false, false, true]);
    assert_eq!(
        (device.used_bytes(), device.calls(Call::Allocate), device.breaches()),
        (2 * GIB, 4, vec![])
    );
}

#[test]
fn every_breach_is_refused_and_remembered() {
    const SIZE: usize = 4 * MIB;
    let device = device_with(|options| options.free_waits = false);
    let (stream, other, gone) = (device.new_stream(), device.new_stream(), device.new_stream());
    let (block, range, chunk) = (
        device.allocate(SIZE).unwrap(),
        device.reserve_addresses(GIB).unwrap(),
        device.create_chunk(SIZE).unwrap(),
    );
    let (alias, vacant) = (range + 16 * MIB as u64, range + 64 * MIB as u64);
    gone.destroy();
    // SAFETY: the simulated device has no memory to misuse.
    let attempts = unsafe {
        device.map(range, chunk, SIZE).and(device.map(alias, chunk, SIZE)).unwrap();
        stream.write(block, SIZE).and(stream.write(range + 100, 1)).unwrap();
        other.write(alias, 100).unwrap();
        [
            (device.allocate(0).map(drop), "zero bytes"),
            (device.free(block + 512, SIZE), "no allocation"),
            (device.free(block, 1), "no allocation"),
            (device.free(range, SIZE), "no allocation"),
            (device.free(block, SIZE), "queued work"),
            (stream.write(block, SIZE + 1), "not allocated"),
            (stream.read(range + 200, SIZE), "not allocated"),
            (other.read(block + 7, 1), "race"),
            (other.write(alias + 100, 1), "race"),
            (gone.write(0, 0), "destroyed"),
            (stream.wait_for(&gone), "destroyed"),
            (device.record(&gone).map(drop), "destroyed"),
            (device.create_chunk(MIB).map(drop), "granule"),
            (device.map(vacant + 4096, chunk, SIZE), "not aligned"),
            (device.map(range + GIB as u64, chunk, SIZE), "not reserved"),
            (device.map(range + 2 * MIB as u64, chunk, SIZE), "over another"),
            (device.map(vacant, chunk, SIZE / 2), "no whole chunk"),
            (device.unmap(vacant, SIZE), "no mapping"),
            (device.unmap(range, SIZE / 2), "no mapping"),
            (device.unmap(range, SIZE), "queued work"),
            (device.release_chunk(chunk, SIZE), "is mapped"),
            (device.release_addresses(range, GIB), "chunks mapped"),
            (device.release_addresses(range, SIZE), "no reservation"),
        ]
    };
    assert_eq!(device.breaches().len(), attempts.len());
    for (outcome, rule) in attempts {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(rule), "{error}");
    }
}
