//! Capture scopes and the memory of graphs.

use pagepool::backing::sim::{SimDevice, SimGraph};
use pagepool::{BackingError, Error, GraphMemory, HostBuffer, MemoryKind, Source};

use crate::support::{Bench, GIB, KIB, Lane, MIB, heap, random};

type Memory = GraphMemory<SimDevice>;

fn for_each_setup(settings: &str, test: impl Fn(&Bench, Memory)) {
    Bench::for_each_setup(8 * GIB, settings, |bench| test(&bench, bench.pool.graph_memory()));
}

fn capture<T>(memory: &Memory, lane: &Lane, work: impl FnOnce() -> T) -> (SimGraph, T) {
    let _scope = memory.capture(&lane.stream).unwrap();
    lane.queue.begin_capture().unwrap();
    let result = work();
    (lane.queue.end_capture().unwrap(), result)
}

/// Tries every way to get at idle memory, and leaves work pending on all that it got.
fn churn(bench: &Bench) {
    let lane = bench.lane();
    (0..6).for_each(|_| _ = bench.pool.sweep().unwrap());
    bench.pool.trim().unwrap();
    for lane in [&bench.main, &lane] {
        drop([KIB, 3 * MIB, 50 * MIB, 100 * MIB, 400 * MIB].map(|bytes| lane.take(bytes)));
    }
}

#[test]
fn a_replay_finds_its_memory_after_any_churn_until_it_is_released() {
    for_each_setup("max_waste=0%, idle_allowance=0, max_cached=0", |bench, memory| {
        let sizes = [KIB, 3 * MIB, 100 * MIB];
        let (graph, output) = capture(&memory, &bench.main, || {
            drop(sizes.map(|bytes| bench.main.take(bytes)));
            bench.main.take(200 * MIB)
        });
        drop(output);
        let launcher = bench.lane();
        for _ in 0..3 {
            churn(bench);
            graph.launch(&launcher.queue).unwrap();
        }
        let kept = bench.pool.stats().kept_for_graphs.now;
        assert!(kept == memory.kept_bytes() && (303 * MIB..310 * MIB).contains(&kept));

        // The launch is still pending, on a stream that has lost its last handle.
        drop(launcher);
        bench.pool.sweep().unwrap();
        drop((graph, memory));
        drop(sizes.map(|bytes| bench.main.take(bytes)));
        bench.pool.trim().unwrap();
        assert_eq!((bench.reserved(), bench.pool.stats().kept_for_graphs.now), (0, 0));
    });
}

#[test]
fn a_stream_reuses_memory_within_the_capture_unless_the_cpu_can_write_it() {
    for_each_setup("", |bench, memory| {
        let (_, addresses) =
            capture(&memory, &bench.main, || [(); 10].map(|()| bench.main.touch(64 * MIB)));
        let reused = addresses.iter().filter(|address| **address == addresses[0]).count();
        assert_eq!(reused, if bench.is_host_visible() { 1 } else { 10 });
        assert_eq!(memory.kept_bytes(), (11 - reused) * 64 * MIB);
    });
}

#[test]
fn with_the_arena_a_capture_of_mixed_sizes_keeps_little_more_than_its_peak() {
    let (bench, mut random) = (Bench::new(""), random(1));
    let (memory, mut live) = (bench.pool.graph_memory(), Vec::new());
    capture(&memory, &bench.main, || {
        for _ in 0..5000 {
            let bits = 10 + random(16);
            live.push(bench.main.take((1 << bits) + random(1 << bits)));
            if live.len() > 200 {
                live.swap_remove(random(200));
            }
        }
    });
    drop(live);
    let ratio = memory.kept_bytes() as f64 / bench.usage().live.peak as f64;
    assert!(ratio < 1.25, "{ratio}");
}

