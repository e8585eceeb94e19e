//! Finding the page at an address.

use pagepool::MemoryKind;
use pagepool::backing::cuda::PointerInfo;

use crate::support::{Bench, GIB, KIB, MIB, random};

#[test]
fn each_byte_of_a_live_buffer_leads_to_its_page_while_others_come_and_go() {
    for settings in ["", "alignment=4KiB"] {
        Bench::for_each_source(settings, |bench| {
            let mut next = random(3);
            let mut live: Vec<_> = (0..2000).map(|_| bench.main.take(KIB)).collect();
            for _ in 0..10_000 {
                let bits = next(23);
                live[next(2000)] = bench.main.take(1 + next(1 << bits));
                let buffer = &live[next(2000)];
                let (start, end) = (buffer.address(), buffer.address() + buffer.len() as u64);
                let page = bench.pool.page_at(start + next(buffer.len()) as u64).unwrap();
                assert!(page.start == start && page.end >= end);
                assert_eq!(bench.pool.page_at(page.end - 1), Some(page.clone()));
                assert!(bench.pool.page_at(page.end).is_none_or(|after| after.start == page.end));
            }
        });
    }
}

#[test]
fn what_the_pool_does_not_have_is_not_found() {
    Bench::for_each_source("", |bench| {
        let buffer = bench.main.take(4 * MIB);
        let address = buffer.address();
        for outside in [0, address - 1, address + GIB as u64, u64::MAX] {
            assert_eq!(bench.pool.page_at(outside), None);
        }
        drop(buffer);
        bench.pool.trim().unwrap();
        assert_eq!(bench.pool.page_at(address), None);
    });
}

#[test]
fn with_or_without_a_driver_the_stack_is_pageable() {
    let local = 0_u8;
    let info = PointerInfo::of(std::ptr::from_ref(&local).addr() as u64).unwrap();
    assert_eq!((info.kind, info.device), (MemoryKind::Pageable, None));
}
