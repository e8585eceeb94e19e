//! Stream order. Each buffer gets a write, so the device fails any reuse that is not ordered.

use pagepool::Error;
use pagepool::backing::sim::{Call, Fault};

use crate::support::{Bench, GIB, KIB, MIB, SOURCES, device_with, pool_on};

#[test]
fn a_stream_reuses_its_own_memory_without_a_fence() {
    Bench::for_each_source("", |bench| {
        for bytes in [KIB, GIB] {
            assert_eq!(bench.main.touch(bytes), bench.main.touch(bytes));
        }
        assert_eq!(bench.device.calls(Call::Record), 0);
    });
}

#[test]
fn a_finished_streams_memory_goes_to_another_without_a_wait() {
    Bench::for_each_source("max_waste=none", |bench| {
        let address = bench.main.touch(GIB);
        bench.main.queue.synchronize();
        assert_eq!(bench.lane().touch(GIB), address);
        assert_eq!(bench.waits(), (0, 0));
    });
}

#[test]
fn within_the_budget_the_pool_grows_rather_than_wait() {
    Bench::for_each_source("max_waste=150%", |bench| {
        assert_ne!(bench.main.touch(GIB), bench.lane().touch(GIB));
        assert_eq!(bench.waits(), (0, 0));
    });
}

#[test]
fn past_the_budget_one_wait_frees_all_that_it_covers() {
    Bench::for_each_source("", |bench| {
        drop([bench.main.take(GIB), bench.main.take(GIB), bench.main.take(GIB)]);
        let (reserved, side) = (bench.reserved(), bench.lane());
        let _held = [side.take(GIB), side.take(GIB), side.take(GIB)];
        assert!(bench.reserved() <= reserved * 3 / 2);
        assert_eq!((bench.waits(), bench.pool.stats().fences), ((0, 1), 1));
    });
}

#[test]
fn a_fence_does_not_cover_memory_dropped_after_it() {
    Bench::for_each_source("max_waste=0%, idle_allowance=0", |bench| {
        let (side, late) = (bench.lane(), bench.main.take(GIB));
        bench.main.touch(GIB);
        let _first = side.take(GIB);
        bench.main.queue.write(late.address(), GIB).unwrap();
        drop(late);
        let _second = side.take(GIB);
        assert_eq!(bench.waits(), (0, 2));
    });
}

#[test]
fn a_setting_prefers_growth_to_waits() {
    Bench::for_each_source("cross_stream=grow", |bench| {
        assert_ne!(bench.main.touch(GIB), bench.lane().touch(GIB));
        assert_eq!(bench.waits(), (0, 0));
    });
}

#[test]
fn a_miss_leaves_alone_the_streams_that_hold_no_memory_back() {
    let bench = Bench::new("");
    let side = bench.lane();
    let _busy = (bench.main.take(GIB), side.take(GIB));
    let fences = bench.pool.stats().fences;
    let _past_the_budget = bench.main.take(2 * GIB);
    assert_eq!((bench.pool.stats().fences, bench.waits()), (fences, (0, 0)));
}

#[test]
fn another_streams_finished_crumb_does_not_split_a_hole() {
    let bench = Bench::new("");
    let side = bench.lane();
    let start = bench.main.touch(200 * MIB);
    let [below, hole, above] = [100 * MIB, 128 * KIB, 98 * MIB].map(|bytes| bench.main.take(bytes));
    let address = hole.address();
    drop(hole);
    bench.device.synchronize();
    assert_eq!(side.touch(128 * KIB), address);
    drop((below, above));
    bench.device.synchronize();
    let misses = bench.usage().misses;
    assert_eq!((bench.main.touch(190 * MIB), bench.usage().misses), (start, misses));
}

#[test]
fn finished_blocks_of_different_streams_merge_when_a_third_misses() {
    let bench = Bench::new("move_chunks=false");
    let (side, third) = (bench.lane(), bench.lane());
    let start = bench.main.touch(96 * MIB);
    bench.device.synchronize();
    assert_eq!(side.touch(80 * MIB), start);
    bench.device.synchronize();
    assert_eq!(third.touch(96 * MIB), start);
    assert_eq!((bench.usage().misses, bench.waits()), (1, (0, 0)));
}

#[test]
fn once_memory_has_run_out_a_stream_waits_on_the_device_for_another() {
    Bench::for_each_source("cross_stream=grow, limit=1GiB", |bench| {
        assert_eq!(bench.main.touch(GIB), bench.lane().touch(GIB));
        assert_eq!(bench.waits(), (1, 0));
    });
}

