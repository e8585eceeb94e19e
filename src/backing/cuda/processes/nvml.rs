//! Who has a device's memory. Only NVML knows, the management library that comes with the driver.

use std::cmp::Reverse;
use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice;
use libloading::Library;

use crate::backing::OtherProcess;
use crate::backing::cuda::driver::Permit;
use crate::backing::cuda::system;

const MAX_PROCESSES: usize = 1024;
/// What NVML gives for a size that it does not know.
const UNKNOWN: u64 = u64::MAX;

/// `nvmlProcessInfo_v2_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Process {
    pid: u32,
    bytes: u64,
    instances: [u32; 2],
}

type Start = unsafe extern "C" fn() -> u32;
type Find = unsafe extern "C" fn(uuid: *const c_char, device: *mut usize) -> u32;
type List = unsafe extern "C" fn(device: usize, count: *mut u32, all: *mut Process) -> u32;

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: its initialisers have no preconditions, and that is the signature in `nvml.h`.
    let start = || unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        (library.get::<Start>("nvmlInit_v2").ok()?() == 0).then_some(library)
    };
    LIBRARY.get_or_init(start).as_ref()
}

/// The largest first. `None` if NVML is not there, or will not say.
pub fn other_processes(device: CUdevice) -> Option<Vec<OtherProcess>> {
    let _permit = Permit::new().ok()?;
    let (library, id) = (library()?, format!("{:032x}", system::uuid(device)?));
    let id = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
    let (mut all, mut count) = (vec![Process::default(); MAX_PROCESSES], MAX_PROCESSES as u32);
    // SAFETY: those are the signatures in `nvml.h`. The name is a C string, and `all` has room for
    // `count` entries.
    unsafe {
        let find = library.get::<Find>("nvmlDeviceGetHandleByUUID").ok()?;
        let list = library.get::<List>("nvmlDeviceGetComputeRunningProcesses_v2").ok()?;
        let mut found = 0;
        let names =
            ["GPU", "MIG"].into_iter().flat_map(|kind| CString::new(format!("{kind}-{id}")));
        names.into_iter().find(|name| find(name.as_ptr(), &mut found) == 0)?;
        (list(found, &mut count, all.as_mut_ptr()) == 0).then_some(())?;
    }
    all.truncate(count as usize);
    all.retain(|process| process.pid != std::process::id() && process.bytes != UNKNOWN);
    all.sort_by_key(|process| Reverse(process.bytes));
    Some(all.iter().map(|process| OtherProcess::new(process.pid, process.bytes as usize)).collect())
}
