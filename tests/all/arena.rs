//! What only the arena does. The tests in the other files run on it too.

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{BackingError, Buffer, Error, Pool, Size, Source};

use crate::support::{Bench, GIB, KIB, MIB, config, device_with, heap, random};

/// Leaves holes of 480 MiB between live buffers, with work still queued on them.
fn make_holes(bench: &Bench, count: usize) -> Vec<Buffer<SimDevice>> {
    let pairs: Vec<_> =
        (0..count).map(|_| (bench.main.take(480 * MIB), bench.main.take(24 * MIB))).collect();
    pairs.into_iter().map(|(_, wall)| wall).collect()
}

#[test]
fn auto_takes_the_arena_where_the_backing_can_map() {
    let source =
        |device, settings| Pool::new(device, &config(settings)).map(|pool| pool.stats().source);
    let plain = || device_with(|options| options.mapping = false);
    assert_eq!(source(SimDevice::default(), "").unwrap(), Source::Arena);
    assert_eq!(source(plain(), "").unwrap(), Source::Direct);
    assert_eq!(
        source(plain(), "source=arena").unwrap_err().to_string(),
        "setting `source`: no arena, as sim:0 (simulated, 80.00 GiB) cannot map memory; use auto or direct"
    );
}

#[test]
fn a_process_short_of_addresses_gets_a_smaller_arena_or_none() {
    for (refusals, source) in [(2, Source::Arena), (u64::MAX, Source::Direct)] {
        let device = SimDevice::default();
        device.inject(
            Fault::on(Call::ReserveAddresses).times(refusals).with(BackingError::OutOfMemory),
        );
        let bench = Bench::on(device, "");
        assert_eq!(bench.pool.stats().source, source);
        assert_eq!(bench.main.take(80 * GIB).len(), 80 * GIB);
    }
}

#[test]
fn a_small_program_gets_small_chunks() {
    for (live, reserved) in [(KIB, 2 * MIB), (3 * MIB, 4 * MIB), (41 * MIB, 42 * MIB)] {
        let bench = Bench::new("");
        bench.main.touch(live);
        assert_eq!(bench.reserved(), reserved);
    }
}

#[test]
fn a_large_program_gets_chunks_of_the_set_size() {
    for (size, chunks) in [("8MiB", 3072), ("24MiB", 1024), ("63MiB", 384)] {
        let bench = Bench::new(&format!("chunk_size={size}"));
        bench.main.touch(24 * GIB);
        assert_eq!((bench.usage().driver_allocations, bench.reserved()), (chunks, 24 * GIB));
    }
}

#[test]
fn free_ranges_merge_and_the_best_fit_is_taken() {
    let bench = Bench::new("");
    let [a, b, _wall, c, _end] = [30, 30, 2, 40, 2].map(|mib| bench.main.take(mib * MIB));
    let (merged, snug, misses) = (a.address(), c.address(), bench.usage().misses);
    drop((c, a, b));
    assert_eq!(bench.main.touch(39 * MIB), snug);
    assert_eq!(bench.main.touch(60 * MIB), merged);
    assert_eq!(bench.usage().misses, misses);
}

#[test]
fn buckets_keep_small_pages_only_and_give_them_up_before_the_arena_grows() {
    let in_buckets = |bench: &Bench| {
        bench.pool.stats().buckets.iter().map(|b| b.usage.cached.now).sum::<usize>()
    };
    for (setting, kept) in [("0", 0), ("64KiB", 64 * KIB), ("1MiB", 64 * KIB + MIB)] {
        let bench = Bench::new(&format!("max_bucket_page={setting}, idle_allowance=0"));
        drop([bench.main.take(64 * KIB), bench.main.take(MIB)]);
        assert_eq!(in_buckets(&bench), kept);
        bench.main.touch(4 * MIB);
        assert_eq!((in_buckets(&bench), bench.reserved()), (0, 4 * MIB));
    }
}

