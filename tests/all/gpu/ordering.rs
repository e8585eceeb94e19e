//! A stalled stream has yet to read a buffer that is dropped, and the pool has no other memory for
//! the next writer. Each test runs again with the fences left out, and must then see wrong bytes.

use std::sync::Arc;
use std::thread;

use pagepool::backing::HostMemory;
use pagepool::backing::cuda::cudarc::driver::CudaStream;
use pagepool::backing::cuda::{Cuda, CudaQueue};
use pagepool::{Backing, Buffer, Error, HostBuffer, Pool};

use super::memory::setups;
use super::rig::{Gpu, LONG, copy, fill, holds};
use super::take;
use crate::support::quirky::{Quirk, Quirky};
use crate::support::{MIB, SOURCES, config, pool_on};

on_gpu_and_stand_in!(
    an_upload_keeps_its_bytes_when_the_cpu_writes_the_next_buffer,
    a_side_stream_reads_the_old_bytes,
    a_short_lived_streams_memory_serves_the_first_call_of_another,
    the_legacy_stream_is_fenced_during_a_capture_scope,
    each_threads_default_stream_is_a_stream_of_its_own
);

const SIZE: usize = 2 * MIB;

trait AnyCuda: Backing<Stream = CudaQueue> {}
impl<B: Backing<Stream = CudaQueue>> AnyCuda for B {}

struct Race<'a> {
    gpu: &'a Gpu,
    busywork: Buffer<Cuda>,
    seen: Buffer<Cuda>,
}

impl<'a> Race<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        let (device, queue) = (gpu.pool(""), gpu.queue());
        let [busywork, seen] = [(); 2].map(|()| take(&device, &queue, SIZE));
        Self { gpu, busywork, seen }
    }

    /// A buffer of ones that `reader` reads once its stall is over.
    fn read_late<B: AnyCuda>(
        &self,
        pool: &Pool<B>,
        home: &Arc<CudaStream>,
        reader: &CudaStream,
    ) -> Buffer<B> {
        let buffer = take(pool, home, SIZE);
        fill(home, &buffer, 1);
        home.synchronize().unwrap();
        self.gpu.slow_fill(reader, &self.busywork, 0, LONG / 4);
        copy(reader, &buffer, &self.seen);
        buffer
    }

    fn overwrite(&self, pool: &Pool<impl AnyCuda>, writer: &Arc<CudaStream>) {
        fill(writer, &take(pool, writer, SIZE), 2);
        writer.synchronize().unwrap();
    }
}

/// Runs `$scenario(race, pool)` on each set-up that `$applies` to, with and without fences.
macro_rules! with_control {
    ($gpu:expr, $applies:expr, $scenario:ident) => {
        let race = Race::new($gpu);
        for (backing, source) in setups($gpu).filter(|(backing, _)| $applies(backing)) {
            let config = config(&format!("{source}, limit={SIZE}"));
            let pool = Pool::new(backing.clone(), &config).unwrap();
            $scenario(&race, &pool);
            assert!(holds(&race.seen, 1));
            drop(pool);
            let pool = Pool::new(Quirky(backing, Quirk::Careless), &config).unwrap();
            $scenario(&race, &pool);
            assert!(holds(&race.seen, 2), "the control saw no race");
        }
    };
}

fn an_upload_keeps_its_bytes_when_the_cpu_writes_the_next_buffer(gpu: &Gpu) {
    fn scenario(race: &Race<'_>, pool: &Pool<impl AnyCuda + HostMemory>) {
        let queue = race.gpu.queue();
        drop(race.read_late(pool, &queue, &queue));
        HostBuffer::from_slice(pool, &vec![2_u8; SIZE], &pool.stream(&queue).unwrap()).unwrap();
    }
    with_control!(gpu, |backing: &Cuda| backing.properties().host_visible, scenario);
}

