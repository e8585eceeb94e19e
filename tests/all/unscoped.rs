//! Captures and the ends of streams that nobody announces.

use std::thread;
use std::time::Duration;

use pagepool::backing::sim::{SimDevice, SimGraph};
use pagepool::{Error, Pool};

use crate::support::quirky::{Quirk, Quirky};
use crate::support::{Bench, GIB, KIB, Lane, MIB, config, heap};

fn for_each_setup(test: impl Fn(Bench)) {
    for undeclared in [false, true] {
        Bench::for_each_setup(8 * GIB, &format!("undeclared_use={undeclared}"), &test);
    }
}

fn capture(lane: &Lane, work: impl FnOnce()) -> SimGraph {
    lane.queue.begin_capture().unwrap();
    work();
    lane.queue.end_capture().unwrap()
}

fn kept(bench: &Bench) -> usize {
    bench.pool.stats().kept_for_graphs.now
}

/// Leaves work pending on whatever memory is to be had.
fn churn(bench: &Bench) {
    bench.pool.trim().unwrap();
    for lane in [&bench.main, &bench.lane()] {
        drop([KIB, 4 * MIB, 16 * MIB, 100 * MIB].map(|bytes| lane.take(bytes)));
    }
}

#[test]
fn what_a_capture_allocates_or_drops_stays_until_the_graph_and_its_launches_are_gone() {
    for_each_setup(|bench| {
        let (origin, launcher) = (bench.lane(), bench.device.new_stream());
        let older = origin.take(4 * MIB);
        bench.device.synchronize();
        let graph = capture(&origin, || {
            origin.queue.read(older.address(), older.len()).unwrap();
            drop(older);
            origin.touch(16 * MIB);
        });
        let copy = graph.clone();
        drop(graph);
        churn(&bench);
        let stall = launcher.stall();
        copy.launch(&launcher).unwrap();
        drop(copy);
        assert_eq!(kept(&bench), 20 * MIB);

        drop(stall);
        bench.pool.trim().unwrap();
        assert_eq!((kept(&bench), bench.reserved()), (0, 0));
    });
}

#[test]
fn the_control_on_a_backing_that_says_nothing_the_device_catches_the_replay() {
    let device = SimDevice::default();
    let pool = Pool::new(Quirky(device.clone(), Quirk::Silent), &config("")).unwrap();
    let (queue, other) = (device.new_stream(), device.new_stream());
    let stream = pool.stream(queue.clone()).unwrap();
    queue.begin_capture().unwrap();
    let scratch = pool.allocate(MIB, &stream).unwrap();
    queue.write(scratch.address(), MIB).unwrap();
    let graph = queue.end_capture().unwrap();
    drop(scratch);
    let next = pool.allocate(MIB, &stream).unwrap();
    other.write(next.address(), MIB).unwrap();
    assert!(graph.launch(&queue).is_err());
}

#[test]
fn a_chain_of_temporaries_takes_two_buffers_and_graph_after_graph_takes_no_more() {
    Bench::for_each_source("", |bench| {
        let round = || {
            let graph = capture(&bench.main, || {
                (0..40).fold(None, |_earlier, _| Some(bench.main.take(16 * MIB)));
            });
            assert_eq!(kept(&bench), 32 * MIB);
            graph.launch(&bench.main.queue).unwrap();
            drop(graph);
            bench.device.synchronize();
        };
        (0..100).for_each(|_| round());
        let heap = heap::so_far().bytes;
        (0..200).for_each(|_| round());
        assert_eq!(kept(&bench), 0);
        assert!(bench.usage().reserved.peak <= 64 * MIB && heap::so_far().bytes - heap < 50_000);
    });
}

