//! A stream reads a buffer without `use_on`, and the buffer's own stream waits for the reader only
//! after the drop. That is correct under PyTorch's allocator.

use std::sync::Arc;

use pagepool::Pool;
use pagepool::backing::cuda::Cuda;
use pagepool::backing::cuda::cudarc::driver::CudaStream;

use super::driver::{MODERN, with};
use crate::gpu::rig::{Gpu, copy, fill, holds, is_busy};
use crate::support::{MIB, SOURCES};

const DRIVERS: [&str; 2] = [MODERN, "12040"];
const SIZE: usize = 4 * MIB;

/// Drops a buffer of ones that a stream has yet to copy, and calls `meanwhile` with the pool and
/// that reader. It says whether the reader saw the ones. The pool has room for one buffer only.
fn late_wait(
    gpu: &Gpu,
    settings: &str,
    meanwhile: impl FnOnce(&Pool<Cuda>, &Arc<CudaStream>),
) -> bool {
    let (pool, results) = (gpu.pool(&format!("{settings}, limit={SIZE}")), gpu.pool(""));
    let (home, reader) = (gpu.queue(), gpu.queue());
    let seen = results.allocate(SIZE, &results.stream(&reader).unwrap()).unwrap();
    let ones = pool.allocate(SIZE, &pool.stream(&home).unwrap()).unwrap();
    fill(&home, &ones, 1);
    // With its own stream idle, only the reader stands between the memory and its next use.
    home.synchronize().unwrap();
    copy(&reader, &ones, &seen);
    drop(ones);
    meanwhile(&pool, &reader);
    home.join(&reader).unwrap();
    holds(&seen, 1)
}

#[test]
fn another_stream_gets_the_memory_only_behind_the_reader() {
    with(&DRIVERS, |_| {
        let gpu = Gpu::take();
        let writer = gpu.queue();
        let overwrite = |pool: &Pool<Cuda>, _: &_| {
            fill(&writer, &pool.allocate(SIZE, &pool.stream(&writer).unwrap()).unwrap(), 2);
            writer.synchronize().unwrap();
        };
        for source in SOURCES {
            let is_right = |rule| late_wait(&gpu, &format!("{source}, {rule}"), overwrite);
            assert!(!is_right("undeclared_use=false"), "{source}: the control saw no race");
            assert!(is_right("undeclared_use=true"), "{source}");
        }
    });
}

// The next two have no control: the stand-in aborts on a read of memory that was given back.

#[test]
fn a_trim_waits_for_the_reader() {
    with(&DRIVERS, |_| {
        let gpu = Gpu::take();
        for source in SOURCES {
            let trim = |pool: &Pool<Cuda>, reader: &Arc<CudaStream>| {
                assert_eq!(pool.trim().unwrap(), SIZE);
                assert!(!is_busy(reader));
            };
            assert!(late_wait(&gpu, &format!("{source}, undeclared_use=true"), trim));
        }
    });
}

#[test]
fn sweeps_give_the_memory_back_only_behind_the_reader() {
    with(&DRIVERS, |driver| {
        let gpu = Gpu::take();
        for source in SOURCES {
            let sweep = |pool: &Pool<Cuda>, reader: &Arc<CudaStream>| {
                let reserved_after_sweeps = || {
                    (0..20).try_for_each(|_| pool.sweep().map(drop)).unwrap();
                    pool.stats().total.reserved.now
                };
                assert!(reserved_after_sweeps() == SIZE || !is_busy(reader));
                gpu.device.context().synchronize().unwrap();
                // An arena's sweep never waits, and an old driver has no other way to tell.
                let stays = driver == "12040" && source == "source=arena";
                assert_eq!(reserved_after_sweeps(), if stays { SIZE } else { 0 });
            };
            assert!(late_wait(&gpu, &format!("{source}, undeclared_use=true"), sweep));
        }
    });
}
