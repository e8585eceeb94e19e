//! The device memory that is left free for what the driver allocates unseen.

use std::sync::Once;
use std::thread::sleep;
use std::time::Duration;

use pagepool::Backing;
use pagepool::backing::sim::Call;

use crate::support::{Bench, GIB, MIB, SOURCES, device_with};

const MARGIN: usize = 128 * MIB;

fn bench(margin: usize, settings: &str) -> Bench {
    Bench::on(device_with(|it| (it.capacity, it.margin) = (4 * GIB, margin)), settings)
}

fn free(bench: &Bench) -> usize {
    bench.device.free_bytes().unwrap()
}

/// Takes buffers until one is refused, drops them, and says how many there were.
fn run_out(bench: &Bench, bytes: usize) -> usize {
    let held: Vec<_> =
        (0..).map_while(|_| bench.pool.allocate(bytes, &bench.main.stream).ok()).collect();
    held.len()
}

#[test]
fn live_buffers_may_take_it_and_their_drops_give_it_back() {
    for source in SOURCES {
        // Without a margin, the control, the device stays full.
        for margin in [MARGIN, 0] {
            let bench = bench(margin, source);
            assert_eq!(run_out(&bench, 64 * MIB), 64);
            assert_eq!(free(&bench) >= MARGIN, margin > 0);
            assert!(bench.reserved() >= 3 * GIB, "the rest stays cached");
        }
    }
}

#[test]
fn small_buffers_give_it_back_too() {
    for bytes in [MIB, MIB / 4] {
        let bench = bench(MARGIN, "");
        run_out(&bench, bytes);
        assert!(free(&bench) >= MARGIN);
    }
}

#[test]
fn it_comes_back_after_a_job_that_only_just_fits() {
    for source in SOURCES {
        let bench = bench(MARGIN, source);
        drop([(); 16].map(|()| bench.pool.allocate(256 * MIB, &bench.main.stream).unwrap()));
        assert!(free(&bench) >= MARGIN);
    }
}

#[test]
fn it_comes_back_even_if_the_program_has_no_time_for_moves() {
    let bench = bench(MARGIN, "max_move_time=0");
    let fill = || [(); 16].map(|()| bench.pool.allocate(256 * MIB, &bench.main.stream).unwrap());
    let held = fill();
    // One release outlasts the credit that a pool starts with.
    let once = Once::new();
    bench.device.set_call_hook(move |call| {
        if call == Call::ReleaseChunk {
            once.call_once(|| sleep(Duration::from_millis(40)));
        }
    });
    drop(held);
    bench.device.advance_clock(Duration::from_secs(60));
    drop(fill());
    assert!(free(&bench) >= MARGIN);
}

#[test]
fn once_it_is_back_hits_leave_the_driver_alone() {
    let bench = bench(MARGIN, "");
    run_out(&bench, 64 * MIB);
    bench.main.touch(64 * MIB);
    bench.device.set_call_hook(|call| panic!("{call:?} was called"));
    (0..10).for_each(|_| _ = bench.main.touch(64 * MIB));
    bench.device.set_call_hook(drop);
}

#[test]
fn spill_begins_short_of_it_and_takes_it_only_when_the_host_is_full_too() {
    let bench = bench(MARGIN, "spill=1GiB");
    let _most = bench.main.take(4 * GIB);
    assert_eq!((free(&bench), bench.pool.stats().spilled.now), (MARGIN, MARGIN));
    let _rest = bench.main.take(GIB);
    assert_eq!((free(&bench), bench.pool.stats().spilled.now), (0, GIB));
}

#[test]
fn no_drop_waits_for_the_device_to_give_it_back() {
    for context_fence in [true, false] {
        let device = device_with(|it| {
            (it.capacity, it.margin, it.context_fence) = (4 * GIB, MARGIN, context_fence);
        });
        let bench = Bench::on(device, "undeclared_use=true");
        let all = bench.main.take(4 * GIB);
        bench.main.refusal(GIB);
        // The device takes a wait without end for a deadlock.
        let _stall = bench.main.queue.stall();
        drop(all);
        assert_eq!(bench.device.breaches(), [""; 0]);
    }
}
