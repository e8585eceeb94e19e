//! A stalled stream has yet to use a typed buffer when another stream does. Each test runs again
//! with bare addresses, and must then see wrong bytes.

use std::sync::Arc;

use pagepool::backing::cuda::cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut};
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{Buffer, HostBuffer, Stream, TypedBuffer};

use super::rig::{Gpu, LONG, copy, fill, holds, is_busy};
use super::take;
use super::typed::{Bench, SIZE, fill_kernel, launch_fill};
use crate::support::pool_on;

on_gpu_and_stand_in!(
    a_read_follows_a_write_and_a_write_a_read_between_any_two_streams,
    a_write_follows_the_reads_of_every_stream,
    reads_on_two_other_streams_wait_neither_for_each_other_nor_block_the_host,
    a_write_follows_the_pages_previous_owner,
    dropped_memory_waits_for_a_stream_that_is_gone,
    a_launch_on_another_stream_comes_between_the_uses_at_home,
    a_use_of_one_half_does_not_hide_a_launch_on_the_other,
    a_lent_slice_is_ordered_on_another_stream,
    an_upload_is_only_queued_and_the_cpu_waits_for_it
);

/// The three ways in which another stream's work is tracked.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// The pool has a handle for it.
    Known,
    /// cudarc records an event.
    Stranger,
    /// The same with cudarc's event tracking off, so that the host waits.
    Untracked,
}

const KINDS: [Kind; 3] = [Kind::Known, Kind::Stranger, Kind::Untracked];

struct Race<'a> {
    gpu: &'a Gpu,
    home: Bench,
    guarded: bool,
    busywork: Buffer<Cuda>,
    seen: Buffer<Cuda>,
}

impl<'a> Race<'a> {
    /// Runs `scenario` guarded, when it must be right, and then as its control.
    fn run(gpu: &'a Gpu, scenario: impl Fn(&Self) -> bool) {
        for guarded in [true, false] {
            assert_eq!(scenario(&Self::new(gpu, guarded)), guarded);
            gpu.device.context().synchronize().unwrap();
        }
    }

    fn new(gpu: &'a Gpu, guarded: bool) -> Self {
        let (home, apart) = (Bench::new(gpu, ""), gpu.pool(""));
        let [busywork, seen] = [(); 2].map(|()| take(&apart, &home.queue, SIZE));
        fill(&home.queue, &seen, 9);
        // The driver may wait for the device when it first loads what a copy takes.
        copy(&home.queue, &seen, &busywork);
        home.queue.synchronize().unwrap();
        Self { gpu, home, guarded, busywork, seen }
    }

    fn other(&self, kind: Kind) -> (Arc<CudaStream>, Option<Stream<Cuda>>) {
        if kind == Kind::Untracked {
            let context = CudaContext::new(0).unwrap();
            // SAFETY: it has no slices.
            unsafe { context.disable_event_tracking() };
            return (context.new_stream().unwrap(), None);
        }
        let queue = self.gpu.queue();
        let handle = (kind == Kind::Known).then(|| self.home.pool.stream(&queue).unwrap());
        (queue, handle)
    }

    fn ones(&self) -> TypedBuffer<u8> {
        self.home.of(&[1; SIZE])
    }

    fn stall(&self, queue: &CudaStream) {
        self.gpu.slow_fill(queue, &self.busywork, 0, LONG / 5);
    }

    fn read(&self, queue: &CudaStream, buffer: &TypedBuffer<u8>) {
        let guard = self.guarded.then(|| buffer.device_ptr(queue));
        let address = guard.as_ref().map_or(buffer.address(), |(address, _)| *address);
        copy(queue, (address, SIZE), &self.seen);
    }

    /// Writes twos.
    fn write(&self, queue: &CudaStream, buffer: &mut TypedBuffer<u8>) {
        let bare = buffer.address();
        let guard = self.guarded.then(|| buffer.device_ptr_mut(queue));
        fill(queue, (guard.as_ref().map_or(bare, |(address, _)| *address), SIZE), 2);
    }

    /// Whether the read saw `byte`, if the stream of the `second` use runs first where it can.
    fn saw(&self, second: &CudaStream, byte: u8) -> bool {
        second.synchronize().unwrap();
        holds(&self.seen, byte)
    }
}

fn a_read_follows_a_write_and_a_write_a_read_between_any_two_streams(gpu: &Gpu) {
    for kind in KINDS {
        for (first, second) in [(0, 1), (1, 0), (1, 2)] {
            for writes_first in [true, false] {
                println!("{kind:?}, from stream {first} to {second}, write first: {writes_first}");
                Race::run(gpu, |race| {
                    let (others, mut buffer) = ([race.other(kind), race.other(kind)], race.ones());
                    let queues = [&race.home.queue, &others[0].0, &others[1].0];
                    race.stall(queues[first]);
                    if writes_first {
                        race.write(queues[first], &mut buffer);
                        race.read(queues[second], &buffer);
                    } else {
                        race.read(queues[first], &buffer);
                        race.write(queues[second], &mut buffer);
                    }
                    race.saw(queues[second], if writes_first { 2 } else { 1 })
                });
            }
        }
    }
}

fn a_write_follows_the_reads_of_every_stream(gpu: &Gpu) {
    for kind in [Kind::Known, Kind::Stranger] {
        Race::run(gpu, |race| {
            let ((slow, _slow), (quick, _quick)) = (race.other(kind), race.other(kind));
            let (home, mut buffer) = (&race.home.queue, race.ones());
            race.stall(&slow);
            race.read(&slow, &buffer);
            // Neither of these may take the place of the first.
            drop([buffer.device_ptr(&quick), buffer.device_ptr(home)]);
            race.write(home, &mut buffer);
            race.saw(home, 1)
        });
    }
}

