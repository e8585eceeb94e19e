//! The rules of exclusive pages, each alone.

use crate::support::{Bench, GIB, KIB, MIB, SOURCES, heap};

fn direct(settings: &str) -> Bench {
    Bench::new(&format!("source=direct, {settings}"))
}

#[test]
fn a_page_serves_its_own_bucket_only() {
    let bench = direct("max_waste=none");
    let page = bench.main.touch(64 * MIB);
    assert_eq!(bench.main.touch(33 * MIB), page);
    assert_ne!(bench.main.touch(32 * MIB), page);

    let finer = direct("max_waste=none, buckets_per_doubling=2");
    let page = finer.main.touch(64 * MIB);
    assert_eq!(finer.main.touch(49 * MIB), page);
    assert_ne!(finer.main.touch(48 * MIB), page);
}

#[test]
fn a_page_holds_one_buffer() {
    let bench = direct("");
    let page = bench.main.touch(64 * MIB);
    let (first, second) = (bench.main.take(33 * MIB), bench.main.take(33 * MIB));
    assert_eq!(first.address(), page);
    assert!(second.address().abs_diff(page) >= 64 * MIB as u64);
}

#[test]
fn min_page_is_the_smallest_page() {
    Bench::for_each_source("min_page=8KiB", |bench| {
        let page = bench.main.touch(1);
        assert_eq!(bench.main.touch(8 * KIB), page);
        assert_eq!(bench.pool.stats().buckets[0].usage.reserved.now, 8 * KIB);
    });
}

#[test]
fn a_new_page_gets_the_moving_average_if_that_is_larger() {
    for (weight, page_mib) in [(0.0, 60), (0.1, 58), (0.5, 50), (1.0, 40)] {
        let bench = direct(&format!("average_weight={weight}"));
        let _held = [bench.main.take(60 * MIB), bench.main.take(40 * MIB)];
        assert_eq!(bench.reserved(), (60 + page_mib) * MIB, "weight {weight}");
    }
}

#[test]
fn the_average_lets_a_later_larger_request_share_the_page() {
    let bench = direct("");
    let _held = bench.main.take(60 * MIB);
    let page = bench.main.touch(40 * MIB);
    assert_eq!(bench.main.touch(58 * MIB), page);
}

#[test]
fn a_page_far_over_the_budget_gets_no_more_than_its_request() {
    let bench = direct("max_waste=0%");
    let _held = [bench.main.take(1000 * MIB), bench.main.take(589 * MIB)];
    assert_eq!(bench.reserved(), (1000 + 590) * MIB);
}

#[test]
fn a_new_page_is_suspect_and_each_reuse_buys_one_sweep() {
    // The first sweep finds the page used, and only starts the clock.
    for (reuses, sweeps) in [(0, 2), (1, 3), (3, 5), (4, 6), (50, 6)] {
        let bench = direct("");
        (0..=reuses).for_each(|_| _ = bench.main.touch(8 * MIB));
        assert_eq!(bench.sweeps_until_release(), sweeps, "{reuses} reuses");
        assert_eq!((bench.reserved(), bench.usage().swept), (0, 1));
    }
}

#[test]
fn the_threshold_is_how_long_a_proven_page_lasts() {
    for threshold in [1, 9, 50] {
        let bench = direct(&format!("suspect_threshold={threshold}"));
        (0..60).for_each(|_| _ = bench.main.touch(8 * MIB));
        assert_eq!(bench.sweeps_until_release(), threshold + 1);
    }
}

#[test]
fn memory_used_in_every_period_is_never_swept() {
    Bench::for_each_source("suspect_threshold=1", |bench| {
        for _ in 0..20 {
            bench.main.touch(50 * MIB);
            bench.device.synchronize();
            assert_eq!(bench.pool.sweep().unwrap(), 0);
        }
        assert_eq!(bench.usage().misses, 1);
    });
}

