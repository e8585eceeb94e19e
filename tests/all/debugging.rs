//! Guard bytes, poison, and the list of live buffers.

use std::fmt;

use pagepool::backing::sim::Call;
use pagepool::{Backing, Error, HostBuffer, MemoryKind, Overrun};

use crate::support::{Bench, GIB, KIB, MIB, heap};

fn overrun<T: fmt::Debug>(outcome: Result<T, Error>) -> Overrun {
    match outcome {
        Err(Error::Overrun(overrun)) => *overrun,
        other => panic!("expected an overrun, got {other:?}"),
    }
}

fn byte_at(bench: &Bench, address: u64) -> u8 {
    let mut byte = [0];
    // SAFETY: the simulated device refuses memory that is not allocated.
    unsafe { bench.device.read(address, &mut byte) }.unwrap();
    byte[0]
}

#[test]
fn a_write_outside_a_buffer_is_reported_with_its_place_and_its_buffer() {
    Bench::for_each_setup(GIB, "debug_memory=true, alignment=4096", |bench| {
        for (bytes, offset) in [(1, 1), (1000, 1255), (4096, 4096), (4 * MIB, -1), (KIB, -256)] {
            let (buffer, side) = (bench.main.take(bytes), bench.lane());
            buffer.set_label("logits");
            assert_eq!((buffer.address() % 4096, bench.usage().live.now), (0, bytes));
            bench.pool.check_guards().unwrap();
            side.read(&buffer, &bench.main);
            side.queue.write(buffer.address().wrapping_add_signed(offset), 1).unwrap();
            assert_eq!(overrun(bench.pool.check_guards()).offset, offset);

            drop(buffer);
            let found = overrun(bench.main.try_take(KIB));
            assert_eq!((found.offset, found.buffer.bytes), (offset, bytes));
            let message = found.to_string();
            assert!(message.contains(&format!("byte {offset} of")) && message.contains("logits"));
            bench.main.touch(bytes);
            bench.pool.check_guards().unwrap();
        }
        bench.pool.trim().unwrap();
        assert_eq!(bench.reserved(), 0);
    });
}

#[test]
fn new_and_freed_memory_is_poison_and_freed_memory_only_after_its_work() {
    Bench::for_each_setup(GIB, "debug_memory=true", |bench| {
        let buffer = bench.pool.allocate(3 * MIB, &bench.main.stream).unwrap();
        let ends = [buffer.address(), buffer.address() + buffer.len() as u64 - 1];
        assert_eq!(ends.map(|address| byte_at(&bench, address)), [0xFF; 2]);
        bench.main.queue.write(buffer.address(), buffer.len()).unwrap();
        assert_eq!(ends.map(|address| byte_at(&bench, address)), [0; 2]);
        bench.lane().read(&buffer, &bench.main);
        drop(buffer);
        assert_eq!(ends.map(|address| byte_at(&bench, address)), [0xFF; 2]);
    });
}

#[test]
fn the_cpus_overruns_are_found_too() {
    let bench = Bench::of(MemoryKind::Pinned, "debug_memory=true");
    let buffer = HostBuffer::from_slice(&bench.pool, &[1_u8; 10], &bench.main.stream).unwrap();
    assert_eq!(buffer.to_vec::<u8>(..).unwrap(), [1; 10]);
    bench.pool.check_guards().unwrap();
    // SAFETY: the byte is a guard, which lies in the buffer's page.
    unsafe { buffer.host_pointer().add(10).write(0) };
    assert_eq!(overrun(bench.pool.check_guards()).offset, 10);
}

#[test]
fn memory_that_a_graph_keeps_is_not_poisoned() {
    let bench = Bench::new("debug_memory=true");
    let (memory, input) = (bench.pool.graph_memory(), bench.main.take(KIB));
    let (address, scope) = (input.address(), memory.capture(&bench.main.stream).unwrap());
    bench.main.queue.begin_capture().unwrap();
    drop(input);
    drop((bench.main.queue.end_capture().unwrap(), scope));
    assert_eq!(byte_at(&bench, address), 0);
}

#[test]
fn live_buffers_are_listed_oldest_first_with_their_labels_and_callers() {
    let bench = Bench::of(MemoryKind::Pinned, "track_buffers=true");
    let stream = &bench.main.stream;
    let (mut first, line) = (bench.pool.allocate(5 * MIB, stream).unwrap(), line!());
    first.set_label(format_args!("layer {}", 3));
    bench.main.touch(KIB);
    let second = HostBuffer::zeroed(&bench.pool, 10, stream).unwrap();

    let list = bench.pool.live_buffers().unwrap();
    let seen: Vec<_> = list.iter().map(|b| (b.number, b.bytes, b.label.as_deref())).collect();
    assert_eq!(seen, [(0, 5 * MIB, Some("layer 3")), (2, 10, None)]);
    assert!(list.iter().all(|buffer| buffer.allocated_at.file() == file!()));
    let start = format!(
        "buffer 0 \"layer 3\": 5.00 MiB at {:#x}, from {}:{line}:",
        first.address(),
        file!()
    );
    assert!(list[0].to_string().starts_with(&start), "{}", list[0]);

    drop(second);
    first.migrate(&bench.pool, stream).unwrap();
    let [only] = &bench.pool.live_buffers().unwrap()[..] else { panic!() };
    assert_eq!((only.address, only.label.as_deref()), (first.address(), Some("layer 3")));
}

#[test]
fn when_off_they_cost_no_call_and_no_heap_and_say_that_they_are_off() {
    let bench = Bench::new("");
    bench.main.touch(KIB);
    let before = heap::so_far();
    let buffer = bench.pool.allocate(KIB, &bench.main.stream).unwrap();
    buffer.set_label(fmt::from_fn(|_| panic!("the label was formatted")));
    drop(buffer);
    assert_eq!(heap::so_far(), before);
    assert_eq!([Call::Fill, Call::Read].map(|call| bench.device.calls(call)), [0, 0]);
    assert!(bench.pool.live_buffers().unwrap_err().to_string().contains("`track_buffers`"));
    assert!(bench.pool.check_guards().unwrap_err().to_string().contains("`debug_memory`"));
}
