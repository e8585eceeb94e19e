//! The figures and the events that a pool reports.

use crate::support::{Bench, GIB, KIB, MIB, events};

#[test]
fn each_bucket_and_the_total_have_exact_figures() {
    let bench = Bench::new("source=direct, average_weight=1");
    let _small = bench.main.take(1000);
    let (first, second) = (bench.main.take(7 * MIB), bench.main.take(5 * MIB));
    bench.lane().read(&second, &bench.main);
    drop((first, second));
    bench.main.touch(8 * MIB);

    let stats = bench.pool.stats();
    assert_eq!(stats.buckets.iter().map(|b| b.max_bytes).collect::<Vec<_>>(), [KIB, 8 * MIB]);
    let figures = |usage: pagepool::Usage| {
        let levels = [usage.live, usage.reserved, usage.cached, usage.pending];
        (
            levels.map(|level| (level.now, level.peak)),
            usage.hits,
            usage.misses,
            usage.driver_allocations,
        )
    };
    let (cached, pending) = ((8 * MIB, 8 * MIB), (6 * MIB, 6 * MIB));
    assert_eq!(
        figures(stats.buckets[0].usage),
        ([(1000, 1000), (KIB, KIB), (0, 0), (0, 0)], 0, 1, 1)
    );
    assert_eq!(
        figures(stats.buckets[1].usage),
        ([(0, 12 * MIB), (14 * MIB, 14 * MIB), cached, pending], 1, 2, 2)
    );
    assert_eq!(
        figures(stats.total),
        ([(1000, 12 * MIB + 1000), (16 * MIB, 16 * MIB), cached, pending], 1, 3, 3)
    );
}

#[test]
fn peaks_are_exact_across_streams_when_every_request_hits() {
    Bench::for_each_source("max_waste=none", |bench| {
        let side = bench.lane();
        drop([bench.main.take(KIB), bench.main.take(KIB), side.take(KIB), side.take(KIB)]);
        bench.pool.reset_peaks();
        assert_eq!(bench.usage().live.peak, 0);

        drop([bench.main.take(1000), bench.main.take(1000)]);
        drop([side.take(1000), side.take(1000)]);
        drop([bench.main.take(1010), side.take(1020)]);
        assert_eq!(bench.usage().live.peak, 2030);
    });
}

#[test]
fn a_page_swept_within_a_request_does_not_add_to_its_buckets_peak() {
    let mut coincided = false;
    for others in 0..8 {
        let bench = Bench::new("suspect_threshold=1, sweep_period=2");
        let (side, reserved) = (bench.lane(), || bench.pool.stats().buckets[0].usage.reserved);
        let _room = bench.main.take(MIB / 2);
        side.touch(4 * KIB);
        (0..others).for_each(|_| _ = bench.main.touch(MIB / 2));
        let before = reserved().now;
        let _new = bench.main.take(4 * KIB);
        assert_eq!(reserved().peak, reserved().now);
        coincided |= reserved().now == before;
    }
    assert!(coincided, "no request met the sweep that released the idle page");
}

#[test]
fn growth_does_not_count_as_cache() {
    Bench::for_each_source("", |bench| {
        let _held = bench.main.take(4 * GIB);
        assert!(bench.usage().cached.peak < 24 * MIB);
    });
}

#[test]
fn stats_print_as_a_table() {
    let bench = Bench::new("source=direct");
    let _held = bench.main.take(3 * MIB);
    let table = bench.pool.stats().to_string();
    let lines: Vec<_> = table.lines().collect();
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        words(lines[0]),
        "bucket up to live peak reserved peak cached peak pending peak hits misses allocs frees swept"
    );
    assert_eq!(
        words(lines[1]),
        "4.00 MiB 3.00 MiB 3.00 MiB 4.00 MiB 4.00 MiB 0 B 0 B 0 B 0 B 0 1 1 0 0"
    );
    assert!(lines[..3].iter().all(|line| line.len() == lines[0].len()));
    assert!(lines[3].starts_with("source direct, 0 sweeps"));
}

#[test]
fn slow_paths_are_traced_and_hits_are_not() {
    Bench::for_each_source("", |bench| {
        assert_ne!(events::during(|| _ = bench.main.touch(MIB)).len(), 0);
        assert_eq!(events::during(|| _ = bench.main.touch(MIB)).len(), 0);
        assert_ne!(events::during(|| _ = bench.pool.sweep()).len(), 0);
    });
}
