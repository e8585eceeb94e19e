//! A machine with two devices.

use std::sync::Arc;
use std::thread;

use pagepool::backing::cuda::cudarc::driver::{CudaContext, CudaStream, result};
use pagepool::backing::cuda::{Cuda, CudaOptions, PointerInfo, System};
use pagepool::{BackingError, Buffer, Error, HostBuffer, MemoryKind, Pool};

use super::driver::{self, MODERN, count};
use crate::gpu::memory::every_backing;
use crate::gpu::rig::{fill, holds, is_busy};
use crate::support::{KIB, MIB, SOURCES, pool_on};

/// A pool of each kind and source on one device.
fn pools(ordinal: usize) -> impl Iterator<Item = Pool<Cuda>> {
    let direct = every_backing().map(|options| (options, "source=direct"));
    let all = direct.into_iter().chain([(CudaOptions::device(), "source=arena")]);
    all.map(move |(options, source)| pool_on(options.open(ordinal).unwrap(), source))
}

fn on<T>(queue: &CudaStream, work: impl FnOnce() -> T) -> T {
    queue.context().bind_to_thread().unwrap();
    work()
}

/// The watch comes first, or it would take it that the two contexts may have access to each other.
fn queues() -> [Arc<CudaStream>; 2] {
    assert_eq!(System::probe().unwrap().blindness, None);
    [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().new_stream().unwrap())
}

fn use_everything(pool: &Pool<Cuda>) {
    let stream = pool.stream(pool.backing().context().default_stream()).unwrap();
    let mut buffer = pool.allocate(3 * MIB, &stream).unwrap();
    assert_eq!(pool.pointer_info(buffer.address()).unwrap().device, Some(1));
    buffer.migrate(pool, &stream).unwrap();
    if let Ok(mut host) = HostBuffer::zeroed(pool, KIB, &stream) {
        host.write_on(&stream, drop).unwrap();
        host.to_vec::<u8>(..).unwrap();
    }
    drop(buffer);
    assert!(pool.trim().unwrap() >= 3 * MIB);
}

#[test]
fn work_for_device_1_from_a_new_thread_gives_device_0_no_context() {
    driver::with(&[MODERN], |_| {
        let work = || {
            pools(1).for_each(|pool| use_everything(&pool));
            assert_eq!(result::ctx::get_current().unwrap(), None);
        };
        thread::spawn(work).join().unwrap();
        assert_eq!(count("context on 0"), 0);
    });
}

#[test]
fn a_thread_at_work_on_another_device_keeps_its_context() {
    driver::with(&[MODERN], |_| {
        let own = CudaContext::new(0).unwrap();
        pools(1).for_each(|pool| use_everything(&pool));
        assert_eq!(result::ctx::get_current().unwrap(), Some(own.cu_ctx()));
    });
}

#[test]
fn a_peer_reaches_old_and_new_memory_of_each_kind_and_its_work_is_waited_for() {
    driver::with(&[MODERN, "12060"], |_| {
        let [home, peer] = queues();
        for pool in pools(0) {
            println!("{}", pool.backing().choice());
            let stream = pool.stream(&home).unwrap();
            let old = pool.allocate(5 * MIB, &stream).unwrap();
            if pool.backing().choice().kind != MemoryKind::Pinned {
                assert!(pool.stream(&peer).unwrap_err().to_string().contains("allow_peer"));
                pool.backing().allow_peer(peer.context()).unwrap();
            }
            let new = pool.allocate(9 * MIB, &stream).unwrap();
            for buffer in [&old, &new] {
                buffer.use_on(&pool.stream(&peer).unwrap()).unwrap();
                on(&peer, || fill(&peer, buffer, 7));
            }
            drop(old);
            assert!(on(&peer, || is_busy(&peer)));
            pool.trim().unwrap();
            assert!(on(&peer, || !is_busy(&peer) && holds(&new, 7)));
        }
    });
}

#[test]
fn the_default_streams_of_two_devices_are_two_streams() {
    driver::with(&[MODERN], |_| {
        let contexts = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap());
        for default in [CudaContext::default_stream, CudaContext::per_thread_stream] {
            let [first, second] = contexts.each_ref().map(default);
            let pool = pool_on(CudaOptions::pinned().open(0).unwrap(), "");
            let mut buffer = HostBuffer::zeroed(&pool, KIB, &pool.stream(first).unwrap()).unwrap();
            let write = |at| on(&second, || fill(&second, (at, KIB), 3));
            buffer.write_on(&pool.stream(&second).unwrap(), write).unwrap();
            assert_eq!(buffer.to_vec::<u8>(..).unwrap(), [3; KIB]);
        }
    });
}

#[test]
fn a_buffer_migrates_between_devices_directly_or_else_through_pinned_memory() {
    driver::with(&[MODERN, "13000 no-peer-path"], |setup| {
        let [here, there] = queues();
        for source in SOURCES {
            let open = |backing| pool_on(backing, source);
            let [first, second] = [0, 1].map(|ordinal| open(Cuda::new(ordinal).unwrap()));
            let mut buffer = first.allocate(3 * MIB, &first.stream(&here).unwrap()).unwrap();
            on(&here, || fill(&here, &buffer, 5));
            let go = |buffer: &mut Buffer<Cuda>, to: &Pool<Cuda>, queue| {
                buffer.migrate(to, &to.stream(queue).unwrap())
            };
            assert!(matches!(go(&mut buffer, &second, &there), Err(Error::Backing(_))));
            let granted = first.backing().allow_peer(there.context());
            assert_eq!(granted.is_ok(), setup == MODERN);
            if let Err(refusal) = granted {
                assert!(matches!(refusal, BackingError::Unavailable(_)));
                let pinned = pool_on(CudaOptions::pinned().open(0).unwrap(), "");
                go(&mut buffer, &pinned, &here).unwrap();
            }
            go(&mut buffer, &second, &there).unwrap();
            assert!(on(&there, || holds(&buffer, 5)));
            assert_eq!(first.stats().total.live.now, 0);
        }
    });
}

#[test]
fn memory_without_a_context_is_put_down_to_its_own_device() {
    driver::with(&[MODERN], |_| {
        let on_device = |pool: &Pool<Cuda>| pool.backing().choice().kind == MemoryKind::Device;
        for pool in pools(1).filter(on_device) {
            let context = pool.backing().context();
            let buffer =
                pool.allocate(MIB, &pool.stream(context.default_stream()).unwrap()).unwrap();
            let inside = buffer.address() + 5;
            for info in [PointerInfo::of(inside).unwrap(), pool.pointer_info(inside).unwrap()] {
                assert_eq!((info.kind, info.device), (MemoryKind::Device, Some(1)));
                assert_eq!(info.pci_bus_id.as_deref(), Some("0000:11:00.0"));
                assert_eq!(info.context(), Some(context.cu_ctx()));
            }
            let asked = count("cuPointerGetAttributes");
            assert!(pool.pointer_info(inside).unwrap().pooled);
            assert_eq!(count("cuPointerGetAttributes"), asked);
        }
        assert_eq!((count("context on 0"), result::ctx::get_current().unwrap()), (0, None));
    });
}
