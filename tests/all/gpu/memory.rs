//! Every kind of memory. Only one backing is open at a time, and none holds more than 16 MiB of
//! managed memory.

use pagepool::backing::conformance::Suite;
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{Advice, Backing, BackingError, Error, HostBuffer, Location, MemoryKind, Pool};

use super::rig::{Gpu, LONG, capture, copy, fill, holds, is_busy, stall};
use super::take;
use crate::support::{MIB, pool_on};

on_gpu_and_stand_in!(
    every_backing_conforms,
    the_cpu_reads_what_a_slow_kernel_wrote_with_no_explicit_wait,
    a_read_waits_neither_for_other_streams_nor_for_later_work,
    a_buffer_in_a_graph_waits_for_every_launch,
    a_buffer_migrates_to_each_kind_and_back_behind_its_work,
    debug_memory_finds_an_overrun_and_poisons_what_is_freed,
    hints_leave_the_contents_alone,
    a_stream_ordered_pool_makes_room_without_blocking_the_host,
    pinning_129_and_a_half_mib_takes_130
);

const SIZE: usize = MIB;

pub fn every_backing() -> [CudaOptions; 9] {
    let [device, pinned, managed, unified] = [
        CudaOptions::device(),
        CudaOptions::pinned(),
        CudaOptions::managed(),
        CudaOptions::unified(),
    ];
    [
        device,
        device.stream_ordered(true),
        pinned,
        pinned.write_combined(true),
        pinned.stream_ordered(true),
        managed,
        managed.stream_ordered(true),
        unified,
        unified.stream_ordered(true),
    ]
}

/// Both sources and every kind of memory, each with the setting for its source.
pub fn setups(gpu: &Gpu) -> impl Iterator<Item = (Cuda, &'static str)> {
    let direct = every_backing().into_iter().take(7).map(|options| (options, "source=direct"));
    direct.chain([(CudaOptions::device(), "source=arena")]).map(|(options, source)| {
        let backing = gpu.open(options);
        println!("{}, {source}", backing.choice());
        (backing, source)
    })
}

fn host_visible(gpu: &Gpu) -> impl Iterator<Item = Pool<Cuda>> {
    let backings = every_backing().into_iter().map(|options| gpu.open(options));
    let backings = backings.filter(|backing| backing.properties().host_visible);
    backings.inspect(|backing| println!("{}", backing.choice())).map(|backing| pool_on(backing, ""))
}

fn is_all(buffer: &HostBuffer<Cuda>, byte: u8) -> bool {
    buffer.to_vec::<u8>(..).unwrap() == vec![byte; buffer.len()]
}

pub fn conforms(gpu: &Gpu, backing: &Cuda) {
    let suite = Suite::new(backing.clone(), [gpu.queue().into(), gpu.queue().into()]);
    suite.with_stall(move |queue| stall(queue.stream())).with_host_memory().run().unwrap();
}

fn every_backing_conforms(gpu: &Gpu) {
    for options in every_backing() {
        let backing = gpu.open(options);
        println!("{}", backing.choice());
        conforms(gpu, &backing);
    }
}

pub fn cpu_and_kernel_take_turns(gpu: &Gpu, backing: &Cuda) {
    let (pool, device, queue) = (pool_on(backing.clone(), ""), gpu.pool(""), gpu.queue());
    let stream = pool.stream(&queue).unwrap();
    let [busywork, seen] = [(); 2].map(|()| take(&device, &queue, SIZE));
    let mut buffer = HostBuffer::from_slice(&pool, &vec![1_u8; SIZE], &stream).unwrap();
    for (by_cpu, by_kernel) in [(1, 2), (3, 4)] {
        // The buffer keeps its old bytes for as long as the first kernel runs.
        gpu.slow_fill(&queue, &busywork, 0, LONG / 2);
        let work = |address| {
            copy(&queue, (address, SIZE), &seen);
            gpu.slow_fill(&queue, (address, SIZE), by_kernel, LONG / 50);
        };
        buffer.write_on(&stream, work).unwrap();
        // The control: a look that does not wait finds the old bytes.
        // SAFETY: the byte is initialised, and a volatile read may race with the device.
        assert_eq!(unsafe { buffer.host_pointer().read_volatile() }, by_cpu);
        assert!(!buffer.is_readable().unwrap());

        assert!(is_all(&buffer, by_kernel) && holds(&seen, by_cpu));
        buffer.fill(.., by_kernel + 1).unwrap();
    }
    assert_eq!(pool.stats().host_waits, 2);
}

