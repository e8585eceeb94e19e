//! Faults that other GPU allocators have had, each for both sources and every kind of memory.
//! Those of order, captures and exit are in `gpu/`, of contexts in `stand_in/`, and of settings in
//! `config.rs`.

use pagepool::backing::sim::Call;
use pagepool::{Backing, MemoryKind, Source};

use crate::support::{Bench, GIB, KIB, MIB, heap};

const DEVICE: usize = 80 * GIB;

/// A pool that can have 1 GiB: once by the size of its device, and once by its limit.
fn with_one_gib(settings: &str, test: impl Fn(Bench)) {
    Bench::for_each_setup(GIB, settings, &test);
    Bench::for_each_setup(DEVICE, &format!("limit=1GiB, {settings}"), &test);
}

#[test]
fn pinched_cache_small_buffers_do_not_keep_a_huge_one_out() {
    for (count, bytes) in [(2000, 10 * KIB), (100, 900 * KIB), (20, 5 * MIB)] {
        with_one_gib("", |bench| {
            bench.main.touch(900 * MIB);
            let _small: Vec<_> = (0..count).map(|_| bench.main.take(bytes)).collect();
            assert_eq!(bench.lane().take(900 * MIB).len(), 900 * MIB);
        });
    }
}

#[test]
fn ever_larger_requests_stay_within_the_waste_budget() {
    for percent in [0, 10, 50] {
        Bench::for_each_setup(DEVICE, &format!("max_waste={percent}%"), |bench| {
            for step in 10..80 {
                bench.main.touch(step * 20 * MIB);
                bench.device.synchronize();
                let (usage, one_chunk) = (bench.usage(), 24 * MIB);
                let allowed = usage.live.peak * (100 + percent) / 100 + one_chunk;
                assert!(usage.reserved.peak <= allowed, "{}", bench.pool.stats());
            }
        });
    }
}

#[test]
fn abandoned_buckets_drain_as_sizes_drift_up_or_down() {
    let sizes = [3 * KIB, 40 * KIB, 700 * KIB, 6 * MIB, 50 * MIB];
    for sizes in [sizes.to_vec(), sizes.into_iter().rev().collect()] {
        Bench::for_each_setup(DEVICE, "max_waste=none, sweep_period=100", |bench| {
            for &bytes in &sizes {
                for _ in 0..100 {
                    drop([(); 10].map(|()| bench.main.take(bytes)));
                    bench.device.synchronize();
                }
                let stats = bench.pool.stats();
                let holding = stats.buckets.iter().filter(|bucket| bucket.usage.reserved.now > 0);
                assert!(holding.count() <= 1, "{stats}");
                assert!(bench.reserved() <= 10 * bytes + 48 * MIB, "{stats}");
            }
        });
    }
}

#[test]
fn oversized_page_one_tensor_reserves_about_its_size() {
    for bytes in [129 * MIB + MIB / 2, 589 * MIB, 4 * GIB + 1] {
        Bench::for_each_setup(DEVICE, "", |bench| {
            bench.main.touch(bytes);
            let unit = if bench.pool.stats().source == Source::Arena { 24 * MIB } else { 2 * MIB };
            assert!((bytes..bytes + unit).contains(&bench.reserved()), "{}", bench.pool.stats());
        });
    }
}

#[test]
fn side_stream_reads_keep_memory_from_every_stream_until_they_are_done() {
    for bytes in [KIB, 100 * MIB] {
        Bench::for_each_setup(DEVICE, "max_waste=none", |bench| {
            let (sides, buffer) = ([bench.lane(), bench.lane()], bench.main.take(bytes));
            let address = buffer.address();
            sides.iter().for_each(|side| side.read(&buffer, &bench.main));
            drop(buffer);
            sides[0].queue.synchronize();
            let others = [&bench.main, &sides[0], &bench.lane()].map(|lane| lane.take(bytes));
            assert!(others.iter().all(|other| other.address() != address));
            sides[1].queue.synchronize();
            bench.pool.sweep().unwrap();
            assert_eq!(bench.main.touch(bytes), address);
        });
    }
}

#[test]
fn stranded_memory_short_lived_streams_keep_neither_memory_nor_bookkeeping() {
    for (settings, finishes) in [("max_waste=none", true), ("", true), ("", false)] {
        Bench::for_each_setup(DEVICE, settings, |bench| {
            let round = || {
                let lane = bench.lane();
                drop([lane.take(500 * MIB), lane.take(KIB)]);
                if finishes {
                    lane.queue.synchronize();
                }
            };
            (0..100).for_each(|_| round());
            let (reserved, heap) = (bench.usage().reserved.peak, heap::so_far().bytes);
            (0..if finishes { 1000 } else { 200 }).for_each(|_| round());
            // The CPU may fill one buffer while the device has another.
            let most = if finishes || !bench.is_host_visible() { 600 * MIB } else { 1100 * MIB };
            assert!(bench.usage().reserved.peak <= reserved + 2 * MIB && reserved < most);
            let more = heap::so_far().bytes - heap;
            assert!(!finishes || more < MIB as isize, "{more} with `{settings}`");
        });
    }
}

