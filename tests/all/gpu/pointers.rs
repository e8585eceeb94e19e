//! Whose pointer is this, for each way that the driver gives out memory.

use std::thread;

use pagepool::backing::cuda::cudarc::driver::result;
use pagepool::backing::cuda::{CudaOptions, PointerInfo};
use pagepool::{Backing, HostBuffer, MemoryKind};

use super::memory::every_backing;
use super::rig::Gpu;
use super::take;
use crate::support::{KIB, MIB, pool_on};

on_gpu_and_stand_in!(
    an_ordinary_host_pointer_is_an_answer,
    foreign_memory_of_each_kind_is_identified,
    foreign_mapped_memory_is_its_run_of_mappings,
    the_pools_own_memory_is_identified_to_the_page
);

/// Asks on a thread that has no context, and must have none afterwards.
fn check(
    gpu: &Gpu,
    ask: impl Fn(u64) -> PointerInfo + Sync,
    kind: MemoryKind,
    base: u64,
    size: usize,
) {
    let look = || {
        let answers = [0, 12_345 % size, size - 1].map(|offset| ask(base + offset as u64));
        assert_eq!(result::ctx::get_current().unwrap(), None);
        answers
    };
    for info in thread::scope(|scope| scope.spawn(look).join().unwrap()) {
        assert_eq!((info.kind, info.device, info.base, info.size), (kind, Some(0), base, size));
        assert_eq!(info.context(), Some(gpu.device.context().cu_ctx()));
        assert_eq!(info.pci_bus_id, gpu.device.device_info().pci_bus_id);
        assert_eq!(info.pci_bus_id.unwrap().split(':').count(), 3);
    }
}

fn an_ordinary_host_pointer_is_an_answer(gpu: &Gpu) {
    let heap = vec![0_u8; 2 * MIB];
    for address in [heap.as_ptr().addr() as u64, 0, u64::MAX] {
        let info = gpu.pool("").pointer_info(address).unwrap();
        assert_eq!((info.kind, info.device, info.context()), (MemoryKind::Pageable, None, None));
        assert_eq!((info.base, info.size, info.pooled), (address, 0, false));
    }
}

fn foreign_memory_of_each_kind_is_identified(gpu: &Gpu) {
    let pool = gpu.pool("");
    let ask = |address| Some(pool.pointer_info(address).unwrap()).filter(|i| !i.pooled).unwrap();
    for backing in every_backing().into_iter().map(|options| gpu.open(options)) {
        println!("{}", backing.choice());
        let all = [2 * MIB, 2 * MIB, 4 * KIB].map(|size| (backing.allocate(size).unwrap(), size));
        for (address, size) in all {
            check(gpu, ask, backing.choice().kind, address, size);
        }
        // SAFETY: each was allocated above, and no work has used it.
        all.iter().for_each(|&(address, size)| unsafe { backing.free(address, size) }.unwrap());
    }
}

fn foreign_mapped_memory_is_its_run_of_mappings(gpu: &Gpu) {
    const CHUNK: usize = 2 * MIB;
    let mapping = gpu.device.mapping().unwrap();
    let start = mapping.reserve_addresses(64 * MIB).unwrap();
    let places = [1, 2, 3, 5].map(|slot| start + (slot * CHUNK) as u64);
    let chunk = mapping.create_chunk(CHUNK).unwrap();
    let ask = |address| PointerInfo::of(address).unwrap();
    // SAFETY: the chunk and the addresses were made above, and no work uses them.
    unsafe {
        places.iter().for_each(|&place| mapping.map(place, chunk, CHUNK).unwrap());
        check(gpu, ask, MemoryKind::Device, places[0], 3 * CHUNK);
        check(gpu, ask, MemoryKind::Device, places[3], CHUNK);
        places.iter().for_each(|&place| mapping.unmap(place, CHUNK).unwrap());
        mapping.release_chunk(chunk, CHUNK).unwrap();
        mapping.release_addresses(start, 64 * MIB).unwrap();
    }
}

fn the_pools_own_memory_is_identified_to_the_page(gpu: &Gpu) {
    let queue = gpu.queue();
    for backing in every_backing().into_iter().map(|options| gpu.open(options)) {
        let (kind, pool) = (backing.choice().kind, pool_on(backing, ""));
        let ask = |address| Some(pool.pointer_info(address).unwrap()).filter(|i| i.pooled).unwrap();
        for buffer in &[4 * KIB, 4 * MIB, 4 * KIB].map(|bytes| take(&pool, &queue, bytes)) {
            check(gpu, ask, kind, buffer.address(), buffer.len());
        }
    }

    // The CPU may have an address of its own for this kind.
    let pool = pool_on(gpu.open(CudaOptions::pinned().write_combined(true)), "");
    let buffer = HostBuffer::zeroed(&pool, 2 * MIB, &pool.stream(&queue).unwrap()).unwrap();
    let on_host = buffer.host_pointer().addr().get() as u64;
    assert!(pool.pointer_info(on_host).unwrap().pooled);
    check(gpu, |at| pool.pointer_info(at).unwrap(), MemoryKind::Pinned, on_host, 2 * MIB);
    check(gpu, |at| PointerInfo::of(at).unwrap(), MemoryKind::Pinned, on_host, 2 * MIB);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_a_second_context_comes_with_that_context_and_pinned_memory_serves_both() {
    let gpu = Gpu::take();
    let (pinned, second) = (gpu.open(CudaOptions::pinned()), gpu.second_context());
    let elsewhere = CudaOptions::device().on_context(second.clone()).unwrap();
    let (elsewhere, queue) = (pool_on(elsewhere, "source=direct"), second.default_stream());
    let foreign = take(&elsewhere, &queue, MIB);
    assert_eq!(PointerInfo::of(foreign.address()).unwrap().context(), Some(second.cu_ctx()));

    let pool = pool_on(pinned, "");
    let own = pool.stream(gpu.device.context().default_stream()).unwrap();
    let mut buffer = HostBuffer::zeroed(&pool, MIB, &own).unwrap();
    let write = |address| super::rig::fill(&queue, (address, MIB), 8);
    buffer.write_on(&pool.stream(&queue).unwrap(), write).unwrap();
    assert_eq!(buffer.to_vec::<u8>(..).unwrap(), vec![8; MIB]);
}
