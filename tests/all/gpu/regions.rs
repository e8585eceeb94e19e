//! Pausing and rebalancing, with real contents.

use pagepool::{Error, RegionOptions, TypedBuffer};

use super::rig::{Gpu, LONG, fill, holds};
use super::take;
use super::typed::{Bench, SIZE, fill_kernel, launch_fill};
use crate::support::{MIB, pause, random};

on_gpu_and_stand_in!(
    every_byte_outlasts_a_pause_that_begins_under_queued_work,
    no_safe_use_of_a_typed_buffer_reaches_paused_memory,
    cold_buffers_keep_their_contents_on_the_way_to_the_host_and_back
);

fn every_byte_outlasts_a_pause_that_begins_under_queued_work(gpu: &Gpu) {
    let Bench { pool, stream, .. } = Bench::new(gpu, "");
    let region = pool.region("model", RegionOptions::default()).unwrap();
    let (stream, mut below) = (stream.in_region(&region).unwrap(), random(1));
    let lengths = [1, 999, 70_001, 300_000, 5_000_003, 1, 13_000_001, 2_000_000];
    let contents = lengths.map(|len| (0..len).map(|_| below(1 << 32) as u32).collect::<Vec<_>>());
    let upload = |values: &Vec<u32>| TypedBuffer::from_slice(&pool, values, &stream).unwrap();
    // Every other one is dropped, and leaves a hole.
    let buffers = contents.each_ref().map(|it| (upload(it), upload(it))).map(|(kept, _)| kept);
    let (late, unknown) = (pool.allocate(MIB, &stream).unwrap(), gpu.queue());
    for (value, keeps_backups) in [(1, false), (2, true), (3, true)] {
        pool.set_keep_backups(keeps_backups).unwrap();
        gpu.slow_fill(&unknown, &late, value, LONG / 10);
        pause(&region).unwrap();
        assert_eq!(pool.stats().total.reserved.now, 0);
        fill(&unknown, &take(&pool, &unknown, 100 * MIB), 99);
        pool.trim().unwrap();
        region.resume().unwrap();
        assert!(holds(&late, value));
        assert!(buffers.iter().zip(&contents).all(|(it, values)| it.to_vec().unwrap() == *values));
    }
}

fn no_safe_use_of_a_typed_buffer_reaches_paused_memory(gpu: &Gpu) {
    let (Bench { pool, queue, stream }, kernel) = (Bench::new(gpu, ""), fill_kernel(gpu));
    let (known, stranger) = (gpu.queue(), gpu.queue());
    let visitor = pool.stream(&known).unwrap();
    for name in ["model", ""] {
        let region = pool.region(name, RegionOptions::default()).unwrap();
        let stream = stream.in_region(&region).unwrap();
        let mut buffer = TypedBuffer::from_slice(&pool, &[5_u8; SIZE], &stream).unwrap();
        pause(&region).unwrap();

        let is_refused = |error: Option<Error>| matches!(error, Some(Error::Paused { .. }));
        assert!(is_refused(TypedBuffer::<u8>::zeroed(&pool, 1, &stream).err()));
        assert!(is_refused(buffer.to_vec().err()));
        assert!(is_refused(buffer.slice(1..).unwrap().to_vec().err()));
        assert!(is_refused(buffer.read_on(&visitor).err()));
        assert!(is_refused(buffer.write_on(&stream).err()));
        for queue in [&queue, &known, &stranger] {
            assert!(queue.memcpy_htod(&[1; SIZE], &mut buffer).is_err());
            _ = queue.context().check_err();
        }
        assert!(launch_fill(&queue, &kernel, &mut buffer, 1).is_err());

        region.resume().unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [5; SIZE]);
    }
}

fn cold_buffers_keep_their_contents_on_the_way_to_the_host_and_back(gpu: &Gpu) {
    let Bench { pool, queue, stream } = Bench::new(gpu, "limit=128MiB, spill=128MiB");
    let region = pool.region("state", RegionOptions::default().cold(true)).unwrap();
    let state = pool.allocate(96 * MIB, &stream.in_region(&region).unwrap()).unwrap();
    let step = |hot_mib: usize, value: u8| {
        drop(take(&pool, &queue, hot_mib * MIB));
        gpu.slow_fill(&queue, &state, value, LONG / 100);
        // SAFETY: there is one thread.
        unsafe { pool.rebalance() }.unwrap();
        pool.stats().regions[0].spilled
    };
    assert!(step(64, 1) >= 32 * MIB && holds(&state, 1));
    assert!((0..40).any(|_| step(8, 2) == 0) && holds(&state, 2));
}