#[test]
fn a_buffer_used_on_a_second_stream_is_pending_until_that_is_done() {
    Bench::for_each_source("max_waste=none", |bench| {
        for bytes in [KIB, GIB] {
            let (side, buffer) = (bench.lane(), bench.main.take(bytes));
            let address = buffer.address();
            side.read(&buffer, &bench.main);
            drop(buffer);
            assert_eq!(bench.usage().pending.now, bytes);
            let other = bench.main.take(bytes);
            assert_ne!(other.address(), address);

            side.queue.synchronize();
            bench.pool.sweep().unwrap();
            assert_eq!(bench.usage().pending.now, 0);
            assert_eq!(bench.main.touch(bytes), address);
        }
    });
}

#[test]
fn the_fence_for_a_second_stream_leaves_out_work_queued_after_the_drop() {
    Bench::for_each_source("max_waste=none", |bench| {
        let (side, buffer) = (bench.lane(), bench.main.take(GIB));
        let (address, unrelated) = (buffer.address(), side.take(MIB));
        side.read(&buffer, &bench.main);
        drop(buffer);
        side.queue.synchronize();
        side.queue.write(unrelated.address(), MIB).unwrap();
        assert_eq!(bench.main.touch(GIB), address);
    });
}

#[test]
fn past_the_budget_a_pending_page_is_reused_behind_all_its_streams() {
    Bench::for_each_source("", |bench| {
        let (readers, buffer) = ([bench.lane(), bench.lane()], bench.main.take(GIB));
        let address = buffer.address();
        readers.iter().for_each(|reader| reader.read(&buffer, &bench.main));
        drop(buffer);
        assert_eq!(bench.main.touch(GIB), address);
        assert_eq!(bench.waits(), (0, 2));
    });
}

#[test]
fn a_fence_that_fails_at_the_drop_is_recorded_later() {
    Bench::for_each_source("", |bench| {
        let (side, buffer) = (bench.lane(), bench.main.take(GIB));
        let address = buffer.address();
        side.read(&buffer, &bench.main);
        bench.device.inject(Fault::on(Call::Record));
        drop(buffer);
        assert_eq!(bench.main.touch(GIB), address);
        assert_eq!(bench.waits(), (0, 1));
    });
}

#[test]
fn the_host_is_not_a_stream() {
    for source in SOURCES {
        let device = device_with(|options| options.host_visible = true);
        let bench = Bench::on(device, &format!("{source}, limit=250MiB"));
        // A write from a stream that waits for nothing stands in for the CPU.
        let by_cpu = || {
            let buffer = bench.pool.allocate(100 * MIB, &bench.main.stream).unwrap();
            let cpu = bench.device.new_stream();
            cpu.write(buffer.address(), buffer.len()).unwrap();
            cpu.synchronize();
            buffer
        };
        let in_flight = bench.main.touch(100 * MIB);
        let held = by_cpu();
        assert_ne!(held.address(), in_flight);
        assert_eq!(by_cpu().address(), in_flight);
        assert_eq!(bench.waits(), (0, 1));
    }
}

#[test]
fn two_handles_for_one_stream_share_its_pages() {
    let bench = Bench::new("");
    let address = bench.main.touch(KIB);
    let again = bench.pool.stream(bench.main.queue.clone()).unwrap();
    assert_eq!(bench.pool.allocate(KIB, &again).unwrap().address(), address);
    assert_eq!(bench.pool.stats().fences, 0);
}

#[test]
fn a_retired_stream_is_never_touched_and_its_work_is_still_respected() {
    Bench::for_each_source("", |bench| {
        let side = bench.lane();
        let buffer = side.take(GIB);
        let address = buffer.address();
        side.stream.retire().unwrap();
        side.queue.destroy();
        assert!(matches!(side.try_take(KIB), Err(Error::RetiredStream)));
        assert!(matches!(buffer.use_on(&side.stream), Err(Error::RetiredStream)));
        drop(buffer);
        assert_eq!(bench.main.touch(GIB), address);
        assert_eq!(bench.waits(), (0, 1));
    });
}

#[test]
fn streams_of_another_pool_or_device_are_refused() {
    let (bench, other) = (Bench::new(""), Bench::new(""));
    let foreign = &other.main.stream;
    assert!(matches!(bench.pool.allocate(1, foreign), Err(Error::ForeignStream)));
    assert!(matches!(bench.main.take(1).use_on(foreign), Err(Error::ForeignStream)));
    let second = pool_on(bench.device.add_device(&Default::default()), "");
    assert!(matches!(second.stream(bench.device.new_stream()), Err(Error::Backing(_))));
}
