//! How the throughput of one pool grows with threads that have their own streams: on the first GPU,
//! or else on the simulated device.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use pagepool::backing::cuda::cudarc::driver::sys;
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::backing::sim::SimDevice;
use pagepool::{Backing, Config, Pool, Source};

const THREADS: [usize; 4] = [1, 2, 4, 8];
const WARM_UP: Duration = Duration::from_millis(100);
const TIME: Duration = Duration::from_millis(300);
const RUNS: usize = 3;
const STEP: usize = 1000;

/// A name, and a step that each thread repeats: for each request, the slot whose buffer it replaces
/// and its size.
type Workload = (&'static str, [(usize, usize); STEP]);

fn workloads() -> [Workload; 3] {
    let mut state = 1_u64;
    let mut random = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mixed = [(); STEP].map(|()| (random(64), (8 + random(8)) << (6 + random(16))));
    [("4 KiB", [(0, 4 << 10); STEP]), ("16 MiB", [(0, 16 << 20); STEP]), ("Mixed", mixed)]
}

/// Millions of operations a second in all. Each thread calls `prepare`, and repeats the step that
/// it gives.
fn throughput<S: FnMut()>(threads: usize, prepare: impl Fn() -> S + Sync) -> f64 {
    let ready = Barrier::new(threads);
    let work = || {
        let mut step = prepare();
        ready.wait();
        let mut run_for = |time| {
            let start = Instant::now();
            let steps = (0..).take_while(|_| start.elapsed() < time).map(|_| step()).count();
            (steps * STEP) as f64 / start.elapsed().as_secs_f64() / 1e6
        };
        run_for(WARM_UP);
        run_for(TIME)
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}

/// `run` gives the throughput for a number of threads, and the last column.
fn print_row(work: &str, memory: &str, run: impl Fn(usize) -> (f64, String)) {
    let [(one, _), (two, _), (four, _), (eight, last)] = THREADS.map(|threads| {
        let mut runs = [threads; RUNS].map(&run);
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        runs[RUNS / 2].clone()
    });
    let ratio = eight / one;
    println!(
        "| {work} | {memory} | {one:.1} | {two:.1} | {four:.1} | {eight:.1} | {ratio:.1} | {last} |"
    );
}

fn pool_row<B: Backing + Clone>(
    backing: &B,
    new_queue: &(impl Fn() -> B::Stream + Sync),
    source: Source,
    (name, step): &Workload,
) {
    let mut config = Config::default();
    config.source = source;
    config.apply_env().unwrap();
    print_row(name, &format!("{}, {source}", backing.properties().kind), |threads| {
        let pool = &Pool::new(backing.clone(), &config).unwrap();
        let rate = throughput(threads, || {
            let (stream, mut live) = (pool.stream(new_queue()).unwrap(), [const { None }; 64]);
            move || {
                for &(slot, bytes) in step {
                    live[slot] = None;
                    live[slot] = Some(black_box(pool.allocate(bytes, &stream).unwrap()));
                }
            }
        });
        let usage = pool.stats().total;
        (rate, format!("{} / {}", usage.reserved.peak >> 20, usage.live.peak >> 20))
    });
}

fn device_rows<B: Backing + Clone>(backing: &B, new_queue: &(impl Fn() -> B::Stream + Sync)) {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("{}, {cores} cores; the median of {RUNS} runs\n", backing.properties().name);
    println!("| Work | Memory | 1 thread | 2 | 4 | 8 | 8 over 1 | MiB reserved / live at 8 |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for workload in &workloads() {
        for source in [Source::Arena, Source::Direct] {
            pool_row(backing, new_queue, source, workload);
        }
    }
}

/// The least that the driver must do for each drop and reuse of host-visible memory.
fn event_row(gpu: &Cuda) {
    let prepare = || {
        let context = gpu.context();
        let (queue, event) = (context.new_stream().unwrap(), context.new_event(None).unwrap());
        // SAFETY: the closure keeps both alive, and `new_stream` made the context current.
        let pair = move || unsafe {
            sys::cuEventRecord(event.cu_event(), queue.cu_stream());
            black_box(sys::cuEventQuery(event.cu_event()));
        };
        move || (0..STEP).for_each(|_| pair())
    };
    print_row("An event's record and query", "no pool", |n| {
        (throughput(n, prepare), String::new())
    });
}

fn main() {
    match Cuda::new(0) {
        Ok(gpu) => {
            let new_queue = || gpu.context().new_stream().unwrap().into();
            device_rows(&gpu, &new_queue);
            let pinned = CudaOptions::pinned().open(0).unwrap();
            pool_row(&pinned, &new_queue, Source::Direct, &workloads()[0]);
            event_row(&gpu);
        }
        Err(error) => {
            println!("{error}");
            let device = SimDevice::default();
            device_rows(&device, &|| device.new_stream());
        }
    }
}
