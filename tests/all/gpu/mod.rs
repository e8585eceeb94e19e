//! Tests on a real GPU. Run them with `cargo test --release -- --ignored`.
//!
//! They need an otherwise idle GPU with 24 GiB free, and cuBLAS. Most run on the stand-in driver
//! too.

/// Makes two tests of each function: one for a GPU, and one for the stand-in driver.
macro_rules! on_gpu_and_stand_in {
    ($($name:ident),+) => {
        mod on_gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                super::$name(&super::Gpu::take());
            }
        )+}

        #[cfg(target_os = "linux")]
        mod on_stand_in {$(
            #[test]
            fn $name() {
                use crate::stand_in::driver::{MODERN, with};
                with(&[MODERN], |_| super::$name(&super::Gpu::take()));
            }
        )+}
    };
}

mod beside;
mod compare;
mod graphs;
pub mod green;
mod host_chunks;
mod host_copies;
pub mod memory;
mod ordering;
mod pointers;
#[cfg(unix)]
mod process;
mod regions;
pub mod rig;
mod soak;
mod spill;
pub mod typed;
mod typed_graphs;
mod typed_ordering;

use std::sync::Arc;
use std::thread;

use pagepool::backing::cuda::cudarc::driver::{CudaStream, result};
use pagepool::backing::cuda::{Cuda, CudaQueue};
use pagepool::trace::{Replay, Trace};
use pagepool::{Backing, BackingError, Buffer, Error, Pool};

use self::rig::{Gpu, LONG, copy, fill, holds, is_busy};
use crate::support::{GIB, KIB, MIB, SOURCES, bundled_traces, config, pool_on};

fn take<B>(pool: &Pool<B>, queue: &Arc<CudaStream>, bytes: usize) -> Buffer<B>
where
    B: Backing<Stream = CudaQueue>,
{
    pool.allocate(bytes, &pool.stream(queue).unwrap()).unwrap()
}

#[test]
#[ignore = "needs a GPU with 24 GiB free"]
fn every_trace_verifies_and_the_driver_agrees_on_what_is_reserved() {
    let gpu = Gpu::take();
    for path in bundled_traces() {
        let trace = Trace::open(&path).unwrap();
        for source in SOURCES {
            let report =
                Replay::new(&trace, &config(source)).verify(true).on_cuda(&gpu.device).unwrap();
            let (ours, drivers) =
                (report.stats.total.reserved.peak, report.observed_peak_bytes.unwrap());
            println!("{} {source}: reserved {ours}, cuMemGetInfo {drivers}", path.display());
            // The driver also takes memory for page tables.
            assert!(report.verified && ours.abs_diff(drivers) <= ours / 200);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_comes_back_from_threads_without_a_context_which_still_have_none() {
    let gpu = Gpu::take();
    let queue = gpu.queue();
    for source in SOURCES {
        let pool = gpu.pool(source);
        let (stream, last_reference) = (pool.stream(&queue).unwrap(), gpu.queue());
        let free = gpu.device.free_bytes().unwrap();
        let work = || {
            Cuda::new(0).unwrap();
            drop(CudaQueue::from(last_reference));
            let buffers = [KIB, 3 * MIB, GIB].map(|bytes| pool.allocate(bytes, &stream).unwrap());
            assert!(free - pool.backing().free_bytes().unwrap() > GIB);
            drop(buffers);
            pool.trim().unwrap();
            assert_eq!(result::ctx::get_current().unwrap(), None);
        };
        thread::scope(|scope| scope.spawn(work).join().unwrap());
        assert_eq!(gpu.device.free_bytes().unwrap(), free);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn it_works_in_an_applications_own_context_and_refuses_streams_of_another() {
    let gpu = Gpu::take();
    let (foreign, context) = (gpu.queue(), gpu.second_context());
    for source in SOURCES {
        let pool = pool_on(Cuda::on_context(context.clone()).unwrap(), source);
        assert!(matches!(pool.stream(&foreign), Err(Error::Backing(_))));
        let queue = context.default_stream();
        let buffer = take(&pool, &queue, 5 * MIB);
        fill(&queue, &buffer, 9);
        assert!(holds(&buffer, 9));
        let refused = pool.backing().allow_peer(gpu.device.context());
        assert!(matches!(refused, Err(BackingError::Unavailable(_))));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_move_while_a_long_kernel_writes_to_them_at_the_old_address() {
    let gpu = Gpu::take();
    let main = gpu.queue();
    for taker in [main.clone(), gpu.queue()] {
        let pool = gpu.pool("source=arena, cross_stream=grow, chunk_size=16MiB, limit=1200MiB");
        let [result, old, wall] = [475, 475, 30].map(|mib| take(&pool, &main, mib * MIB));
        fill(&main, &wall, 7);
        gpu.slow_fill(&main, &old, 1, LONG);
        copy(&main, &old, &result);
        let old_range = old.address()..old.address() + old.len() as u64;
        drop(old);

        let new = take(&pool, &taker, 600 * MIB);
        // A chance for the pool to unmap too early.
        pool.sweep().unwrap();
        fill(&taker, &new, 2);
        let stats = pool.stats();
        assert!(is_busy(&main) && !old_range.contains(&new.address()));
        assert!(stats.chunk_moves >= 18 && stats.host_waits == 0, "{stats}");
        assert!(holds(&result, 1) && holds(&wall, 7) && holds(&new, 2));

        pool.trim().unwrap();
        assert!(holds(&wall, 7) && holds(&new, 2));
    }
}
