//! Habits of programs with several streams, and what each stream costs the others.

use std::fmt::Write;

use pagepool::backing::sim::Call;

use crate::support::traces::{read, replay};
use crate::support::{Bench, GIB, KIB, MIB, heap, random};

/// Reserved over live for a trace that `write` makes, beside a GiB that stays.
fn waste(settings: &str, write: impl Fn(&mut String) -> std::fmt::Result) -> f64 {
    let mut text = format!("a 0 {GIB} 0\n");
    write(&mut text).unwrap();
    replay(&read(text).unwrap(), settings).reserved_over_live().unwrap()
}

fn stays_within_a_tenth(write: impl Fn(&mut String) -> std::fmt::Result) {
    for settings in ["", "undeclared_use=true"] {
        let waste = waste(settings, &write);
        assert!(waste <= 1.10, "{waste} with `{settings}`");
    }
    assert!(waste("cross_stream=grow", &write) > 1.3, "the trace is too easy");
}

#[test]
fn a_copy_stream_that_feeds_the_main_one_with_no_synchronisation() {
    for size in [MIB, 32 * MIB, 300 * MIB] {
        let steps = (GIB / size).max(100);
        stays_within_a_tenth(|text| {
            (0..steps).try_for_each(|_| writeln!(text, "a 1 {size} 1\nu 1 0\nf 1"))
        });
    }
}

#[test]
fn streams_that_take_turns_at_one_job() {
    for streams in [8, 100] {
        stays_within_a_tenth(|text| {
            for turn in 0..3 * streams {
                let sizes = [30 * MIB, 5 * KIB, 70 * MIB, MIB].into_iter().zip(1..);
                sizes.into_iter().try_for_each(|(size, id)| {
                    writeln!(text, "a {id} {size} {}", turn % streams)
                })?;
                writeln!(text, "f 3\nf 1\nf 4\nf 2")?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_new_stream_for_each_request_that_leaves_a_small_result() {
    stays_within_a_tenth(|text| {
        let mut below = random(1);
        for stream in 1..2000 {
            for id in 1..=10 {
                let size = KIB << below(13);
                writeln!(text, "a {id} {} {stream}", size + below(size))?;
            }
            (1..=10).try_for_each(|id| writeln!(text, "f {id}"))?;
            writeln!(text, "a {} 512 {stream}", 10 + stream)?;
        }
        Ok(())
    });
}

/// For each stream that comes, works and leaves a buffer: calls on fences, and bytes of the host.
fn cost_of_a_stream(settings: &str, streams: usize) -> (u64, usize) {
    let (bench, before) = (Bench::new(settings), heap::so_far().bytes);
    let job = |_| {
        let lane = bench.lane();
        drop([KIB, MIB, 8 * MIB].map(|bytes| lane.take(bytes)));
        lane.take(512)
    };
    let _results: Vec<_> = (0..streams).map(job).collect();
    let calls = [Call::Record, Call::RecordAll, Call::HasPassed, Call::CaptureId];
    let calls: u64 = calls.map(|call| bench.device.calls(call)).iter().sum();
    (calls / streams as u64, (heap::so_far().bytes - before) as usize / streams)
}

#[test]
fn a_stream_costs_the_same_however_many_came_before() {
    for settings in ["", "source=direct", "undeclared_use=true"] {
        let [(few, _), (many, bytes)] = [500, 5000].map(|count| cost_of_a_stream(settings, count));
        assert!(many <= 2 * few && bytes < 8 * KIB, "`{settings}`: {few}, {many}, {bytes}");
    }
}

#[test]
fn the_holes_of_several_streams_merge_for_a_larger_request() {
    let bench = Bench::new("move_chunks=false");
    let lanes: Vec<_> = (0..40).map(|_| bench.lane()).collect();
    bench.main.touch(400 * MIB);
    drop((0..400).map(|index| lanes[index % 40].take(MIB)).collect::<Vec<_>>());
    let reserved = bench.reserved();
    bench.main.touch(390 * MIB);
    assert_eq!(bench.reserved(), reserved);
}

/// Heaps of their own would reserve 1.4 to 1.5 times live.
#[test]
fn buffers_of_many_streams_that_come_and_go_in_any_order_share_their_holes() {
    for streams in [4, 8, 32] {
        let (mut below, mut text) = (random(1), String::new());
        for count in 0..20_000 {
            let (id, size) =
                (if count < 1000 { count } else { below(1000) }, (64 * KIB) << below(8));
            if count >= 1000 {
                writeln!(text, "f {id}").unwrap();
            }
            writeln!(text, "a {id} {} {}", size + below(size), below(streams)).unwrap();
            if count % 7 == 0 {
                writeln!(text, "u {id} {}", below(streams)).unwrap();
            }
        }
        for settings in ["", "undeclared_use=true"] {
            let waste = replay(&read(&text).unwrap(), settings).reserved_over_live().unwrap();
            assert!(waste < 1.35, "{waste} on {streams} streams with `{settings}`");
        }
    }
}