fn a_side_stream_reads_the_old_bytes(gpu: &Gpu) {
    fn scenario(race: &Race<'_>, pool: &Pool<impl AnyCuda>) {
        let (main, side) = (race.gpu.queue(), race.gpu.queue());
        race.read_late(pool, &main, &side).use_on(&pool.stream(&side).unwrap()).unwrap();
        race.overwrite(pool, &main);
    }
    with_control!(gpu, |_| true, scenario);
}

fn a_short_lived_streams_memory_serves_the_first_call_of_another(gpu: &Gpu) {
    fn scenario(race: &Race<'_>, pool: &Pool<impl AnyCuda>) {
        let (brief, next) = (race.gpu.queue(), race.gpu.queue());
        drop((race.read_late(pool, &brief, &brief), brief));
        race.overwrite(pool, &next);
    }
    with_control!(gpu, |_| true, scenario);
}

/// Its fence then goes by another stream.
fn the_legacy_stream_is_fenced_during_a_capture_scope(gpu: &Gpu) {
    fn scenario(race: &Race<'_>, pool: &Pool<impl AnyCuda>) {
        let (legacy, next) = (race.gpu.device.context().default_stream(), race.gpu.queue());
        let other_pool = race.gpu.pool("");
        let memory = other_pool.graph_memory();
        let _scope = memory.capture(&other_pool.stream(race.gpu.queue()).unwrap()).unwrap();
        drop(race.read_late(pool, &legacy, &legacy));
        race.overwrite(pool, &next);
    }
    with_control!(gpu, |_| true, scenario);
}

fn each_threads_default_stream_is_a_stream_of_its_own(gpu: &Gpu) {
    fn scenario(race: &Race<'_>, pool: &Pool<impl AnyCuda>, dropped_elsewhere: bool) {
        let context = race.gpu.device.context();
        let per_thread = context.per_thread_stream();
        let first_threads = pool.stream(&per_thread).unwrap();
        let buffer = dropped_elsewhere.then_some(race.read_late(pool, &per_thread, &per_thread));
        let on_another_thread = || {
            context.bind_to_thread().unwrap();
            drop(buffer);
            assert!(matches!(pool.allocate(1, &first_threads), Err(Error::Backing(_))));
            race.overwrite(pool, &per_thread);
        };
        thread::scope(|scope| scope.spawn(on_another_thread).join().unwrap());
    }
    fn dropped_at_home(race: &Race<'_>, pool: &Pool<impl AnyCuda>) {
        scenario(race, pool, false);
    }
    with_control!(gpu, |_| true, dropped_at_home);

    // The control would fence the legacy stream, which orders the two threads by itself.
    let race = Race::new(gpu);
    for (backing, source) in setups(gpu) {
        scenario(&race, &pool_on(backing, &format!("{source}, limit={SIZE}")), true);
        assert!(holds(&race.seen, 1));
    }
}

#[test]
#[ignore = "needs a GPU with CUDA 12.5 or later"]
fn the_work_of_a_stream_that_is_gone_still_holds_its_memory() {
    let gpu = &Gpu::take();
    let (race, context) = (Race::new(gpu), gpu.device.context());
    for source in SOURCES {
        let pool = gpu.pool(&format!("{source}, limit={SIZE}"));
        let on_default_stream = || {
            context.bind_to_thread().unwrap();
            let per_thread = context.per_thread_stream();
            drop(race.read_late(&pool, &per_thread, &per_thread));
        };
        thread::scope(|scope| scope.spawn(on_default_stream).join().unwrap());
        assert_eq!(pool.stats().fences, 0);
        race.overwrite(&pool, &gpu.queue());
        assert!(holds(&race.seen, 1));

        for (settings, seen) in [("undeclared_use=true", 1), ("", 2)] {
            let pool = gpu.pool(&format!("{source}, limit={SIZE}, {settings}"));
            let [home, reader, next] = [(); 3].map(|()| gpu.queue());
            drop((race.read_late(&pool, &home, &reader), reader));
            race.overwrite(&pool, &next);
            assert!(holds(&race.seen, seen), "{source}, {settings}");
        }
    }
}
