//! Use on a stream that the pool is not told of. The device fails any reuse or release under it.

use pagepool::backing::sim::{Call, SimDevice, SimStream};
use pagepool::{MemoryKind, Pool};

use crate::support::quirky::{Quirk, Quirky};
use crate::support::{Bench, GIB, KIB, MIB, SOURCES, config, device_with, pool_on, random, setups};

const ON: &str = "undeclared_use=true";

/// Every kind of memory and source, with context fences and without.
fn for_each_driver(settings: &str, test: impl Fn(Bench)) {
    for (mut options, source) in setups(4 * GIB) {
        for context_fence in [true, false] {
            (options.context_fence, options.free_waits) = (context_fence, false);
            test(Bench::on(
                SimDevice::with_options(&options),
                &format!("{source}, {ON}, {settings}"),
            ));
        }
    }
}

/// Drops a buffer of the main stream that a stream unknown to the pool has yet to read.
fn drop_while_read(bench: &Bench, bytes: usize) -> (u64, SimStream) {
    let (buffer, reader) = (bench.main.take(bytes), bench.device.new_stream());
    bench.main.queue.synchronize();
    reader.read(buffer.address(), bytes).unwrap();
    (buffer.address(), reader)
}

#[test]
fn without_the_setting_another_stream_overwrites_what_is_being_read() {
    for source in SOURCES {
        let device = SimDevice::default();
        let (pool, [home, reader, next]) =
            (pool_on(device.clone(), source), [(); 3].map(|()| device.new_stream()));
        let address = pool.allocate(GIB, &pool.stream(home).unwrap()).unwrap().address();
        reader.read(address, GIB).unwrap();
        let second = pool.allocate(GIB, &pool.stream(next.clone()).unwrap()).unwrap();
        assert!(next.write(second.address(), GIB).unwrap_err().to_string().contains("race"));
    }
}

#[test]
fn another_stream_gets_the_memory_only_behind_the_reader() {
    for policy in ["throttle", "grow"] {
        for_each_driver(&format!("cross_stream={policy}, limit=1GiB"), |bench| {
            drop_while_read(&bench, GIB);
            assert_eq!(bench.lane().take(GIB).len(), GIB);
        });
    }
}

#[test]
fn a_trim_waits_for_the_reader() {
    for_each_driver("", |bench| {
        drop_while_read(&bench, GIB);
        bench.pool.trim().unwrap();
        assert_eq!(bench.reserved(), 0);
    });
}

#[test]
fn sweeps_keep_the_memory_mapped_until_the_reader_is_done() {
    let bench = Bench::new(&format!("{ON}, suspect_threshold=1"));
    let (_, reader) = drop_while_read(&bench, GIB);
    assert_eq!((0..5).map(|_| bench.pool.sweep().unwrap()).sum::<usize>(), 0);
    reader.synchronize();
    assert!(bench.pool.sweep().unwrap() >= GIB);
}

#[test]
fn without_context_fences_memory_stays_with_its_stream_and_nothing_waits() {
    let old = device_with(|options| options.context_fence = false);
    let bench = Bench::on(old, &format!("{ON}, suspect_threshold=1"));
    let (address, _) = drop_while_read(&bench, GIB);
    assert_ne!(bench.lane().touch(GIB), address);
    assert_eq!((0..5).map(|_| bench.pool.sweep().unwrap()).sum::<usize>(), 0);
    assert_eq!((bench.waits(), bench.device.calls(Call::WaitForDevices)), ((0, 0), 0));
}

#[test]
fn a_stream_reuses_and_moves_its_own_memory_with_no_wait() {
    let bench = Bench::new(ON);
    assert_eq!(bench.main.touch(KIB), bench.main.touch(KIB));
    assert_eq!(bench.main.touch(GIB), bench.main.touch(GIB));
    assert_eq!(bench.pool.stats().fences, 0);
    let (hole, _after) = (bench.main.take(GIB), bench.main.take(GIB));
    drop(hole);
    bench.main.touch(GIB + 100 * MIB);
    assert!(bench.pool.stats().chunk_moves > 0);
    assert_eq!(bench.waits(), (0, 0));
}

#[test]
fn a_declared_use_waits_for_its_own_stream_alone() {
    Bench::for_each_source(ON, |bench| {
        let (side, buffer) = (bench.lane(), bench.main.take(GIB));
        let (address, _stall) = (buffer.address(), bench.device.new_stream().stall());
        side.read(&buffer, &bench.main);
        drop(buffer);
        assert_eq!(bench.main.touch(GIB), address);
    });
}

#[test]
fn the_cpu_gets_pinned_memory_only_after_the_reader() {
    let bench = Bench::of(MemoryKind::Pinned, &format!("{ON}, max_waste=none"));
    let (address, reader) = drop_while_read(&bench, MIB);
    let other = bench.main.take(MIB);
    assert_ne!(other.address(), address);
    reader.synchronize();
    assert_eq!(bench.main.touch(MIB), address);
}

