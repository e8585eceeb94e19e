//! A GPU that shares the host's memory, whose driver counts the page cache as used.

use pagepool::backing::cuda::CudaOptions;
use pagepool::{Backing, Error};

use super::driver;
use crate::gpu::rig::Gpu;
use crate::support::{MIB, pool_on};

#[test]
fn the_page_cache_counts_as_free_only_on_an_integrated_gpu() {
    driver::with(&["13000 little-free integrated", "13000 little-free"], |setup| {
        let (gpu, is_integrated) = (Gpu::take(), setup.contains("integrated"));
        let (free, capacity) = (gpu.device.free_bytes().unwrap(), gpu.device.properties().capacity);
        assert!(free <= capacity && (free > 16 * MIB) == is_integrated, "{free}");

        let managed = pool_on(gpu.open(CudaOptions::managed()), "");
        match managed.allocate(96 * MIB, &managed.stream(gpu.queue()).unwrap()) {
            Err(Error::OutOfMemory(_)) => assert!(!is_integrated),
            outcome => assert!(outcome.is_ok() && is_integrated, "{outcome:?}"),
        }
        if is_integrated {
            let arena = gpu.pool("source=arena");
            arena.allocate(96 * MIB, &arena.stream(gpu.queue()).unwrap()).unwrap();
        }
    });
}
