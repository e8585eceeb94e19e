//! Who has the memory: labels for tracked buffers, and lists for Python.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;

use pagepool::backing::cuda::Cuda;
use pagepool::{Buffer, Holder, LiveBuffer};

use crate::pools::{pagepool_pool, with_handle};
use crate::status::{Outcome, guarded, keep, pagepool_status, required};

/// Whether to label buffers. That takes Python's lock, so `debug_memory` alone does without.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_is_tracked(pool: &pagepool_pool) -> bool {
    let is_tracked = || -> Outcome<_> {
        Ok(with_handle!(Some(pool), handle => handle.pool().config().track_buffers))
    };
    is_tracked().unwrap_or(false)
}

/// # Safety
///
/// `label` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_label_tensor(
    tensor: &Buffer<Cuda>,
    label: *const c_char,
) {
    // SAFETY: the caller promises that.
    tensor.set_label(unsafe { CStr::from_ptr(label) }.to_string_lossy());
}

/// The same for a buffer of `pagepool_allocate`.
///
/// # Safety
///
/// `label` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_label(
    pool: Option<&pagepool_pool>,
    address: u64,
    label: *const c_char,
) -> pagepool_status {
    // SAFETY: the caller promises that.
    let label = unsafe { CStr::from_ptr(label) }.to_string_lossy();
    guarded(|| Ok(with_handle!(pool, handle => handle.raw.set_label(address, &label))?))
}

type Place<'a> = Option<&'a mut MaybeUninit<*const c_char>>;

/// Gives a line for each row, with tabs between its fields. The text lasts until this thread's next
/// such call.
fn list<const N: usize>(text: Place<'_>, rows: impl Iterator<Item = [String; N]>) -> Outcome {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let line =
        |row: [String; N]| row.map(|field| field.replace(['\t', '\n'], " ")).join("\t") + "\n";
    required(text, "text")?.write(keep(&TEXT, &rows.map(line).collect::<String>()));
    Ok(())
}

/// The address, the bytes, the age in seconds and the label of each live buffer.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_live_buffers(
    pool: Option<&pagepool_pool>,
    text: Place<'_>,
) -> pagepool_status {
    let row = |LiveBuffer { address, bytes, age, label, .. }| {
        let age = std::time::Duration::as_secs_f64(&age);
        [
            format!("{address}"),
            format!("{bytes}"),
            format!("{age}"),
            Option::unwrap_or_default(label),
        ]
    };
    guarded(|| {
        list(text, with_handle!(pool, handle => handle.pool().live_buffers())?.into_iter().map(row))
    })
}

/// The bytes, the number of buffers and the name of each holder.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_holders(
    pool: Option<&pagepool_pool>,
    text: Place<'_>,
) -> pagepool_status {
    let row = |it: Holder| [it.bytes.to_string(), it.buffers.to_string(), it.name];
    guarded(|| {
        let buffers = with_handle!(pool, handle => handle.pool().live_buffers())?;
        list(text, Holder::largest_of(&buffers).into_iter().map(row))
    })
}

/// The id and the bytes of each other process.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_other_processes(
    pool: Option<&pagepool_pool>,
    text: Place<'_>,
) -> pagepool_status {
    guarded(|| {
        let others = with_handle!(pool, handle => handle.pool().other_processes());
        list(text, others.into_iter().map(|it| [it.pid.to_string(), it.bytes.to_string()]))
    })
}
