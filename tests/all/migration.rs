//! Moving a buffer to another pool. The tests of `gpu::memory` check the contents.

use pagepool::backing::sim::{Call, Fault, SimDevice, SimOptions};
use pagepool::{Error, MemoryKind, Pool};

use crate::support::{Bench, GIB, MIB, pool_on};

fn beside(bench: &Bench, memory: MemoryKind, settings: &str) -> Pool<SimDevice> {
    let mut options = SimOptions::default();
    options.memory = memory;
    pool_on(bench.device.add_device(&options), settings)
}

#[test]
fn the_copy_comes_after_all_the_buffers_work_and_before_any_reuse() {
    Bench::for_each_source("max_waste=0%", |bench| {
        let unified = beside(&bench, MemoryKind::Managed, "");
        let (writer, mover) = (bench.lane(), bench.device.new_stream());
        let mut buffer = bench.main.take(GIB);
        let old = buffer.address();
        writer.read(&buffer, &bench.main);
        writer.queue.write(old, GIB).unwrap();

        buffer.migrate(&unified, &unified.stream(mover.clone()).unwrap()).unwrap();
        assert_eq!((bench.usage().live.now, unified.stats().total.live.now), (0, GIB));
        assert_eq!((buffer.len(), bench.waits()), (GIB, (2, 0)));
        assert_eq!(bench.main.touch(GIB), old);
        mover.write(buffer.address(), GIB).unwrap();
        assert_eq!(unified.backing().breaches(), [""; 0]);
    });
}

#[test]
fn on_the_buffers_own_stream_it_takes_no_fence() {
    let bench = Bench::new("");
    let pinned = beside(&bench, MemoryKind::Pinned, "");
    for bytes in [0, MIB] {
        let mut buffer = bench.main.take(bytes);
        buffer.migrate(&pinned, &pinned.stream(bench.main.queue.clone()).unwrap()).unwrap();
        assert_eq!(pinned.stats().total.live.now, bytes);
    }
    assert_eq!((bench.device.calls(Call::Copy), bench.pool.stats().fences), (1, 0));
}

#[test]
fn a_failure_leaves_the_buffer_as_it_was() {
    let bench = Bench::new("");
    let mut buffer = bench.main.take(GIB);
    let address = buffer.address();
    let (roomy, small) =
        (beside(&bench, MemoryKind::Pinned, ""), beside(&bench, MemoryKind::Pinned, "limit=1MiB"));
    let far = beside(&bench, MemoryKind::Device, "");
    let new_stream = |pool: &Pool<SimDevice>| pool.stream(bench.device.new_stream()).unwrap();
    let retired = new_stream(&roomy);
    retired.retire().unwrap();

    assert!(matches!(buffer.migrate(&small, &new_stream(&small)), Err(Error::OutOfMemory(_))));
    assert!(matches!(buffer.migrate(&roomy, &bench.main.stream), Err(Error::ForeignStream)));
    assert!(matches!(buffer.migrate(&roomy, &retired), Err(Error::RetiredStream)));
    let out_of_reach = far.stream(far.backing().new_stream()).unwrap();
    assert!(matches!(buffer.migrate(&far, &out_of_reach), Err(Error::Backing(_))));
    for call in [Call::Record, Call::StreamWait, Call::Copy] {
        bench.device.inject(Fault::on(call));
        assert!(matches!(buffer.migrate(&roomy, &new_stream(&roomy)), Err(Error::Backing(_))));
    }
    assert_eq!((buffer.address(), bench.usage().live.now), (address, GIB));
    assert_eq!([&roomy, &far].map(|pool| pool.stats().total.live.now), [0; 2]);
}
