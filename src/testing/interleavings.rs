//! The real pool on the strict simulated device, under loom. Each buffer gets a write, so any reuse
//! that is not ordered, and any release under queued work, fails the test.
//!
//! Run it with `cargo test -p pagepool --features loom --lib interleavings`.

use loom::thread::{self, JoinHandle};

use crate::backing::sim::{SimDevice, SimOptions, SimStream};
use crate::size::{KIB, MIB};
use crate::{Buffer, Config, MemoryKind, Pool, Stream};

const LARGE: usize = 2 * MIB;

#[derive(Clone)]
struct Worker {
    pool: Pool<SimDevice>,
    queue: SimStream,
    stream: Stream<SimDevice>,
}

impl Worker {
    fn new(pool: &Pool<SimDevice>) -> Self {
        let queue = pool.backing().new_stream();
        Self { pool: pool.clone(), stream: pool.stream(queue.clone()).unwrap(), queue }
    }

    fn take(&self, bytes: usize) -> Buffer<SimDevice> {
        let buffer = self.pool.allocate(bytes, &self.stream).unwrap();
        self.queue.write(buffer.address(), bytes).unwrap();
        buffer
    }
}

/// Loom's own stacks are too small for the pool.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(32 * KIB).spawn(work).unwrap()
}

/// Runs `scenario` in every interleaving, up to two preemptions unless `LOOM_MAX_PREEMPTIONS` says
/// otherwise, for both sources and for memory that the CPU can touch. Nothing may be left over.
fn explore(settings: &str, scenario: fn(Pool<SimDevice>)) {
    use MemoryKind::{Device, Pinned};

    for (source, memory) in [("arena", Device), ("direct", Device), ("direct", Pinned)] {
        println!("{source}, {memory}");
        let mut config = Config::default();
        config.apply_list(&format!("source={source}, buckets_per_doubling=1, {settings}")).unwrap();
        let options =
            SimOptions { capacity: 16 * MIB, memory, free_waits: false, ..SimOptions::default() };
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(2);
        model.max_branches = 20_000;
        model.check(move || {
            let (config, options) = (config.clone(), options.clone());
            let run = move || {
                let device = SimDevice::with_options(&options);
                scenario(Pool::new(device.clone(), &config).unwrap());
                let left = (device.used_bytes(), device.reserved_addresses(), device.breaches());
                assert_eq!(left, (0, 0, vec![]));
            };
            spawn(run).join().unwrap();
        });
    }
}

fn check_totals(pool: &Pool<SimDevice>, live: usize, requests: u64) {
    pool.check_invariants();
    let usage = pool.stats().total;
    assert_eq!((usage.live.now, usage.hits + usage.misses), (live, requests));
    assert_eq!(usage.reserved.now, pool.backing().used_bytes());
}

#[test]
fn allocate_against_a_drop_from_another_thread() {
    explore("", |pool| {
        let worker = Worker::new(&pool);
        let old = [worker.take(KIB), worker.take(LARGE)];
        let dropper = spawn(move || drop(old));
        let new = [worker.take(LARGE), worker.take(KIB)];
        dropper.join().unwrap();
        let third = worker.take(LARGE);
        assert_ne!(third.address(), new[0].address());
        check_totals(&pool, 2 * LARGE + KIB, 5);
    });
}

fn release_against_reuse(pool: &Pool<SimDevice>, release: fn(&Pool<SimDevice>)) {
    let (worker, other) = (Worker::new(pool), pool.clone());
    drop(worker.take(LARGE));
    worker.queue.synchronize();
    pool.sweep().unwrap();
    let releaser = spawn(move || release(&other));
    drop(worker.take(LARGE));
    let kept = worker.take(LARGE);
    releaser.join().unwrap();
    worker.queue.write(kept.address(), LARGE).unwrap();
    check_totals(pool, LARGE, 3);
}

#[test]
fn sweep_against_reuse() {
    explore("suspect_threshold=1", |pool| release_against_reuse(&pool, |p| _ = p.sweep().unwrap()));
}

#[test]
fn trim_against_reuse() {
    explore("", |pool| release_against_reuse(&pool, |pool| _ = pool.trim().unwrap()));
}

#[test]
fn statistics_against_a_page_on_its_way_to_another_stream() {
    explore("limit=2MiB", |pool| {
        let (worker, other) = (Worker::new(&pool), Worker::new(&pool));
        let buffer = worker.take(LARGE);
        buffer.use_on(&other.stream).unwrap();
        other.queue.wait_for(&worker.queue).unwrap();
        let watcher = spawn(move || pool.stats().total);
        drop(buffer);
        let _again = other.take(LARGE);
        let seen = watcher.join().unwrap();
        assert!(seen.live.now + seen.cached.now + seen.pending.now >= seen.reserved.now);
    });
}

