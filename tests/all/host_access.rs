//! The CPU's turn on pinned and managed buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{Backing, Error, HostBuffer, MemoryKind};

use crate::support::{Bench, KIB, Lane, MIB};

type Host = HostBuffer<SimDevice>;

fn for_each_kind(test: impl Fn(&Bench, Host)) {
    for kind in [MemoryKind::Pinned, MemoryKind::Managed] {
        let bench = Bench::of(kind, "");
        test(&bench, zeroed(&bench, KIB));
    }
}

fn zeroed(bench: &Bench, bytes: usize) -> Host {
    HostBuffer::zeroed(&bench.pool, bytes, &bench.main.stream).unwrap()
}

fn write(buffer: &mut Host, lane: &Lane) {
    buffer.write_on(&lane.stream, |address| lane.queue.write(address, KIB)).unwrap().unwrap();
}

fn read(buffer: &Host, lane: &Lane) {
    buffer.read_on(&lane.stream, |address| lane.queue.read(address, KIB)).unwrap().unwrap();
}

fn is_busy(bench: &Bench, lane: &Lane) -> bool {
    !bench.device.has_passed(&bench.device.record(&lane.queue).unwrap()).unwrap()
}

#[test]
fn contents_are_typed_and_a_new_buffer_never_shows_old_bytes() {
    for_each_kind(|bench, mut buffer| {
        buffer.fill(.., 0x0102_u16).unwrap();
        assert_eq!(buffer.to_vec::<u32>(..).unwrap(), [0x0102_0102; KIB / 4]);
        let pointer = buffer.host_pointer();
        drop(buffer);
        let next = zeroed(bench, KIB);
        assert_eq!((next.host_pointer(), next.to_vec::<u8>(..).unwrap()), (pointer, vec![0; KIB]));

        let odd = HostBuffer::from_slice(&bench.pool, &[1_u16, 2, 3], &bench.main.stream).unwrap();
        assert_eq!((odd.len(), odd.to_vec::<[u16; 3]>(..).unwrap()), (6, vec![[1, 2, 3]]));
        assert_eq!(
            odd.to_vec::<f32>(..).unwrap_err().to_string(),
            "6 bytes are no whole number of aligned `f32`"
        );
        assert!(matches!(odd.to_vec::<()>(..), Err(Error::SliceType { .. })));
        assert_eq!(zeroed(bench, 0).to_vec::<f64>(..).unwrap(), [0.0; 0]);
    });
}

#[test]
fn a_copy_or_a_fill_touches_just_its_range_at_any_alignment() {
    let bench = Bench::of(MemoryKind::Pinned, "");
    let (mut buffer, mut model) = (zeroed(&bench, 40), [0_u8; 40]);
    for (start, end) in (0..=40).flat_map(|start| (start..=40).map(move |end| (start, end))) {
        let values: Vec<u8> = (start..end).map(|index| (index + 3 * end) as u8).collect();
        buffer.copy_from_slice(start, &values).unwrap();
        model[start..end].copy_from_slice(&values);
        assert_eq!(buffer.to_vec::<u8>(..).unwrap(), model);

        let mut seen = vec![0_u8; values.len()];
        buffer.copy_to_slice(start, &mut seen).unwrap();
        assert_eq!([&seen, &buffer.to_vec(start..end).unwrap()], [&values; 2]);

        buffer.fill(start..end, !(start as u8)).unwrap();
        model[start..end].fill(!(start as u8));
        assert_eq!(buffer.to_vec::<u8>(..).unwrap(), model);
    }
}

#[test]
fn ranges_count_elements_of_any_size() {
    let bench = Bench::of(MemoryKind::Pinned, "");
    let (mut buffer, mut model) = (zeroed(&bench, 24 * KIB), vec![[0_u8; 3]; 8 * KIB]);
    buffer.fill(1..5000, [1_u8, 2, 3]).unwrap();
    model[1..5000].fill([1, 2, 3]);
    buffer.copy_from_slice(7000, &[[4_u8, 5, 6]]).unwrap();
    model[7000] = [4, 5, 6];
    assert_eq!(buffer.to_vec::<[u8; 3]>(..).unwrap(), model);
    assert_eq!(buffer.to_vec::<[u8; 3]>(4999..=5000).unwrap(), [[1, 2, 3], [0; 3]]);

    buffer.fill(1.., [9_u64; KIB]).unwrap();
    assert_eq!(buffer.to_vec::<u64>(KIB..).unwrap(), [9; 2 * KIB]);
}