fn reads_on_two_other_streams_wait_neither_for_each_other_nor_block_the_host(gpu: &Gpu) {
    for kind in [Kind::Known, Kind::Stranger] {
        let race = Race::new(gpu, true);
        let ((slow, _slow), (quick, _quick)) = (race.other(kind), race.other(kind));
        let buffer = race.ones();
        gpu.slow_fill(&slow, &race.busywork, 0, LONG);
        race.read(&slow, &buffer);
        race.read(&quick, &buffer);
        quick.synchronize().unwrap();
        assert!(buffer.to_vec().unwrap() == [1; SIZE]);
        drop(buffer);
        assert!(is_busy(&slow) && holds(&race.seen, 1));
    }
}

fn a_write_follows_the_pages_previous_owner(gpu: &Gpu) {
    for kind in KINDS {
        Race::run(gpu, |race| {
            let (Bench { pool, queue, stream }, (other, _handle)) = (&race.home, race.other(kind));
            let old = race.ones();
            let address = old.address();
            race.stall(queue);
            race.read(queue, &old);
            drop(old);
            // SAFETY: it is only written.
            let mut new = unsafe { TypedBuffer::uninit(pool, SIZE, stream) }.unwrap();
            assert_eq!(new.address(), address);
            race.write(&other, &mut new);
            race.saw(&other, 1)
        });
    }
}

fn dropped_memory_waits_for_a_stream_that_is_gone(gpu: &Gpu) {
    for kind in KINDS {
        for as_plain in [false, true] {
            Race::run(gpu, |race| {
                let (Bench { pool, queue, .. }, (other, handle)) = (&race.home, race.other(kind));
                let buffer = race.ones();
                race.stall(&other);
                race.read(&other, &buffer);
                drop((other, handle));
                if as_plain {
                    drop(buffer.into_buffer().unwrap())
                } else {
                    drop(buffer)
                }
                let next = [(); 4].map(|()| take(pool, queue, SIZE));
                next.iter().for_each(|buffer| fill(queue, buffer, 2));
                race.saw(queue, 1)
            });
        }
    }
}

fn a_launch_on_another_stream_comes_between_the_uses_at_home(gpu: &Gpu) {
    let kernel = fill_kernel(gpu);
    for home_is_first in [true, false] {
        Race::run(gpu, |race| {
            let (home, (other, handle)) = (&race.home.queue, race.other(Kind::Known));
            let mut buffer = race.ones();
            // A kernel's first launch may wait for the device.
            launch_fill(home, &kernel, &mut buffer, 1).and(home.synchronize()).unwrap();
            race.stall(if home_is_first { home } else { &other });
            home_is_first.then(|| race.read(home, &buffer));
            if race.guarded {
                launch_fill(&other, &kernel, buffer.write_on(&handle.unwrap()).unwrap(), 2)
                    .unwrap();
            } else {
                launch_fill(&other, &kernel, &buffer.address(), 2).unwrap();
            }
            (!home_is_first).then(|| race.read(home, &buffer));
            if home_is_first { race.saw(&other, 1) } else { race.saw(home, 2) }
        });
    }
}

fn a_use_of_one_half_does_not_hide_a_launch_on_the_other(gpu: &Gpu) {
    let kernel = fill_kernel(gpu);
    Race::run(gpu, |race| {
        let (home, (other, handle)) = (&race.home.queue, race.other(Kind::Known));
        let mut buffer = race.home.zeros::<u8>(2 * SIZE);
        launch_fill(home, &kernel, &mut buffer, 1).and(home.synchronize()).unwrap();
        let (mut front, mut back) = buffer.split_at_mut(SIZE).unwrap();
        let argument = front.write_on(&handle.unwrap()).unwrap();
        home.memset_zeros(&mut back).unwrap();
        race.stall(&other);
        launch_fill(&other, &kernel, argument, 2).unwrap();
        race.read(home, &buffer);
        race.saw(home, 2)
    });
}

fn a_lent_slice_is_ordered_on_another_stream(gpu: &Gpu) {
    for home_is_first in [true, false] {
        Race::run(gpu, |race| {
            let (home, other, mut buffer) = (&race.home.queue, gpu.queue(), race.ones());
            race.stall(if home_is_first { home } else { &other });
            home_is_first.then(|| race.write(home, &mut buffer));
            if race.guarded {
                let read = buffer.lend(|slice| {
                    let (address, _guard) = slice.device_ptr(&other);
                    copy(&other, (address, SIZE), &race.seen);
                });
                read.unwrap();
            } else {
                race.read(&other, &buffer);
            }
            (!home_is_first).then(|| race.write(home, &mut buffer));
            if home_is_first { race.saw(&other, 2) } else { race.saw(home, 1) }
        });
    }
}

fn an_upload_is_only_queued_and_the_cpu_waits_for_it(gpu: &Gpu) {
    let pinned = pool_on(gpu.open(CudaOptions::pinned()), "");
    Race::run(gpu, |race| {
        let (queue, mut device) = (&race.home.queue, race.home.zeros::<u8>(SIZE));
        let stream = pinned.stream(queue).unwrap();
        let mut host = HostBuffer::from_slice(&pinned, &[1_u8; SIZE], &stream).unwrap();
        gpu.slow_fill(queue, &race.busywork, 0, LONG);
        if race.guarded {
            queue.memcpy_htod(&host, &mut device).unwrap();
        } else {
            let address = host.host_pointer().addr().get() as u64;
            copy(queue, (address, SIZE), (device.address(), SIZE));
        }
        assert!(is_busy(queue));
        assert_ne!(host.is_writable().unwrap(), race.guarded);
        host.fill(.., 2_u8).unwrap();
        device.to_vec().unwrap() == [1; SIZE]
    });
}
