//! Eight threads on their own streams, under a tight limit, with contents checked.
//!
//! The driver's free bytes must end where they began, but for some that it keeps of managed memory.
//! For a short run under compute-sanitizer, set `SOAK_SECONDS=2`, make `compute-sanitizer
//! --error-exitcode 1` Cargo's runner, and pass `--ignored gpu::soak --skip control` to the tests.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{env, thread};

use pagepool::backing::cuda::cudarc::driver::{CudaEvent, CudaStream, result, sys};
use pagepool::backing::cuda::{CudaOptions, CudaQueue};
use pagepool::{Backing, Buffer, Error, Pool, Stream};

use super::rig::{Gpu, capture, fill, function, launch, relaxed};
use super::take;
use crate::support::quirky::{Quirk, Quirky};
use crate::support::{GIB, KIB, MIB, pool_on, random};

const THREADS: usize = 8;

/// The library's kernel that writes a pattern, or counts the words where it is gone.
struct Patterns {
    kernel: sys::CUfunction,
    /// The device address of the count.
    errors: u64,
}

// SAFETY: any thread may launch a function.
unsafe impl Sync for Patterns {}

/// A buffer, and the seed of its pattern.
type Marked<B> = (Buffer<B>, u64);
/// With an event behind its write.
type Parcel<B> = (Marked<B>, CudaEvent);

struct Worker<'a, B: Backing> {
    gpu: &'a Gpu,
    patterns: &'a Patterns,
    pool: &'a Pool<B>,
    queue: Arc<CudaStream>,
    stream: Stream<B>,
    /// With undeclared use, a stream that the pool is never told of.
    unknown: Option<Arc<CudaStream>>,
    /// The bits of the largest size.
    bits: usize,
    random: Box<dyn FnMut(usize) -> usize>,
    held: Vec<Marked<B>>,
    refusals: u64,
}

impl<B: Backing<Stream = CudaQueue>> Worker<'_, B> {
    fn run_kernel(&self, (buffer, seed): &Marked<B>, errors: u64) {
        let arguments = [buffer.address(), buffer.len() as u64, *seed, errors];
        // SAFETY: it stays within the buffer and the count.
        unsafe { launch(self.patterns.kernel, &self.queue, arguments) };
    }

    fn check(&self, marked: &Marked<B>) {
        self.run_kernel(marked, self.patterns.errors);
    }

    fn make(&mut self) -> Option<Marked<B>> {
        // Half are large, so that the limit binds.
        let bits = if (self.random)(2) == 0 { self.bits } else { (self.random)(self.bits) };
        match self.pool.allocate(1 + (self.random)(1 << bits), &self.stream) {
            Ok(buffer) => Some((buffer, (self.random)(1 << 30) as u64)),
            Err(Error::OutOfMemory(_)) => {
                self.refusals += 1;
                None
            }
            Err(error) => panic!("{error}"),
        }
        .inspect(|marked| self.run_kernel(marked, 0))
    }

    fn pick(&mut self) -> Option<Marked<B>> {
        let count = self.held.len();
        (count > 0).then(|| self.held.swap_remove((self.random)(count)))
    }

    /// Has the unknown stream check a buffer late, and waits for that only after the drop.
    fn check_undeclared(&mut self, busywork: (u64, usize)) {
        let (Some((buffer, seed)), Some(unknown)) = (self.pick(), &self.unknown) else { return };
        unknown.join(&self.queue).unwrap();
        self.gpu.slow_fill(unknown, busywork, 0, Duration::from_millis(1));
        let arguments = [buffer.address(), buffer.len() as u64, seed, self.patterns.errors];
        // SAFETY: it stays within the buffer and the count.
        unsafe { launch(self.patterns.kernel, unknown, arguments) };
        drop(buffer);
        // Other threads get their chance at the memory.
        thread::sleep(Duration::from_micros(500));
        self.queue.join(unknown).unwrap();
    }

    fn run_a_graph(&mut self) {
        let (memory, queue) = (self.pool.graph_memory(), self.queue.clone());
        let (scope, input) = (memory.capture(&self.stream).unwrap(), self.pick());
        let work = || {
            for _ in 0..3 {
                let made = [self.make(), self.make()];
                made.iter().flatten().for_each(|marked| self.check(marked));
            }
            input.into_iter().for_each(|marked| self.check(&marked));
        };
        let graph = capture(&queue, work).unwrap();
        drop(scope);
        for _ in 0..3 {
            graph.launch(&queue);
            let made = self.make();
            self.held.extend(made);
        }
    }

    fn step(
        &mut self,
        busywork: (u64, usize),
        post: &SyncSender<Parcel<B>>,
        mail: &Receiver<Parcel<B>>,
    ) {
        match (self.random)(1000) {
            0 => _ = self.pool.trim().unwrap(),
            1..4 => self.run_a_graph(),
            4..10 => relaxed(|| self.queue.synchronize()).unwrap(),
            // The device falls behind, so that dropped memory has work pending.
            10..30 => self.gpu.slow_fill(&self.queue, busywork, 0, Duration::from_millis(1)),
            30..130 => {
                let parcel =
                    self.pick().map(|marked| (marked, self.queue.record_event(None).unwrap()));
                parcel.into_iter().for_each(|parcel| _ = post.try_send(parcel));
            }
            130..180 if self.unknown.is_some() => self.check_undeclared(busywork),
            _ => {
                let made = self.make();
                let surplus = made.is_none() || self.held.len() > 12;
                self.held.extend(made);
                surplus.then(|| self.pick()).flatten().inspect(|marked| self.check(marked));
            }
        }
        if let Ok((marked, written)) = mail.try_recv() {
            self.queue.wait(&written).unwrap();
            marked.0.use_on(&self.stream).unwrap();
            self.check(&marked);
        }
        if self.held.len() > 14 {
            self.pick().inspect(|marked| self.check(marked));
        }
    }
}

