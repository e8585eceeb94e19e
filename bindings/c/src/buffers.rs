//! Allocating, using and freeing on streams.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use pagepool::raw::RawStream;

use crate::internal::tensors;
use crate::pools::{pagepool_pool, with_handle};
use crate::status::{Failure, Outcome, guarded, pagepool_status, required};

/// `bytes` of uninitialised memory, which work on `stream` may use at once. Zero bytes give null.
///
/// The CPU may use new pinned or managed memory at once too. After that, ordering its accesses
/// against the device's is up to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_allocate(
    pool: Option<&pagepool_pool>,
    bytes: usize,
    stream: *mut c_void,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagepool_status {
    guarded(|| {
        // SAFETY: the header asks for such a stream.
        let (stream, place) = (unsafe { RawStream::new(stream) }, required(pointer, "pointer")?);
        let address = with_handle!(pool, handle => handle.allocate(bytes, stream))?;
        place.write(ptr::with_exposed_provenance_mut(address as usize));
        Ok(())
    })
}

/// Frees a buffer behind the work queued so far on the stream that it was allocated on, and on those
/// given to `pagepool_use_on`. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_free(
    pool: Option<&pagepool_pool>,
    pointer: *mut c_void,
) -> pagepool_status {
    guarded(|| free(required(pool, "pool")?, pointer.addr() as u64))
}

#[inline]
pub(crate) fn free(pool: &pagepool_pool, address: u64) -> Outcome {
    match address {
        0 => Ok(()),
        _ => with_handle!(Some(pool), handle => Ok(handle.raw.free(address)?)),
    }
}

/// Declares that work on `stream` uses a buffer too, at any time before its free. Null is ignored.
///
/// It does not order that use. Make `stream` wait for the buffer's own first, even if it only
/// writes. On a stream that is being captured, it also makes the graph keep the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_use_on(
    pool: Option<&pagepool_pool>,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: the header asks for such a stream.
    let stream = unsafe { RawStream::new(stream) };
    guarded(|| use_on(required(pool, "pool")?, pointer.addr() as u64, stream))
}

pub(crate) fn use_on(pool: &pagepool_pool, address: u64, stream: RawStream) -> Outcome {
    if address == 0 {
        return Ok(());
    }
    match with_handle!(Some(pool), handle => handle.use_on(address, stream)) {
        Err(unknown @ Failure(pagepool_status::PAGEPOOL_UNKNOWN_POINTER, _)) => {
            let used = tensors::with_tensor_at(pool, address, |tensor| {
                (tensor.address() == address).then(|| tensors::use_on(pool, tensor, stream))
            });
            used.flatten().unwrap_or(Err(unknown))
        }
        outcome => outcome,
    }
}

/// `pagepool_use_on` and then `pagepool_free`, like `cudaFreeAsync`. After an error the buffer is
/// still live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_free_on(
    pool: Option<&pagepool_pool>,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: it has the same needs.
    match unsafe { pagepool_use_on(pool, pointer, stream) } {
        pagepool_status::PAGEPOOL_OK => pagepool_free(pool, pointer),
        failure => failure,
    }
}

/// The free of a framework whose users declare no streams, made while `current` is its current
/// stream. With the `undeclared_use` setting it is `pagepool_free`, but a graph that `current` is
/// capturing keeps the memory. Without the setting it is `pagepool_free_on`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_drop(
    pool: Option<&pagepool_pool>,
    pointer: *mut c_void,
    current: *mut c_void,
) -> pagepool_status {
    // SAFETY: the header asks for such a stream.
    let current = unsafe { RawStream::new(current) };
    guarded(|| match pointer.addr() as u64 {
        0 => required(pool, "pool").map(drop),
        address => with_handle!(pool, handle => handle.drop_under(address, current)),
    })
}

/// Ends the pool's use of a stream that is about to be destroyed, for where the pool cannot see the
/// driver's calls. Queue no more work on it. Its buffers stay valid, and a later stream may have the
/// same handle. Default streams, and those that the pool has never been given, are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_retire_stream(
    pool: Option<&pagepool_pool>,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: only a stream that the pool knows is touched, and the header asks that those live.
    let stream = unsafe { RawStream::new(stream) };
    guarded(|| with_handle!(pool, handle => Ok(handle.raw.retire(stream)?)))
}
