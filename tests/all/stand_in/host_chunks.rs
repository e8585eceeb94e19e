//! Which drivers and devices have chunks of host memory.

use pagepool::{Backing, BackingError};

use super::driver::{self, MODERN, count, fail_next};
use crate::gpu::memory::conforms;
use crate::gpu::rig::Gpu;
use crate::support::MIB;

#[test]
fn a_driver_or_device_without_them_says_why() {
    let expected = [
        (MODERN, ""),
        ("13000 numa rdma", ""),
        ("12020", ""),
        ("12010", "needs a driver for CUDA 12.2"),
        ("12090 no-host-chunks", "cannot map host memory"),
        ("12060 no-host-chunks", "cannot map host memory"),
        ("13000 coarse-host-chunks", "in steps of 2 MiB"),
        ("13000 integrated", "shares the host's memory"),
    ];
    driver::with(&expected.map(|(setup, _)| setup), |setup| {
        let (gpu, cause) = (Gpu::take(), expected.iter().find(|(s, _)| *s == setup).unwrap().1);
        match gpu.device.mapping().unwrap().room_for_host_chunks() {
            Err(BackingError::Unavailable(why)) => {
                assert!(!cause.is_empty() && why.contains(cause))
            }
            outcome => assert_eq!((outcome.map(drop), cause), (Ok(()), "")),
        }
        conforms(&gpu, &gpu.device);
        assert_eq!(count("host chunk") > 0, cause.is_empty());
    });
}

#[test]
fn the_drivers_refusal_or_failure_is_passed_on() {
    driver::with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let create = || gpu.device.mapping().unwrap().create_host_chunk(2 * MIB);
        fail_next("cuMemCreate 2");
        assert_eq!(create(), Err(BackingError::OutOfMemory));
        for call in ["cuDriverGetVersion", "cuMemGetAllocationGranularity", "cuMemCreate"] {
            fail_next(call);
            assert!(matches!(create(), Err(BackingError::Failed(why)) if why.contains(call)));
        }
    });
}
