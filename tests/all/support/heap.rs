//! Counts each thread's use of the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapUse {
    pub allocations: u64,
    pub bytes: isize,
}

thread_local!(static USE: Cell<HeapUse> = const { Cell::new(HeapUse { allocations: 0, bytes: 0 }) });

pub fn so_far() -> HeapUse {
    USE.get()
}

fn count(more: u64, change: isize) {
    let HeapUse { allocations, bytes } = USE.get();
    USE.set(HeapUse { allocations: allocations + more, bytes: bytes + change });
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: it passes each call on to the system's allocator, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(0, -(layout.size() as isize));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}
