//! What the simulated device costs with as many streams as a trace may have.

use pagepool::Backing;
use pagepool::backing::AllStreams;
use pagepool::backing::sim::{SimDevice, SimStream};

use crate::support::heap;

const STREAMS: usize = 65_536;

/// The first stream has written the `shared` byte. Each stream has a byte of its own too.
struct Scene {
    device: SimDevice,
    streams: Vec<SimStream>,
    shared: u64,
}

impl Scene {
    fn new(streams: usize) -> Self {
        let device = SimDevice::default();
        let shared = device.allocate(1 + streams).unwrap();
        let streams: Vec<_> = (0..streams).map(|_| device.new_stream()).collect();
        streams[0].write(shared, 1).unwrap();
        Self { device, streams, shared }
    }

    fn byte_of(&self, stream: usize) -> u64 {
        self.shared + 1 + stream as u64
    }

    /// Has the stream read the shared byte, write its own, and read that of a far earlier stream.
    fn work(&self, index: usize) {
        let stream = &self.streams[index];
        stream.read(self.shared, 1).unwrap();
        stream.write(self.byte_of(index), 1).unwrap();
        stream.read(self.byte_of(index / 2), 1).unwrap();
    }
}

/// Runs `step` for each stream but the first. It must leave the last stream behind all the others.
fn assert_linear(start: fn(&Scene), step: fn(&Scene, usize)) {
    let before = heap::so_far();
    let scene = Scene::new(STREAMS);
    start(&scene);
    for index in 1..STREAMS {
        step(&scene, index);
        // At each step, so that a cost that grows fails before it takes all the memory.
        let now = heap::so_far();
        let (bytes, calls) = (now.bytes - before.bytes, now.allocations - before.allocations);
        assert!(bytes as usize <= 512 * STREAMS + 2048 * index, "{bytes} bytes at {index}");
        assert!(calls as usize <= 1000 + 64 * index, "{calls} allocations at {index}");
    }
    assert!(scene.device.new_stream().write(scene.shared, 1).is_err());
    scene.streams[STREAMS - 1].write(scene.shared, 1 + STREAMS).unwrap();
    scene.device.synchronize();
    scene.device.new_stream().write(scene.shared, 1 + STREAMS).unwrap();
}

fn chain(scene: &Scene, index: usize) {
    scene.streams[index].wait_for(&scene.streams[index - 1]).unwrap();
    scene.work(index);
}

#[test]
fn a_chain_of_streams_costs_the_same_for_each() {
    assert_linear(|_| (), chain);
}

#[test]
fn a_chain_in_a_capture_costs_the_same_for_each() {
    assert_linear(|scene| scene.streams[0].begin_capture().unwrap(), chain_then_launch);

    fn chain_then_launch(scene: &Scene, index: usize) {
        chain(scene, index);
        if index == STREAMS - 1 {
            let graph = scene.streams[0].end_capture().unwrap();
            scene.streams[index].wait_for(&scene.streams[0]).unwrap();
            graph.launch(&scene.streams[index]).unwrap();
        }
    }
}

#[test]
fn streams_around_a_hub_cost_the_same_for_each() {
    assert_linear(|_| (), through_hub);

    fn through_hub(scene: &Scene, index: usize) {
        scene.streams[index].wait_for(&scene.streams[0]).unwrap();
        scene.work(index);
        scene.streams[0].wait_for(&scene.streams[index]).unwrap();
    }
}

#[test]
fn fences_on_all_streams_cost_the_same_for_each() {
    assert_linear(|_| (), behind_all);

    fn behind_all(scene: &Scene, index: usize) {
        let fence = scene.device.record_all().unwrap();
        scene.device.stream_wait(&scene.streams[index], &fence).unwrap();
        scene.work(index);
    }
}

#[test]
fn finished_work_is_forgotten_and_fences_and_waits_then_allocate_nothing() {
    let scene = Scene::new(8);
    let Scene { device, streams, shared } = &scene;
    device.synchronize();
    let rounds = |count| {
        let mut allocations = 0;
        for (stream, next) in streams.iter().zip(&streams[1..]).cycle().take(count) {
            stream.read(*shared, 1).unwrap();
            let before = heap::so_far().allocations;
            device.stream_wait(next, &device.record(stream).unwrap()).unwrap();
            let fence = device.record_all().unwrap();
            assert_eq!(device.has_passed(&fence), Ok(false));
            device.host_wait(&fence).unwrap();
            allocations += heap::so_far().allocations - before;
        }
        (allocations, heap::so_far().bytes)
    };
    let ((_, warm), (allocations, bytes)) = (rounds(100), rounds(10_000));
    assert!(allocations == 0 && bytes < warm + 2048, "{allocations}, {warm} to {bytes} bytes");
}
