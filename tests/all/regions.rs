//! Regions, and pausing them.

use std::sync::Mutex;

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::trace::{Replay, Trace};
use pagepool::{BackingError, Buffer, Config, Error, MemoryKind, RegionOptions, RegionStats};

use crate::support::{Bench, GIB, KIB, Lane, MIB, device_with, fill, holds, pause};

const SIZES: [usize; 5] = [100, 70 * KIB, 3 * MIB, 90 * MIB + 1, 200 * MIB];

fn kept() -> RegionOptions {
    RegionOptions::default()
}

fn filled(bench: &Bench, lane: &Lane) -> Vec<Buffer<SimDevice>> {
    let buffers = SIZES.map(|bytes| lane.take(bytes));
    buffers.iter().zip(1..).for_each(|(buffer, value)| fill(&bench.pool, buffer, value));
    buffers.into()
}

fn are_whole(bench: &Bench, buffers: &[Buffer<SimDevice>]) -> bool {
    buffers.iter().zip(1..).all(|(buffer, value)| holds(&bench.pool, buffer, value))
}

fn stats(bench: &Bench, name: &str) -> RegionStats {
    bench.pool.stats().regions.into_iter().find(|region| region.name == name).unwrap()
}

#[test]
fn a_pause_gives_back_all_of_a_region_and_a_resume_restores_it() {
    for settings in ["", "undeclared_use=true", "debug_memory=true", "move_chunks=false"] {
        let bench = Bench::new(settings);
        let (region, lane) = bench.region("model", kept());
        let others = filled(&bench, &bench.main);
        let before = bench.reserved();
        let buffers = filled(&bench, &lane);
        let running = stats(&bench, "model");
        assert_eq!(running.live, SIZES.iter().sum::<usize>());
        assert_eq!(running.reserved, bench.reserved() - before);
        // Work that the pool was never told of is waited for too.
        bench.device.new_stream().read(buffers[4].address(), MIB).unwrap();

        for _ in 0..2 {
            pause(&region).unwrap();
            let paused = stats(&bench, "model");
            assert!(paused.is_paused && buffers[0].is_paused() && !others[0].is_paused());
            assert_eq!((paused.reserved, paused.paused), (0, running.reserved));
            assert_eq!((bench.reserved(), bench.device.host_bytes()), (before, paused.backup));
        }
        assert!(are_whole(&bench, &others));
        for _ in 0..2 {
            region.resume().unwrap();
            assert_eq!((stats(&bench, "model"), bench.device.host_bytes()), (running.clone(), 0));
        }
        assert!(are_whole(&bench, &buffers));
    }
}

#[test]
fn only_live_bytes_are_kept() {
    let bench = Bench::new("chunk_size=1GiB");
    let (region, lane) = bench.region("model", kept());
    lane.touch(GIB);
    let mut buffers: Vec<_> = (0..200).map(|_| lane.take(3 * MIB)).collect();
    buffers = buffers.into_iter().step_by(2).collect();
    buffers.iter().zip(1..).for_each(|(buffer, value)| fill(&bench.pool, buffer, value));
    pause(&region).unwrap();
    assert_eq!(bench.device.host_bytes(), 300 * MIB);
    region.resume().unwrap();
    assert!(are_whole(&bench, &buffers));
}

#[test]
fn a_resume_puts_few_chunks_under_a_large_buffer_and_they_do_not_stay_under_small_ones() {
    let bench = Bench::on(SimDevice::new(GIB), "");
    let (region, lane) = bench.region("model", kept());
    let large = lane.take(900 * MIB);
    pause(&region).unwrap();
    let before = bench.device.calls(Call::CreateChunk);
    region.resume().unwrap();
    assert_eq!(bench.device.calls(Call::CreateChunk) - before, 900_u64.div_ceil(32));

    drop(large);
    let small: Vec<_> = (0..220).map(|_| lane.take(4 * MIB)).collect();
    let _survivors: Vec<_> = small.into_iter().step_by(10).collect();
    bench.main.touch(850 * MIB);
}

