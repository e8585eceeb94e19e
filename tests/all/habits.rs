//! Habits of programs on one stream that cost other allocators memory or driver time.

use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Report, Trace};

use crate::support::programs::{Network, Script, any_size, training};
use crate::support::traces::replay;
use crate::support::{Bench, GIB, KIB, MIB, config, random};

#[track_caller]
fn reserves_at_most(bound: f64, trace: &Trace) -> Report {
    let report = replay(trace, "");
    assert!(report.reserved_over_live().unwrap() <= bound, "{report}");
    report
}

#[test]
fn small_survivors_between_temporaries_pin_next_to_nothing() {
    let cases = [(200, 8 * MIB, 512), (50, 31 * MIB, 100 * KIB), (2000, 900 * KIB, 512)];
    for (count, temporary, survivor) in cases {
        let bench = Bench::on(SimDevice::new(2 * GIB), "");
        let pair = |_| (bench.main.take(temporary), bench.main.take(survivor));
        let (temporaries, _survivors): (Vec<_>, Vec<_>) = (0..count).map(pair).unzip();
        drop(temporaries);
        bench.device.synchronize();
        bench.main.touch(count * temporary * 9 / 10);
        let usage = bench.usage();
        assert!(usage.reserved.peak <= usage.live.peak * 105 / 100, "{}", bench.pool.stats());
        bench.pool.trim().unwrap();
        assert!(bench.reserved() <= count * survivor + 4 * MIB, "{}", bench.pool.stats());
    }
}

#[test]
fn a_small_result_of_each_step_is_kept_for_good() {
    for (kept, steps) in [(4, 6000), (256 * KIB, 2000), (MIB, 1000)] {
        let (mut script, mut below) = (Script::default(), random(1));
        let network = Network::new(&mut script, 2000 * MIB, 2);
        (0..steps).for_each(|_| network.train(&mut script, 51 + below(50), kept));
        reserves_at_most(1.15, &script.trace());
    }
}

#[test]
fn a_phase_of_small_buffers_and_one_of_large_ones_share_their_memory() {
    let mut script = Script::default();
    for bytes in [64 * MIB, 512 * KIB, 32 * KIB, 128 * MIB] {
        script.touch(vec![bytes; 2 * GIB / bytes]);
    }
    reserves_at_most(1.10, &script.trace());
}

#[test]
fn holes_smaller_than_a_chunk_are_made_up_for_by_spilling_at_worst() {
    for tooth in [3 * MIB, 16 * MIB, 100 * MIB] {
        let mut script = Script::default();
        script.touch([9 * GIB]);
        let teeth: Vec<_> = (0..18 * GIB / tooth).map(|_| script.take(tooth)).collect();
        script.free(teeth.into_iter().step_by(2));
        script.touch([9 * GIB]);
        let (trace, config) = (script.trace(), config("spill=4GiB"));
        let report = Replay::new(&trace, &config).on_sim(&SimDevice::new(24 * GIB)).unwrap();
        assert!(report.stats.spilled.peak <= 3 * GIB + 8 * MIB, "{report}");
    }
}

#[test]
fn buffers_are_freed_in_any_order() {
    for live in [1000, 3000] {
        let (mut script, mut below, mut held) = (Script::default(), random(1), Vec::new());
        for count in 1..=60_000 {
            if held.len() == live {
                script.free([held.swap_remove(below(live))]);
            }
            held.push(script.take(any_size(&mut below, 64 * KIB, 20 * MIB)));
            if count % 1000 == 0 {
                script.end_step();
            }
        }
        reserves_at_most(1.08, &script.trace());
    }
}

#[test]
fn a_small_model_trains() {
    // One model's figure depends much on how its few large buffers happen to lie.
    let ratio = |seed| reserves_at_most(1.15, &training(500 * MIB, seed, 400)).reserved_over_live();
    assert!((1..=8).filter_map(ratio).sum::<f64>() / 8.0 <= 1.10);
}

#[test]
fn a_large_model_does_not_pay_for_the_same_moves_at_every_step() {
    for seed in 1..=4 {
        let report = reserves_at_most(1.17, &training(16_000 * MIB, seed, 400));
        assert!(report.driver_share().unwrap() <= 0.02, "{report}");
    }
}

#[test]
fn caches_are_copied_to_one_row_more_at_every_step() {
    for (count, row, rows) in [(64, 16 * KIB, 2048), (24, 100 * KIB, 1024)] {
        let mut script = Script::default();
        let mut caches: Vec<_> = (0..count).map(|_| script.take(512 * row)).collect();
        for length in 513..=rows {
            for cache in &mut caches {
                let longer = script.take(length * row);
                script.free([std::mem::replace(cache, longer)]);
            }
            script.end_step();
        }
        reserves_at_most(1.03, &script.trace());
    }
}

/// The host never waits, so each hole that a move empties keeps its slivers for good.
#[test]
fn moves_do_not_spoil_the_holes_that_a_growing_pool_would_have_reused() {
    let mut script = Script::default();
    for block in 0..60 {
        let unit = (90 + block % 7) * MIB + 300 * KIB;
        let hole = script.take(unit);
        script.take(unit);
        script.free([hole]);
        script.take(3 * unit);
        script.take(unit - 7 * MIB);
        script.take(7 * MIB);
    }
    reserves_at_most(1.01, &script.trace());
}

#[test]
fn a_step_is_longer_than_a_sweep_period() {
    for (settings, small) in [("", 60_000), ("", 150_000), ("source=direct", 60_000)] {
        let mut script = Script::default();
        script.take(GIB);
        for _ in 0..8 {
            (0..small / 3).for_each(|_| script.touch([4 * KIB, 300 * KIB, 3 * MIB]));
            script.touch([64 * MIB; 64]);
            script.end_step();
        }
        let report = replay(&script.trace(), settings);
        assert!(report.steady_driver_time < Duration::from_micros(500), "`{settings}`\n{report}");
    }
}
