//! Buffers that lie partly or wholly in host memory.

use super::rig::{Gpu, LONG, copy, fill, holds};
use super::take;
use crate::support::MIB;

on_gpu_and_stand_in!(spilled_buffers_keep_their_contents_and_go_back_after_the_spike);

fn spilled_buffers_keep_their_contents_and_go_back_after_the_spike(gpu: &Gpu) {
    let (pool, queue) = (gpu.pool("limit=128MiB, spill=128MiB"), gpu.queue());
    let [on_device, across, on_host] = [96, 64, 64].map(|mib| take(&pool, &queue, mib * MIB));
    let stats = pool.stats();
    assert_eq!((stats.total.reserved.now, stats.spilled.now), (128 * MIB, 96 * MIB));

    fill(&queue, &on_device, 1);
    gpu.slow_fill(&queue, &across, 2, LONG / 10);
    copy(&queue, &across, &on_host);
    // Its device chunks move and its host chunks go, while the work above is still queued.
    drop(across);
    let next = take(&pool, &queue, 32 * MIB);
    fill(&queue, &next, 3);
    assert!(holds(&on_device, 1) && holds(&on_host, 2) && holds(&next, 3));
    assert_eq!(pool.stats().spills, 2);

    drop((on_host, next));
    for _ in 0..2 {
        drop(take(&pool, &queue, MIB));
        queue.synchronize().unwrap();
    }
    assert_eq!(pool.stats().spilled.now, 0);
}
