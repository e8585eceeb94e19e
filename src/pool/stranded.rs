//! Host-visible memory that a graph uses, where no [`GraphMemory`](crate::GraphMemory) says for how
//! long. Only a wait for the whole device shows that such a graph is done.

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::pending::Parked;
use super::shared::Shared;
use crate::backing::Backing;
use crate::driver::unless_capturing;
use crate::error::BackingError;
use crate::sync::Arc;
use crate::timeline::Marks;

/// [`HostMemory::wait_for_devices`](crate::backing::HostMemory::wait_for_devices), for code that
/// serves any backing.
pub(super) type WaitForGraphs<B> = fn(&B) -> Result<(), BackingError>;

/// A page whose drop could not wait, as during a capture. It is booked as pending.
pub(super) struct Stranded<B: Backing> {
    pub parked: Parked<B>,
    wait: WaitForGraphs<B>,
}

impl<B: Backing> Shared<B> {
    pub fn wait_for_graphs(&self, wait: WaitForGraphs<B>) -> Result<(), BackingError> {
        // The backing knows of capture scopes, but not of a capture that has none.
        for lane in self.lane_list() {
            if lane.timeline.capture_id(&self.driver)?.is_some() {
                return Err(BackingError::Capturing);
            }
        }
        self.driver.host_wait(|| wait(&self.driver.backing))
    }

    pub fn strand(
        &self,
        home: &Arc<Lane<B>>,
        page: Page,
        bytes: usize,
        marks: Marks<B>,
        wait: WaitForGraphs<B>,
    ) {
        self.ledger.open().shift(&page, Place::Buffer(bytes), Place::Pending);
        let parked = Parked { page, home: Arc::clone(home), marks };
        self.stranded.lock().push(Stranded { parked, wait });
    }

    /// Tries the wait again, after which the pages are pending like any other.
    pub fn rescue_stranded(&self) -> Result<(), BackingError> {
        let stranded = std::mem::take(&mut *self.stranded.lock());
        let Some(first) = stranded.first() else { return Ok(()) };
        let waited = self.wait_for_graphs(first.wait);
        if waited.is_ok() {
            let mut pending = self.pending.lock();
            stranded.into_iter().for_each(|stranded| pending.push(stranded.parked));
        } else {
            self.stranded.lock().extend(stranded);
        }
        unless_capturing(waited).map(drop)
    }
}