#[test]
fn the_least_suspect_page_is_taken_whatever_the_order_of_drops() {
    for proven_goes_last in [false, true] {
        let bench = direct("average_weight=1");
        (0..3).for_each(|_| _ = bench.main.touch(64 * MIB));
        // The proven page is also the worse fit.
        let mut pages = vec![bench.main.take(64 * MIB), bench.main.take(40 * MIB)];
        let proven = pages[0].address();
        if proven_goes_last {
            pages.reverse();
        }
        drop(pages);
        assert_eq!(bench.main.touch(40 * MIB), proven);
    }
}

#[test]
fn allocations_clock_the_sweeps() {
    for (period, sweeps) in [("1", 2999), ("100", 29), ("2500", 1), ("none", 0)] {
        let bench = Bench::new(&format!("sweep_period={period}"));
        (0..3000).for_each(|_| _ = bench.main.touch(KIB));
        assert_eq!(bench.pool.stats().sweeps, sweeps, "period {period}");
    }
}

#[test]
fn a_freed_4_gib_goes_back_within_300_000_small_allocations() {
    Bench::for_each_source("", |bench| {
        // Reused over several periods first, so that it is as trusted as memory gets.
        for _ in 0..8 {
            bench.main.touch(4 * GIB);
            bench.pool.sweep().unwrap();
        }
        for count in 0..300_000 {
            bench.main.touch(KIB + count % 7 * 100 * KIB);
            if count % 5000 == 0 {
                bench.device.synchronize();
            }
        }
        assert!(bench.reserved() <= 24 * MIB, "{}", bench.pool.stats());
    });
}

#[test]
fn the_waste_budget_bounds_ever_larger_requests() {
    let peak_ratio = |settings: &str| {
        let bench = Bench::new(settings);
        for step in 10..80 {
            bench.main.touch(step * 20 * MIB);
            bench.device.synchronize();
        }
        bench.usage().reserved.peak as f64 / bench.usage().live.peak as f64
    };
    assert!(peak_ratio("source=direct") <= 1.5);
    assert!(peak_ratio("source=direct, max_waste=0%") <= 1.01);
    assert!((2.0..=3.0).contains(&peak_ratio("source=direct, max_waste=200%")));
    assert!(peak_ratio("preset=exclusive_pages") > 30.0);
    assert!(peak_ratio("source=arena") <= 1.02);
}

#[test]
fn the_budget_follows_the_peak_of_the_last_two_sweep_periods() {
    for (sweeps, kept) in [(1, true), (2, false)] {
        let bench = direct("");
        (0..5).for_each(|_| _ = bench.main.touch(GIB));
        (0..sweeps).for_each(|_| _ = bench.pool.sweep().unwrap());
        bench.main.touch(100 * MIB);
        assert_eq!(bench.reserved(), 100 * MIB + usize::from(kept) * GIB);
    }
}

#[test]
fn the_idle_allowance_keeps_a_small_program_from_thrashing() {
    let misses = |settings| {
        let bench = direct(settings);
        (0..10).for_each(|_| [4, 8, 16].iter().for_each(|mib| _ = bench.main.touch(mib * MIB)));
        bench.usage().misses
    };
    assert_eq!(misses(""), 3);
    assert!(misses("idle_allowance=0") > 10);
}

#[test]
fn a_warm_allocation_and_drop_call_neither_the_driver_nor_the_heap() {
    for source in SOURCES {
        let bench = Bench::new(source);
        let pairs = |count| {
            for bytes in [700, 100 * KIB, 40 * MIB].into_iter().cycle().take(count) {
                bench.pool.allocate(bytes, &bench.main.stream).unwrap();
            }
        };
        pairs(30_000);
        let driver = || (bench.device.driver_time(), bench.pool.stats().fences);
        let (driver_before, heap_before) = (driver(), heap::so_far());
        // Long enough to take in several sweeps.
        pairs(100_000);
        assert_eq!(heap::so_far(), heap_before, "{source}");
        assert_eq!(driver(), driver_before, "{source}");
    }
}
