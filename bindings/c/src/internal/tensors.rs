//! Buffers that the class keeps in its own table, which saves each tensor a second one.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use pagepool::Buffer;
use pagepool::backing::cuda::Cuda;
use pagepool::raw::{RawPool, RawStream};

use super::regions::Current;
use crate::handle::{Handle, Role};
use crate::pools::{AnyHandle, pagepool_pool};
use crate::status::{Outcome, guarded, invalid, pagepool_status};

pub(crate) type Tensor = Buffer<Cuda>;

// The class has this much room for one, and moves it by copying its bytes.
const _: () = assert!(size_of::<Tensor>() <= 64 && align_of::<Tensor>() <= 8);

type pagepool_visit = extern "C" fn(context: *mut c_void, tensor: &Tensor);

/// Calls `visit` with the tensor that starts at `address`, if there is one.
type pagepool_finder = extern "C" fn(address: u64, visit: pagepool_visit, context: *mut c_void);

static FINDER: OnceLock<pagepool_finder> = OnceLock::new();

/// Lets the public calls that take an address find tensors too.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_set_finder(finder: pagepool_finder) {
    FINDER.get_or_init(|| finder);
}

/// Gives `action` the tensor whose page has `address`, if there is one in this pool.
pub(crate) fn with_tensor_at<T>(
    pool: &pagepool_pool,
    address: u64,
    action: impl Fn(&Tensor) -> T,
) -> Option<T> {
    extern "C" fn visit(context: *mut c_void, tensor: &Tensor) {
        // SAFETY: it is the pointer made below, and is used only during the finder's call.
        unsafe { (*context.cast::<&mut dyn FnMut(&Tensor)>())(tensor) }
    }
    let (finder, mut found) = (FINDER.get()?, None);
    let start = on_cuda(pool).ok()?.pool().page_at(address)?.start;
    let mut keep: &mut dyn FnMut(&Tensor) = &mut |tensor| found = Some(action(tensor));
    finder(start, visit, (&raw mut keep).cast());
    found
}

#[inline]
pub(super) fn on_cuda(pool: &pagepool_pool) -> Outcome<&Handle<Cuda>> {
    match &pool.0 {
        AnyHandle::Cuda(handle) => Ok(handle),
        AnyHandle::Sim(_) => Err(invalid("a simulated device has no tensors")),
    }
}

/// Like `pagepool_allocate`, but the caller owns the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_allocate(
    pool: &pagepool_pool,
    bytes: usize,
    stream: *mut c_void,
    tensor: &mut MaybeUninit<Tensor>,
    pointer: &mut MaybeUninit<*mut c_void>,
) -> pagepool_status {
    // SAFETY: `pagepool.h` asks for such a stream.
    let stream = unsafe { RawStream::new(stream) };
    guarded(|| {
        let raw = &on_cuda(pool)?.raw;
        // Each arm writes the tensor, since joining the results would send a hit's through the stack.
        let hit = if Current::get().buffers.is_none() { raw.hit(bytes, stream) } else { None };
        let address = match hit {
            Some(hit) => tensor.write(hit).address(),
            None => allocate_slowly(raw, bytes, stream, tensor)?,
        };
        pointer.write(ptr::with_exposed_provenance_mut(address as usize));
        Ok(())
    })
}

#[inline(never)]
fn allocate_slowly(
    raw: &RawPool<Cuda>,
    bytes: usize,
    stream: RawStream,
    tensor: &mut MaybeUninit<Tensor>,
) -> Outcome<u64> {
    let mut stream = raw.stream(stream)?;
    if let Some(region) = Current::get().buffers {
        stream = stream.in_region(&region.of(raw.pool())?)?;
    }
    Ok(tensor.write(raw.pool().allocate(bytes, &stream)?).address())
}

/// Whether to label buffers. That takes Python's lock, so `debug_memory` alone does without.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_is_tracked(pool: &pagepool_pool) -> bool {
    match &pool.0 {
        AnyHandle::Cuda(handle) => handle.pool().config().track_buffers,
        AnyHandle::Sim(handle) => handle.pool().config().track_buffers,
    }
}

/// Like `pagepool_use_on`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_use_on(
    pool: &pagepool_pool,
    tensor: &Tensor,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: `pagepool.h` asks for such a stream.
    guarded(|| use_on(pool, tensor, unsafe { RawStream::new(stream) }))
}

pub(crate) fn use_on(pool: &pagepool_pool, tensor: &Tensor, stream: RawStream) -> Outcome {
    Ok(tensor.use_on(&on_cuda(pool)?.raw.stream(stream)?)?)
}

/// The same for a stream of the device whose pool is `theirs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_use_abroad(
    pool: &pagepool_pool,
    tensor: &Tensor,
    theirs: &pagepool_pool,
    stream: *mut c_void,
) -> pagepool_status {
    guarded(|| {
        // SAFETY: `pagepool.h` asks for such a stream, and it is only given to `use_on`.
        let guest = unsafe { on_cuda(theirs)?.pool().backing().guest_queue(stream) };
        Ok(tensor.use_on(&on_cuda(pool)?.pool().stream(guest)?)?)
    })
}

/// Has the graph of an ending capture keep the tensor's memory, if it has an address of that.
///
/// # Safety
///
/// The arguments after `tensor` are those of the running call of a `pagepool_internal_on_capture`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_keep_if_named(
    tensor: &Tensor,
    capture: u64,
    addresses: *const u64,
    count: usize,
) {
    // SAFETY: they were taken from a slice that outlasts that call.
    tensor.keep_if_named(capture, unsafe { std::slice::from_raw_parts(addresses, count) });
}

/// Like `pagepool_drop`. It asks `current` for the stream only if that may matter, and
/// does without it on `false`. After an error the memory stays in use for good.
///
/// # Safety
///
/// `tensor` is live and of this pool, and is not used again. The stream is as `pagepool.h` asks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_drop(
    pool: &pagepool_pool,
    tensor: &mut MaybeUninit<Tensor>,
    current: extern "C" fn(context: *const c_void, stream: &mut *mut c_void) -> bool,
    context: *const c_void,
) -> pagepool_status {
    guarded(|| {
        let (handle, mut stream) = (on_cuda(pool)?, ptr::null_mut());
        if let Some(role) = handle.role_of_current() {
            // In a forked child the locks that `current` takes may be held for good.
            handle.pool().check()?;
            if current(context, &mut stream) {
                // SAFETY: the caller promises both.
                let (tensor, stream) =
                    unsafe { (tensor.assume_init_ref(), RawStream::new(stream)) };
                match role {
                    Role::User => tensor.use_on(&handle.raw.stream(stream)?)?,
                    Role::Capturer => tensor.keep_for(&handle.raw.stream(stream)?)?,
                }
            }
        }
        // SAFETY: the caller gives it up.
        unsafe { tensor.assume_init_drop() };
        Ok(())
    })
}