fn the_cpu_reads_what_a_slow_kernel_wrote_with_no_explicit_wait(gpu: &Gpu) {
    host_visible(gpu).for_each(|pool| cpu_and_kernel_take_turns(gpu, pool.backing()));
}

fn a_read_waits_neither_for_other_streams_nor_for_later_work(gpu: &Gpu) {
    let (queue, other) = (gpu.queue(), gpu.queue());
    for pool in host_visible(gpu) {
        let stream = pool.stream(&queue).unwrap();
        let mut buffer = HostBuffer::zeroed(&pool, SIZE, &pool.stream(&other).unwrap()).unwrap();
        buffer.write_on(&stream, |at| gpu.slow_fill(&queue, (at, SIZE), 9, LONG / 10)).unwrap();
        let resume = [stall(&queue), stall(&other)];
        assert!(is_all(&buffer, 9) && is_busy(&queue) && is_busy(&other));
        resume.into_iter().for_each(|resume| resume());
    }
}

fn a_buffer_in_a_graph_waits_for_every_launch(gpu: &Gpu) {
    let (device, queue, unknown_to_the_pool) = (gpu.pool(""), gpu.queue(), gpu.queue());
    let busywork = take(&device, &unknown_to_the_pool, SIZE);
    for pool in host_visible(gpu) {
        let stream = pool.stream(&queue).unwrap();
        let mut buffer = HostBuffer::zeroed(&pool, SIZE, &stream).unwrap();
        let graph = capture(&queue, || {
            let work = |address| gpu.slow_fill(&queue, (address, SIZE), 6, LONG / 500);
            buffer.write_on(&stream, work).unwrap();
            assert!(matches!(
                buffer.to_vec::<u8>(..),
                Err(Error::Backing(BackingError::Capturing))
            ));
        })
        .unwrap();
        let launch = || {
            gpu.slow_fill(&unknown_to_the_pool, &busywork, 0, LONG / 10);
            graph.launch(&unknown_to_the_pool);
        };
        // SAFETY: a buffer in a graph waits all the same.
        unsafe { buffer.set_implicit_wait(false) };
        for _ in 0..3 {
            buffer.fill(.., 0_u8).unwrap();
            launch();
            assert!(!buffer.is_readable().unwrap() && is_all(&buffer, 6));
        }
        launch();
        drop(buffer);
        assert_eq!((pool.stats().total.live.now, pool.stats().kept_for_graphs.now), (0, SIZE));
        drop(graph);
        pool.trim().unwrap();
        assert!(!is_busy(&unknown_to_the_pool) && pool.stats().total.reserved.now == 0);
    }
}

fn a_buffer_migrates_to_each_kind_and_back_behind_its_work(gpu: &Gpu) {
    let (device, main, side) = (gpu.pool(""), gpu.queue(), gpu.queue());
    let busywork = take(&device, &main, SIZE);
    for pool in host_visible(gpu) {
        let mut buffer = take(&device, &main, SIZE);
        fill(&main, &buffer, 0);
        gpu.slow_fill(&main, &busywork, 0, LONG / 2);
        fill(&main, &buffer, 1);
        buffer.migrate(&pool, &pool.stream(&side).unwrap()).unwrap();
        // It would overwrite the old memory, were that free before the copy.
        fill(&main, &take(&device, &main, SIZE), 2);
        assert!(is_busy(&main));
        // SAFETY: every byte was filled, and then copied on the buffer's own stream.
        let mut host = unsafe { HostBuffer::from_buffer(buffer) }.unwrap();
        assert!(is_all(&host, 1));

        host.fill(.., 3_u8).unwrap();
        let mut buffer = host.into_buffer();
        buffer.migrate(&device, &device.stream(&main).unwrap()).unwrap();
        assert!(holds(&buffer, 3) && pool.stats().total.live.now == 0);
    }
}

