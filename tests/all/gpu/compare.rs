//! The driver's own allocators, as a comparison measures them.

use pagepool::Backing;
use pagepool::trace::Trace;
use pagepool::trace::measure::{Allocator, Outline};

use super::rig::Gpu;
use crate::support::{GIB, MIB};

#[test]
#[ignore = "needs a GPU with 16 GiB free, and no other process on it"]
fn the_drivers_allocators_reserve_about_what_is_live_and_give_it_all_back() {
    let gpu = Gpu::take();
    let trace = Trace::open("benches/traces/two-streams.trace.gz").unwrap();
    let (live, free) = (Outline::of(&trace).peak_live, gpu.device.free_bytes().unwrap());
    let [plain, pooled] = [Allocator::NoPooling, Allocator::DriverPool].map(|allocator| {
        let run = allocator.on_cuda(&trace, &gpu.device).unwrap();
        println!("{allocator:?}: {} reserved for {live} live", run.peak_reserved);
        assert!((live..2 * live).contains(&run.peak_reserved));
        assert!(gpu.device.free_bytes().unwrap() + 64 * MIB >= free);
        run
    });
    let simulated = Allocator::NoPooling.on_sim(&trace, 80 * GIB).unwrap();
    assert!(plain.peak_reserved.abs_diff(simulated.peak_reserved) <= live / 50);
    assert!(pooled.history.is_sorted_by_key(|slice| slice.reserved), "it released memory");
}