#[test]
fn discarded_contents_take_no_host_memory() {
    let bench = Bench::on(device_with(|options| options.host_memory = 0), "");
    let (region, lane) = bench.region("cache", kept().discard(true));
    let buffer = lane.take(GIB);
    pause(&region).unwrap();
    assert_eq!((bench.reserved(), bench.device.calls(Call::CreateBackup)), (0, 0));
    region.resume().unwrap();
    lane.queue.write(buffer.address(), GIB).unwrap();
}

#[test]
fn a_backup_can_be_kept_for_the_next_pause() {
    let bench = Bench::new("");
    let (region, lane) = bench.region("model", kept());
    let buffers = filled(&bench, &lane);
    bench.pool.set_keep_backups(true).unwrap();
    for value in 10..13 {
        fill(&bench.pool, &buffers[3], value);
        pause(&region).and_then(|()| region.resume()).unwrap();
        assert!(holds(&bench.pool, &buffers[3], value));
    }
    assert_eq!(bench.device.calls(Call::CreateBackup), 1);
    assert!(bench.pool.stats().backups > 290 * MIB);
    bench.pool.set_keep_backups(false).unwrap();
    assert_eq!((bench.pool.stats().backups, bench.device.host_bytes()), (0, 0));
}

#[test]
fn regions_share_idle_memory_with_the_rest() {
    let bench = Bench::new("");
    let lanes = [bench.region("a", kept()).1, bench.region("b", kept()).1];
    for lane in lanes.iter().chain([&bench.main]).cycle().take(9) {
        drop([(); 4].map(|()| lane.take(GIB)));
    }
    assert!(bench.usage().reserved.peak < 4 * GIB + 100 * MIB);
}

#[test]
fn the_room_that_a_pause_gives_is_not_taken_for_waste() {
    let bench = Bench::new("");
    let (region, lane) = bench.region("model", kept());
    let _weights = lane.take(20 * GIB);
    pause(&region).unwrap();
    let mut survivors = Vec::new();
    for step in 0..40 {
        let _scratch = bench.main.take(GIB + step * 4 * MIB);
        survivors.push(bench.main.take(2 * MIB));
    }
    assert!(bench.reserved() < 2 * GIB, "{}", bench.pool.stats());
}

#[test]
fn the_whole_pool_pauses_with_the_memory_of_its_graphs() {
    let bench = Bench::new("");
    let (_region, lane) = bench.region("generator", kept());
    let buffers = filled(&bench, &bench.main);
    bench.main.touch(KIB);
    lane.queue.begin_capture().unwrap();
    let scratch = [lane.touch(50 * MIB), bench.main.touch(50 * MIB), lane.touch(50 * MIB)];
    assert!(scratch[0] != scratch[1] && scratch[0] == scratch[2]);
    let graph = lane.queue.end_capture().unwrap();
    graph.launch(&lane.queue).unwrap();

    // SAFETY: no work is queued until the resume.
    unsafe { bench.pool.pause() }.unwrap();
    assert_eq!(bench.reserved(), 0);
    assert!(
        matches!(bench.main.try_take(KIB), Err(Error::Paused { region, .. }) if region.is_empty())
    );
    bench.pool.resume().unwrap();
    graph.launch(&lane.queue).unwrap();
    assert!(are_whole(&bench, &buffers));
}

#[test]
fn a_paused_region_refuses_requests_and_copies_but_takes_drops() {
    let bench = Bench::new("");
    let (region, lane) = bench.region("model", kept());
    let mut buffers = filled(&bench, &lane);
    pause(&region).unwrap();
    let refusal = lane.try_take(KIB).unwrap_err().to_string();
    assert_eq!(refusal, "the region \"model\" is paused; resume it first");
    let moved = buffers[0].migrate(&bench.pool, &bench.main.stream);
    assert!(matches!(moved, Err(Error::Paused { .. })));

    buffers.pop();
    region.resume().unwrap();
    assert!(are_whole(&bench, &buffers) && bench.reserved() < 110 * MIB);

    pause(&region).unwrap();
    buffers.clear();
    bench.pool.trim().unwrap();
    assert_eq!((bench.pool.stats().paused, bench.device.host_bytes()), (0, 0));
    assert!(region.is_paused());
}