fn debug_memory_finds_an_overrun_and_poisons_what_is_freed(gpu: &Gpu) {
    let (device, queue) = (gpu.pool(""), gpu.queue());
    let [busywork, seen] = [(); 2].map(|()| take(&device, &queue, SIZE));
    for (backing, source) in setups(gpu) {
        let pool = pool_on(backing, &format!("{source}, debug_memory=on"));
        for extra in [0, 3] {
            let buffer = take(&pool, &queue, SIZE);
            let address = buffer.address();
            gpu.slow_fill(&queue, &busywork, 0, LONG / 20);
            fill(&queue, (address, SIZE + extra), 1);
            drop(buffer);
            copy(&queue, (address, SIZE), &seen);
            assert!(holds(&seen, 0xFF));
            match pool.check_guards() {
                Err(Error::Overrun(found)) => assert_eq!((found.offset, extra), (SIZE as i64, 3)),
                outcome => assert!(outcome.is_ok() && extra == 0, "{outcome:?}"),
            }
        }
    }
}

fn hints_leave_the_contents_alone(gpu: &Gpu) {
    let queue = gpu.queue();
    for backing in host_visible(gpu).map(|pool| pool.backing().clone()) {
        let pool = pool_on(backing, "prefetch=true");
        let stream = pool.stream(&queue).unwrap();
        let mut buffer = HostBuffer::from_slice(&pool, &vec![1_u8; SIZE], &stream).unwrap();
        buffer.advise(Advice::ReadMostly).unwrap();
        buffer.advise(Advice::PreferredLocation(Location::Device)).unwrap();
        buffer.advise(Advice::AccessedBy(Location::Host)).unwrap();
        buffer.prefetch(Location::Device, &stream).unwrap();
        assert!(is_all(&buffer, 1));
        buffer.clear_advice().unwrap();
        buffer.write_on(&stream, |address| fill(&queue, (address, SIZE), 2)).unwrap();
        buffer.prefetch(Location::Host, &stream).unwrap();
        assert!(is_all(&buffer, 2));
    }
}

fn a_stream_ordered_pool_makes_room_without_blocking_the_host(gpu: &Gpu) {
    let (queue, device) = (gpu.queue(), gpu.pool(""));
    let result = take(&device, &queue, 40 * MIB);
    gpu.slow_fill(&queue, &result, 0, LONG / 500);
    let backing = gpu.open(CudaOptions::device().stream_ordered(true));
    assert!(backing.choice().stream_ordered, "{}", backing.choice());
    let pool = pool_on(backing, "max_waste=0%, idle_allowance=0");
    let free = gpu.device.free_bytes().unwrap();

    let old = take(&pool, &queue, 40 * MIB);
    gpu.slow_fill(&queue, &old, 1, LONG);
    copy(&queue, &old, &result);
    drop(old);
    let new = take(&pool, &queue, 100 * MIB);
    fill(&queue, &new, 2);
    let stats = pool.stats();
    assert!(is_busy(&queue) && stats.host_waits == 0, "{stats}");
    assert_eq!((stats.total.driver_frees, stats.total.reserved.peak), (1, 100 * MIB));
    assert!(holds(&result, 1) && holds(&new, 2));

    drop(new);
    let unrelated = gpu.queue();
    let resume = stall(&unrelated);
    pool.trim().unwrap();
    assert!(is_busy(&unrelated));
    resume();
    assert!(gpu.device.free_bytes().unwrap() + 4 * MIB >= free);
}

fn pinning_129_and_a_half_mib_takes_130(gpu: &Gpu) {
    let is_plain = |pool: &Pool<Cuda>| {
        let choice = pool.backing().choice();
        choice.kind == MemoryKind::Pinned && !choice.stream_ordered
    };
    for pool in host_visible(gpu).filter(is_plain) {
        let _buffer = take(&pool, &gpu.queue(), 129 * MIB + MIB / 2);
        assert_eq!(pool.stats().total.reserved.now, 130 * MIB);
    }
}
