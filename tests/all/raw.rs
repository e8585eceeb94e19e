//! Buffers held by address, and streams named by handle.

use std::ptr::without_provenance_mut;

use pagepool::backing::sim::SimDevice;
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Backing, Error};

use crate::support::{MIB, config};

fn pool(settings: &str) -> RawPool<SimDevice> {
    RawPool::new(SimDevice::default(), &config(settings)).unwrap()
}

fn stream(handle: usize) -> RawStream {
    // SAFETY: it is given to simulated devices only.
    unsafe { RawStream::new(without_provenance_mut(handle)) }
}

#[test]
fn an_address_is_known_from_its_allocation_to_its_free() {
    let pool = pool("");
    let address = pool.allocate(1000, stream(16)).unwrap();
    assert_eq!(pool.buffer_at(address + 999), Some(address..address + 1000));
    assert_eq!(pool.buffer_at(address + 1000), None);
    assert!(matches!(pool.free(address + 1), Err(Error::UnknownAddress { .. })));
    pool.clone().free(address).unwrap();
    assert_eq!(pool.buffer_at(address), None);
    for outcome in [pool.free(address), pool.use_on(address, stream(16))] {
        assert!(matches!(outcome, Err(Error::UnknownAddress { address: at, .. }) if at == address));
    }
    assert_eq!(pool.allocate(0, stream(16)).unwrap(), 0);
    pool.free_on(0, stream(16)).unwrap();
}

#[test]
fn a_free_on_another_stream_keeps_the_memory_until_that_stream_is_done() {
    let (pool, home, other) = (pool(""), stream(16), stream(32));
    let address = pool.allocate(MIB, home).unwrap();
    pool.stream(other).unwrap().queue().read(address, MIB).unwrap();
    pool.free_on(address, other).unwrap();
    assert_eq!(pool.pool().stats().total.pending.now, MIB);
    assert_ne!(pool.allocate(MIB, home).unwrap(), address);
}

#[test]
fn a_buffer_that_is_taken_out_tells_its_stream_and_outlives_the_pool() {
    let pool = pool("limit=1GiB");
    assert_eq!(*pool.pool().config(), config("limit=1GiB"));
    let address = pool.allocate(MIB, stream(16)).unwrap();
    let buffer = pool.take(address).unwrap();
    assert_eq!(buffer.stream(), pool.stream(stream(16)).unwrap());
    assert_ne!(buffer.stream(), pool.stream(stream(32)).unwrap());
    assert!(pool.free(address).is_err());

    pool.allocate(100 * MIB, stream(16)).unwrap();
    let device = pool.pool().backing().clone();
    drop(pool);
    buffer.stream().queue().write(address, MIB).unwrap();
    drop(buffer);
    assert_eq!(device.free_bytes().unwrap(), device.properties().capacity);
}

#[test]
fn the_handle_of_a_retired_stream_names_a_new_one() {
    let pool = pool("");
    let (old, address) =
        (pool.stream(stream(16)).unwrap(), pool.allocate(MIB, stream(16)).unwrap());
    pool.retire(stream(16)).unwrap();
    assert!(matches!(pool.pool().allocate(MIB, &old), Err(Error::RetiredStream)));
    assert_ne!(pool.stream(stream(16)).unwrap(), old);
    pool.free_on(address, stream(16)).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_device_has_one_shared_pool_whose_settings_are_fixed_once_it_is_made() {
    use pagepool::shared;

    use crate::stand_in::driver::{MODERN, with_leftovers};
    with_leftovers(&[MODERN], |_| {
        let misaligned = shared::configure(|config| {
            config.alignment = 3;
            Ok(())
        });
        assert!(misaligned.is_err());
        shared::configure(|config| config.set("limit", "64MiB")).unwrap();
        assert!(shared::find(1).is_none());
        let pool = shared::pool(1).unwrap();
        assert!(std::ptr::eq(pool, shared::find(1).unwrap()) && shared::find(0).is_none());
        let expected = config("limit=64MiB, alignment=512, undeclared_use=true");
        assert!(*pool.pool().config() == expected && shared::config() == Ok(expected));

        shared::configure(|config| config.set("limit", "64MiB")).unwrap();
        let too_late = shared::configure(|config| config.set("limit", "none")).unwrap_err();
        assert!(too_late.to_string().contains("in use already"));
        assert!(shared::pool(2).is_err() && shared::pool(usize::MAX).is_err());
    });
}
