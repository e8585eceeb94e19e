//! What a pool does differently for pinned memory.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use pagepool::MemoryKind::Pinned;
use pagepool::backing::sim::Call;

use crate::support::{Bench, GIB, KIB, MIB, device_with, random};

#[test]
fn a_new_page_fits_its_request_whatever_came_before() {
    let bench = Bench::of(Pinned, "max_waste=none");
    let _larger = bench.main.take(250 * MIB);
    let before = (bench.reserved(), bench.device.driver_time());
    let _buffer = bench.main.take(129 * MIB + MIB / 2);
    assert_eq!(bench.reserved() - before.0, 130 * MIB);
    let per_mib = (bench.device.driver_time() - before.1) / 130;
    assert!((Duration::from_micros(370)..Duration::from_micros(400)).contains(&per_mib));
}

#[test]
fn a_cpu_that_runs_ahead_gets_a_second_buffer_and_then_waits_for_the_first() {
    for (settings, pages, waits) in [
        ("", 2, 18),
        ("cross_stream=grow", 20, 0),
        ("max_waste=none", 20, 0),
        ("idle_allowance=450MiB", 5, 15),
    ] {
        let bench = Bench::of(Pinned, settings);
        let addresses: Vec<_> = (0..20).map(|_| bench.main.touch(100 * MIB)).collect();
        assert_eq!(
            (bench.reserved(), bench.waits()),
            (pages * 100 * MIB, (0, waits)),
            "{settings}"
        );
        assert!(addresses.chunks(pages).all(|round| round == &addresses[..pages]));
    }
}

#[test]
fn a_page_whose_work_has_passed_is_reused_with_no_wait_and_no_memory_call() {
    let bench = Bench::of(Pinned, "");
    for _ in 0..100 {
        bench.main.touch(32 * MIB);
        bench.main.queue.synchronize();
    }
    assert_eq!((bench.usage().misses, bench.usage().hits, bench.waits()), (1, 99, (0, 0)));
}

#[test]
fn running_out_speaks_of_the_host() {
    let device = device_with(|options| (options.memory, options.capacity) = (Pinned, GIB));
    let message = Bench::on(device, "").main.refusal(2 * GIB).to_string();
    assert!(message.contains("the host has 1.00 GiB free") && !message.contains("device"));
}

#[test]
fn two_threads_that_fit_the_limit_never_run_out_as_they_pass_pages_around() {
    let bench = Bench::of(Pinned, "limit=4MiB");
    let work = || (0..40_000).for_each(|_| _ = bench.main.touch(2 * MIB));
    std::thread::scope(|scope| _ = [scope.spawn(work), scope.spawn(work)]);
    assert_eq!(bench.usage().hits + bench.usage().misses, 80_000);
}

#[test]
fn after_two_threads_have_met_in_the_driver_small_pages_share_their_fences() {
    let bench = Bench::of(Pinned, "");
    let (meeting, side) = (Arc::new(Barrier::new(2)), bench.lane());
    let buffers = [&bench.main, &side].map(|lane| lane.take(KIB));
    bench.device.set_call_hook(move |call| _ = (call == Call::Record).then(|| meeting.wait()));
    std::thread::scope(|scope| _ = buffers.map(|buffer| scope.spawn(|| drop(buffer))));
    bench.device.set_call_hook(|_| ());

    let mut busy = HashSet::new();
    for count in 0..3200 {
        assert!(busy.insert(bench.main.touch(KIB)), "the CPU got a page that is in flight");
        if count % 4 == 3 {
            bench.device.synchronize();
            busy.clear();
        }
    }
    assert!(bench.pool.stats().fences < 400, "{}", bench.pool.stats().fences);
    assert_eq!(bench.reserved(), 2 * MIB);
    bench.pool.trim().unwrap();
    assert_eq!(bench.reserved(), 0);
}

/// A loader whose batches are of any size from `largest` down to a thirtieth of that.
#[derive(Clone, Copy, Debug)]
struct Loader {
    largest: usize,
    steps: usize,
    /// The batches that are live at once.
    in_flight: usize,
    streams: usize,
    /// Whether a batch's copy is still queued when the next one is allocated.
    runs_ahead: bool,
    /// After every so many steps, a buffer of up to this size is allocated for good.
    survivors: Option<(usize, usize)>,
}

const LOADER: Loader = Loader {
    largest: 115 * MIB,
    steps: 2000,
    in_flight: 1,
    streams: 1,
    runs_ahead: false,
    survivors: None,
};

