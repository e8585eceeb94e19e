//! Near the end of memory, the arena fits what one driver allocation for each buffer would.

use pagepool::backing::sim::SimDevice;
use pagepool::trace::measure::{Allocator, Outline, smallest_device};
use pagepool::trace::{Replay, Trace};

use crate::support::programs::{Script, any_size};
use crate::support::{Bench, GIB, MIB, config, random};

/// It must fit every device from 3% above what no pooling needs, and not only the smallest.
#[track_caller]
fn fits_like_no_pooling(trace: &Trace) {
    let unpooled = smallest_device(trace, &Allocator::NoPooling, None).unwrap();
    let live = Outline::of(trace).peak_live;
    for settings in ["", "undeclared_use=true"] {
        for percent in [3, 10, 25, 60] {
            let device = SimDevice::new(unpooled + live * percent / 100);
            let outcome = Replay::new(trace, &config(settings)).on_sim(&device);
            assert!(outcome.is_ok(), "{percent}% more, `{settings}`: {}", outcome.unwrap_err());
        }
    }
}

#[test]
fn a_cache_fills_the_memory_of_large_buffers_and_then_evicts_most_of_its_entries() {
    let total = 8 * GIB;
    for (first, batch) in [(total, total), (total, GIB), (total / 4, GIB), (0, GIB)] {
        for (least, most) in [(2 * MIB, 32 * MIB), (MIB, 4 * MIB)] {
            let (mut script, mut below) = (Script::default(), random(1));
            script.touch(vec![batch; first / batch]);
            script.end_step();
            let (mut filled, mut kept, mut evicted) = (0, 0, Vec::new());
            while filled < total {
                let size = any_size(&mut below, least, most);
                let entry = script.take(size);
                filled += size;
                if below(4) == 0 { kept += size } else { evicted.push(entry) }
            }
            script.free(evicted);
            script.end_step();
            script.touch(vec![GIB; (total - kept) / GIB]);
            fits_like_no_pooling(&script.trace());
        }
    }
}

#[test]
fn tables_are_cut_into_pieces_that_are_joined_in_another_order() {
    let (parts, mut script, mut below) = (32, Script::default(), random(1));
    let tables: Vec<_> = (0..parts).map(|_| script.take(500 * MIB)).collect();
    let mut by_key = vec![Vec::new(); parts];
    for table in tables {
        by_key.iter_mut().for_each(|pieces| pieces.push(script.take(13 * MIB + below(5 * MIB))));
        script.free([table]);
    }
    while !by_key.is_empty() {
        script.take(500 * MIB);
        script.free(by_key.swap_remove(below(by_key.len())));
    }
    fits_like_no_pooling(&script.trace());
}

#[test]
fn one_buffer_of_nearly_the_whole_device_takes_few_chunks() {
    let bench = Bench::on(SimDevice::new(80 * GIB), "");
    bench.main.touch(79 * GIB);
    assert_eq!(bench.usage().driver_allocations, 79 * 8);
}

#[test]
fn chunks_that_were_traded_serve_all_the_same_while_their_work_is_stalled() {
    let bench = Bench::on(SimDevice::new(4 * GIB + 512 * MIB), "");
    let _stall = bench.main.queue.stall();
    bench.main.touch(4 * GIB);
    // The device takes a wait without end for a deadlock.
    let entries: Vec<_> = (0..1000).map(|_| bench.main.take(4 * MIB)).collect();
    assert_eq!(bench.usage().live.now, entries.len() * 4 * MIB);
}

#[test]
fn a_full_pool_neither_trades_nor_waits_for_ever_behind_stalled_work() {
    for settings in ["", "cross_stream=grow", "undeclared_use=true"] {
        let bench = Bench::new(&format!("limit=1GiB, {settings}"));
        let [first, _wall, gap, _next] = [64, 64, 48, 64].map(|mib| bench.main.take(mib * MIB));
        drop(gap);
        bench.pool.trim().unwrap();
        let _rest = bench.main.take(GIB - bench.reserved());
        let _stall = bench.main.queue.stall();
        let (start, before) = (first.address(), bench.pool.stats());
        drop(first);
        (0..2000).for_each(|_| assert_eq!(bench.main.touch(40 * MIB), start));
        let after = bench.pool.stats();
        assert_eq!(
            (after.chunk_moves, after.total.misses),
            (before.chunk_moves, before.total.misses)
        );
    }
}