#[test]
fn a_resume_makes_room_as_a_request_does_and_can_be_tried_again() {
    for (capacity, settings) in [(GIB, "spill=1GiB"), (80 * GIB, "limit=1GiB")] {
        let bench = Bench::on(SimDevice::new(capacity), settings);
        let (region, lane) = bench.region("model", kept());
        let buffers = filled(&bench, &lane);
        pause(&region).unwrap();
        let obstacle = bench.main.take(800 * MIB);
        let Err(Error::OutOfMemory(report)) = region.resume() else { panic!("it has no room") };
        assert_eq!((report.live, report.requested), (800 * MIB, report.paused));
        assert!(!report.to_string().contains("`spill`"), "{report}");
        assert!(region.is_paused() && bench.reserved() == 800 * MIB);

        let obstacle = Mutex::new(Some(obstacle));
        bench.pool.set_reclaim_hook(move |_| obstacle.lock().unwrap().take().is_some());
        region.resume().unwrap();
        assert!(are_whole(&bench, &buffers) && bench.usage().reserved.peak <= GIB);
    }
}

#[test]
fn a_pause_that_finds_no_host_memory_pauses_nothing() {
    let bench = Bench::on(device_with(|options| options.host_memory = 400 * MIB), "");
    let ((first, one), (second, other)) = (bench.region("a", kept()), bench.region("b", kept()));
    let buffers = [filled(&bench, &one), filled(&bench, &other)];
    // SAFETY: it is checked to have failed.
    assert!(matches!(unsafe { bench.pool.pause() }, Err(Error::HostFull { .. })));
    assert!(!first.is_paused() && !second.is_paused() && bench.device.host_bytes() == 0);
    assert!(buffers.iter().all(|buffers| are_whole(&bench, buffers)));
    pause(&second).unwrap();
}

#[test]
fn no_failed_call_loses_contents() {
    let errors = [BackingError::Failed("injected".into()), BackingError::OutOfMemory];
    for (error, strikes) in errors.iter().flat_map(|error| [(error, 1), (error, 3), (error, 99)]) {
        for call in 0.. {
            let bench = Bench::new("");
            let (region, lane) = bench.region("model", kept());
            let buffers = filled(&bench, &lane);
            bench
                .device
                .inject(Fault::on_any_call().after(call).times(strikes).with(error.clone()));
            let paused = pause(&region);
            assert!(paused.is_ok() == region.is_paused() || strikes > 1, "{paused:?} at {call}");
            let resumed = region.resume();
            assert_eq!(resumed.is_ok(), !region.is_paused());
            let has_struck = paused.is_err() || resumed.is_err();
            bench.device.clear_faults();
            pause(&region).and_then(|()| region.resume()).unwrap();
            assert!(are_whole(&bench, &buffers), "at call {call}");
            drop(buffers);
            bench.pool.trim().unwrap();
            assert_eq!((bench.reserved(), bench.device.host_bytes()), (0, 0));
            if !has_struck && call > 150 {
                break;
            }
        }
    }
}

#[test]
fn a_capture_or_a_registered_buffer_keeps_a_region_from_being_paused() {
    let bench = Bench::new("");
    let (region, lane) = bench.region("model", kept());
    let (buffer, other) = (lane.take(MIB), bench.main.take(MIB));
    lane.queue.begin_capture().unwrap();
    assert!(matches!(pause(&region), Err(Error::Backing(BackingError::Capturing))));
    lane.queue.end_capture().unwrap();

    let _registered = [&buffer, &other].map(|it| bench.device.register(it.address()).unwrap());
    let refusal = pause(&region).unwrap_err().to_string();
    assert!(refusal.contains("another library has registered it"), "{refusal}");
    let address = buffer.address();
    drop(buffer);
    bench.device.synchronize();
    assert!(bench.main.touch(MIB) != address && lane.touch(MIB) == address);
    pause(&region).unwrap();
}

