//! The CUDA code under one workload, with each of its driver calls failed in turn.

use pagepool::backing::cuda::{Cuda, CudaQueue};
use pagepool::{Advice, Error, HostBuffer, MemoryKind, Pool};

use super::driver::{self, MODERN, count, fail_next};
use crate::gpu::memory::setups;
use crate::gpu::rig::Gpu;
use crate::support::{KIB, MIB, config};

fn workload(pool: &Pool<Cuda>, queues: &[CudaQueue; 2]) -> Result<(), Error> {
    let [main, side] = [pool.stream(queues[0].clone())?, pool.stream(queues[1].clone())?];
    let (shared, mut small) = (pool.allocate(4 * MIB, &main)?, pool.allocate(KIB, &main)?);
    shared.use_on(&side)?;
    shared.advise(Advice::ReadMostly)?;
    drop(shared);
    pool.allocate(6 * MIB, &side)?;
    small.migrate(pool, &side)?;
    let memory = pool.graph_memory();
    let scope = memory.capture(&main)?;
    drop((pool.allocate(2 * MIB, &main)?, pool.allocate(KIB, &side)?, scope));
    if pool.backing().choice().kind != MemoryKind::Device {
        let mut buffer = HostBuffer::zeroed(pool, KIB, &main)?;
        buffer.write_on(&side, |_| ())?;
        buffer.to_vec::<u8>(..)?;
    }
    pool.sweep().map(drop)
}

#[test]
fn any_failed_call_gives_its_error_or_a_recovery_and_leaks_nothing() {
    driver::with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let queues = [gpu.queue().into(), gpu.device.context().default_stream().into()];
        for (backing, source) in setups(&gpu) {
            let settings = config(&format!("{source}, limit=12MiB, max_waste=0%, prefetch=on"));
            for spared in 0.. {
                let (pool, failures) =
                    (Pool::new(backing.clone(), &settings).unwrap(), count("failure"));
                fail_next(&spared.to_string());
                let outcome = workload(&pool, &queues);
                fail_next("none");
                if let Err(error) = outcome {
                    assert!(error.to_string().contains("CUDA_ERROR_UNKNOWN"), "{spared}: {error}");
                }
                workload(&pool, &queues).unwrap();
                pool.trim().unwrap();
                assert_eq!(pool.stats().total.reserved.now, 0);
                if count("failure") == failures {
                    assert!(spared > 20);
                    break;
                }
            }
        }
    });
}
