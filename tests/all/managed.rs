//! The cap on managed memory, prefetches and advice.

use pagepool::backing::sim::{Call, Fault};
use pagepool::{Advice, Backing, Location, MemoryKind};

use crate::support::{Bench, GIB, MIB, device_with};

/// A device of 10 GiB.
fn managed(settings: &str) -> Bench {
    Bench::on(device_with(|o| (o.memory, o.capacity) = (MemoryKind::Managed, 10 * GIB)), settings)
}

/// Takes some of the device from outside the pool, and returns a function that gives it back.
fn occupy(bench: &Bench, bytes: usize) -> impl FnOnce() {
    let address = bench.device.allocate(bytes).unwrap();
    bench.main.queue.write(address, bytes).unwrap();
    // SAFETY: it was allocated above, and a free waits for the work.
    move || unsafe { bench.device.free(address, bytes) }.unwrap()
}

#[test]
fn a_terabyte_is_refused_before_the_driver_sees_it() {
    let bench = managed("");
    let shortage = bench.main.refusal(1_000_000_000_000);
    assert_eq!((shortage.managed_cap, bench.device.calls(Call::Allocate)), (Some(10 * GIB), 0));
    let message = shortage.to_string();
    assert!(message.contains("capped at 10.00 GiB") && message.contains("`oversubscribe`"));
    assert!(bench.device.allocate(1_000_000_000_000).is_ok(), "the driver would have agreed");
}

#[test]
fn the_cap_is_the_free_memory_whether_or_not_the_buffers_have_reached_the_device() {
    for (settings, most) in [
        ("", 6),
        ("limit=100GiB", 6),
        ("limit=2GiB", 2),
        ("oversubscribe=30%", 9),
        ("oversubscribe=14GiB", 20),
    ] {
        for touched in [false, true] {
            let bench = managed(settings);
            let _others = occupy(&bench, 4 * GIB);
            let take = |_| match touched {
                true => bench.main.try_take(GIB).ok(),
                false => bench.pool.allocate(GIB, &bench.main.stream).ok(),
            };
            let held: Vec<_> = (0..30).map_while(take).collect();
            let calls = bench.device.calls(Call::Allocate) as usize - 1;
            assert_eq!((held.len(), calls), (most, most), "{settings}");
        }
    }
}

#[test]
fn only_oversubscription_allows_one_buffer_larger_than_the_device() {
    managed("limit=100GiB").main.refusal(12 * GIB);
    assert_eq!(managed("oversubscribe=2GiB").main.take(12 * GIB).len(), 12 * GIB);
}

#[test]
fn the_cap_follows_what_others_take_and_give_back() {
    let bench = managed("");
    let _held = bench.main.take(GIB);
    let give_back = occupy(&bench, 7 * GIB);
    assert_eq!(bench.main.refusal(3 * GIB).managed_cap, Some(3 * GIB));
    give_back();
    bench.main.touch(8 * GIB);
    // Its own cache does not count against it.
    assert_eq!(bench.main.take(3 * GIB).len(), 3 * GIB);
}

#[test]
fn the_cap_is_not_waived_when_the_driver_will_not_say_what_is_free() {
    let bench = managed("");
    bench.device.inject(Fault::on(Call::FreeBytes));
    assert!(bench.main.try_take(MIB).is_err() && bench.device.calls(Call::Allocate) == 0);
    assert!(bench.main.try_take(MIB).is_ok());
}

#[test]
fn the_setting_prefetches_each_allocation_hits_too() {
    for (settings, expected) in [("", Location::Host), ("prefetch=true", Location::Device)] {
        let bench = managed(settings);
        bench.main.take(MIB).prefetch(Location::Host, &bench.main.stream).unwrap();
        bench.device.synchronize();
        let address = bench.main.touch(MIB);
        assert_eq!((bench.usage().hits, bench.device.prefetched(address)), (1, Some(expected)));
    }
}

#[test]
fn a_failed_prefetch_fails_its_allocation_and_loses_nothing() {
    let bench = managed("prefetch=true");
    bench.device.inject(Fault::on(Call::Prefetch));
    assert!(bench.main.try_take(MIB).is_err());
    assert_eq!((bench.pool.trim().unwrap(), bench.reserved()), (2 * MIB, 0));
}

#[test]
fn memory_outlasts_a_prefetch_on_another_stream() {
    let device = device_with(|o| (o.memory, o.free_waits) = (MemoryKind::Managed, false));
    let bench = Bench::on(device, "");
    bench.main.take(MIB).prefetch(Location::Device, &bench.lane().stream).unwrap();
    bench.main.queue.synchronize();
    assert_eq!((bench.pool.trim().unwrap(), bench.waits()), (2 * MIB, (0, 1)));
}

#[test]
fn advice_ends_with_its_buffer() {
    let bench = managed("");
    let given = [
        Advice::ReadMostly,
        Advice::PreferredLocation(Location::Host),
        Advice::AccessedBy(Location::Device),
    ];
    let buffer = bench.main.take(MIB);
    let address = buffer.address();
    let advise = || {
        given.iter().for_each(|advice| buffer.advise(*advice).unwrap());
        assert_eq!(bench.device.advice(address), given);
    };
    advise();
    buffer.clear_advice().unwrap();
    assert_eq!(bench.device.advice(address), []);
    advise();
    drop(buffer);
    assert_eq!((bench.device.advice(address), bench.reserved()), (vec![], 2 * MIB));
}

#[test]
fn hints_do_nothing_to_other_memory_or_to_an_empty_buffer() {
    for (kind, bytes) in
        [(MemoryKind::Device, MIB), (MemoryKind::Pinned, MIB), (MemoryKind::Managed, 0)]
    {
        let bench = Bench::of(kind, "prefetch=true");
        let buffer = bench.main.take(bytes);
        buffer.prefetch(Location::Host, &bench.main.stream).unwrap();
        buffer.advise(Advice::ReadMostly).unwrap();
        assert_eq!([Call::Prefetch, Call::Advise].map(|call| bench.device.calls(call)), [0; 2]);
    }
}
