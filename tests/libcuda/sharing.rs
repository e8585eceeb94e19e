//! What crosses between processes: exported chunks, and a device that several of them use.
//!
//! An exported chunk is a segment of shared memory, and its handle has the segment's number.
//! Processes with one folder in `STAND_IN_DEVICE` share device 0. Each notes there what it has.

use std::ffi::c_char;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::{env, process};

use crate::machine::{INVALID_VALUE, Machine, require};
use crate::memory::{Origin, Storage};

const DESCRIPTOR: i32 = 1;

unsafe extern "C" {
    fn memfd_create(name: *const c_char, flags: u32) -> i32;
}

fn folder() -> Option<PathBuf> {
    env::var_os("STAND_IN_DEVICE").map(PathBuf::from)
}

/// The id and the bytes of each live process on the shared device, this one included.
fn users() -> Vec<(u32, usize)> {
    let files = folder().into_iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten());
    let read = |file: fs::DirEntry| {
        let pid = file.file_name().to_str()?.parse().ok()?;
        // One that has ended has no program any more, even before it is waited for.
        fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        Some((pid, usize::from_le_bytes(fs::read(file.path()).ok()?.try_into().ok()?)))
    };
    files.flatten().filter_map(read).collect()
}

pub fn used_by_others(device: usize) -> usize {
    let others = users().into_iter().filter(|(pid, _)| device == 0 && *pid != process::id());
    others.map(|(_, bytes)| bytes).sum()
}

impl Machine {
    /// Follows each call.
    pub fn publish_usage(&mut self, call: &str) {
        if let Some(folder) = call.starts_with("cuMem").then(folder).flatten() {
            let path = folder.join(process::id().to_string());
            let file = File::options().create(true).truncate(false).write(true).open(path);
            let _ = file.and_then(|file| file.write_all_at(&self.used_bytes(0).to_le_bytes(), 0));
        }
    }
}

driver_calls! { machine;
    fn cuDeviceGetUuid_v2(id: &mut [u8; 16], device: i32) {
        let mut hasher = DefaultHasher::new();
        folder().ok_or(process::id()).hash(&mut hasher);
        *id = (u128::from(hasher.finish()) << 64 | device as u128).to_le_bytes();
        Ok(())
    }

    fn cuMemExportToShareableHandle(shared: *mut u8, chunk: u64, kind: i32, _flags: u64) {
        require(machine.chunks.contains_key(&chunk), "no such chunk");
        if machine.handle_types.get(&chunk).is_none_or(|types| types & kind == 0) {
            return Err(INVALID_VALUE);
        }
        let bytes = &machine.chunks[&chunk].1;
        let handle = [bytes.share() as usize, bytes.len()].map(usize::to_le_bytes).concat();
        // SAFETY: the caller has room for that kind of handle, and the descriptor is a new one.
        unsafe {
            if kind == DESCRIPTOR {
                let number = memfd_create(c"chunk".as_ptr(), 1);
                if number < 0 {
                    return Err(999);
                }
                let file = File::from_raw_fd(number);
                file.write_all_at(&handle, 0).unwrap();
                shared.cast::<i32>().write(file.into_raw_fd());
            } else {
                shared.copy_from(handle.as_ptr(), handle.len());
            }
        }
        Ok(())
    }

    fn cuMemImportFromShareableHandle(chunk: &mut u64, shared: *const u8, kind: i32) {
        let mut handle = [[0; 8]; 2];
        // SAFETY: it is a descriptor that the caller keeps open, or the address of a fabric handle.
        unsafe {
            if kind == DESCRIPTOR {
                let file = ManuallyDrop::new(File::from_raw_fd(shared.addr() as i32));
                file.read_exact_at(handle.as_flattened_mut(), 0).or(Err(INVALID_VALUE))?;
            } else {
                handle = shared.cast::<[[u8; 8]; 2]>().read();
            }
        }
        let [segment, len] = handle.map(usize::from_le_bytes);
        let bytes = Storage::attach(segment as i32, len).ok_or(INVALID_VALUE)?;
        *chunk = machine.addresses(1);
        machine.chunks.insert(*chunk, (Some(machine.current()), bytes));
        machine.count("import");
        Ok(())
    }

    fn cuMemRetainAllocationHandle(_chunk: &mut u64, address: u64) {
        let origin = machine.region(address).map(|(_, region)| region.origin);
        if matches!(origin, Some(Origin::Mapped(_))) { Ok(()) } else { Err(INVALID_VALUE) }
    }

    // The driver's own handles are not modelled.
    fn cuIpcGetMemHandle(_handle: usize, _address: u64) {
        machine.current();
        Err(INVALID_VALUE)
    }

    fn cuIpcOpenMemHandle_v2(_address: usize, _handle: Handle, _flags: u32) {
        machine.current();
        Err(INVALID_VALUE)
    }

    fn cuIpcCloseMemHandle(_address: u64) {
        machine.current();
        Err(INVALID_VALUE)
    }
}

#[repr(C)]
struct Handle([u8; 64]);

// The library stands in for NVML too.

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByUUID(_name: *const c_char, _device: usize) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    _device: usize,
    count: &mut u32,
    all: &mut [[u64; 3]; 64],
) -> i32 {
    let users = users();
    *count = users.len() as u32;
    all.iter_mut().zip(users).for_each(|(row, (pid, bytes))| *row = [pid.into(), bytes as u64, 0]);
    0
}