#[test]
fn a_graph_gets_no_memory_that_earlier_work_still_uses() {
    for settings in ["", "max_waste=0%, idle_allowance=0", "limit=200MiB", "cross_stream=grow"] {
        for_each_setup(settings, |bench, memory| {
            let side = bench.lane();
            drop([bench.main.take(100 * MIB), side.take(50 * MIB), side.take(KIB)]);
            let work = || drop([100 * MIB, 50 * MIB, KIB].map(|bytes| bench.main.take(bytes)));
            capture(&memory, &bench.main, work).0.launch(&bench.lane().queue).unwrap();
            assert_eq!(bench.waits().0, 0);
        });
    }
}

#[test]
fn side_streams_that_join_allocate_for_the_graph_and_do_not_race_in_it() {
    for_each_setup("", |bench, memory| {
        let (side, outsider) = (bench.lane(), bench.lane());
        let (graph, ()) = capture(&memory, &bench.main, || {
            side.queue.wait_for(&bench.main.queue).unwrap();
            let shared = bench.main.take(8 * MIB);
            side.read(&shared, &bench.main);
            drop(shared);
            for lane in [&bench.main, &side, &bench.main, &side, &outsider] {
                lane.touch(8 * MIB);
            }
        });
        assert_eq!(memory.kept_bytes(), if bench.is_host_visible() { 40 * MIB } else { 24 * MIB });
        side.touch(8 * MIB);
        churn(bench);
        graph.launch(&outsider.queue).unwrap();
    });
}

#[test]
fn an_older_buffer_is_kept_if_the_capture_drops_it_or_declares_its_use() {
    for_each_setup("", |bench, memory| {
        let other = bench.lane();
        let (dropped, own, theirs) =
            (bench.main.take(4 * MIB), bench.main.take(8 * MIB), other.take(16 * MIB));
        let unused = other.take(32 * MIB);
        bench.device.synchronize();
        let (graph, ()) = capture(&memory, &bench.main, || {
            for buffer in [&dropped, &own, &theirs] {
                bench.main.queue.read(buffer.address(), buffer.len()).unwrap();
            }
            [&own, &theirs].iter().for_each(|buffer| buffer.use_on(&bench.main.stream).unwrap());
            drop((dropped, unused));
            // It holds an input, which the next launch needs again.
            bench.main.touch(4 * MIB);
        });
        drop((own, theirs));
        assert_eq!(memory.kept_bytes(), 32 * MIB);
        churn(bench);
        graph.launch(&other.queue).unwrap();
    });
}

#[test]
fn a_buffer_that_two_graphs_use_stays_until_both_are_released() {
    for first_released in 0..2 {
        for_each_setup("", |bench, memory| {
            let (mut memories, weights) =
                (vec![memory, bench.pool.graph_memory()], bench.main.take(4 * MIB));
            let read = || bench.main.read(&weights, &bench.main);
            let graphs = [0, 1].map(|n| capture(&memories[n], &bench.main, read).0);
            drop(weights);
            memories.remove(first_released);
            churn(bench);
            graphs[1 - first_released].launch(&bench.main.queue).unwrap();
            drop((memories, graphs));
            bench.pool.trim().unwrap();
            assert_eq!(bench.reserved(), 0);
        });
    }
}

#[test]
fn graphs_share_memory_by_choice_on_any_streams() {
    for share in [true, false] {
        for_each_setup("", |bench, memory| {
            let mut memories = vec![memory.clone()];
            for _ in 0..5 {
                let (origin, side) = (bench.lane(), bench.lane());
                let (graph, ()) = capture(memories.last().unwrap(), &origin, || {
                    side.queue.wait_for(&origin.queue).unwrap();
                    let shared = origin.take(100 * MIB);
                    side.read(&shared, &origin);
                    drop((origin.take(20 * MIB), side.take(10 * MIB), shared));
                });
                graph.launch(&bench.main.queue).unwrap();
                memories.push(if share { memory.clone() } else { bench.pool.graph_memory() });
            }
            let copies = if share && !bench.is_host_visible() { 1 } else { 5 };
            assert_eq!(bench.pool.stats().kept_for_graphs.now, copies * 130 * MIB);
        });
    }
}

