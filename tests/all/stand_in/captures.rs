//! A capture that ends while another thread asks about it. The real driver can crash then.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use pagepool::backing::cuda::cudarc::driver::{CudaStream, sys};

use super::driver::{breaks, with};
use crate::gpu::rig::{Gpu, capture};
use crate::support::KIB;

const SLOW: &str = "13000 slow-capture-calls";

fn end_captures_during(gpu: &Gpu, work: impl Fn(&Arc<CudaStream>) + Sync) {
    let (origin, is_done) = (gpu.queue(), AtomicBool::new(false));
    thread::scope(|threads| {
        threads.spawn(|| {
            gpu.device.context().bind_to_thread().unwrap();
            while !is_done.load(Ordering::Relaxed) {
                work(&origin);
            }
        });
        for _ in 0..200 {
            capture(&origin, || thread::sleep(Duration::from_millis(1))).unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn the_end_waits_for_the_pools_calls() {
    with(&[SLOW], |_| {
        let gpu = Gpu::take();
        let pool = gpu.pool("");
        end_captures_during(&gpu, |origin| {
            drop(pool.allocate(KIB, &pool.stream(origin).unwrap()).unwrap());
            pool.sweep().unwrap();
        });
    });
}

#[test]
fn the_control_it_does_not_wait_for_other_calls() {
    type Ask = extern "C" fn(*mut c_void, &mut i32, &mut u64) -> i32;
    breaks("a capture ends during a call on it", SLOW, || {
        let gpu = Gpu::take();
        // SAFETY: that is the call's signature.
        let ask = *unsafe { sys::culib().get::<Ask>(b"cuStreamGetCaptureInfo") }.unwrap();
        end_captures_during(&gpu, |origin| _ = ask(origin.cu_stream().cast(), &mut 0, &mut 0));
    });
}