#[test]
fn idle_chunks_move_and_their_old_addresses_stay_until_the_fence_passes() {
    let bench = Bench::new("max_waste=0%, chunk_size=4MiB");
    let walls = make_holes(&bench, 4);
    let (reserved, chunks) = (bench.reserved(), bench.device.mappings());
    let _large = bench.main.take(1920 * MIB);
    let stats = bench.pool.stats();
    assert_eq!((bench.reserved(), stats.chunk_moves, stats.host_waits), (reserved, 480, 0));

    bench.pool.sweep().unwrap();
    assert_eq!(bench.device.mappings(), chunks + 480);
    bench.device.synchronize();
    bench.pool.sweep().unwrap();
    assert_eq!(bench.device.mappings(), chunks);
    walls.iter().for_each(|wall| bench.main.queue.write(wall.address(), wall.len()).unwrap());
}

#[test]
fn a_request_goes_where_the_fewest_chunks_are_lacking() {
    let bench = Bench::new("max_waste=0%, chunk_size=4MiB");
    let [_wall, hole, tail] = [480, 480, 240].map(|mib| bench.main.take(mib * MIB));
    let [_wall, donor, _last] = [24, 240, 24].map(|mib| bench.main.take(mib * MIB));
    let start = hole.address();
    drop(tail);
    bench.pool.trim().unwrap();
    // So that the budget forgets the tail.
    (0..2).for_each(|_| _ = bench.pool.sweep().unwrap());
    drop((hole, donor));
    assert_eq!(bench.main.touch(528 * MIB), start);
    assert_eq!(bench.pool.stats().chunk_moves, 12);
}

#[test]
fn chunks_move_between_streams_behind_a_stream_wait() {
    let bench = Bench::new("cross_stream=grow");
    let _walls = make_holes(&bench, 4);
    let reserved = bench.reserved();
    bench.pool.set_limit(Some(Size::Bytes(reserved))).unwrap();
    bench.lane().touch(1800 * MIB);
    let stats = bench.pool.stats();
    assert_eq!((bench.reserved(), stats.stream_waits, stats.host_waits), (reserved, 1, 0));
}

#[test]
fn within_the_budget_or_by_a_setting_no_chunk_moves() {
    for settings in ["max_waste=100%", "idle_allowance=4GiB", "move_chunks=false"] {
        let bench = Bench::new(&format!("{settings}, chunk_size=8MiB"));
        let _walls = make_holes(&bench, 4);
        bench.main.touch(1920 * MIB);
        assert_eq!(
            (bench.pool.stats().chunk_moves, bench.reserved()),
            (0, 3936 * MIB),
            "{settings}"
        );
    }
}

#[test]
fn a_buffer_that_is_regrown_again_and_again_wastes_little() {
    let bench = Bench::new("");
    let mut buffer = bench.main.take(500 * MIB);
    for _ in 0..40 {
        buffer = bench.main.take(buffer.len() + buffer.len() / 20);
        bench.device.synchronize();
    }
    let usage = bench.usage();
    assert!(usage.reserved.peak < usage.live.peak + usage.live.peak / 50);
}

#[test]
fn chunks_age_as_pages_do() {
    for (periods_of_use, sweeps) in [(1, 1), (2, 2), (4, 4), (5, 5), (20, 5)] {
        let bench = Bench::new("");
        for _ in 0..periods_of_use {
            bench.main.touch(GIB);
            bench.pool.sweep().unwrap();
        }
        assert_eq!(bench.sweeps_until_release(), sweeps);
        assert_eq!(bench.reserved(), 0);
    }
}

#[test]
fn swept_chunks_wait_for_queued_work_and_can_be_taken_back_meanwhile() {
    let bench = Bench::new("max_waste=0%");
    bench.main.touch(960 * MIB);
    (0..3).for_each(|_| assert_eq!(bench.pool.sweep().unwrap(), 0));
    assert_eq!(bench.usage().pending.now, 960 * MIB);
    bench.main.touch(960 * MIB);
    assert_eq!((bench.reserved(), bench.pool.stats().host_waits), (960 * MIB, 0));
}

