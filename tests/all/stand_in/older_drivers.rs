//! Drivers and devices that lack something, or fail.

use pagepool::backing::cuda::{Cuda, CudaOptions, PointerInfo};
use pagepool::{
    Advice, Backing, BackingError, Error, HostBuffer, Location, MemoryKind, Pool, Source,
};

use super::driver::{self, MODERN, count, fail_next};
use crate::gpu::memory::{conforms, cpu_and_kernel_take_turns};
use crate::gpu::rig::Gpu;
use crate::support::{KIB, MIB, config, pool_on};

#[test]
fn each_kind_takes_a_drivers_pool_where_there_is_one_and_says_why_not() {
    let expected = [
        (MODERN, ["", "", ""]),
        ("12090", ["", "", "need CUDA 13.0"]),
        ("12060", ["", "", "need CUDA 13.0"]),
        ("12020", ["", "need CUDA 12.6", "need CUDA 13.0"]),
        ("11010", ["older than CUDA 11.2"; 3]),
        ("12020 no_pools", ["has no memory pools"; 3]),
        ("13000 pools-refused", ["cuMemPoolCreate failed"; 3]),
    ];
    driver::with(&expected.map(|(setup, _)| setup), |setup| {
        let (gpu, reasons) = (Gpu::take(), expected.iter().find(|(s, _)| *s == setup).unwrap().1);
        let kinds = [CudaOptions::device(), CudaOptions::pinned(), CudaOptions::managed()];
        for (options, reason) in kinds.into_iter().zip(reasons) {
            let backing = gpu.open(options.stream_ordered(true));
            let (choice, before) = (backing.choice(), count("cuMemAllocFromPoolAsync"));
            assert_eq!(choice.reasons.is_empty(), reason.is_empty(), "{choice}");
            assert!(choice.to_string().contains(reason), "{choice}");
            conforms(&gpu, &backing);
            if choice.kind != MemoryKind::Device {
                cpu_and_kernel_take_turns(&gpu, &backing);
            }
            let from_pool = count("cuMemAllocFromPoolAsync") > before;
            assert_eq!([choice.stream_ordered, from_pool], [reason.is_empty(); 2]);
        }
    });
}

#[test]
fn without_mapping_a_pool_is_direct() {
    driver::with(&["12020 no_mapping"], |_| {
        let gpu = Gpu::take();
        conforms(&gpu, &gpu.device);
        assert_eq!(gpu.pool("").stats().source, Source::Direct);
        let refusal = Pool::new(gpu.device.clone(), &config("source=arena")).unwrap_err();
        assert!(refusal.to_string().contains("cannot map memory"));
    });
}

#[test]
fn unified_memory_is_pinned_if_any_device_lacks_concurrent_access() {
    driver::with(&[MODERN, "13000 no-concurrent-access"], |setup| {
        let managed = CudaOptions::managed().open(0);
        let (kind, why) = if setup == MODERN {
            (MemoryKind::Managed, "every device has concurrent managed access")
        } else {
            assert!(matches!(&managed, Err(BackingError::Unavailable(e)) if e.contains("unified")));
            assert_eq!(count("context on 0"), 0);
            (MemoryKind::Pinned, "device 1 lacks concurrent managed access")
        };
        let gpu = Gpu::take();
        for stream_ordered in [false, true] {
            let unified = gpu.open(CudaOptions::unified().stream_ordered(stream_ordered));
            assert_eq!((unified.choice().kind, unified.properties().kind), (kind, kind));
            assert_eq!(unified.choice().reasons, [why]);
            cpu_and_kernel_take_turns(&gpu, &unified);
        }
        assert_eq!(count("context on 1"), 0);
    });
}

#[test]
fn only_plain_pinned_memory_is_write_combined() {
    driver::with(&[MODERN], |_| {
        let pinned = CudaOptions::pinned().write_combined(true).stream_ordered(true).choose(0);
        assert!(pinned.is_ok_and(|choice| choice.write_combined && !choice.stream_ordered));
        for other in [CudaOptions::device(), CudaOptions::managed(), CudaOptions::unified()] {
            assert!(other.write_combined(true).open(0).is_err());
        }
    });
}

#[test]
fn hints_reach_the_driver_with_its_own_numbers() {
    driver::with(&["12020"], |_| {
        let backing = CudaOptions::managed().open(1).unwrap();
        let pool = pool_on(backing, "prefetch=true");
        let stream = pool.stream(pool.backing().context().default_stream()).unwrap();
        let buffer = pool.allocate(MIB, &stream).unwrap();
        buffer.prefetch(Location::Host, &stream).unwrap();
        buffer.prefetch(Location::Peer(0), &stream).unwrap();
        assert!(buffer.prefetch(Location::Peer(2), &stream).is_err());
        assert_eq!([1, -1, 0].map(|to| count(&format!("prefetch to {to}"))), [1; 3]);

        buffer.advise(Advice::ReadMostly).unwrap();
        buffer.advise(Advice::PreferredLocation(Location::Host)).unwrap();
        buffer.advise(Advice::AccessedBy(Location::Peer(0))).unwrap();
        let seen = |all: [&str; 3]| all.map(|advice| count(&format!("advice {advice}")));
        let taken_back = || seen(["2 for 1", "4 for -1", "6 for 0"]);
        assert_eq!((seen(["1 for 1", "3 for -1", "5 for 0"]), taken_back()), ([1; 3], [0; 3]));
        drop(buffer);
        assert_eq!(taken_back(), [1; 3]);
    });
}

#[test]
fn a_call_that_fails_half_way_leaks_nothing() {
    driver::with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (plain, pooled) = (CudaOptions::pinned(), CudaOptions::pinned().stream_ordered(true));
        for call in ["cuMemPoolCreate", "cuMemPoolSetAccess"] {
            fail_next(call);
            assert!(gpu.open(pooled).choice().to_string().contains(call));
        }
        for (options, call) in [
            (plain, "cuMemHostGetDevicePointer_v2"),
            (pooled, "cuStreamCreate"),
            (pooled, "cuStreamSynchronize"),
            (plain.write_combined(true), "cuMemFreeHost"),
            (pooled, "cuMemFreeAsync"),
        ] {
            let pool = pool_on(gpu.open(options), "");
            let stream = pool.stream(gpu.queue()).unwrap();
            let cycle =
                || HostBuffer::zeroed(&pool, KIB, &stream).map(drop).and_then(|()| pool.trim());
            fail_next(call);
            assert!(
                matches!(cycle(), Err(Error::Backing(error)) if error.to_string().contains(call))
            );
            cycle().unwrap();
            assert_eq!(pool.stats().total.reserved.now, 0);
        }
    });
}

#[test]
fn a_lookup_does_not_start_the_driver_and_a_broken_one_is_an_error() {
    driver::with(&["13000 broken"], |_| {
        assert_eq!(PointerInfo::of(4096).unwrap().kind, MemoryKind::Pageable);
        assert_eq!(count("cuInit"), 0);
        assert!(matches!(Cuda::new(0), Err(BackingError::Failed(e)) if e.contains("cuInit")));
    });
}
