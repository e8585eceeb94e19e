//! A buffer's reference to its stream and pool, at no atomic operation of its own.
//!
//! A hit and a drop hold the lock of the stream's cache anyway. So the buffers of one
//! [`StreamInner`] count themselves under that lock, and hold one `Arc` of it between them.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use crate::backing::Backing;
use crate::cache::CacheGuard;
use crate::pool::stream::{Stream, StreamInner};
use crate::sync::{Arc, AtomicU64, Ordering};

/// How many [`StreamRef`]s there are. It is atomic only to be shared: the lock orders every change.
#[derive(Default)]
pub(in crate::pool) struct BufferCount(AtomicU64);

/// A share in the buffers' `Arc`. Without a call of [`leave`](Self::leave) that is never freed.
pub(in crate::pool) struct StreamRef<B: Backing>(ManuallyDrop<Arc<StreamInner<B>>>);

impl<B: Backing> StreamRef<B> {
    /// # Safety
    ///
    /// `_locked` is the stream's own cache.
    #[inline(always)]
    pub unsafe fn under_lock(stream: &Arc<StreamInner<B>>, _locked: &CacheGuard<'_>) -> Self {
        let count = stream.buffers.0.load(Ordering::Relaxed);
        stream.buffers.0.store(count + 1, Ordering::Relaxed);
        if count == 0 {
            std::mem::forget(Arc::clone(stream));
        }
        // SAFETY: the copy is never dropped, and the reference above lasts while it is counted.
        Self(ManuallyDrop::new(unsafe { std::ptr::read(stream) }))
    }

    pub fn new(Stream { inner }: &Stream<B>) -> Self {
        // SAFETY: that is the stream's own cache.
        unsafe { Self::under_lock(inner, &inner.state.cache.lock()) }
    }

    pub fn to_arc(&self) -> Arc<StreamInner<B>> {
        Arc::clone(&self.0)
    }

    /// Gives the share up. The last to leave gets the `Arc`, to drop once the cache is unlocked.
    ///
    /// # Safety
    ///
    /// It is called once, and `_locked` is the stream's own cache. When that is unlocked another
    /// thread may free the stream, so any later use of this value needs [`to_arc`](Self::to_arc).
    #[inline(always)]
    #[must_use]
    pub unsafe fn leave(&self, _locked: &CacheGuard<'_>) -> Option<Arc<StreamInner<B>>> {
        let count = self.buffers.0.load(Ordering::Relaxed);
        self.buffers.0.store(count - 1, Ordering::Relaxed);
        // SAFETY: no other share is left, so the reference that they held is ours.
        (count == 1).then(|| unsafe { std::ptr::read(&*self.0) })
    }
}

impl<B: Backing> Deref for StreamRef<B> {
    type Target = StreamInner<B>;

    #[inline(always)]
    fn deref(&self) -> &StreamInner<B> {
        &self.0
    }
}
