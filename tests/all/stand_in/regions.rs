//! What a pause and a resume do when the driver fails in their copies.

use pagepool::{RegionOptions, TypedBuffer};

use super::driver::{MODERN, count, fail_next, with};
use crate::gpu::rig::Gpu;
use crate::gpu::typed::Bench;
use crate::support::{MIB, pause};

#[test]
fn a_failed_copy_is_an_error_and_loses_nothing() {
    with(&[MODERN], |_| {
        let Bench { pool, stream, .. } = Bench::new(&Gpu::take(), "");
        let region = pool.region("model", RegionOptions::default()).unwrap();
        let values: Vec<_> = (0..20 * MIB as u32).collect();
        let buffer = TypedBuffer::from_slice(&pool, &values, &stream.in_region(&region).unwrap());
        let buffer = buffer.unwrap();
        for keeps_backups in [false, true, true] {
            pool.set_keep_backups(keeps_backups).unwrap();
            for call in ["cuMemcpyAsync", "cuStreamSynchronize"] {
                fail_next(call);
                assert!(pause(&region).unwrap_err().to_string().contains(call));
                assert!(buffer.to_vec().unwrap() == values);
                pause(&region).unwrap();
                fail_next(call);
                assert!(region.resume().unwrap_err().to_string().contains(call));
                region.resume().unwrap();
                assert!(buffer.to_vec().unwrap() == values);
            }
        }
        pool.set_keep_backups(false).unwrap();
        assert_eq!((count("pinned in place"), count("unpinned")), (1, 1));

        pool.set_keep_backups(true).unwrap();
        fail_next("cuMemHostRegister_v2");
        pause(&region).and_then(|()| region.resume()).unwrap();
        assert!(buffer.to_vec().unwrap() == values);
    });
}
