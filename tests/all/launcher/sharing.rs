//! A program in C that shares a buffer by the driver's own calls.

use std::process::Command;

use super::{LEGACY_IPC, installed, launcher, succeed};
use crate::gpu::rig::Gpu;
use crate::stand_in::driver::MODERN;

fn check(setup: Option<&str>) {
    let report = succeed(launcher(setup, &["--report"]).arg(installed(LEGACY_IPC)));
    assert!(report.contains("cuda:0: 2 allocations"), "{report}");
    assert!(report.contains("or that memory has been freed"), "{report}");
}

#[test]
fn a_buffer_of_many_chunks_crosses_whole() {
    check(Some(MODERN));
}

#[test]
#[ignore = "needs a GPU"]
fn it_crosses_on_a_gpu_as_a_plain_allocation_does() {
    let _turn = Gpu::take();
    succeed(Command::new(installed(LEGACY_IPC)).arg("plain"));
    check(None);
}