#[test]
fn a_later_graph_reuses_an_output_only_once_its_readers_are_done() {
    let bench = Bench::new("");
    let (memory, reader) = (bench.pool.graph_memory(), bench.lane());
    let (_, output) = capture(&memory, &bench.main, || bench.main.take(8 * MIB));
    reader.read(&output, &bench.main);
    let address = output.address();
    drop(output);
    let (graph, _held) = capture(&memory, &bench.main, || bench.main.take(8 * MIB));
    graph.launch(&bench.main.queue).unwrap();
    reader.queue.synchronize();
    assert_eq!(capture(&memory, &bench.main, || bench.main.touch(8 * MIB)).1, address);
}

#[test]
fn a_later_graph_reuses_what_it_drops_of_an_earlier_ones_unless_it_declares_its_use() {
    for declared in [false, true] {
        Bench::for_each_source("", |bench| {
            let memory = bench.pool.graph_memory();
            let (_, saved) = capture(&memory, &bench.main, || bench.main.take(8 * MIB));
            let address = saved.address();
            capture(&memory, &bench.main, || {
                declared.then(|| saved.use_on(&bench.main.stream).unwrap());
                drop(saved);
                assert_eq!(bench.main.touch(8 * MIB) == address, !declared);
            });
        });
    }
}

#[test]
fn a_use_or_a_drop_on_the_scopes_stream_counts_before_and_after_the_capture_too() {
    for_each_setup("", |bench, memory| {
        let [declared, dropped] = [4 * MIB, 8 * MIB].map(|bytes| bench.main.take(bytes));
        let scope = memory.capture(&bench.main.stream).unwrap();
        declared.use_on(&bench.main.stream).unwrap();
        bench.main.queue.begin_capture().unwrap();
        bench.main.queue.end_capture().unwrap();
        drop((dropped, scope, declared));
        assert_eq!(memory.kept_bytes(), 12 * MIB);
    });
}

#[test]
fn sweeps_trims_and_running_out_leave_a_capture_alone() {
    for_each_setup("limit=500MiB, sweep_period=3", |bench, memory| {
        let other = bench.lane();
        drop([bench.main.take(200 * MIB), other.take(200 * MIB)]);
        let (graph, ()) = capture(&memory, &bench.main, || {
            bench.main.touch(300 * MIB);
            other.touch(150 * MIB);
            let shortage = other.refusal(300 * MIB);
            assert_eq!(shortage.kept_for_graphs, 300 * MIB);
            let message = shortage.to_string();
            assert!(message.contains("graphs keep 300.00 MiB") && message.contains("Release"));
            bench.main.refusal(400 * MIB);
            bench.pool.sweep().unwrap();
            bench.pool.trim().unwrap();
            assert!(bench.reserved() <= 324 * MIB);
            bench.main.touch(100 * MIB);
        });
        graph.launch(&other.queue).unwrap();
    });
}

#[test]
fn a_capture_with_no_scope_keeps_what_is_dropped_on_its_stream_and_nothing_else() {
    for_each_setup("limit=500MiB, max_waste=0%", |bench, _| {
        let (other, third) = (bench.lane(), bench.lane());
        let (own, shared) = (bench.main.take(100 * MIB), other.take(100 * MIB));
        bench.main.read(&shared, &other);
        third.touch(200 * MIB);
        bench.main.queue.begin_capture().unwrap();
        drop((own, shared));
        other.touch(270 * MIB);
        assert_eq!(other.refusal(400 * MIB).kept_for_graphs, 200 * MIB);
        bench.pool.trim().unwrap();
        assert!(matches!(bench.main.stream.retire(), Err(Error::Backing(BackingError::Capturing))));
        bench.main.queue.end_capture().unwrap();
        other.touch(500 * MIB);
    });
}

