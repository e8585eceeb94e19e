//! Devices and contexts.

use std::ffi::{CStr, CString, c_char};

use crate::machine::{
    CAPACITY, CONTEXTS, DEVICES, INVALID_VALUE, Machine, NOT_INITIALIZED, Status, context_of,
    device_of, require,
};
use crate::memory::Origin;

const NOT_FOUND: i32 = 500;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> usize;
    fn dlsym(library: usize, name: *const c_char) -> usize;
}

/// The newest version of one of this library's own functions.
fn newest(name: &CStr) -> Option<usize> {
    let second = CString::new([name.to_bytes(), b"_v2"].concat()).unwrap();
    // SAFETY: the names end in nulls, and the library is loaded already.
    let find = |name: &CStr| unsafe { dlsym(dlopen(c"libcuda.so.1".as_ptr(), 1), name.as_ptr()) };
    [find(&second), find(name)].into_iter().find(|address| *address != 0)
}

fn write_text(text: &str, place: *mut u8, room: i32) -> Status {
    require(text.len() < room as usize, "too little room for a name");
    // SAFETY: the caller has that much room.
    unsafe { place.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

fn attribute(machine: &Machine, attribute: i32, device: i32) -> Option<i32> {
    let pools = cfg!(not(no_pools));
    Some(match attribute {
        18 => machine.is("integrated").into(),
        19 | 83 => 1,
        75 => 9,
        76 => 0,
        89 => (device == 0 || !machine.is("no-concurrent-access")).into(),
        102 | 103 => cfg!(not(no_mapping)).into(),
        110 => (machine.is("rdma") || machine.is("wsl")).into(),
        115 => pools.into(),
        // As an H100 does, it reports them even where they are not permitted.
        128 if machine.version >= 12030 => 1,
        134 if machine.version >= 12020 => {
            if machine.is("numa") {
                device + 1
            } else {
                -1
            }
        }
        141 if machine.version >= 12090 => (!machine.is("no-host-chunks")).into(),
        142 if machine.version >= 12090 => pools.into(),
        144 if machine.version >= 13000 => pools.into(),
        _ => return None,
    })
}

fn error_name(error: i32) -> Option<&'static CStr> {
    match error {
        226 => Some(c"CUDA_ERROR_CONTAINED"),
        999 => Some(c"CUDA_ERROR_UNKNOWN"),
        ..999 => Some(c"CUDA_ERROR_OF_THE_STAND_IN"),
        _ => None,
    }
}

driver_calls! { machine;
    fn cuInit(_flags: u32) {
        if machine.is("broken") {
            return Err(803);
        }
        crate::lifetime::start();
        machine.started = true;
        Ok(())
    }

    fn cuDriverGetVersion(version: &mut i32) {
        *version = machine.version;
        Ok(())
    }

    fn cuGetProcAddress(name: *const c_char, found: &mut usize, _version: i32, _flags: u64) {
        // SAFETY: the name ends in a null.
        let name = unsafe { CStr::from_ptr(name) };
        let is_new = name == c"cuStreamBeginCapture" && machine.is("newer-capture-call");
        *found = newest(if is_new { c"cuInit" } else { name }).ok_or(NOT_FOUND)?;
        Ok(())
    }

    fn cuGetErrorName(error: i32, text: &mut *const c_char) {
        *text = error_name(error).ok_or(INVALID_VALUE)?.as_ptr();
        Ok(())
    }

    fn cuGetErrorString(error: i32, text: &mut *const c_char) {
        *text = error_name(error).map(|_| c"the stand-in refuses").ok_or(INVALID_VALUE)?.as_ptr();
        Ok(())
    }

    fn cuDeviceGetCount(count: &mut i32) {
        *count = DEVICES as i32;
        if machine.started { Ok(()) } else { Err(NOT_INITIALIZED) }
    }

    fn cuDeviceGet(device: &mut i32, ordinal: i32) {
        require((0..DEVICES as i32).contains(&ordinal), "no such device");
        *device = ordinal;
        Ok(())
    }

    fn cuCtxGetFlags(flags: &mut u32) {
        *flags = machine.context_flags[machine.current()];
        Ok(())
    }

    fn cuCtxSetFlags(flags: u32) {
        machine.context_flags[machine.current()] = flags;
        Ok(())
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, _device: i32) {
        write_text("Stand-in", name, room)
    }

    fn cuDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) {
        write_text(&format!("0000:1{device}:00.0"), id, room)
    }

    fn cuDeviceTotalMem_v2(bytes: &mut usize, _device: i32) {
        *bytes = CAPACITY;
        Ok(())
    }

    fn cuDeviceGetAttribute(value: &mut i32, which: i32, device: i32) {
        *value = attribute(machine, which, device).ok_or(INVALID_VALUE)?;
        Ok(())
    }

    fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) {
        *can = (device != peer && !machine.is("no-peer-path")).into();
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) {
        machine.count(&format!("context on {device}"));
        machine.retained[device as usize] += 1;
        machine.dormant[device as usize] = false;
        *context = context_of(device as usize);
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        machine.retained[device as usize] -= 1;
        if machine.retained[device as usize] == 0 {
            machine.peer_enabled = [false; DEVICES];
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32) {
        let is_active = machine.retained[device as usize] > 0 && !machine.dormant[device as usize];
        (*flags, *active) = (0, is_active.into());
        Ok(())
    }

    fn cuDevicePrimaryCtxReset_v2(device: i32) {
        let device = device as usize;
        machine.synchronize(device);
        machine.events.retain(|_, (of, _)| *of != device);
        machine.regions.retain(|_, it| it.device != device || it.origin != Origin::Plain);
        machine.dormant[device] = true;
        // Created streams have addresses for keys. Default streams outlast a reset.
        let created = machine.streams.iter_mut().filter(|(key, _)| **key >> 60 == 1);
        created.for_each(|(_, stream)| stream.destroyed |= stream.device == device);
        Ok(())
    }

    // For programs that link the library. No context here is one that it destroys.
    fn cuCtxDestroy_v2(_context: usize) {
        require(false, "a primary context is destroyed");
        Ok(())
    }

    fn cuCtxGetCurrent(context: &mut usize) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0));
        Ok(())
    }

    fn cuCtxGetDevice(device: &mut i32) {
        *device = machine.current() as i32;
        Ok(())
    }

    fn cuCtxSetCurrent(context: usize) {
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        CONTEXTS.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: &mut usize) {
        *context = CONTEXTS.with_borrow_mut(|stack| stack.pop()).unwrap();
        Ok(())
    }

    fn cuCtxEnablePeerAccess(owner: usize, _flags: u32) {
        let user = machine.current();
        require(user != device_of(owner) && !machine.is("no-peer-path"), "no such peer");
        if machine.is("no-more-peers") {
            return Err(711);
        }
        if std::mem::replace(&mut machine.peer_enabled[user], true) { Err(704) } else { Ok(()) }
    }
}