impl Loader {
    /// Peak reserved over peak live, and the driver's time for a step in the second half.
    fn run(self, seed: u64) -> (f64, Duration) {
        let (bench, mut below) = (Bench::of(Pinned, ""), random(seed));
        let lanes: Vec<_> = (0..self.streams).map(|_| bench.lane()).collect();
        let (mut batches, mut kept, mut halfway) = (VecDeque::new(), Vec::new(), Duration::ZERO);
        for step in 0..self.steps {
            if step == self.steps / 2 {
                halfway = bench.device.driver_time();
            }
            let lane = &lanes[below(self.streams)];
            if let Some((_, most)) = self.survivors.filter(|(period, _)| step % period == 0) {
                kept.push(lane.take(1 + below(most)));
            }
            batches.push_back(lane.take(self.largest - below(self.largest * 29 / 30)));
            if batches.len() == self.in_flight {
                batches.pop_front();
            }
            if !self.runs_ahead {
                bench.device.synchronize();
            }
        }
        let (usage, steady) = (bench.usage(), bench.device.driver_time() - halfway);
        (usage.reserved.peak as f64 / usage.live.peak as f64, steady / (self.steps / 2) as u32)
    }

    fn settles(self) {
        for seed in 1..=3 {
            let (ratio, time) = self.run(seed);
            println!("{self:?}: {ratio:.2}, {time:?}");
            assert!(ratio <= 1.6 && time <= Duration::from_micros(500), "seed {seed}");
        }
    }
}

#[test]
fn batches_of_any_size_settle_on_a_few_pages() {
    for largest in [60 * MIB, 115 * MIB, 300 * MIB] {
        Loader { largest, ..LOADER }.settles();
    }
    // Long enough for sweeps.
    Loader { steps: 50_000, ..LOADER }.settles();
}

#[test]
fn so_do_several_in_flight_and_on_several_streams() {
    for in_flight in [2, 3, 4, 6, 8] {
        Loader { in_flight, ..LOADER }.settles();
    }
    Loader { in_flight: 2, streams: 3, ..LOADER }.settles();
}

#[test]
fn so_do_batches_among_small_buffers_that_stay() {
    for survivors in [(1, 4 * KIB), (5, 100 * KIB), (50, 4 * MIB)] {
        for in_flight in [1, 4] {
            Loader { in_flight, survivors: Some(survivors), ..LOADER }.settles();
        }
    }
}

#[test]
fn a_cpu_that_runs_ahead_waits_for_a_page_rather_than_unpin_others() {
    for in_flight in [1, 2, 4] {
        let (ratio, time) = Loader { in_flight, runs_ahead: true, ..LOADER }.run(1);
        println!("{in_flight} in flight: {ratio:.2}, {time:?}");
        // It may fill one page while the device reads a whole budget of others.
        assert!(ratio <= 2.6 && time <= Duration::from_millis(1));
    }
}

/// The address of a page of `bytes` that is left idle.
fn idle_page(bench: &Bench, bytes: usize) -> u64 {
    let address = bench.main.touch(bytes);
    bench.device.synchronize();
    address
}

#[test]
fn a_request_takes_an_idle_page_of_up_to_four_times_its_size() {
    for (settings, bytes, takes_it) in [
        ("", 32 * MIB, true),
        ("", 30 * MIB, false),
        ("max_waste=10%", 32 * MIB, false),
        ("limit=256MiB", 32 * MIB, true),
        ("limit=200MiB", 32 * MIB, false),
    ] {
        let bench = Bench::of(Pinned, settings);
        let large = idle_page(&bench, 128 * MIB);
        let survivor = bench.lane().take(bytes);
        assert_eq!(survivor.address() == large, takes_it, "{settings}, {bytes}");
        bench.main.take(128 * MIB);
    }
}

#[test]
fn an_oversized_page_is_not_taken_while_the_device_uses_it() {
    let bench = Bench::of(Pinned, "");
    let large = bench.main.touch(128 * MIB);
    assert_ne!(bench.main.touch(40 * MIB), large);
}

#[test]
fn an_oversized_page_keeps_its_bucket_and_the_hit_counts_for_the_request() {
    let bench = Bench::of(Pinned, "");
    let large = idle_page(&bench, 128 * MIB);
    let buffer = bench.main.take(40 * MIB);
    let buckets = bench.pool.stats().buckets;
    let rows = buckets.iter().map(|b| (b.max_bytes, b.usage.hits, b.usage.live.now));
    assert_eq!(rows.collect::<Vec<_>>(), [(64 * MIB, 1, 0), (128 * MIB, 0, 40 * MIB)]);
    drop(buffer);
    bench.device.synchronize();
    assert_eq!((bench.main.touch(128 * MIB), bench.usage().misses), (large, 1));
}

#[test]
fn buffers_that_stay_cannot_take_one_large_page_after_another() {
    let bench = Bench::of(Pinned, "");
    let round = |_| {
        idle_page(&bench, 128 * MIB);
        bench.main.take(32 * MIB)
    };
    let _kept: Vec<_> = (0..40).map(round).collect();
    let usage = bench.usage();
    assert!(usage.reserved.peak <= usage.live.peak * 21 / 10, "{usage:?}");
}

#[test]
fn undeclared_use_with_no_context_fence_does_not_pin_without_bound() {
    let device = device_with(|options| (options.memory, options.context_fence) = (Pinned, false));
    let bench = Bench::on(device, "undeclared_use=true");
    (0..50).for_each(|_| _ = bench.main.touch(100 * MIB));
    assert_eq!(bench.reserved(), 200 * MIB);
}
