//! Pools and buffers as values: sizes, alignment, lifetimes and threads.

use std::sync::mpsc;
use std::thread;

use pagepool::backing::cuda::Cuda;
use pagepool::backing::sim::SimDevice;
use pagepool::{Buffer, Error, Pool, Stream};

use crate::support::{Bench, GIB, KIB, Lane, MIB, SOURCES, pool_on, random};

const _: () = {
    const fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(Pool<Cuda>, Stream<Cuda>, Buffer<Cuda>, Error)>();
};

#[test]
fn any_size_that_the_device_can_hold_works() {
    for source in SOURCES {
        for capacity in [2 * MIB, 50 * MIB, 1234 * MIB, 80 * GIB] {
            let bench = Bench::on(SimDevice::new(capacity), source);
            for bytes in [1, capacity / 3, capacity - 1, 5000, capacity] {
                assert_eq!(bench.main.take(bytes).len(), bytes);
            }
        }
    }
}

#[test]
fn addresses_have_the_configured_alignment() {
    for alignment in [256, 4 * KIB, 2 * MIB, 16 * MIB] {
        Bench::for_each_source(&format!("alignment={alignment}"), |bench| {
            let buffers =
                [1, 257, 700, 5000, MIB + 1, 3 * MIB, 300].map(|bytes| bench.main.take(bytes));
            assert!(buffers.iter().all(|buffer| buffer.address() % alignment as u64 == 0));
        });
    }
}

#[test]
fn a_buffer_outlives_its_pool_and_then_goes_back_to_the_driver() {
    for source in SOURCES {
        let device = SimDevice::default();
        let lane = Lane::new(&pool_on(device.clone(), source));
        let (small, large) = (lane.take(KIB), lane.take(GIB));
        lane.touch(4 * GIB);
        let queue = lane.queue.clone();
        drop(lane);
        assert!((GIB..GIB + 50 * MIB).contains(&device.used_bytes()));

        queue.write(large.address(), GIB).unwrap();
        thread::spawn(move || drop(large)).join().unwrap();
        assert_eq!(device.used_bytes(), 2 * MIB);
        queue.write(small.address(), KIB).unwrap();
        drop(small);
        assert_eq!((device.used_bytes(), device.reserved_addresses()), (0, 0));
        assert_eq!(device.breaches(), [""; 0]);
    }
}

#[test]
fn threads_allocate_hand_over_sweep_and_trim_without_a_race_or_a_leak() {
    Bench::for_each_source("sweep_period=300, suspect_threshold=2, limit=3GiB", |bench| {
        let (sender, receiver) = mpsc::sync_channel(8);
        thread::scope(|scope| {
            for seed in 0..4 {
                let (lane, sender, pool) = (bench.lane(), sender.clone(), &bench.pool);
                scope.spawn(move || {
                    let (mut random, mut held) = (random(seed), Vec::new());
                    for _ in 0..5000 {
                        let bits = random(26);
                        held.push(lane.take(1 + random(1 << bits)));
                        match random(200) {
                            0 => _ = pool.trim().unwrap(),
                            1..10 => lane.queue.synchronize(),
                            10..50 => {
                                sender.send((held.pop().unwrap(), lane.queue.clone())).unwrap()
                            }
                            _ => {}
                        }
                        if held.len() > 10 {
                            held.swap_remove(random(10));
                        }
                    }
                });
            }
            drop(sender);
            let reader = bench.lane();
            for (buffer, writer) in receiver {
                buffer.use_on(&reader.stream).unwrap();
                reader.queue.wait_for(&writer).unwrap();
                reader.queue.read(buffer.address(), buffer.len()).unwrap();
            }
        });
        bench.pool.trim().unwrap();
        let usage = bench.usage();
        assert_eq!(usage.hits + usage.misses, 20_000);
        assert_eq!(
            (usage.live.now, usage.cached.now, usage.pending.now, bench.reserved()),
            (0, 0, 0, 0)
        );
    });
}
