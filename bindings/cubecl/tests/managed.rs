//! The storage under CubeCL's own `MemoryManagement`, on the simulated device. Each tensor is
//! written on its stream, so the device notices any reuse that is out of order.

use std::ptr::without_provenance_mut;

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::{
    Cleanup, ErrorGraph, ManagedMemoryHandle, MemoryAllocationMode, MemoryConfiguration,
    MemoryManagement, MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::IoError;
use cubecl_server::storage::ComputeStorage;
use pagepool::backing::sim::{Call, Fault, SimDevice, SimStream};
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Config, Usage};
use pagepool_cubecl::{PoolStorage, Resource};

const MIB: u64 = 1 << 20;

/// Fails its test at the end if anything broke the device's rules.
struct Device(RawPool<SimDevice>);

/// What a CubeCL runtime keeps for each stream.
struct Lane {
    memory: MemoryManagement<PoolStorage<SimDevice>>,
    errors: ErrorGraph,
    queue: SimStream,
}

impl Device {
    fn new(settings: &str) -> Self {
        let config = settings.parse::<Config>().unwrap().with_alignment(512);
        Self(RawPool::new(SimDevice::default(), &config.with_undeclared_use(true)).unwrap())
    }

    fn sim(&self) -> &SimDevice {
        self.0.pool().backing()
    }

    fn usage(&self) -> Usage {
        self.0.pool().stats().total
    }

    fn lane(&self, handle: usize, mode: MemoryAllocationMode) -> Lane {
        // SAFETY: it is given to a simulated device only.
        let stream = unsafe { RawStream::new(without_provenance_mut(handle)) };
        let storage = PoolStorage::new(&self.0, stream).unwrap();
        let properties = MemoryDeviceProperties::new(20 << 30, storage.alignment() as u64);
        let memory = MemoryManagement::from_configuration(
            storage,
            &properties.with_max_memory(80 << 30),
            MemoryConfiguration::ExclusivePages,
            Default::default(),
            MemoryManagementOptions::new("test").mode(mode),
        );
        let queue = self.0.stream(stream).unwrap().queue().clone();
        Lane { memory, errors: ErrorGraph::default(), queue }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.sim().breaches().is_empty(),
            "{:?}",
            self.sim().breaches()
        );
    }
}

impl Lane {
    fn tensor(&mut self, bytes: u64) -> Result<ManagedMemoryHandle, IoError> {
        let place = self.memory.reserve(bytes, PageUpdate::Allow, &mut self.errors)?;
        let tensor = ManagedMemoryHandle::new();
        self.memory.bind(place, tensor.clone(), 0, &mut self.errors)?;
        let Resource { address, size, .. } = self.resource(&tensor, None);
        assert_eq!((address % 512, size), (0, bytes));
        if bytes > 0 {
            self.queue.write(address, bytes as usize).unwrap();
        }
        Ok(tensor)
    }

    fn resource(&mut self, tensor: &ManagedMemoryHandle, offset: Option<u64>) -> Resource {
        self.memory.get_resource(tensor.clone().binding(), offset, offset).unwrap()
    }

    fn clean_up(&mut self) {
        self.memory.cleanup(Cleanup::Explicit, &mut self.errors);
    }
}

/// The peak of reserved bytes over that of the tensors, in steps whose lengths vary.
fn waste_in_training(mode: MemoryAllocationMode) -> f64 {
    let (device, mut peak) = (Device::new(""), 0);
    let mut lane = device.lane(1, mode);
    for step in 0..40 {
        let length = 64 + step * 211 % 449;
        let sizes = [length * 32_768, length * length * 512, length * 131_072, length * 64];
        let activations: Vec<_> =
            sizes.repeat(24).into_iter().map(|bytes| lane.tensor(bytes).unwrap()).collect();
        peak = peak.max(24 * sizes.iter().sum::<u64>());
        drop(activations);
        device.sim().synchronize();
    }
    lane.clean_up();
    assert_eq!((lane.memory.bytes_allocated(), device.usage().live.now), (0, 0));
    device.usage().reserved.peak as f64 / peak as f64
}

#[test]
fn in_dedicated_mode_it_reserves_little_more_than_the_tensors_and_under_cubecls_pages_much() {
    let waste =
        [MemoryAllocationMode::Dedicated, MemoryAllocationMode::Auto].map(waste_in_training);
    assert!(waste[0] <= 1.05 && waste[1] > 1.25, "{waste:?}");
}

#[test]
fn a_view_of_a_tensor_is_its_part_of_the_buffer() {
    let device = Device::new("");
    let mut lane = device.lane(1, MemoryAllocationMode::Dedicated);
    let tensor = lane.tensor(4000).unwrap();
    let (whole, part) = (lane.resource(&tensor, None), lane.resource(&tensor, Some(512)));
    assert_eq!((part.address, part.size), (whole.address + 512, 4000 - 2 * 512));
    lane.tensor(0).unwrap();
}

#[test]
fn one_stream_gets_the_memory_of_another_only_after_all_work_on_it() {
    let device = Device::new("limit=128MiB");
    let [mut first, reader, mut third] =
        [1, 2, 3].map(|handle| device.lane(handle, MemoryAllocationMode::Dedicated));
    let tensor = first.tensor(100 * MIB).unwrap();
    reader.queue.wait_for(&first.queue).unwrap();
    reader.queue.read(first.resource(&tensor, None).address, 100 << 20).unwrap();
    drop(tensor);
    first.clean_up();
    third.tensor(100 * MIB).unwrap();
}

#[test]
fn running_out_is_the_error_that_cubecl_retries_and_a_failure_keeps_its_cause() {
    let device = Device::new("limit=128MiB");
    let mut lane = device.lane(1, MemoryAllocationMode::Dedicated);
    device.sim().inject(Fault::on(Call::CreateChunk));
    let failure = lane.tensor(MIB).unwrap_err();
    assert!(matches!(&failure, IoError::Unknown { description, .. } if !description.is_empty()));

    let held = lane.tensor(100 * MIB).unwrap();
    assert!(
        matches!(lane.tensor(50 * MIB), Err(IoError::OutOfMemory { size, .. }) if size == 50 * MIB)
    );
    drop(held);
    lane.tensor(50 * MIB).unwrap();
}

#[test]
fn deallocated_memory_is_held_until_the_flush_and_the_rest_until_the_drop() {
    let device = Device::new("");
    let mut storage = PoolStorage::new(&device.0, RawStream::LEGACY).unwrap();
    let (first, _second) = (storage.alloc(MIB).unwrap(), storage.alloc(2 * MIB).unwrap());
    storage.dealloc(first.id);
    storage.dealloc(first.id);
    assert!(matches!(storage.get(&first), Err(IoError::StorageHandleNotFound { .. })));
    assert_eq!((storage.bytes_allocated(), device.usage().live.now), (3 * MIB, 3 << 20));
    storage.flush();
    assert_eq!((storage.bytes_allocated(), device.usage().live.now), (2 * MIB, 2 << 20));
    drop(storage);
    assert_eq!(device.usage().live.now, 0);
}
