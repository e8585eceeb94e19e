//! The time of a warm allocation and drop: on the simulated device, and on a GPU if there is one,
//! beside the driver's own pool and its call for pinned memory.

#[path = "../tests/all/support/heap.rs"]
mod heap;

use std::hint::black_box;
use std::time::Duration;

use criterion::{Bencher, BenchmarkId, Criterion, criterion_group, criterion_main};
use pagepool::backing::cuda::{
    Cuda, CudaOptions,
    cudarc::driver::{result, sys},
};
use pagepool::backing::sim::SimDevice;
use pagepool::{Backing, Config, Pool, Source, Stream};

const SOURCES: [Source; 2] = [Source::Direct, Source::Arena];
/// With the arena the first is served by a bucket, and the second by the arena itself.
const SIZES: [(&str, usize); 2] = [("4KiB", 4 << 10), ("16MiB", 16 << 20)];

fn open<B: Backing>(
    backing: B,
    queue: impl Into<B::Stream>,
    source: Source,
) -> (Pool<B>, Stream<B>) {
    let mut config = Config::default();
    config.source = source;
    let pool = Pool::new(backing, &config).unwrap();
    let stream = pool.stream(queue).unwrap();
    (pool, stream)
}

/// Times a pair, and fails unless the timed pairs left the driver and the heap alone.
fn warm_pairs<B: Backing>(
    bencher: &mut Bencher<'_>,
    pool: &Pool<B>,
    stream: &Stream<B>,
    bytes: usize,
) {
    let pair = || drop(black_box(pool.allocate(black_box(bytes), stream).unwrap()));
    (0..50_000).for_each(|_| pair());
    let driver = || (pool.stats().driver_time, pool.stats().fences);
    let before = (driver(), heap::so_far().allocations);
    bencher.iter(pair);
    let heap_after = heap::so_far().allocations;
    assert_eq!((driver(), heap_after), before);
}

fn on_the_simulated_device(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pair/sim");
    for source in SOURCES {
        for (size, bytes) in SIZES {
            let device = SimDevice::default();
            let (pool, stream) = open(device.clone(), device.new_stream(), source);
            let id = BenchmarkId::new(source.to_string(), size);
            group.bench_function(id, |bencher| warm_pairs(bencher, &pool, &stream, bytes));
        }
    }
}

fn on_a_gpu(criterion: &mut Criterion) {
    let device = match Cuda::new(0) {
        Ok(device) => device,
        Err(error) => return println!("pair/cuda is not measured: {error}\n"),
    };
    println!("pair/cuda is {}", device.properties().name);
    let queue = device.context().new_stream().unwrap();
    let mut group = criterion.benchmark_group("pair/cuda");
    for (size, bytes) in SIZES {
        for source in SOURCES {
            let (pool, stream) = open(device.clone(), &queue, source);
            let id = BenchmarkId::new(source.to_string(), size);
            group.bench_function(id, |bencher| warm_pairs(bencher, &pool, &stream, bytes));
        }
        // With no synchronisation in between, the driver's pool keeps its memory and stays warm.
        let stream = queue.cu_stream();
        // SAFETY: the stream is live, and the memory is freed once, in stream order.
        let pair = || unsafe {
            result::free_async(result::malloc_async(stream, bytes).unwrap(), stream).unwrap()
        };
        group.bench_function(BenchmarkId::new("cuMemAllocAsync", size), |bencher| {
            bencher.iter(pair)
        });
    }
}

fn pinned_on_a_gpu(criterion: &mut Criterion) {
    const BYTES: usize = 32 << 20;
    let pinned = match CudaOptions::pinned().open(0) {
        Ok(pinned) => pinned,
        Err(error) => return println!("pair/pinned is not measured: {error}\n"),
    };
    let queue = pinned.context().new_stream().unwrap();
    let mut group = criterion.benchmark_group("pair/pinned");
    let (pool, stream) = open(pinned, &queue, Source::Auto);
    let pair = || drop(black_box(pool.allocate(black_box(BYTES), &stream).unwrap()));
    (0..50_000).for_each(|_| pair());
    // Every driver call that the pool makes is in the time, new pages and waits included.
    group.bench_function("pool/32MiB", |bencher| bencher.iter(pair));
    // SAFETY: `new_stream` made the context current, and the memory is freed once.
    let raw_pair = || unsafe {
        result::free_host(result::malloc_host(BYTES, sys::CU_MEMHOSTALLOC_PORTABLE).unwrap())
            .unwrap()
    };
    group.bench_function("cuMemHostAlloc/32MiB", |bencher| bencher.iter(raw_pair));
}

/// Returns a step that drops one of `count` live values, and makes one of a random size in its
/// place.
fn churn<T>(count: usize, at_random: bool, make: impl Fn(usize) -> T) -> impl FnMut() {
    let mut live: Vec<_> = (0..count).map(|_| None).collect();
    let (mut state, mut index) = (1_u64, 0);
    let mut replace = move |at_random: bool| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        index =
            if at_random { ((state >> 32) as usize * count) >> 32 } else { (index + 1) % count };
        live[index] = None;
        // From 512 B to 480 KiB, so that buckets and the arena both have work.
        live[index] =
            Some(make((8 + (state >> 24) as usize % 8) << (6 + (state >> 12) % 4096 % 10)));
    };
    (0..count).for_each(|_| replace(false));
    (0..10 * count).for_each(|_| replace(at_random));
    move || replace(at_random)
}

fn among_live_buffers(criterion: &mut Criterion) {
    for (order, at_random) in [("oldest_first", false), ("random_order", true)] {
        let mut group = criterion.benchmark_group(format!("live_buffers/{order}"));
        for count in [1_000, 100_000] {
            for source in SOURCES {
                let device = SimDevice::default();
                let (pool, stream) = open(device.clone(), device.new_stream(), source);
                let mut step =
                    churn(count, at_random, |bytes| pool.allocate(bytes, &stream).unwrap());
                group.bench_function(BenchmarkId::new(source.to_string(), count), |b| {
                    b.iter(&mut step)
                });
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = on_the_simulated_device, on_a_gpu, pinned_on_a_gpu, among_live_buffers
}
criterion_main!(benches);