#[test]
fn stream_against_stream() {
    fn race(pool: Pool<SimDevice>) {
        let (first, second) = (Worker::new(&pool), Worker::new(&pool));
        drop(first.take(LARGE));
        let owner = spawn(move || drop(first.take(LARGE)));
        let _taken = second.take(LARGE);
        owner.join().unwrap();
        let _more = second.take(LARGE);
        check_totals(&pool, 2 * LARGE, 4);
    }

    // At this threshold a reused page returns to the list that the other stream has looked at.
    let settings = "max_waste=0%, idle_allowance=0, suspect_threshold=1";
    explore(settings, race);
    // At the limit the stream waits on the device instead.
    explore(&format!("{settings}, cross_stream=grow, limit={}", 2 * LARGE), race);
}

#[test]
fn a_second_streams_use_against_reuse() {
    explore("max_waste=0%, idle_allowance=0", |pool| {
        let (home, side) = (Worker::new(&pool), Worker::new(&pool));
        let buffer = home.take(LARGE);
        side.queue.wait_for(&home.queue).unwrap();
        let reader = spawn(move || {
            buffer.use_on(&side.stream).unwrap();
            side.queue.read(buffer.address(), LARGE).unwrap();
        });
        let _taken = home.take(LARGE);
        reader.join().unwrap();
        check_totals(&pool, LARGE, 2);
    });
}

#[test]
fn an_undeclared_use_against_another_streams_request_and_a_trim() {
    fn race(pool: &Pool<SimDevice>, rival: fn(&Worker)) {
        let (home, other) = (Worker::new(pool), Worker::new(pool));
        let (buffer, older) = (home.take(LARGE), home.take(LARGE));
        // The rival's fence for this page may be recorded before the read below, or after it.
        drop(older);
        let reader = spawn(move || {
            let unknown = home.pool.backing().new_stream();
            unknown.wait_for(&home.queue).unwrap();
            unknown.read(buffer.address(), LARGE).unwrap();
        });
        rival(&other);
        reader.join().unwrap();
        let _both = [other.take(LARGE), other.take(LARGE)];
        pool.check_invariants();
    }

    let settings = "undeclared_use=true, max_waste=0%, idle_allowance=0";
    explore(settings, |pool| race(&pool, |worker| drop(worker.take(LARGE))));
    explore(settings, |pool| race(&pool, |worker| _ = worker.pool.trim().unwrap()));
}

#[test]
fn a_scope_opens_against_a_context_fence() {
    explore("undeclared_use=true, max_waste=0%, idle_allowance=0", |pool| {
        let (origin, other, memory) = (Worker::new(&pool), Worker::new(&pool), pool.graph_memory());
        drop(origin.take(LARGE));
        let rival = spawn(move || other.take(LARGE));
        let scope = memory.capture(&origin.stream).unwrap();
        origin.queue.begin_capture().unwrap();
        origin.queue.end_capture().unwrap();
        drop(scope);
        let _theirs = rival.join().unwrap();
        check_totals(&pool, LARGE, 2);
    });
}

#[test]
fn a_throttled_request_against_a_send_that_another_thread_ends() {
    explore("max_waste=0%, idle_allowance=0", |pool| {
        let (send, receive) = (Worker::new(&pool), Worker::new(&pool));
        let (outgoing, stall) = (send.take(LARGE), send.queue.stall());
        send.queue.read(outgoing.address(), LARGE).unwrap();
        drop(outgoing);
        let peer = spawn(move || drop(stall));
        let _incoming = receive.take(LARGE);
        peer.join().unwrap();
        check_totals(&pool, LARGE, 2);
    });
}

#[test]
fn two_threads_at_the_limit_both_get_what_fits() {
    explore("limit=4MiB", |pool| {
        let (first, second) = (Worker::new(&pool), Worker::new(&pool));
        drop([first.take(LARGE), first.take(LARGE)]);
        let other = spawn(move || (0..2).for_each(|_| drop(first.take(LARGE))));
        drop(second.take(LARGE));
        other.join().unwrap();
        check_totals(&pool, 0, 5);
        assert_eq!(pool.stats().total.reserved.peak, 2 * LARGE);
    });
}

#[test]
fn two_threads_at_the_limit_cannot_both_have_the_last_page() {
    explore("limit=2MiB", |pool| {
        let (first, second) = (Worker::new(&pool), Worker::new(&pool));
        drop(first.take(LARGE));
        let other = spawn(move || first.pool.allocate(LARGE, &first.stream).ok());
        let ours = pool.allocate(LARGE, &second.stream).ok();
        let theirs = other.join().unwrap();
        assert_ne!(ours.is_some(), theirs.is_some());
        check_totals(&pool, LARGE, 2);
    });
}

