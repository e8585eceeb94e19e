//! How the arena weighs memory against the time of its driver calls.

use std::collections::VecDeque;
use std::time::Duration;

use pagepool::backing::sim::{Call, SimDevice};
use pagepool::trace::Trace;

use crate::support::programs::Script;
use crate::support::traces::replay;
use crate::support::{Bench, GIB, KIB, MIB, random};

fn growing_scene() -> Trace {
    Trace::open("benches/traces/splat-growth.trace.gz").unwrap()
}

#[test]
fn the_share_of_the_time_is_a_setting() {
    let [none, usual, all] = ["0%", "1.5%", "100%"].map(|share| {
        let report = replay(&growing_scene(), &format!("max_move_time={share}"));
        (report.reserved_over_live().unwrap(), report.driver_share().unwrap())
    });
    assert!(none.0 > 1.15 && none.0 > usual.0 && all.0 < 1.10, "{none:?}, {usual:?}, {all:?}");
    assert!(none.1 < usual.1 && usual.1 < all.1, "{none:?}, {usual:?}, {all:?}");
}

#[test]
fn a_set_budget_or_a_near_limit_moves_whatever_it_takes() {
    let live = replay(&growing_scene(), "").stats.total.live.peak;
    for settings in ["max_waste=1%".into(), format!("limit={}", live * 105 / 100)] {
        let report = replay(&growing_scene(), &format!("max_move_time=0%, {settings}"));
        assert!(report.reserved_over_live().unwrap() <= 1.06, "`{settings}`\n{report}");
    }
}

#[test]
fn time_lost_to_a_cap_on_idle_memory_does_not_raise_the_peak() {
    let trace = Trace::open("benches/traces/gpt2-train.trace.gz").unwrap();
    let report = replay(&trace, "max_cached=64MiB");
    assert!(report.driver_share().unwrap() > 0.015, "{report}");
    assert!(report.reserved_over_live().unwrap() <= 1.05, "{report}");
}

/// Others need the device too, not least the driver, for kernels that it has yet to load.
#[test]
fn growth_that_only_saves_time_leaves_part_of_the_device_free() {
    let bench = Bench::on(SimDevice::new(8 * GIB), "max_move_time=0%");
    let mut buffer = bench.main.take(GIB);
    while buffer.len() < 3 * GIB {
        bench.device.advance_clock(Duration::from_millis(1));
        buffer = bench.main.take(buffer.len() + 64 * MIB);
        bench.device.synchronize();
    }
    let usage = bench.usage();
    assert!(usage.reserved.peak <= usage.live.peak.midpoint(8 * GIB) + 64 * MIB);
}

/// The mean size of the chunks that a request gets, in a pool that has `held` bytes.
fn chunk_for(request: usize, held: usize, settings: &str) -> usize {
    let bench = Bench::new(settings);
    let _held = bench.main.take(held);
    let (before, reserved) = (bench.device.calls(Call::CreateChunk), bench.reserved());
    let _buffers = [(); 16].map(|()| bench.main.take(request));
    (bench.reserved() - reserved) / (bench.device.calls(Call::CreateChunk) - before) as usize
}

#[test]
fn chunks_follow_the_allowance_the_request_and_the_room_up_to_the_set_size() {
    assert_eq!(chunk_for(512 * MIB, 16 * GIB, ""), 32 * MIB);
    assert_eq!(chunk_for(512 * MIB, 16 * GIB, "max_waste=5%"), 128 * MIB);
    assert_eq!(chunk_for(3 * GIB, 0, ""), 64 * MIB);
    assert_eq!(chunk_for(480 * MIB, 16 * GIB, "chunk_size=23MiB"), 24 * MIB);
    assert!(chunk_for(32 * MIB, 0, "") <= 4 * MIB);
    assert!(chunk_for(64 * MIB, 16 * GIB, "limit=17.2GiB") <= 8 * MIB);
    assert_eq!(chunk_for(MIB, 16 * GIB, ""), 2 * MIB);
}

#[test]
fn chunks_that_keep_moving_are_traded_for_larger_ones() {
    let mean_chunk = |has_clock: bool| {
        let (bench, mut below) = (Bench::new(""), random(1));
        let mut held: Vec<_> = (0..8).map(|_| bench.main.take(MIB)).collect();
        for round in 0..2000 {
            if has_clock {
                bench.device.advance_clock(Duration::from_millis(2));
            }
            held.swap_remove(below(8));
            held.push(bench.main.take((8 + below(100 + round / 4)) * MIB));
            bench.device.synchronize();
        }
        bench.reserved() / bench.device.mappings()
    };
    let [busy, calm] = [true, false].map(mean_chunk);
    assert!(busy >= 2 * calm, "{busy}, {calm}");
}

/// The peak is reached early, so only trading can mend the small chunks that the pool began with.
#[test]
fn a_steady_pool_meets_the_goal_without_a_runaway_allowance() {
    let (mut script, mut below) = (Script::with_step_time(50), random(1));
    let mut held: [Vec<usize>; 4] = Default::default();
    for _ in 0..60 {
        for _ in 0..500 {
            let (stream, least) = (below(4), (4 * KIB) << below(15));
            held[stream].push(script.take_on(stream, least + below(least)));
            if held[stream].len() > 10 {
                script.free([held[stream].swap_remove(below(10))]);
            }
        }
        script.end_step();
    }
    let report = replay(&script.trace(), "");
    assert!(report.driver_share().unwrap() <= 0.015, "{report}");
    assert!(report.reserved_over_live().unwrap() <= 1.4, "{report}");
}

/// Were its time lost too, a trade would raise the very allowance that asked for it.
#[test]
fn a_steady_pools_one_trade_does_not_raise_its_peak() {
    for seed in 1..4 {
        let (mut script, mut below) = (Script::with_step_time(100), random(seed));
        let mut size = || {
            let least = (10 * MIB) << below(3);
            least + below(least)
        };
        let (sizes, mut held): (Vec<_>, _) = ((0..500).map(|_| size()).collect(), VecDeque::new());
        for _ in 0..60 {
            for &bytes in &sizes {
                if held.len() == 76 {
                    script.free(held.pop_front());
                }
                held.push_back(script.take(bytes));
            }
            script.end_step();
        }
        let report = replay(&script.trace(), "");
        assert!(report.driver_share().unwrap() <= 0.015, "{report}");
        assert!(report.reserved_over_live().unwrap() <= 1.25, "{report}");
    }
}

#[test]
fn no_request_pays_for_the_whole_of_a_large_release() {
    let bench = Bench::new("chunk_size=2MiB, sweep_period=2000");
    bench.device.advance_clock(Duration::ZERO);
    let _held = bench.main.take(MIB);
    bench.main.touch(GIB);
    let mut longest = Duration::ZERO;
    for _ in 0..50_000 {
        bench.device.synchronize();
        let before = bench.device.driver_time();
        bench.main.touch(MIB);
        longest = longest.max(bench.device.driver_time() - before);
    }
    assert!(bench.reserved() == 2 * MIB && longest < Duration::from_micros(1200), "{longest:?}");
}
