//! Pages that another library has asked about, and that must stay as it was told.

use std::collections::BTreeMap;
use std::sync::Arc;

use pagepool::Size;
use pagepool::backing::sim::SimDevice;

use crate::support::{Bench, KIB, MIB, random};

const EAGER: &str = "max_waste=0%, idle_allowance=0, suspect_threshold=1, sweep_period=7";

#[test]
fn no_address_changes_its_allocation_or_its_memory() {
    for settings in ["", "undeclared_use=true", "debug_memory=true", "source=direct"] {
        let bench = Bench::new(&format!("{EAGER}, {settings}"));
        let (lanes, mut below) = ([bench.lane(), bench.lane()], random(1));
        let (mut live, mut told) = (Vec::new(), BTreeMap::new());
        for _ in 0..400 {
            if live.len() == 8 {
                live.swap_remove(below(8));
            }
            let buffer = lanes[below(2)].take([KIB, MIB][below(2)] * (4 + below(92)));
            let last = buffer.address() + buffer.len() as u64 - 1;
            let page = bench.device.register(last).unwrap();
            assert!(page.addresses.start == buffer.address() && page.addresses.contains(&last));
            assert_eq!(told.entry(buffer.address()).or_insert(Arc::clone(&page)).id, page.id);
            live.push(buffer);
            bench.device.synchronize();
        }
        let pages: Vec<_> = told.values().map(|page| page.addresses.clone()).collect();
        assert!(pages.windows(2).all(|pair| pair[0].end <= pair[1].start));
        assert!(pages.len() < 100, "they are reused");
        let stats = bench.pool.stats();
        assert_eq!((stats.chunk_moves, stats.total.driver_frees), (0, 0), "{settings}");
    }
}

#[test]
fn a_program_that_sends_a_new_buffer_in_each_step_registers_one_page() {
    let bench = Bench::new("");
    for _ in 0..50 {
        drop([30, 200, 9].map(|mib| bench.main.take(mib * MIB)));
        let sent = bench.main.take(64 * MIB);
        bench.device.register(sent.address()).unwrap();
    }
    assert_eq!(bench.pool.stats().registered, 64 * MIB);
}

#[test]
fn sent_buffers_that_keep_growing_leave_a_few_pages_behind() {
    for (first, step) in [(4 * KIB, 512), (4 * MIB, 8 * KIB), (MIB, MIB)] {
        let bench = Bench::new("");
        for bytes in (first..).step_by(step).take(1000) {
            let sent = bench.main.take(bytes);
            bench.device.register(sent.address()).unwrap();
        }
        assert!(bench.pool.stats().registered < 5 * (first + 1000 * step));
    }
}

#[test]
fn a_spilled_one_is_kept_but_not_handed_out_again() {
    let bench = Bench::new("limit=64MiB, spill=64MiB");
    let [full, spilled] = [64, 8].map(|mib| bench.main.take(mib * MIB));
    let address = bench.device.register(spilled.address()).unwrap().addresses.start;
    drop((full, spilled));
    assert_ne!(bench.main.touch(8 * MIB), address);
    assert_eq!(bench.device.host_bytes(), 8 * MIB);
    bench.pool.trim().unwrap();
    assert_eq!(bench.device.host_bytes(), 0);
}

#[test]
fn a_lowered_limit_takes_an_idle_one() {
    let bench = Bench::new("");
    let buffer = bench.main.take(64 * MIB);
    bench.device.register(buffer.address()).unwrap();
    drop(buffer);
    bench.pool.set_limit(Some(Size::Bytes(8 * MIB))).unwrap();
    assert!(bench.reserved() <= 8 * MIB);
}

#[test]
fn it_outlasts_sweeps_and_other_pools_needs_but_not_a_trim() {
    let bench = Bench::on(SimDevice::new(256 * MIB), EAGER);
    let buffer = bench.main.take(64 * MIB);
    let page = Arc::downgrade(&bench.device.register(buffer.address()).unwrap());
    drop(buffer);
    bench.device.synchronize();
    (0..9).for_each(|_| _ = bench.pool.sweep().unwrap());
    let other = Bench::on(bench.device.clone(), "");
    other.main.refusal(220 * MIB);
    assert_eq!((bench.usage().cached.now, page.strong_count()), (64 * MIB, 1));

    assert_eq!(bench.pool.trim_to(64 * MIB).unwrap(), 0);
    assert_eq!(bench.pool.trim().unwrap(), 64 * MIB);
    assert_eq!((bench.pool.stats().registered, page.strong_count()), (0, 0));
}

#[test]
fn it_costs_no_request_its_fit_and_a_live_one_stays() {
    Bench::for_each_source("limit=128MiB", |bench| {
        let [live, idle] = [8, 100].map(|mib| bench.main.take(mib * MIB));
        let [before, _] = [&live, &idle].map(|it| bench.device.register(it.address()).unwrap().id);
        drop(idle);
        bench.main.take(116 * MIB);
        assert_eq!(bench.device.register(live.address()).unwrap().id, before);
        assert_eq!(bench.pool.stats().registered, 8 * MIB);
    });
}

#[test]
fn another_stream_gets_it_only_after_its_work() {
    let bench = Bench::new("cross_stream=grow");
    let (other, buffer) = (bench.lane(), bench.main.take(8 * MIB));
    let address = bench.device.register(buffer.address()).unwrap().addresses.start;
    drop(buffer);
    let early = other.take(8 * MIB);
    assert_ne!(early.address(), address);
    bench.device.synchronize();
    assert_eq!(other.touch(8 * MIB), address);
}

#[test]
fn free_memory_is_nobodys_allocation() {
    let bench = Bench::new("");
    assert!(bench.device.register(bench.main.touch(8 * MIB)).is_none());
    assert_eq!(bench.pool.stats().registered, 0);
}

#[test]
fn asking_about_a_dropped_buffers_page_leaves_nothing_behind() {
    Bench::for_each_source("", |bench| {
        bench.device.register(bench.main.touch(4 * KIB)).unwrap();
        bench.pool.trim().unwrap();
        assert_eq!((bench.reserved(), bench.pool.stats().registered), (0, 0));
    });
}

#[test]
fn where_frees_are_final_it_ends_with_its_buffer() {
    let bench = Bench::new("");
    bench.pool.make_drops_final();
    let ids = [0, 1].map(|_| {
        let buffer = bench.main.take(8 * MIB);
        (buffer.address(), bench.device.register(buffer.address()).unwrap().id)
    });
    assert!(ids[0].0 == ids[1].0 && ids[0].1 != ids[1].1);
    assert_eq!(bench.pool.stats().registered, 0);
}
