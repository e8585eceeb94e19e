//! The device's work on one host buffer that the CPU has not yet waited for.

use derive_where::derive_where;
use smallvec::SmallVec;

use crate::backing::{Backing, Driver, Result};
use crate::sync::{Arc, Mutex};
use crate::timeline::{Epoch, Timeline};

/// What a look at the device's work does if that is not done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfBusy {
    Wait,
    Return,
}

/// The latest use on each stream, which covers the earlier ones there.
#[derive_where(Default)]
pub(super) struct Uses<B: Backing>(Mutex<SmallVec<[Use<B>; 1]>>);

struct Use<B: Backing> {
    stream: Arc<Timeline<B>>,
    /// `None` if the work had yet to be queued. It then ends where the CPU first looks.
    end: Option<End<B>>,
}

#[derive_where(Clone)]
enum End<B: Backing> {
    /// A fence for this use alone, since one of the timeline's may be merged with a later one.
    Fence(Arc<B::Fence>),
    /// No fence was recorded at the time, so the timeline's next one has to do.
    Epoch(Epoch),
}

impl<B: Backing> Uses<B> {
    /// Notes the work that `stream` has queued, with a fence right behind it if `fenced`.
    pub fn add(&self, driver: &Driver<B>, stream: &Arc<Timeline<B>>, fenced: bool) {
        // Locked first, so that of two threads on one stream the later fence stays.
        let mut uses = self.0.lock();
        // A failure to record is met again, and reported, by whoever has to wait.
        let fence = fenced.then(|| stream.own_fence(driver).ok()).flatten().flatten();
        let end = fence.map_or_else(|| End::Epoch(stream.now()), End::Fence);
        uses.retain(|earlier| !Arc::ptr_eq(&earlier.stream, stream) || earlier.end.is_none());
        uses.push(Use { stream: Arc::clone(stream), end: Some(end) });
    }

    /// Notes work that `stream` gets before the next [`finish`](Self::finish).
    pub fn add_open(&self, stream: &Arc<Timeline<B>>) {
        let mut uses = self.0.lock();
        uses.retain(|earlier| !Arc::ptr_eq(&earlier.stream, stream));
        uses.push(Use { stream: Arc::clone(stream), end: None });
    }

    /// Whether all the work is done, in which case it is forgotten. None may be added meanwhile.
    pub fn finish(&self, driver: &Driver<B>, if_busy: IfBusy) -> Result<bool> {
        // A copy, so that a thread that only asks is not held up by one that waits.
        let uses: SmallVec<[_; 2]> = self.0.lock().iter_mut().map(Use::close).collect();
        for (stream, end) in &uses {
            if !end.finish(driver, stream, if_busy)? {
                return Ok(false);
            }
        }
        self.0.lock().clear();
        Ok(true)
    }
}

impl<B: Backing> Use<B> {
    /// Gives the use an end if it has none, and returns a copy.
    fn close(&mut self) -> (Arc<Timeline<B>>, End<B>) {
        let end = self.end.get_or_insert_with(|| End::Epoch(self.stream.now()));
        (Arc::clone(&self.stream), end.clone())
    }
}

impl<B: Backing> End<B> {
    fn finish(&self, driver: &Driver<B>, stream: &Timeline<B>, if_busy: IfBusy) -> Result<bool> {
        match (self, if_busy) {
            (Self::Epoch(epoch), IfBusy::Return) => stream.has_passed(driver, *epoch),
            (Self::Epoch(epoch), IfBusy::Wait) => stream.host_wait(driver, *epoch).map(|_| true),
            (Self::Fence(fence), _) if driver.call(|| driver.backing.has_passed(fence))? => {
                Ok(true)
            }
            (Self::Fence(_), IfBusy::Return) => Ok(false),
            (Self::Fence(fence), IfBusy::Wait) => {
                driver.host_wait(|| driver.backing.host_wait(fence)).map(|()| true)
            }
        }
    }
}