#[test]
fn a_bad_range_or_type_is_an_error_that_neither_waits_nor_copies() {
    for_each_kind(|bench, mut buffer| {
        write(&mut buffer, &bench.main);
        let (len, mut pair) = (KIB / 4, [7_u32; 2]);
        for start in [len - 1, len + 1, usize::MAX / 4 + 1, usize::MAX] {
            for outcome in [
                buffer.copy_from_slice(start, &pair),
                buffer.copy_to_slice(start, &mut pair),
                buffer.fill(start..=start.saturating_add(1), 7_u32),
                buffer.to_vec::<u32>(start..0).map(drop),
            ] {
                assert!(matches!(outcome, Err(Error::OutOfRange { len: 256, .. })), "{start}");
            }
        }
        for outcome in [
            buffer.fill(.., ()),
            buffer.fill(..1, [7_u8; 3]),
            buffer.copy_from_slice(0, &[()]),
            buffer.copy_to_slice(0, &mut [()]),
        ] {
            assert!(matches!(outcome, Err(Error::SliceType { .. })));
        }
        assert!(is_busy(bench, &bench.main));
        assert_eq!((pair, buffer.to_vec::<u8>(..).unwrap()), ([7; 2], vec![0; KIB]));
    });
}

#[test]
fn each_way_in_waits_for_the_work_that_it_conflicts_with() {
    type Way = fn(&mut Host) -> pagepool::Result<()>;
    let ways: [(Way, bool); 6] = [
        (|buffer| buffer.to_vec::<u8>(..1).map(drop), false),
        (|buffer| buffer.copy_to_slice(0, &mut [0_u8]), false),
        // SAFETY: there is no graph, and the slice is not used.
        (|buffer| unsafe { buffer.slice::<u8>() }.map(drop), false),
        (|buffer| buffer.copy_from_slice(0, &[0_u8]), true),
        (|buffer| buffer.fill(..1, 0_u8), true),
        // SAFETY: as above.
        (|buffer| unsafe { buffer.slice_mut::<u8>() }.map(drop), true),
    ];
    for (way, writes) in ways {
        for_each_kind(|bench, mut buffer| {
            write(&mut buffer, &bench.main);
            way(&mut buffer).unwrap();
            assert!(!is_busy(bench, &bench.main));
            read(&buffer, &bench.main);
            way(&mut buffer).unwrap();
            assert_eq!(is_busy(bench, &bench.main), !writes);
        });
    }
}

#[test]
fn slices_are_the_same_memory_that_copies_see() {
    for_each_kind(|bench, mut buffer| {
        buffer.fill(.., 1_u32).unwrap();
        // SAFETY: there is no graph, and only the CPU sees the slices.
        unsafe {
            buffer.slice_mut::<u32>().unwrap()[1] += 1;
            assert_eq!(buffer.slice::<u32>().unwrap()[..3], [1, 2, 1]);
            assert_eq!(zeroed(bench, 0).slice_mut::<f64>().unwrap(), [0.0; 0]);
        }
        assert_eq!(buffer.to_vec::<u32>(..3).unwrap(), [1, 2, 1]);
    });
}

#[test]
fn device_memory_gives_no_host_buffer() {
    let bench = Bench::new("");
    let refusal = HostBuffer::zeroed(&bench.pool, KIB, &bench.main.stream);
    assert!(matches!(refusal, Err(Error::NotHostVisible)));
    assert_eq!(bench.reserved(), 0);
    // SAFETY: it is refused.
    let (error, buffer) = unsafe { HostBuffer::from_buffer(bench.main.take(KIB)) }.unwrap_err();
    assert!(matches!(error, Error::NotHostVisible) && buffer.len() == KIB);
}

#[test]
fn the_cpu_waits_for_just_the_buffers_work_and_only_once() {
    for_each_kind(|bench, mut buffer| {
        let [first, second, bystander] = [(); 3].map(|()| bench.lane());
        read(&buffer, &first);
        read(&buffer, &second);
        // Many later fences, which the pool merges among themselves.
        (0..200).for_each(|_| _ = second.touch(4 * KIB));
        let _others = [bystander.take(KIB), bench.main.take(KIB)];

        buffer.fill(.., 0_u8).unwrap();
        let busy = [&first, &second, &bystander, &bench.main].map(|lane| is_busy(bench, lane));
        assert_eq!((busy, bench.waits()), ([false, true, true, true], (0, 2)));
        write(&mut buffer, &bench.lane());
        buffer.to_vec::<u8>(..).unwrap();

        let calls =
            || [Call::Record, Call::HasPassed, Call::HostWait].map(|c| bench.device.calls(c));
        let before = calls();
        buffer.to_vec::<u8>(..).and(buffer.is_readable()).unwrap();
        buffer.fill(.., 0_u8).unwrap();
        assert_eq!(calls(), before);
    });
}

#[test]
fn the_cpu_reads_beside_the_devices_reads_but_not_its_writes() {
    for_each_kind(|bench, mut buffer| {
        let open =
            |buffer: &mut Host| (buffer.is_readable().unwrap(), buffer.is_writable().unwrap());
        read(&buffer, &bench.main);
        assert_eq!(open(&mut buffer), (true, false));
        write(&mut buffer, &bench.main);
        assert_eq!(open(&mut buffer), (false, false));
        bench.main.queue.synchronize();
        assert_eq!((open(&mut buffer), bench.waits()), ((true, true), (0, 0)));
    });
}

