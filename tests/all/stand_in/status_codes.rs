//! Status codes that some builds of cudarc lack, or all of them.

use pagepool::backing::cuda::Cuda;
use pagepool::{Backing, BackingError};

use super::driver::{MODERN, fail_next, with};
use crate::gpu::rig::Gpu;
use crate::support::MIB;

#[test]
fn any_code_gives_an_error_with_its_number_and_a_sticky_one_loses_the_device() {
    with(&[MODERN], |_| {
        let gpu = Gpu::take();
        let (device, queue) = (&gpu.device, gpu.queue().into());
        let steps: [(_, &dyn Fn() -> Option<BackingError>); 5] = [
            ("cuInit", &|| Cuda::new(0).err()),
            ("cuDeviceGetName", &|| Cuda::new(0).err()),
            ("cuMemAlloc_v2", &|| device.allocate(MIB).err()),
            ("cuEventRecord", &|| device.record(&queue).err()),
            ("cuEventQuery", &|| device.record(&queue).err()),
        ];
        for (call, step) in steps {
            for (code, is_sticky) in [(226, true), (721, true), (917, false), (12345, false)] {
                fail_next(&format!("{call} {code}"));
                let error = step().unwrap();
                assert_eq!(matches!(error, BackingError::Lost(_)), is_sticky, "{error}");
                let text = error.to_string();
                assert!(text.contains(call) && text.contains(&format!("status {code}")), "{text}");
            }
        }
    });
}

#[test]
fn the_message_has_the_drivers_own_words() {
    with(&[MODERN], |_| {
        // cudarc makes this call, so its error passes through cudarc's enum.
        fail_next("cuDevicePrimaryCtxRetain 226");
        let text = "opening the device failed: the stand-in refuses \
                    (CUDA_ERROR_CONTAINED, status 226)";
        assert_eq!(Cuda::new(0).unwrap_err(), BackingError::Lost(text.into()));

        fail_next("cuInit 12345");
        let text = "cuInit failed: unknown error (status 12345)";
        assert_eq!(Cuda::new(0).unwrap_err(), BackingError::Failed(text.into()));
    });
}