#[test]
fn what_a_graph_keeps_does_not_count_as_waste() {
    for_each_setup("", |bench, memory| {
        capture(&memory, &bench.main, || bench.main.touch(4 * GIB));
        let step = || {
            [100 * MIB, 30 * MIB, 5 * MIB]
                .into_iter()
                .for_each(|bytes| _ = bench.main.touch(bytes));
            bench.device.synchronize();
            bench.pool.sweep().unwrap();
        };
        (0..5).for_each(|_| step());
        let misses = bench.usage().misses;
        (0..5).for_each(|_| step());
        assert_eq!(bench.usage().misses, misses);
    });
}

#[test]
fn a_stream_or_a_memory_has_one_scope_at_a_time_and_a_panic_ends_it() {
    let bench = Bench::new("");
    let (memory, side) = (bench.pool.graph_memory(), bench.lane());
    let panics = std::panic::AssertUnwindSafe(|| {
        let _scope = memory.capture(&bench.main.stream).unwrap();
        let second = bench.pool.graph_memory();
        let clashes = [memory.capture(&side.stream), second.capture(&bench.main.stream)];
        let refused = clashes.iter().all(|scope| matches!(scope, Err(Error::ScopeOpen)));
        std::panic::panic_any(refused && second.capture(&side.stream).is_ok());
    });
    let refused = std::panic::catch_unwind::<_, ()>(panics).unwrap_err();
    assert_eq!(refused.downcast_ref(), Some(&true));
    bench.main.touch(MIB);
    assert_eq!(memory.kept_bytes(), 0);
    assert!(matches!(memory.capture(&Bench::new("").main.stream), Err(Error::ForeignStream)));
}

#[test]
fn a_graph_and_its_buffers_outlive_the_pool_and_each_other() {
    for source in [Source::Direct, Source::Arena] {
        let bench = Bench::new(&format!("source={source}"));
        let (memory, device) = (bench.pool.graph_memory(), bench.device.clone());
        let (graph, output) = capture(&memory, &bench.main, || {
            let output = bench.main.take(MIB);
            bench.main.touch(100 * MIB);
            output
        });
        let queue = bench.main.queue.clone();
        drop(bench);
        graph.launch(&queue).unwrap();
        queue.synchronize();
        drop((graph, memory));
        assert_eq!(device.used_bytes(), 2 * MIB);
        drop(output);
        assert_eq!((device.used_bytes(), device.breaches()), (0, vec![]));
    }
}

#[test]
fn host_buffers_keep_their_contents_for_the_graph_and_no_slice_breaks_the_capture() {
    let bench = Bench::of(MemoryKind::Pinned, "");
    let (memory, stream) = (bench.pool.graph_memory(), &bench.main.stream);
    let (_, pointers) = capture(&memory, &bench.main, || {
        [1_u8, 2].map(|byte| {
            let buffer = HostBuffer::from_slice(&bench.pool, &[byte; KIB], stream).unwrap();
            buffer.read_on(stream, |address| bench.main.queue.read(address, KIB)).unwrap().unwrap();
            assert!(matches!(
                buffer.to_vec::<u8>(..),
                Err(Error::Backing(BackingError::Capturing))
            ));
            buffer.host_pointer()
        })
    });
    let _other = HostBuffer::zeroed(&bench.pool, KIB, stream).unwrap();
    // SAFETY: the graph's memory keeps both, and nothing writes to them.
    assert_eq!(pointers.map(|pointer| unsafe { pointer.read() }), [1, 2]);
    assert_eq!(bench.waits(), (0, 0));
}

#[test]
fn a_migration_is_refused_in_a_capture() {
    let bench = Bench::new("");
    let (mut buffer, other) = (bench.main.take(MIB), bench.lane());
    let address = buffer.address();
    capture(&bench.pool.graph_memory(), &bench.main, || {
        for stream in [&bench.main.stream, &other.stream] {
            let outcome = buffer.migrate(&bench.pool, stream);
            assert!(matches!(outcome, Err(Error::Backing(BackingError::Capturing))));
        }
    });
    assert_eq!(buffer.address(), address);
}