/// Gives the number of wrong words.
fn soak<B>(
    gpu: &Gpu,
    patterns: &Patterns,
    backing: B,
    source: &str,
    limit: usize,
    time: Duration,
) -> u64
where
    B: Backing<Stream = CudaQueue>,
{
    let (device, first) = (gpu.pool("source=direct"), gpu.queue());
    let busywork = take(&device, &first, 64 * KIB);
    let settings =
        format!("{source}, limit={limit}, sweep_period=500, sweep_thread=on, sweep_interval=20ms");
    let pool = &pool_on(backing, &settings);
    let (mut posts, mails): (Vec<_>, Vec<_>) = (0..THREADS).map(|_| mpsc::sync_channel(2)).unzip();
    posts.rotate_left(1);
    let (start, busywork) = (Instant::now(), (busywork.address(), busywork.len()));
    let work = |(seed, (post, mail))| {
        move || {
            let (queue, random) = (gpu.queue(), Box::new(random(seed)));
            let (stream, bits) = (pool.stream(&queue).unwrap(), (limit / 32).ilog2() as usize);
            let (held, refusals) = Default::default();
            let unknown = source.contains("undeclared_use").then(|| gpu.queue());
            let mut worker = Worker {
                gpu,
                patterns,
                pool,
                queue,
                stream,
                unknown,
                bits,
                random,
                held,
                refusals,
            };
            while start.elapsed() < time {
                worker.step(busywork, &post, &mail);
            }
            worker.held.iter().for_each(|marked| worker.check(marked));
            worker.refusals
        }
    };
    let refusals: u64 = thread::scope(|scope| {
        let workers = (0..).zip(posts.into_iter().zip(mails)).map(work);
        let workers: Vec<_> = workers.map(|work| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    result::ctx::synchronize().unwrap();
    pool.trim().unwrap();
    let (stats, mut wrong) = (pool.stats(), [0_u64]);
    // SAFETY: the count has eight bytes.
    unsafe { result::memcpy_dtoh_sync(&mut wrong, patterns.errors) }.unwrap();
    println!(
        "{time:?}: {} buffers, {refusals} refusals, {} chunk moves, {} stream waits, {} host waits, {} wrong words",
        stats.total.hits + stats.total.misses,
        stats.chunk_moves,
        stats.stream_waits,
        stats.host_waits,
        wrong[0]
    );
    assert!(refusals > 0, "the limit was not tight");
    // A small page that the driver does not pack takes a block, which is given back at once.
    let (reserved, one_block) = (stats.total.reserved, 2 * MIB);
    assert!(reserved.now == 0 && reserved.peak <= limit + one_block, "{reserved:?}");
    // The device's free bytes would not show a leak of pinned or managed memory.
    assert_eq!(stats.total.driver_allocations, stats.total.driver_frees);
    wrong[0]
}

fn with_patterns(test: impl FnOnce(&Gpu, &Patterns)) {
    let gpu = Gpu::take();
    let ptx = CString::new(include_str!("../../../src/backing/cuda/verify.ptx")).unwrap();
    let (device, queue) = (gpu.pool("source=direct"), gpu.queue());
    let errors = take(&device, &queue, 8);
    fill(&queue, &errors, 0);
    queue.synchronize().unwrap();
    test(&gpu, &Patterns { kernel: function(&ptx, c"pattern"), errors: errors.address() });
}

/// A minute, unless `SOAK_SECONDS` says otherwise.
fn nothing_is_corrupted_or_lost(options: CudaOptions, source: &str, limit: usize) {
    let seconds = env::var("SOAK_SECONDS").map_or(60, |text| text.parse().unwrap());
    with_patterns(|gpu, patterns| {
        let run = |time| {
            assert_eq!(soak(gpu, patterns, gpu.open(options), source, limit, time), 0);
            gpu.device.free_bytes().unwrap()
        };
        // The driver keeps what it takes for its first graphs and streams.
        let free = run(Duration::from_secs(3));
        let after = run(Duration::from_secs(seconds));
        println!("free: {free} bytes before, {after} after");
        // With or without a pool, the driver keeps a varying amount of device memory after managed
        // allocations are freed: up to 102 MiB in a loop of plain calls on an H200.
        let slack = if options == CudaOptions::managed() { 128 * MIB } else { 0 };
        assert!(after.abs_diff(free) <= slack);
    });
}

macro_rules! soaks {
    ($($name:ident: $options:expr, $source:literal, $limit:expr;)+) => {$(
        #[test]
        #[ignore = "needs a GPU, for a minute"]
        fn $name() {
            nothing_is_corrupted_or_lost($options, $source, $limit);
        }
    )+};
}

soaks! {
    arena: CudaOptions::device(), "source=arena", GIB;
    undeclared_use: CudaOptions::device(), "source=arena, undeclared_use=true", GIB;
    direct: CudaOptions::device(), "source=direct", GIB;
    stream_ordered: CudaOptions::device().stream_ordered(true), "source=direct", GIB;
    pinned: CudaOptions::pinned(), "source=direct", 64 * MIB;
    managed: CudaOptions::managed(), "source=direct", 32 * MIB;
}

#[test]
#[ignore = "needs a GPU"]
fn the_control_without_fences_finds_wrong_words() {
    with_patterns(|gpu, patterns| {
        let (careless, time) =
            (Quirky(gpu.device.clone(), Quirk::Careless), Duration::from_secs(3));
        assert_ne!(soak(gpu, patterns, careless, "source=direct", GIB, time), 0);
    });
}
