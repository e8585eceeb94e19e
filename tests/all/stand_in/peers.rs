//! Another device that other code has given access, or whose streams it names.

use std::sync::Arc;

use pagepool::Pool;
use pagepool::backing::AllStreams;
use pagepool::backing::cuda::cudarc::driver::{CudaContext, CudaStream, sys};
use pagepool::backing::cuda::{Cuda, System};

use super::driver::{BLIND, MODERN, breaks, count, with};
use crate::gpu::rig::{capture, fill, holds, is_busy, stall};
use crate::support::{MIB, pool_on};

/// A stream of each device. That of device 1 is current.
fn queues() -> [Arc<CudaStream>; 2] {
    [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().new_stream().unwrap())
}

fn watched_queues() -> [Arc<CudaStream>; 2] {
    System::probe().unwrap();
    queues()
}

fn open(settings: &str) -> Pool<Cuda> {
    pool_on(Cuda::new(0).unwrap(), settings)
}

fn grant(home: &CudaStream) {
    // SAFETY: the context is live.
    unsafe { sys::cuCtxEnablePeerAccess(home.context().cu_ctx(), 0) }.result().unwrap();
}

fn is_reached_by(peer: &CudaStream, pool: &Pool<Cuda>, home: &Arc<CudaStream>) -> bool {
    let buffer = pool.allocate(5 * MIB, &pool.stream(home).unwrap()).unwrap();
    fill(peer, &buffer, 7);
    holds(&buffer, 7)
}

#[test]
fn a_grant_opens_old_and_new_memory_of_old_and_new_pools() {
    with(&[MODERN, BLIND], |_| {
        let ([home, peer], old) = (watched_queues(), open(""));
        drop(old.allocate(5 * MIB, &old.stream(&home).unwrap()).unwrap());
        grant(&home);
        assert!(is_reached_by(&peer, &old, &home));
        assert!(is_reached_by(&peer, &open(""), &home));
    });
}

#[test]
fn a_grant_from_before_the_first_pool_counts_too() {
    with(&[MODERN], |_| {
        let [home, peer] = queues();
        grant(&home);
        assert!(is_reached_by(&peer, &open(""), &home));
    });
}

#[test]
fn the_control_without_a_grant_the_peer_has_no_access() {
    breaks("work on memory that its device has no access to", MODERN, || {
        let [home, peer] = watched_queues();
        is_reached_by(&peer, &open(""), &home);
    });
}

#[test]
fn a_peer_that_is_busy_or_capturing_holds_no_request_up() {
    with(&[MODERN], |_| {
        let [home, peer] = watched_queues();
        let other = home.context().new_stream().unwrap();
        peer.context().bind_to_thread().unwrap();
        grant(&home);
        let pool = open("undeclared_use=true, max_waste=0%, idle_allowance=0, suspect_threshold=5");
        let streams = [&home, &other].map(|queue| pool.stream(queue).unwrap());
        let take_turns = || {
            for stream in streams.iter().cycle().take(4) {
                drop(pool.allocate(64 * MIB, stream).unwrap());
                pool.sweep().unwrap();
            }
        };
        capture(&peer, take_turns).unwrap();
        let resume = stall(&peer);
        take_turns();
        assert!(is_busy(&peer) && count("cuStreamWaitEvent") == 0);
        assert!(pool.stats().total.reserved.peak <= 128 * MIB, "{}", pool.stats());
        resume();
    });
}

#[test]
fn a_capture_that_spreads_to_the_pools_device_is_not_broken() {
    with(&[MODERN], |_| {
        let [home, abroad] = watched_queues();
        let (pool, other) = (open("undeclared_use=true"), home.context().new_stream().unwrap());
        let buffer = pool.allocate(MIB, &pool.stream(&other).unwrap()).unwrap();
        let has_fences = || pool.backing().record_all().is_ok();
        let work = || {
            assert!(has_fences());
            home.join(&abroad).unwrap();
            assert!(!has_fences());
            drop(buffer);
            abroad.join(&home).unwrap();
            abroad.context().bind_to_thread().unwrap();
        };
        abroad.context().bind_to_thread().unwrap();
        capture(&abroad, work).unwrap();
        assert!(has_fences());
    });
}

#[test]
fn a_guests_use_delays_that_buffer_and_makes_no_stream_wait() {
    with(&[MODERN], |_| {
        let [home, abroad] = watched_queues();
        let (pool, guest) = (open("undeclared_use=true"), Cuda::new(1).unwrap());
        let stream = pool.stream(&home).unwrap();
        let take = || pool.allocate(MIB, &stream).unwrap();
        // SAFETY: the stream is live, and nothing is allocated on it.
        let visitor = pool.stream(unsafe { guest.guest_queue(abroad.cu_stream().cast()) }).unwrap();
        let (buffer, resume) = (take(), stall(&abroad));
        let address = buffer.address();
        buffer.use_on(&visitor).unwrap();
        drop(buffer);
        let next = take();
        assert!(next.address() != address && count("cuStreamWaitEvent") == 0);
        resume();
        drop(next);
        pool.trim().unwrap();
        assert!(!is_busy(&abroad) && pool.stats().total.reserved.now == 0);
    });
}
