//! What only the Python package's class for PyTorch calls. It ships with its own copy of this
//! library, so these functions are free to change. Its `_torch/internal.h` declares them.

#[cfg(target_os = "linux")]
mod ipc;
pub(crate) mod tensors;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pagepool::backing::Change;

use crate::pools::{pagepool_pool, with_handle};
use crate::status::{guarded, pagepool_status, required};

type Watcher = extern "C" fn(context: usize, change: c_int, address: u64, bytes: u64);

/// Tells `watcher` what memory the pool has, and then of each change, with the pool's locks held.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_watch(
    pool: Option<&pagepool_pool>,
    watcher: Watcher,
    context: usize,
) -> pagepool_status {
    let tell = move |change| match change {
        Change::Reserved(bytes) => watcher(context, 0, 0, bytes as u64),
        Change::Released(bytes) => watcher(context, 1, 0, bytes as u64),
        Change::Placed(range) => watcher(context, 2, range.start, range.end - range.start),
        Change::Unplaced(range) => watcher(context, 3, range.start, range.end - range.start),
    };
    guarded(|| Ok(with_handle!(pool, handle => handle.pool().watch(tell))?))
}

/// Calls `visit` with each dropped page that other streams' work still holds.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_visit_pending(
    pool: Option<&pagepool_pool>,
    visit: extern "C" fn(context: *mut c_void, address: u64, bytes: u64),
    context: *mut c_void,
) -> pagepool_status {
    guarded(|| {
        for page in with_handle!(pool, handle => handle.pool().pending_pages())? {
            visit(context, page.start, page.end - page.start);
        }
        Ok(())
    })
}

/// Counts another allocator's `bytes` against the pool's limit, in place of the last call's. Gives
/// the limit of both together, or `SIZE_MAX`.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_share_limit(
    pool: Option<&pagepool_pool>,
    bytes: usize,
    limit: Option<&mut MaybeUninit<usize>>,
) -> pagepool_status {
    guarded(|| {
        let place = required(limit, "limit")?;
        let whole = with_handle!(pool, handle => {
            handle.limit.share(handle.pool(), bytes)?;
            handle.limit.whole(handle.pool())
        });
        place.write(whole.unwrap_or(usize::MAX));
        Ok(())
    })
}