#[test]
fn the_pool_dropped_before_its_buffers() {
    explore("", |pool| {
        let worker = Worker::new(&pool);
        let (gone, last, device) = (worker.take(LARGE), worker.take(LARGE), pool.backing().clone());
        drop(worker);
        let dropper = spawn(move || drop(gone));
        drop(pool);
        dropper.join().unwrap();
        assert_eq!(device.used_bytes(), last.len());
    });
}

#[test]
fn a_capture_against_another_thread_that_wants_its_memory() {
    explore("max_waste=0%, idle_allowance=0", |pool| {
        let (origin, other, memory) = (Worker::new(&pool), Worker::new(&pool), pool.graph_memory());
        drop(origin.take(LARGE));
        let rival = spawn(move || other.take(LARGE));
        let scope = memory.capture(&origin.stream).unwrap();
        origin.queue.begin_capture().unwrap();
        drop(origin.take(LARGE));
        let graph = origin.queue.end_capture().unwrap();
        drop(scope);
        let _theirs = rival.join().unwrap();
        let launcher = Worker::new(&pool);
        graph.launch(&launcher.queue).unwrap();
        check_totals(&pool, LARGE, 3);
        // A launch that outlasted the pool would keep its memory.
        launcher.queue.synchronize();
    });
}

#[test]
fn a_graphs_release_against_the_drop_of_its_buffer() {
    fn race<const IS_TIED: bool>(pool: Pool<SimDevice>) {
        let (origin, launcher) = (Worker::new(&pool), Worker::new(&pool));
        let memory = pool.graph_memory();
        if !IS_TIED {
            // SAFETY: the only launch comes before the drop, and is on a stream of the pool's.
            unsafe { memory.untie() };
        }
        let scope = memory.capture(&origin.stream).unwrap();
        origin.queue.begin_capture().unwrap();
        let output = origin.take(LARGE);
        origin.queue.end_capture().unwrap().launch(&launcher.queue).unwrap();
        drop(scope);
        let dropper = spawn(move || drop(output));
        drop(memory);
        // A tied graph keeps its memory until the launch is over.
        if IS_TIED {
            launcher.queue.synchronize();
        }
        dropper.join().unwrap();
        let _next = origin.take(LARGE);
        check_totals(&pool, LARGE, 2);
        assert_eq!(pool.stats().kept_for_graphs.now, 0);
    }

    explore("max_waste=0%, idle_allowance=0", race::<false>);
    explore("max_waste=0%, idle_allowance=0", race::<true>);
}

/// The arena keeps its addresses until the buffers' shared reference is let go of, so a count that
/// ends too high leaves them over.
#[test]
fn a_streams_only_buffer_dropped_against_its_next() {
    // An empty buffer is made and dropped on the slow way.
    fn race<const OLD: usize, const NEW: usize>(pool: Pool<SimDevice>) {
        let worker = Worker::new(&pool);
        drop([worker.take(KIB), worker.take(KIB)]);
        let old = pool.allocate(OLD, &worker.stream).unwrap();
        let dropper = spawn(move || drop(old));
        let new = pool.allocate(NEW, &worker.stream).unwrap();
        dropper.join().unwrap();
        let (device, addresses) = (pool.backing().clone(), pool.backing().reserved_addresses());
        drop((worker, pool));
        assert_eq!(device.reserved_addresses(), addresses, "the buffer did not keep its pool");
        drop(new);
    }

    explore("", race::<KIB, KIB>);
    explore("", race::<0, 0>);
}

#[test]
fn the_last_two_buffers_of_a_stream_that_has_no_handle() {
    explore("", |pool| {
        let worker = Worker::new(&pool);
        let (ours, theirs) = (worker.take(KIB), worker.take(KIB));
        drop(worker);
        let dropper = spawn(move || drop(theirs));
        drop(ours);
        dropper.join().unwrap();
        check_totals(&pool, 0, 2);
    });
}

#[test]
fn a_captures_first_use_against_a_drop_from_another_thread() {
    explore("", |pool| {
        let worker = Worker::new(&pool);
        let older = worker.take(LARGE);
        worker.queue.begin_capture().unwrap();
        let dropper = spawn(move || drop(older));
        drop(worker.take(LARGE));
        let graph = worker.queue.end_capture().unwrap();
        dropper.join().unwrap();
        assert!(pool.stats().kept_for_graphs.now >= LARGE);
        drop(graph);
    });
}
