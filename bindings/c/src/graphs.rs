//! Graph memory and capture scopes.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pagepool::raw::RawStream;

use crate::pools::{pagepool_pool, with_handle};
use crate::status::{guarded, pagepool_status, required};

/// Makes empty memory for graphs to share, which are launched in the order of their captures. A
/// capture needs none where the pool sees the driver's calls. Its number is never 0, and never
/// used again in this pool.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_create_graph_memory(
    pool: Option<&pagepool_pool>,
    memory: Option<&mut MaybeUninit<u64>>,
) -> pagepool_status {
    guarded(|| {
        let place = required(memory, "memory")?;
        place.write(with_handle!(pool, handle => handle.new_graph_memory()));
        Ok(())
    })
}

/// Opens a capture scope. Begin the capture on `stream` next, with no work on it in between.
///
/// What the capture allocates, frees or gives to `pagepool_use_on` stays in `memory` after its free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_begin_capture(
    pool: Option<&pagepool_pool>,
    memory: u64,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: the header asks for such a stream.
    let stream = unsafe { RawStream::new(stream) };
    guarded(|| with_handle!(pool, handle => handle.open_scope(memory, stream)))
}

/// Closes the scope, after the capture has ended or failed.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_end_capture(
    pool: Option<&pagepool_pool>,
    memory: u64,
) -> pagepool_status {
    guarded(|| with_handle!(pool, handle => handle.close_scope(memory)))
}

/// Gives 1 if `stream` is now in a capture whose graph would keep what is allocated on it, and
/// else 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_is_in_scoped_capture(
    pool: Option<&pagepool_pool>,
    stream: *mut c_void,
    answer: Option<&mut MaybeUninit<c_int>>,
) -> pagepool_status {
    guarded(|| {
        // SAFETY: the header asks for such a stream.
        let (stream, place) = (unsafe { RawStream::new(stream) }, required(answer, "answer")?);
        let is_scoped =
            with_handle!(pool, handle => handle.raw.stream(stream)?.is_in_scoped_capture());
        place.write(is_scoped?.into());
        Ok(())
    })
}

/// Releases graph memory once its last launch is queued, behind the work on `stream` and on every
/// stream that the pool has been given. Its live buffers stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_release_graph_memory(
    pool: Option<&pagepool_pool>,
    memory: u64,
    stream: *mut c_void,
) -> pagepool_status {
    // SAFETY: the header asks for such a stream.
    let stream = unsafe { RawStream::new(stream) };
    guarded(|| with_handle!(pool, handle => handle.release_graph_memory(memory, stream)))
}