#[test]
fn retry_would_succeed_so_memory_behind_a_fence_serves_the_first_call() {
    for (second_stream, asked) in [(false, GIB), (true, GIB), (false, 300 * MIB), (true, 300 * MIB)]
    {
        with_one_gib("cross_stream=grow", |bench| {
            let buffer = bench.main.take(GIB);
            if second_stream {
                bench.lane().read(&buffer, &bench.main);
            }
            drop(buffer);
            assert_eq!(bench.lane().take(asked).len(), asked);
            assert!(bench.waits().1 == 0 || bench.is_host_visible() || asked < GIB);
        });
    }
}

#[test]
fn limit_hit_by_cache_the_cache_makes_way() {
    with_one_gib("max_waste=none", |bench| {
        bench.main.touch(512 * MIB);
        bench.main.touch(768 * MIB);
        drop([(); 700].map(|()| bench.main.take(MIB)));
        bench.lane().touch(GIB);
        assert_eq!(bench.usage().reserved.peak, GIB);
    });
}

#[test]
fn never_returned_memory_dropped_on_another_thread_goes_back_by_a_trim_or_in_time() {
    for trims in [true, false] {
        Bench::for_each_setup(DEVICE, "", |bench| {
            let buffers = [KIB, 3 * MIB, GIB].map(|bytes| bench.main.take(bytes));
            std::thread::spawn(|| drop(buffers)).join().unwrap();
            if trims {
                bench.pool.trim().unwrap();
            } else {
                bench.device.synchronize();
                (0..6).for_each(|_| _ = bench.pool.sweep().unwrap());
            }
            assert_eq!(bench.reserved(), 0);
        });
    }
}

#[test]
fn zero_bytes_give_an_empty_buffer_without_the_driver() {
    for settings in ["", "debug_memory=true, prefetch=true"] {
        Bench::for_each_setup(DEVICE, settings, |bench| {
            let memory = bench.pool.graph_memory();
            let _scope = memory.capture(&bench.lane().stream).unwrap();
            bench.device.set_call_hook(|call| panic!("{call:?} was called"));
            let buffer = bench.pool.allocate(0, &bench.main.stream).unwrap();
            assert_eq!((buffer.is_empty(), buffer.address(), bench.reserved()), (true, 0, 0));
            drop(buffer);
            bench.device.set_call_hook(|_| ());
        });
    }
}

#[test]
fn size_wraps_huge_sizes_are_errors_that_cost_no_cache() {
    for settings in ["", "alignment=1GiB", "debug_memory=true", "oversubscribe=100%"] {
        Bench::for_each_setup(DEVICE, settings, |bench| {
            bench.main.touch(MIB);
            let (reserved, memory) = (bench.reserved(), bench.pool.graph_memory());
            for in_scope in [false, true] {
                let _scope = in_scope.then(|| memory.capture(&bench.main.stream).unwrap());
                in_scope.then(|| bench.main.queue.begin_capture().unwrap());
                for bytes in
                    [2 * DEVICE + 1, 1 << 63, usize::MAX - GIB, usize::MAX - 255, usize::MAX]
                {
                    assert_eq!(bench.main.refusal(bytes).requested, bytes);
                }
            }
            assert_eq!(bench.reserved(), reserved);
        });
    }
}

#[test]
fn handle_outlives_trim_which_takes_everything_else() {
    Bench::for_each_setup(DEVICE, "", |bench| {
        let (kept, shared) = (bench.main.take(KIB), bench.main.take(GIB));
        bench.lane().read(&shared, &bench.main);
        drop([shared, bench.main.take(2 * GIB), bench.main.take(5 * KIB)]);
        let reserved = bench.reserved();
        assert_eq!(bench.pool.trim().unwrap(), reserved - 2 * MIB);
        assert_eq!(bench.reserved(), 2 * MIB);

        let mut all: Vec<_> = (1..40).map(|n| bench.main.take(n * n * 50 * KIB)).collect();
        all.retain(|buffer| buffer.len() % 3 == 0);
        bench.pool.trim().unwrap();
        bench.device.synchronize();
        // Each stream's write would race with another's, were any memory shared, or fail were it
        // gone.
        for buffer in all.iter().chain([&kept]) {
            bench.lane().queue.write(buffer.address(), buffer.len()).unwrap();
        }
    });
}

#[test]
fn managed_without_end_is_refused_in_one_piece_or_many_before_the_driver_sees_it() {
    Bench::for_each_setup(10 * GIB, "", |bench| {
        if bench.device.properties().kind == MemoryKind::Managed {
            bench.main.refusal(1_000_000_000_000);
            let untouched = |_| bench.pool.allocate(GIB, &bench.main.stream).ok();
            let held: Vec<_> = (0..1000).map_while(untouched).collect();
            assert_eq!((held.len(), bench.device.calls(Call::Allocate)), (10, 10));
        }
    });
}