#[test]
fn trim_gives_back_every_chunk_without_a_live_byte() {
    let bench = Bench::new("chunk_size=2MiB");
    let lanes = [bench.lane(), bench.lane()];
    bench.main.touch(100 * MIB);
    bench.device.synchronize();
    // Crumbs of two streams, which cannot merge, with a live one in every fifth chunk.
    let crumbs: Vec<_> = (0..400).map(|index| lanes[index % 2].take(256 * KIB)).collect();
    let live: Vec<_> = crumbs.into_iter().step_by(40).collect();
    bench.pool.trim().unwrap();
    assert_eq!(bench.reserved(), live.len() * 2 * MIB);
}

#[test]
fn a_failure_at_any_call_of_a_growth_or_a_move_loses_nothing() {
    for error in [BackingError::OutOfMemory, BackingError::Failed("broken".into())] {
        let mut failures = 0;
        for call in 0..450 {
            let bench = Bench::new("max_waste=0%");
            let (walls, side) = (make_holes(&bench, 2), bench.lane());
            bench.device.inject(Fault::on_any_call().after(call).with(error.clone()));
            match side.try_take(1500 * MIB) {
                Err(Error::Backing(reported)) if reported == error => failures += 1,
                outcome => assert_eq!(outcome.unwrap().len(), 1500 * MIB),
            }
            bench.device.clear_faults();
            assert_eq!(bench.usage().live.now, 48 * MIB);
            side.touch(1500 * MIB);
            assert!(bench.reserved() <= 1600 * MIB);
            drop(walls);
            bench.pool.trim().unwrap();
            assert_eq!((bench.reserved(), bench.device.mappings()), (0, 0));
        }
        assert!(failures > 0 && failures < 450, "the faults must reach past the last call");
    }
}

#[test]
fn a_stream_that_never_finishes_does_not_exhaust_the_addresses() {
    let bench = Bench::on(SimDevice::new(2 * GIB), "chunk_size=64MiB");
    let mut random = random(1);
    let mut held: Vec<_> = (0..4).map(|_| bench.main.take(MIB)).collect();
    for _ in 0..20_000 {
        held.swap_remove(random(4));
        held.push(bench.main.take((1 + random(400)) * MIB));
    }
    assert!(bench.pool.stats().chunk_moves as usize * 32 * MIB > bench.device.reserved_addresses());
}

#[test]
fn ten_million_operations_use_bounded_addresses_mappings_and_host_memory() {
    let bench = Bench::new("");
    let (mut random, heap_at_start) = (random(2), heap::so_far().bytes);
    let mut held: Vec<_> = (0..64).map(|_| bench.main.take(KIB)).collect();
    // The large zone comes first.
    let base = bench.main.touch(2 * MIB);
    let (mut addresses, mut mappings, mut host) = (0, 0, 0);
    for round in 0..5_000_000_usize {
        // The sizes swell sixteen-fold and shrink again, twenty times over.
        let scale = 8000 + (round % 250_000).abs_diff(125_000);
        let bytes = 1 + random(scale << [0, 4, 8, 11][round % 4]);
        held.swap_remove(random(64));
        let buffer = bench.pool.allocate(bytes, &bench.main.stream).unwrap();
        if bytes > MIB {
            addresses = addresses.max((buffer.address() - base) as usize + bytes);
        }
        if round % 16 == 3 {
            bench.main.queue.write(buffer.address(), bytes).unwrap();
        }
        held.push(buffer);
        if round % 1000 == 0 {
            mappings = mappings.max(bench.device.mappings());
            host = host.max(heap::so_far().bytes - heap_at_start);
            bench.device.synchronize();
        }
    }
    let (stats, peak) = (bench.pool.stats(), bench.usage().reserved.peak);
    println!("{addresses} addresses, {mappings} mappings, {host} host bytes for a peak of {peak}");
    println!("{} moves, {} frees", stats.chunk_moves, stats.total.driver_frees);
    assert!(stats.chunk_moves as usize * 12 * MIB > 5 * addresses, "too few moves to prove reuse");
    assert!(addresses < 8 * peak && mappings < 4000 && host < 2 * MIB as isize);
    assert_eq!(stats.host_waits, 0);
}

