//! Host-visible memory that a graph uses, where no [`GraphMemory`](crate::GraphMemory) says for how
//! long. Only a wait for the whole device shows that such a graph is done.

use super::books::Place;
use super::graph::Claims;
use super::pending::Parked;
use super::shared::Shared;
use crate::backing::{Backing, BackingError, unless_capturing};

/// [`HostMemory::wait_for_devices`](crate::backing::HostMemory::wait_for_devices), for code that
/// serves any backing.
pub(super) type WaitForGraphs<B> = fn(&B) -> Result<(), BackingError>;

/// A page whose drop could not wait, as during a capture. It is booked as pending.
pub(super) struct Stranded<B: Backing> {
    pub parked: Parked<B>,
    claims: Claims<B>,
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
        parked: Parked<B>,
        from: Place,
        claims: Claims<B>,
        wait: WaitForGraphs<B>,
    ) {
        self.ledger.open().shift(&parked.page, from, Place::Pending);
        self.stranded.lock().push(Stranded { parked, claims, wait });
    }

    /// Tries the wait again, after which the pages go on as they would have.
    pub fn rescue_stranded(&self) -> Result<(), BackingError> {
        let stranded = std::mem::take(&mut *self.stranded.lock());
        let Some(first) = stranded.first() else { return Ok(()) };
        let waited = self.wait_for_graphs(first.wait);
        if waited.is_err() {
            self.stranded.lock().extend(stranded);
            return unless_capturing(waited).map(drop);
        }
        for Stranded { parked, claims, .. } in stranded {
            if claims.is_empty() {
                self.pending.lock().push(parked);
            } else {
                self.keep_for_graphs(parked, Place::Pending, claims);
            }
        }
        Ok(())
    }
}
