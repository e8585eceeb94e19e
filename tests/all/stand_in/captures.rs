//! What the pool asks the driver about a capture that another thread may end at any moment.

use std::thread;

use pagepool::Error;

use super::driver::{MODERN, count, with};
use crate::gpu::rig::{Gpu, capture};
use crate::support::{MIB, SOURCES};

const RISKY: &str = "id of another thread's capture";

#[test]
fn other_threads_do_not_ask_for_its_id_unless_they_take_part_in_it() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        for source in SOURCES {
            let pool = gpu.pool(&format!("{source}, limit=64MiB"));
            let queues = [(); 3].map(|()| gpu.queue());
            let [origin, side, other] = queues.each_ref().map(|queue| pool.stream(queue).unwrap());
            let older = [&origin, &side].map(|stream| pool.allocate(2 * MIB, stream).unwrap());
            let [earlier, first, second] = [(); 3].map(|()| pool.graph_memory());
            let (scope, mut output) = (earlier.capture(&origin).unwrap(), None);
            capture(&queues[0], || output = Some(pool.allocate(2 * MIB, &origin).unwrap()))
                .unwrap();
            drop(scope);
            let scope = first.capture(&origin).unwrap();

            let bystander = || {
                gpu.device.context().bind_to_thread().unwrap();
                let before = count(RISKY);
                drop((older, output));
                assert_eq!(first.kept_bytes(), 6 * MIB);
                assert!(matches!(pool.allocate(63 * MIB, &other), Err(Error::OutOfMemory(_))));
                pool.trim().unwrap();
                let _scope = second.capture(&other).unwrap();
                capture(&queues[2], || drop(pool.allocate(2 * MIB, &other).unwrap())).unwrap();
                assert_eq!(count(RISKY), before);

                // The control: an allocation in the capture does need the id.
                drop(pool.allocate(2 * MIB, &origin).unwrap());
                assert!(count(RISKY) > before);
            };
            let work = || {
                queues[1].join(&queues[0]).unwrap();
                thread::scope(|threads| threads.spawn(bystander).join().unwrap());
                queues[0].join(&queues[1]).unwrap();
            };
            capture(&queues[0], work).unwrap();
            drop(scope);
        }
    });
}