#[test]
fn buffers_that_pin_the_top_of_a_growing_scratch_do_not_exhaust_the_addresses() {
    // With the smallest chunks, no hole is left but the end of the scratch's last one.
    let bench = Bench::on(SimDevice::new(4 * GIB), "chunk_size=2MiB, max_waste=0%");
    let first_range = bench.device.reserved_addresses();
    let mut kept = Vec::new();
    let mut grow = |step: usize| {
        let _scratch = bench.main.try_take(512 * MIB + step * 2 * MIB + 256 * KIB)?;
        kept.push(bench.main.try_take(2 * MIB - 256 * KIB)?);
        bench.device.synchronize();
        Ok::<_, Error>(())
    };
    (0..100).try_for_each(&mut grow).unwrap();
    assert!(bench.device.reserved_addresses() > first_range);
    assert_eq!(bench.pool.stats().host_waits, 0);

    bench
        .device
        .inject(Fault::on(Call::ReserveAddresses).times(u64::MAX).with(BackingError::OutOfMemory));
    assert!((100..1000).try_for_each(grow).unwrap_err().to_string().contains("no addresses left"));

    let device = bench.device.clone();
    drop((kept, bench));
    assert_eq!((device.used_bytes(), device.reserved_addresses()), (0, 0));
}

#[test]
fn an_arena_that_can_get_no_more_addresses_still_reuses_those_behind_a_fence() {
    let device = SimDevice::default();
    let refuse = || Fault::on(Call::ReserveAddresses).with(BackingError::OutOfMemory);
    device.inject(refuse().times(4));
    let bench = Bench::on(device, "");
    bench.device.inject(refuse().times(u64::MAX));
    assert!(bench.device.reserved_addresses() < 81 * GIB);
    assert_eq!(bench.main.touch(50 * GIB), bench.lane().touch(50 * GIB));
}

#[test]
fn many_holes_do_not_delay_the_release_of_a_large_buffer() {
    for closed in [false, true] {
        let bench = Bench::new(if closed { "" } else { "max_cached=64MiB" });
        let (device, large) = (bench.device.clone(), bench.main.take(4 * GIB));
        if closed {
            bench.lane().read(&large, &bench.main);
        }
        let small: Vec<_> = (0..4000).map(|_| bench.main.take(4 * MIB)).collect();
        let mut walls: Vec<_> = small.into_iter().step_by(2).collect();
        let _kept_open = (!closed).then_some(bench);
        walls.swap_remove(1000);
        device.synchronize();
        let before = device.used_bytes();
        drop(large);
        assert!(before - device.used_bytes() > 4 * GIB - 48 * MIB, "closed: {closed}");
    }
}

#[test]
fn one_busy_hole_among_many_does_not_make_another_stream_search_for_each_request() {
    let bench = Bench::new("source=arena");
    let mut pages: Vec<_> = (0..2000).map(|_| Some(bench.main.take(MIB))).collect();
    pages.iter_mut().skip(2).step_by(2).for_each(|page| *page = None);
    bench.device.synchronize();
    let other = bench.lane();
    let mut taken = vec![other.take(MIB)];
    bench.main.queue.write(pages[0].as_ref().unwrap().address(), MIB).unwrap();
    pages[0] = None;
    // Besides the look at the best fit, each search asks about the stream once more.
    let before = bench.device.calls(Call::HasPassed);
    taken.extend((0..500).map(|_| other.take(MIB)));
    assert!(bench.device.calls(Call::HasPassed) - before < 520);
}
