//! How the throughput of one pool grows with threads that have their own streams: on the first GPU,
//! or else on the simulated device.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::backing::sim::SimDevice;
use pagepool::{Backing, Config, Pool, Source};

const THREADS: [usize; 4] = [1, 2, 4, 8];
const WARM_UP: Duration = Duration::from_millis(100);
const TIME: Duration = Duration::from_millis(300);
const RUNS: usize = 3;

/// A name, and a step that each thread repeats: for each request, the slot whose buffer it replaces
/// and its size.
type Workload = (&'static str, Vec<(usize, usize)>);

fn workloads() -> [Workload; 3] {
    let mut state = 1_u64;
    let mut random = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mixed = (0..1000).map(|_| (random(64), (8 + random(8)) << (6 + random(16)))).collect();
    [
        ("4 KiB", vec![(0, 4 << 10); 1000]),
        ("16 MiB", vec![(0, 16 << 20); 1000]),
        ("512 B to 30 MiB, 64 live", mixed),
    ]
}

/// Millions of allocations a second, each with its drop, and with all that the pool does meanwhile.
fn throughput<B: Backing>(pool: &Pool<B>, queues: Vec<B::Stream>, step: &[(usize, usize)]) -> f64 {
    let (start, stop) = (&Barrier::new(queues.len() + 1), &AtomicBool::new(false));
    let served = || {
        let usage = pool.stats().total;
        (usage.hits + usage.misses, Instant::now())
    };
    thread::scope(|scope| {
        for queue in queues {
            scope.spawn(move || {
                let stream = pool.stream(queue).unwrap();
                let mut live = [const { None }; 64];
                start.wait();
                while !stop.load(Ordering::Relaxed) {
                    for &(slot, bytes) in step {
                        live[slot] = None;
                        live[slot] = Some(black_box(pool.allocate(bytes, &stream).unwrap()));
                    }
                }
            });
        }
        start.wait();
        thread::sleep(WARM_UP);
        let before = served();
        thread::sleep(TIME);
        let after = served();
        stop.store(true, Ordering::Relaxed);
        (after.0 - before.0) as f64 / (after.1 - before.1).as_secs_f64() / 1e6
    })
}

fn rows<B: Backing + Clone>(
    backing: &B,
    new_queue: impl Fn() -> B::Stream,
    sources: &[Source],
    workloads: &[Workload],
) {
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let kind = backing.properties().kind;
    for (name, step) in workloads.iter().filter(|(name, _)| name.contains(&filter)) {
        for &source in sources {
            let mut config = Config::default();
            config.source = source;
            config.apply_env().unwrap();
            let run = |threads| {
                let pool = Pool::new(backing.clone(), &config).unwrap();
                let rate = throughput(&pool, (0..threads).map(|_| new_queue()).collect(), step);
                let usage = pool.stats().total;
                (rate, usage.reserved.peak as f64 / usage.live.peak as f64)
            };
            let [(one, _), (two, _), (four, _), (eight, waste)] = THREADS.map(|threads| {
                let mut runs = [threads; RUNS].map(run);
                runs.sort_by(|a, b| a.0.total_cmp(&b.0));
                runs[RUNS / 2]
            });
            let ratio = eight / one;
            println!(
                "| {name} | {kind}, {source} | {one:.1} | {two:.1} | {four:.1} | {eight:.1} | {ratio:.1} | {waste:.2} |"
            );
        }
    }
}

fn print_head(backing: &impl Backing) {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("{}, {cores} cores; the median of {RUNS} runs\n", backing.properties().name);
    println!("| Sizes | Memory | 1 thread | 2 | 4 | 8 | 8 over 1 | Reserved / live at 8 |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
}

fn main() {
    let (both, workloads) = ([Source::Arena, Source::Direct], workloads());
    match Cuda::new(0) {
        Ok(gpu) => {
            let new_queue = || gpu.context().new_stream().unwrap().into();
            print_head(&gpu);
            rows(&gpu, new_queue, &both, &workloads);
            let pinned = CudaOptions::pinned().open(0).unwrap();
            rows(&pinned, new_queue, &[Source::Direct], &workloads[..1]);
        }
        Err(error) => {
            println!("{error}");
            let device = SimDevice::default();
            print_head(&device);
            rows(&device, || device.new_stream(), &both, &workloads);
        }
    }
}
