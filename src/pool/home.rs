//! A buffer's way back to its stream and pool, at no atomic operation of its own.
//!
//! A hit and a drop hold the lane's lock anyway. So the buffers of one [`Link`] count themselves
//! under that lock, and hold one reference to the link between them.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use super::lane::Locked;
use super::stream::Link;
use crate::backing::Backing;
use crate::sync::{Arc, AtomicU64, Ordering};

/// How many a link has. It is atomic only to be shared: the lane's lock orders every change.
#[derive(Default)]
pub(super) struct Homes(AtomicU64);

/// A share in the buffers' reference. Without [`leave`](Self::leave) the link is never freed.
pub(super) struct Home<B: Backing>(ManuallyDrop<Arc<Link<B>>>);

impl<B: Backing> Home<B> {
    /// # Safety
    ///
    /// `_locked` is the link's own lane.
    #[inline(always)]
    pub unsafe fn enter(link: &Arc<Link<B>>, _locked: &Locked<'_>) -> Self {
        let count = link.homes.0.load(Ordering::Relaxed);
        link.homes.0.store(count + 1, Ordering::Relaxed);
        if count == 0 {
            std::mem::forget(Arc::clone(link));
        }
        // SAFETY: the copy is never dropped, and the reference above lasts while it is counted.
        Self(ManuallyDrop::new(unsafe { std::ptr::read(link) }))
    }

    pub fn new(link: &Arc<Link<B>>) -> Self {
        // SAFETY: that is its lane.
        unsafe { Self::enter(link, &link.lane.cache.lock()) }
    }

    pub fn link(&self) -> Arc<Link<B>> {
        Arc::clone(&self.0)
    }

    /// Gives the share up. The last gets the reference, to drop once the lane is unlocked.
    ///
    /// # Safety
    ///
    /// It is called once, and `_locked` is the link's own lane. When that is unlocked another thread
    /// may free the link, so any later use of this value needs a [reference](Self::link) of its own.
    #[inline(always)]
    #[must_use]
    pub unsafe fn leave(&self, _locked: &Locked<'_>) -> Option<Arc<Link<B>>> {
        let count = self.homes.0.load(Ordering::Relaxed);
        self.homes.0.store(count - 1, Ordering::Relaxed);
        // SAFETY: no other share is left, so the reference that they held is ours.
        (count == 1).then(|| unsafe { std::ptr::read(&*self.0) })
    }
}

impl<B: Backing> Deref for Home<B> {
    type Target = Link<B>;

    #[inline(always)]
    fn deref(&self) -> &Link<B> {
        &self.0
    }
}
