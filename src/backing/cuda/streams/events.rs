//! CUDA events, which are used over again.

use std::sync::Arc;
use std::{array, ptr};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUevent, CUevent_flags};

use crate::backing::Result;
use crate::backing::cuda::driver::{CudarcRef, api, lifetime, resets, within};
use crate::sync::{Mutex, this_thread};

const SHELVES: usize = 16;

#[derive(Clone, Copy, Debug)]
struct EventHandle {
    event: CUevent,
    /// The [count](resets::count) at which it was made.
    resets: u64,
}

// SAFETY: an event is a handle that the driver lets any thread use.
unsafe impl Send for EventHandle {}
// SAFETY: the driver synchronises calls on one event.
unsafe impl Sync for EventHandle {}

/// The events of one context that no fence is using. Threads take them from different shelves, so
/// that they share neither a lock nor a reference count.
#[derive(Debug)]
pub(crate) struct EventPool([Arc<Shelf>; SHELVES]);

#[derive(Debug)]
#[repr(align(128))]
struct Shelf {
    context: CudarcRef<CudaContext>,
    spare: Mutex<Vec<EventHandle>>,
}

/// An event that goes back to its shelf when it is dropped.
#[derive(Debug)]
pub(crate) struct Event {
    handle: EventHandle,
    home: Arc<Shelf>,
}

impl EventPool {
    pub fn new(context: &CudarcRef<CudaContext>) -> Self {
        let shelf = |_| Arc::new(Shelf { context: context.clone(), spare: Mutex::default() });
        Self(array::from_fn(shelf))
    }

    /// A spare event or a new one. The pool's context must be current.
    pub fn take(&self) -> Result<Event> {
        let home = &self.0[this_thread() as usize % SHELVES];
        let (resets, mut shelf) = (resets::count(&home.context), home.spare.lock());
        let spare = std::iter::from_fn(|| shelf.pop()).find(|spare| spare.resets == resets);
        drop(shelf);
        let mut handle = spare.unwrap_or(EventHandle { event: ptr::null_mut(), resets });
        if spare.is_none() {
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: the output is valid for a write.
            unsafe { api::cuEventCreate(&mut handle.event, flags) }?;
        }
        Ok(Event { handle, home: Arc::clone(home) })
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        let (spare, resets) = (self.spare.get_mut(), resets::count(&self.context));
        spare.retain(|spare| spare.resets == resets);
        // SAFETY: each event is ours and no fence has it, since an `Event` keeps `self` alive.
        let destroy = |spare: EventHandle| unsafe { api::cuEventDestroy_v2(spare.event) };
        if !spare.is_empty() {
            // If this fails the context is lost, and its events with it.
            let _ = within(&self.context, || spare.drain(..).try_for_each(destroy));
        }
    }
}

impl Event {
    pub fn handle(&self) -> CUevent {
        self.handle.event
    }

    /// False once a reset has taken the event, and ended the work before it.
    pub fn exists(&self) -> bool {
        self.handle.resets == resets::count(self.context())
    }

    pub fn context(&self) -> &CudaContext {
        &self.home.context
    }
}

impl Drop for Event {
    /// Keeps the event for reuse. That is safe even if a stream still waits for it, since a wait
    /// refers to the event as it was recorded at the time.
    fn drop(&mut self) {
        if !lifetime::is_in_child() {
            self.home.spare.lock().push(self.handle);
        }
    }
}