#[test]
fn in_the_scope_but_outside_the_capture_buffers_share_nothing_with_the_graph() {
    for_each_setup("", |bench, memory| {
        let _scope = memory.capture(&bench.main.stream).unwrap();
        bench.main.touch(8 * MIB);
        bench.main.queue.begin_capture().unwrap();
        bench.main.touch(8 * MIB);
        let graph = bench.main.queue.end_capture().unwrap();
        let _input = bench.main.take(8 * MIB);
        graph.launch(&bench.lane().queue).unwrap();
        assert_eq!(memory.kept_bytes(), 16 * MIB);
    });
}

#[test]
fn what_a_side_stream_drops_just_before_it_joins_stays_within_reach() {
    for_each_setup("limit=500MiB", |bench, memory| {
        let side = bench.lane();
        let [large, neighbour] = [476 * MIB, 4 * MIB].map(|bytes| side.take(bytes));
        drop(large);
        capture(&memory, &bench.main, || {
            drop(neighbour);
            side.queue.wait_for(&bench.main.queue).unwrap();
            assert_eq!(bench.main.take(490 * MIB).len(), 490 * MIB);
        });
    });
}

#[test]
fn any_idle_page_of_the_graph_serves_before_the_hook_is_called() {
    Bench::for_each_source("limit=450MiB", |bench| {
        bench.pool.set_reclaim_hook(|_| panic!("the hook was called"));
        let touch = || [400 * MIB, 100 * MIB].map(|bytes| bench.main.touch(bytes));
        let (_, [first, second]) = capture(&bench.pool.graph_memory(), &bench.main, touch);
        assert_eq!(first, second);
    });
}

#[test]
fn capture_after_capture_on_short_lived_streams_takes_no_more_and_more_host_memory() {
    Bench::for_each_source("", |bench| {
        let (shared, mut outputs) = (bench.pool.graph_memory(), Vec::new());
        let mut round = || {
            outputs = Vec::from([bench.pool.graph_memory(), shared.clone()].map(|memory| {
                let lane = bench.lane();
                let (graph, output) = capture(&memory, &lane, || lane.take(MIB));
                graph.launch(&lane.queue).unwrap();
                output
            }));
            bench.device.synchronize();
        };
        (0..100).for_each(|_| round());
        let (heap, reserved) = (heap::so_far().bytes, bench.reserved());
        (0..500).for_each(|_| round());
        assert!(heap::so_far().bytes - heap < MIB as isize && bench.reserved() == reserved);
    });
}

#[test]
fn a_host_buffer_waits_at_its_drop_for_a_graph_without_a_scope_whatever_others_it_was_in() {
    let bench = Bench::of(MemoryKind::Pinned, "");
    let (queue, stream) = (&bench.main.queue, &bench.main.stream);
    for dropped_in_capture in [false, true] {
        let buffer = HostBuffer::zeroed(&bench.pool, MIB, stream).unwrap();
        let read = || buffer.read_on(stream, |address| queue.read(address, MIB)).unwrap().unwrap();
        capture(&bench.pool.graph_memory(), &bench.main, read);
        queue.begin_capture().unwrap();
        read();
        queue.end_capture().unwrap().launch(&bench.device.new_stream()).unwrap();
        if dropped_in_capture {
            capture(&bench.pool.graph_memory(), &bench.lane(), || drop(buffer));
            bench.pool.sweep().unwrap();
        } else {
            drop(buffer);
        }
        bench.main.touch(MIB);
        bench.device.synchronize();
        bench.pool.sweep().unwrap();
        assert_eq!((bench.usage().pending.now, bench.pool.stats().kept_for_graphs.now), (0, 0));
    }
}