#[test]
fn a_capture_with_or_without_a_scope_gets_no_context_fence() {
    for has_scope in [true, false] {
        Bench::for_each_source(&format!("{ON}, suspect_threshold=1"), |bench| {
            let (origin, memory) = (bench.lane(), bench.pool.graph_memory());
            let scope = has_scope.then(|| memory.capture(&origin.stream).unwrap());
            origin.queue.begin_capture().unwrap();
            let address = bench.main.touch(GIB);
            bench.main.queue.synchronize();
            assert_ne!(bench.lane().touch(GIB), address);
            (0..3).for_each(|_| _ = bench.pool.sweep().unwrap());
            // A trim waits for all streams in a way that spares the capture.
            bench.pool.trim().unwrap();
            assert_eq!(bench.reserved(), 0);
            origin.queue.end_capture().unwrap();
            drop(scope);
        });
    }
}

#[test]
fn a_capture_gets_what_was_dropped_before_its_scope_once_the_reader_is_done() {
    Bench::for_each_source(ON, |bench| {
        let (address, _) = drop_while_read(&bench, GIB);
        let (origin, memory) = (bench.lane(), bench.pool.graph_memory());
        let scope = memory.capture(&origin.stream).unwrap();
        origin.queue.begin_capture().unwrap();
        assert_eq!(origin.touch(GIB), address);
        origin.queue.end_capture().unwrap().launch(&origin.queue).unwrap();
        drop(scope);
    });
}

#[test]
fn a_graphs_memory_waits_for_a_launch_on_an_unknown_stream() {
    Bench::for_each_source(ON, |bench| {
        let memory = bench.pool.graph_memory();
        // SAFETY: with undeclared use the pool knows every stream.
        unsafe { memory.untie() };
        let scope = memory.capture(&bench.main.stream).unwrap();
        bench.main.queue.begin_capture().unwrap();
        let address = bench.main.touch(GIB);
        let graph = bench.main.queue.end_capture().unwrap();
        drop(scope);
        graph.launch(&bench.device.new_stream()).unwrap();
        drop(memory);
        assert_eq!(bench.main.touch(GIB), address);
    });
}

#[test]
fn a_stream_that_is_destroyed_is_never_touched_and_its_work_is_still_respected() {
    Bench::for_each_source(ON, |bench| {
        let side = bench.lane();
        let (own, lent, late) = (side.take(GIB), bench.main.take(GIB), side.take(KIB));
        side.read(&lent, &bench.main);
        side.queue.destroy();
        drop((own, lent));
        let next = [bench.main.take(GIB), bench.main.take(GIB)];
        assert!(bench.reserved() < 3 * GIB);

        let memory = bench.pool.graph_memory();
        let scope = memory.capture(&bench.main.stream).unwrap();
        drop((late, scope, memory, next));
        bench.pool.trim().unwrap();
        assert_eq!(bench.reserved(), 0);
    });
}

#[test]
fn a_backing_that_cannot_cover_all_streams_refuses_the_setting() {
    let refusal = Pool::new(Quirky(SimDevice::default(), Quirk::OneId), &config(ON)).unwrap_err();
    assert!(refusal.to_string().contains("`undeclared_use`"), "{refusal}");
}

#[test]
fn a_kernel_that_never_ends_holds_no_request_up() {
    let bench = Bench::on(SimDevice::new(4 * GIB), &format!("{ON}, chunk_size=64MiB"));
    let (_stall, mut below) = (bench.device.new_stream().stall(), random(1));
    let mut held: Vec<_> = (0..4).map(|_| bench.main.take(MIB)).collect();
    for _ in 0..20_000 {
        held.swap_remove(below(4));
        held.push(bench.main.take((1 + below(400)) * MIB));
    }
    assert!(bench.pool.stats().chunk_moves > 0 && bench.device.mappings() < 4000);
    assert_eq!(bench.waits(), (0, 0));
}

#[test]
fn a_stall_before_a_capture_holds_no_request_up_in_it() {
    Bench::for_each_setup(8 * GIB, &format!("{ON}, suspect_threshold=1"), |bench| {
        let (origin, memory) = (bench.lane(), bench.pool.graph_memory());
        let _stall = bench.device.new_stream().stall();
        bench.main.touch(100 * MIB);
        let _scope = memory.capture(&origin.stream).unwrap();
        for size in 1..6 {
            bench.main.touch(size * 200 * MIB);
            bench.pool.sweep().unwrap();
        }
        assert_eq!(bench.device.breaches(), [""; 0]);
    });
}

#[test]
fn a_capture_on_the_asking_stream_is_seen_however_many_streams_came_since() {
    let bench = Bench::new(ON);
    let lanes: Vec<_> = (0..300).map(|_| bench.lane()).collect();
    lanes[299].touch(GIB);
    bench.main.queue.begin_capture().unwrap();
    bench.main.touch(GIB);
    bench.main.queue.end_capture().unwrap().launch(&lanes[0].queue).unwrap();
    assert_eq!(bench.pool.stats().kept_for_graphs.now, GIB);
}

#[test]
fn sweeps_do_not_make_the_pool_grow_without_end_beside_a_kernel_that_never_ends() {
    let bench = Bench::new(&format!("{ON}, suspect_threshold=1"));
    let (_stall, lanes) = (bench.device.new_stream().stall(), [bench.lane(), bench.lane()]);
    for lane in lanes.iter().cycle().take(100) {
        lane.touch(256 * MIB);
        (0..3).for_each(|_| _ = bench.pool.sweep().unwrap());
    }
    assert!(bench.reserved() <= 6 * 256 * MIB, "{}", bench.pool.stats());
}
