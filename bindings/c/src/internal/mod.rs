//! What only the class for PyTorch calls. The Python package ships it with its own copy of this
//! library, so these functions are free to change. Its `_torch/internal.h` is made from them.

#[cfg(target_os = "linux")]
mod ipc;
pub(crate) mod regions;
pub(crate) mod tensors;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use pagepool::Backing;
use pagepool::backing::cuda::CudaQueue;
use pagepool::backing::{AllStreams, Change, Listener, Notice};

use crate::pools::{pagepool_pool, with_handle};
use crate::status::{guarded, pagepool_status, required};

/// The kind of a [`Change`].
#[repr(C)]
pub enum pagepool_change {
    PAGEPOOL_RESERVED,
    PAGEPOOL_RELEASED,
    PAGEPOOL_PLACED,
    PAGEPOOL_UNPLACED,
}

/// Tells `watcher` what memory the pool has, and then of each change, with the pool's locks held.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_watch(
    pool: Option<&pagepool_pool>,
    watcher: extern "C" fn(context: usize, change: pagepool_change, address: u64, bytes: u64),
    context: usize,
) -> pagepool_status {
    let tell = move |change| {
        let (kind, range) = match change {
            Change::Reserved(bytes) => (pagepool_change::PAGEPOOL_RESERVED, 0..bytes as u64),
            Change::Released(bytes) => (pagepool_change::PAGEPOOL_RELEASED, 0..bytes as u64),
            Change::Placed(range) => (pagepool_change::PAGEPOOL_PLACED, range),
            Change::Unplaced(range) => (pagepool_change::PAGEPOOL_UNPLACED, range),
        };
        watcher(context, kind, range.start, range.end - range.start);
    };
    guarded(|| Ok(with_handle!(pool, handle => handle.pool().watch(tell))?))
}

type pagepool_ending =
    extern "C" fn(context: usize, capture: u64, addresses: *const u64, count: usize);

struct OnCapture {
    function: pagepool_ending,
    context: usize,
}

impl Listener<CudaQueue> for OnCapture {
    fn hear(&self, notice: &Notice<'_, CudaQueue>) {
        if let Notice::CaptureEnding { capture, addresses } = *notice {
            (self.function)(self.context, capture, addresses.as_ptr(), addresses.len());
        }
    }
}

/// From now on calls `function` as each capture ends, with the addresses in its graph in order.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_on_capture(
    pool: &pagepool_pool,
    function: pagepool_ending,
    context: usize,
) -> pagepool_status {
    guarded(|| {
        if let Some(notices) = tensors::on_cuda(pool)?.pool().backing().notices() {
            // It is never dropped, like the shared pools.
            let listener = std::mem::ManuallyDrop::new(Arc::new(OnCapture { function, context }));
            notices.subscribe(Arc::<OnCapture>::downgrade(&listener));
        }
        Ok(())
    })
}

/// Waits for all the work of the pool's device, and breaks no capture.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_wait_for_device(pool: &pagepool_pool) -> pagepool_status {
    guarded(|| Ok(tensors::on_cuda(pool)?.pool().backing().wait_for_all()?))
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
