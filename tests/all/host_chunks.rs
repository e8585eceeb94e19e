//! The simulated device's chunks of host memory.

use pagepool::backing::Mapping;
use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{Backing, BackingError, MemoryKind};

use crate::support::{GIB, MIB, device_with};

const SIZE: usize = 32 * MIB;

#[test]
fn they_take_the_hosts_memory_and_none_of_the_devices() {
    let device = device_with(|options| (options.capacity, options.host_memory) = (SIZE, 2 * SIZE));
    device.room_for_host_chunks().unwrap();
    let chunks = [(); 2].map(|()| device.create_host_chunk(SIZE).unwrap());
    assert_eq!(device.create_host_chunk(2 * MIB), Err(BackingError::OutOfMemory));
    assert_eq!((device.host_bytes(), device.used_bytes()), (2 * SIZE, 0));
    assert_eq!(device.free_bytes(), Ok(SIZE));

    // SAFETY: the simulated device has no memory to misuse.
    unsafe { device.release_chunk(chunks[0], SIZE) }.unwrap();
    assert_eq!((device.host_bytes(), device.used_bytes()), (SIZE, 0));
    device.inject(Fault::on(Call::CreateHostChunk));
    assert!(device.create_host_chunk(SIZE).is_err() && device.host_bytes() == SIZE);
    device.create_host_chunk(SIZE).unwrap();
    assert_eq!((device.calls(Call::CreateHostChunk), device.calls(Call::CreateChunk)), (5, 0));
    assert_eq!(device.breaches(), [""; 0]);
}

#[test]
fn work_may_span_both_kinds_and_races_on_either() {
    let device = SimDevice::default();
    let (stream, other) = (device.new_stream(), device.new_stream());
    let start = device.reserve_addresses(GIB).unwrap();
    let [second, alias] = [1, 4].map(|index| start + (index * SIZE) as u64);
    let (near, far) = (device.create_chunk(SIZE).unwrap(), device.create_host_chunk(SIZE).unwrap());
    for (address, chunk) in [(start, near), (second, far), (alias, far)] {
        // SAFETY: the simulated device has no memory to misuse.
        unsafe { device.map(address, chunk, SIZE) }.unwrap();
    }
    stream.write(start, 2 * SIZE).unwrap();
    assert!(other.read(alias, 1).unwrap_err().to_string().contains("race"));
    assert!(device.create_host_chunk(MIB).unwrap_err().to_string().contains("granule"));
}

#[test]
fn they_cost_what_pinning_does() {
    let (device, pinned) = (SimDevice::default(), device_with(|o| o.memory = MemoryKind::Pinned));
    let (chunk, address) =
        (device.create_host_chunk(SIZE).unwrap(), pinned.allocate(SIZE).unwrap());
    assert_eq!(device.driver_time(), pinned.driver_time());
    // SAFETY: the simulated device has no memory to misuse.
    unsafe { device.release_chunk(chunk, SIZE).and(pinned.free(address, SIZE)) }.unwrap();
    assert_eq!(device.driver_time(), pinned.driver_time());
}

#[test]
fn a_device_without_them_says_so() {
    let device = device_with(|options| options.host_memory = 0);
    let refusal = device.room_for_host_chunks().unwrap_err();
    assert!(matches!(refusal, BackingError::Unavailable(_)));
    assert_eq!(device.create_host_chunk(SIZE), Err(refusal));
    assert_eq!(device.breaches(), [""; 0]);
}