#[test]
fn a_region_is_refused_where_it_could_not_work() {
    for bench in [Bench::new("source=direct"), Bench::of(MemoryKind::Pinned, "")] {
        assert!(matches!(bench.pool.region("a", kept()), Err(Error::Region(_))));
    }
    let bench = Bench::new("");
    let buffers: Vec<_> = (0..255).map(|n| bench.region(&n.to_string(), kept()).1).collect();
    buffers.iter().for_each(|lane| SIZES.into_iter().for_each(|bytes| _ = lane.touch(bytes)));
    let refusal = |name, options| bench.pool.region(name, options).unwrap_err().to_string();
    assert_eq!(refusal("one more", kept()), "a pool has no more than 255 regions");
    assert_eq!(
        refusal("7", kept().cold(true)),
        "the region \"7\" exists, with discard=false and cold=false"
    );
    let foreign = Bench::new("").region("a", kept()).0;
    assert!(matches!(bench.main.stream.in_region(&foreign), Err(Error::Region(_))));
}

#[test]
fn the_replay_of_a_recording_has_the_peak_of_regions_that_took_turns() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.trace");
    let bench = Bench::new(&format!("record={}", path.display()));
    let models = ["trainer\ns", "generator"].map(|name| {
        let (region, lane) = bench.region(name, kept());
        let buffers = vec![lane.take(GIB), lane.take(GIB), lane.take(KIB)];
        pause(&region).unwrap();
        (region, buffers)
    });
    for (region, _) in models.iter().cycle().take(4) {
        region.resume().unwrap();
        bench.main.touch(500 * MIB);
        bench.pool.end_step().unwrap();
        pause(region).unwrap();
    }
    let reserved = bench.usage().reserved.peak;
    drop((models, bench));
    let trace = Trace::open(&path).unwrap();
    let report = Replay::new(&trace, &Config::default()).on_sim(&SimDevice::default()).unwrap();
    assert_eq!(report.stats.total.live.peak, 2 * GIB + KIB + 500 * MIB);
    assert!(report.stats.total.reserved.peak.abs_diff(reserved) < reserved / 100);
}

#[test]
fn a_failed_pause_has_not_yet_discarded_anything() {
    for call in [Call::Unmap, Call::ReleaseChunk] {
        let bench = Bench::new("chunk_size=2MiB");
        let (region, lane) = bench.region("cache", kept().discard(true));
        let buffers = filled(&bench, &lane);
        bench.device.inject(Fault::on(call).after(20));
        match pause(&region) {
            Ok(()) => assert!(call == Call::ReleaseChunk && bench.reserved() == 0),
            Err(_) => assert!(!region.is_paused() && are_whole(&bench, &buffers)),
        }
    }
}

#[test]
fn a_reclaim_hook_may_pause_a_region_but_gets_no_buffer_in_it() {
    let bench = Bench::new("limit=1GiB");
    let (region, lane) = bench.region("model", kept());
    let _weights = lane.take(800 * MIB);
    let hooked = region.clone();
    bench.pool.set_reclaim_hook(move |_| !hooked.is_paused() && pause(&hooked).is_ok());
    assert!(matches!(lane.try_take(300 * MIB), Err(Error::Paused { .. })));
    region.resume().unwrap();
    bench.main.touch(300 * MIB);
    // The hook keeps the pool.
    bench.pool.set_reclaim_hook(|_| false);
}

#[test]
fn running_out_suggests_a_pause_only_where_one_would_help() {
    let bench = Bench::on(SimDevice::new(GIB), "");
    let (region, lane) = bench.region("model", kept());
    let _held = [lane.take(400 * MIB), bench.main.take(400 * MIB)];
    let advises = |bytes| {
        let refusal = bench.pool.allocate(bytes, &bench.main.stream).unwrap_err().to_string();
        refusal.contains("Regions hold 400.00 MiB: pause one")
    };
    assert!(advises(500 * MIB) && !advises(700 * MIB));
    pause(&region).unwrap();
    assert!(!advises(700 * MIB));
}