#[test]
fn captures_that_overlap_keep_their_memory_apart_and_give_it_back_apart() {
    for_each_setup(|bench| {
        let [first, second, side] = [(); 3].map(|()| bench.lane());
        let mut inner = None;
        let outer = capture(&first, || {
            first.touch(4 * MIB);
            inner = Some(capture(&second, || {
                side.queue.wait_for(&second.queue).unwrap();
                side.touch(16 * MIB);
            }));
        });
        drop(outer);
        assert_eq!(kept(&bench), 16 * MIB);
        churn(&bench);
        inner.unwrap().launch(&first.queue).unwrap();
    });
}

#[test]
fn a_buffer_that_outlives_its_graph_is_an_ordinary_one() {
    for_each_setup(|bench| {
        let mut output = None;
        drop(capture(&bench.main, || output = Some(bench.main.take(16 * MIB))));
        drop(output);
        assert_eq!(kept(&bench), 0);
    });
}

#[test]
fn a_request_that_runs_out_gets_the_memory_of_a_destroyed_graph_that_still_runs() {
    Bench::for_each_source("limit=100MiB", |bench| {
        let graph = capture(&bench.main, || _ = bench.main.touch(100 * MIB));
        assert_eq!(bench.main.refusal(100 * MIB).kept_for_graphs, 100 * MIB);
        graph.launch(&bench.device.new_stream()).unwrap();
        drop(graph);
        bench.main.touch(100 * MIB);
    });
}

#[test]
fn a_pool_that_is_made_during_a_capture_knows_of_it() {
    let device = SimDevice::default();
    let queue = device.new_stream();
    queue.begin_capture().unwrap();
    let bench = Bench::on(device, "");
    drop(bench.pool.allocate(2 * MIB, &bench.pool.stream(queue.clone()).unwrap()).unwrap());
    let _graph = queue.end_capture().unwrap();
    assert_eq!(kept(&bench), 2 * MIB);
}

#[test]
fn a_stream_may_be_destroyed_without_a_word_even_in_a_capture() {
    for is_in_capture in [false, true] {
        for_each_setup(|bench| {
            let side = bench.lane();
            let (own, lent) = (side.take(GIB), bench.main.take(GIB));
            side.read(&lent, &bench.main);
            if is_in_capture {
                capture(&bench.main, || {
                    side.queue.wait_for(&bench.main.queue).unwrap();
                    side.queue.destroy();
                });
            } else {
                side.queue.destroy();
            }
            assert!(matches!(side.try_take(GIB), Err(Error::RetiredStream)));
            drop((own, lent));
            drop([GIB, GIB].map(|bytes| bench.main.take(bytes)));
            bench.pool.trim().unwrap();
            assert_eq!(bench.reserved(), 0);
        });
    }
}

#[test]
fn the_buffer_of_a_stream_that_went_in_a_capture_migrates_beside_a_later_one() {
    let bench = Bench::new("");
    let (side, third) = (bench.lane(), bench.lane());
    let mut buffer = side.take(MIB);
    capture(&bench.main, || {
        side.queue.wait_for(&bench.main.queue).unwrap();
        side.queue.destroy();
    });
    bench.pool.trim().unwrap();
    let address = buffer.address();
    capture(&bench.main, || buffer.migrate(&bench.pool, &third.stream).unwrap());
    assert_ne!(buffer.address(), address);
}

#[test]
fn a_graph_that_outlives_the_pool_keeps_its_memory_and_then_frees_it() {
    let bench = Bench::new("");
    let (device, queue) = (bench.device.clone(), bench.device.new_stream());
    let graph = capture(&bench.main, || _ = bench.main.touch(GIB));
    drop(bench);
    graph.launch(&queue).unwrap();
    drop(graph);
    assert!(device.used_bytes() >= GIB);

    // A thread of the pool's frees it, as the driver may not be called where it reports the end.
    queue.synchronize();
    let is_free = || {
        thread::sleep(Duration::from_millis(10));
        device.used_bytes() == 0
    };
    assert!((0..3000).any(|_| is_free()) && device.breaches().is_empty());
}