#[test]
fn the_wait_can_be_turned_off_for_a_buffer_or_a_pool() {
    for_each_kind(|bench, mut earlier| {
        let waits = |buffer: &mut Host| {
            let lane = bench.lane();
            bench.device.synchronize();
            write(buffer, &lane);
            buffer.to_vec::<u8>(..).unwrap();
            !is_busy(bench, &lane)
        };
        // SAFETY: simulated work touches no contents.
        unsafe {
            bench.pool.set_implicit_wait(false);
            let mut later = zeroed(bench, KIB);
            assert_eq!([waits(&mut earlier), waits(&mut later)], [true, false]);

            // What was queued while it was off is still known.
            assert!(!later.is_readable().unwrap());
            later.set_implicit_wait(true);
            let before = bench.waits().1;
            later.to_vec::<u8>(..).unwrap();
            assert_eq!(bench.waits().1, before + 1);

            earlier.set_implicit_wait(false);
            assert_eq!([waits(&mut later), waits(&mut earlier)], [true, false]);
        }
        let in_flight = earlier.host_pointer();
        drop(earlier);
        assert!((0..3).map(|_| zeroed(bench, KIB)).all(|new| new.host_pointer() != in_flight));
    });
}

#[test]
fn a_buffer_that_the_device_filled_waits_for_each_of_its_streams() {
    for_each_kind(|bench, _| {
        let (buffer, side) = (bench.main.take(KIB), bench.lane());
        side.read(&buffer, &bench.main);
        // SAFETY: it is never read.
        let buffer = unsafe { HostBuffer::from_buffer(buffer) }.unwrap();
        bench.main.queue.synchronize();
        assert!(!buffer.is_readable().unwrap());
    });
}

#[test]
fn work_is_not_forgotten_after_a_panic_a_fault_or_a_retirement() {
    let mishaps: [fn(&Bench, &Lane, &mut Host); 4] = [
        |_, lane, buffer| {
            let work = |address| lane.queue.write(address, KIB).map(|()| panic!("on purpose"));
            assert!(
                catch_unwind(AssertUnwindSafe(|| buffer.write_on(&lane.stream, work))).is_err()
            );
        },
        |bench, lane, buffer| {
            bench.device.inject(Fault::on(Call::Record));
            write(buffer, lane);
        },
        |bench, lane, buffer| {
            write(buffer, lane);
            bench.device.inject(Fault::on(Call::HostWait));
            assert!(matches!(buffer.to_vec::<u8>(..), Err(Error::Backing(_))));
        },
        |_, lane, buffer| {
            let work = |address| {
                lane.queue.write(address, KIB).unwrap();
                lane.stream.retire().unwrap();
                lane.queue.destroy();
            };
            buffer.write_on(&lane.stream, work).unwrap();
            assert!(matches!(buffer.write_on(&lane.stream, drop), Err(Error::RetiredStream)));
        },
    ];
    for mishap in mishaps {
        for_each_kind(|bench, mut buffer| {
            mishap(bench, &bench.lane(), &mut buffer);
            assert!(!buffer.is_readable().unwrap());
            buffer.to_vec::<u8>(..).unwrap();
            // It would race with the write, were that still pending.
            write(&mut buffer, &bench.main);
        });
    }
}

#[test]
fn a_buffer_in_a_graph_waits_each_time_and_is_pending_while_it_cannot() {
    for_each_kind(|bench, mut buffer| {
        buffer.used_in_graph(&bench.main.stream).unwrap();
        let lane = bench.lane();
        let _work = [(); 2].map(|()| {
            let work = lane.take(MIB);
            buffer.to_vec::<u8>(..).unwrap();
            assert!(!is_busy(bench, &lane));
            work
        });
        let (buffer, unknown_to_the_pool) = (buffer.into_buffer(), bench.device.new_stream());
        unknown_to_the_pool.write(buffer.address(), KIB).unwrap();
        bench.device.inject(Fault::on(Call::WaitForDevices));
        drop(buffer);
        let _other = bench.main.take(KIB);
        assert_eq!(bench.usage().pending.now, KIB);
        bench.pool.trim().unwrap();
        assert_eq!(bench.usage().pending.now, 0);
    });
}

#[test]
fn threads_share_a_buffer_and_it_outlives_its_pool() {
    let bench = Bench::of(MemoryKind::Pinned, "");
    let mut buffer = HostBuffer::from_slice(&bench.pool, &[7_u8; KIB], &bench.main.stream).unwrap();
    write(&mut buffer, &bench.main);
    let device = bench.device.clone();
    drop(bench);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| {
            _ = scope.spawn(|| assert_eq!(buffer.to_vec::<u8>(..).unwrap(), [7; KIB]))
        });
    });
    std::thread::spawn(|| drop(buffer)).join().unwrap();
    assert_eq!(device.used_bytes(), 0);
}
