//! Chunks of host memory among the device's own.

use pagepool::{Backing, BackingError};

use super::rig::{Gpu, LONG, copy, holds};
use super::take;
use crate::support::MIB;

on_gpu_and_stand_in!(
    a_kernel_writes_across_a_device_chunk_and_a_host_chunk,
    more_than_the_host_has_is_refused
);

fn a_kernel_writes_across_a_device_chunk_and_a_host_chunk(gpu: &Gpu) {
    const SIZE: usize = 32 * MIB;
    let (mapping, pool, queue) = (gpu.device.mapping().unwrap(), gpu.pool(""), gpu.queue());
    mapping.room_for_host_chunks().unwrap();
    let seen = take(&pool, &queue, 2 * SIZE);
    let start = mapping.reserve_addresses(2 * SIZE).unwrap();
    let on_device = mapping.create_chunk(SIZE).unwrap();
    let free = gpu.device.free_bytes().unwrap();
    let on_host = mapping.create_host_chunk(SIZE).unwrap();
    assert!(gpu.device.free_bytes().unwrap() + SIZE / 2 > free, "it took the device's memory");

    for (byte, chunks) in [(1, [on_device, on_host]), (2, [on_host, on_device])] {
        let places = [start, start + SIZE as u64];
        for (address, chunk) in places.into_iter().zip(chunks) {
            // SAFETY: the chunk is live, and the addresses are reserved and vacant.
            unsafe { mapping.map(address, chunk, SIZE) }.unwrap();
        }
        gpu.slow_fill(&queue, (start, 2 * SIZE), byte, LONG / 100);
        copy(&queue, (start, 2 * SIZE), &seen);
        assert!(holds(&seen, byte));
        for address in places {
            // SAFETY: it was mapped above, and `holds` has waited for the device.
            unsafe { mapping.unmap(address, SIZE) }.unwrap();
        }
    }
    // SAFETY: nothing is mapped any more.
    unsafe {
        mapping.release_chunk(on_device, SIZE).and(mapping.release_chunk(on_host, SIZE)).unwrap();
        mapping.release_addresses(start, 2 * SIZE).unwrap();
    }
}

fn more_than_the_host_has_is_refused(gpu: &Gpu) {
    let refused = gpu.device.mapping().unwrap().create_host_chunk(1 << 50);
    assert_eq!(refused, Err(BackingError::OutOfMemory));
}
