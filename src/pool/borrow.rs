//! Reuse of a page that another stream had last.

use smallvec::SmallVec;

use super::books::Place;
use super::bucket::{Page, Stock};
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::slow::Slow;
use crate::backing::Backing;
use crate::error::BackingError;
use crate::sync::Arc;
use crate::timeline::Marks;

/// Whether the asking stream may be made to wait, on the device, for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    No,
    OnDevice,
}

impl<B: Backing> Shared<B> {
    pub fn borrow_own(&self, lane: &Arc<Lane<B>>, request: Request) -> Option<Page> {
        self.ledger.turn_to(lane);
        let mut cache = lane.cache.lock();
        let page = cache.bucket(request.bucket).take(request.size)?;
        Some(cache.reuse(page, Place::Idle, request.bytes))
    }
}

impl<B: Backing> Slow<'_, B> {
    /// An idle or pending page of any stream that serves `request` on `lane`.
    pub fn borrow(
        &self,
        lane: &Arc<Lane<B>>,
        request: Request,
        wait: Wait,
    ) -> Result<Option<Page>, BackingError> {
        if let Some(page) = self.borrow_own(lane, request) {
            return Ok(Some(page));
        }
        let reuse = |page, from| {
            self.ledger.turn_to(lane);
            lane.cache.lock().reuse(page, from, request.bytes)
        };
        for other in self.lane_list().iter().filter(|other| other.serial != lane.serial) {
            if let Some(page) = self.borrow_idle(other, lane, request, wait)? {
                return Ok(Some(reuse(page, Place::Idle)));
            }
        }
        // A wait on the device does not hold the CPU back.
        if self.driver.properties.host_visible {
            return Ok(None);
        }
        Ok(self.borrow_pending(lane, request, wait)?.map(|page| reuse(page, Place::Pending)))
    }

    fn borrow_idle(
        &self,
        owner: &Lane<B>,
        lane: &Lane<B>,
        request: Request,
        wait: Wait,
    ) -> Result<Option<Page>, BackingError> {
        let fits = |stock: &Stock| stock.size >= request.size;
        let fitting: SmallVec<[Stock; 8]> =
            owner.cache.lock().bucket(request.bucket).stock().filter(fits).collect();
        let (theirs, ours) = (&owner.timeline, &lane.timeline);
        for stock in fitting {
            if wait == Wait::OnDevice {
                theirs.order(&self.driver, stock.epoch, ours)?;
            } else if stock.epoch > theirs.behind(ours)
                && !theirs.has_passed(&self.driver, stock.epoch)?
            {
                continue;
            }
            if let Some(page) = owner.cache.lock().bucket(request.bucket).take_stock(stock) {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    fn borrow_pending(
        &self,
        lane: &Lane<B>,
        request: Request,
        wait: Wait,
    ) -> Result<Option<Page>, BackingError> {
        let mut users = Marks::new();
        let index = {
            let pending = &self.pending.lock().parked;
            let fits = |page: &Page| page.bucket == request.bucket && page.size >= request.size;
            let Some(index) = pending.iter().position(|parked| fits(&parked.page)) else {
                return Ok(None);
            };
            pending[index].add_users_to(&mut users);
            index
        };
        match wait {
            Wait::OnDevice => users.order(&self.driver, &lane.timeline)?,
            Wait::No if users.are_behind(&lane.timeline) => {}
            Wait::No => return Ok(None),
        }
        // The index still holds: others only add at the end.
        Ok(self.pending.lock().parked.remove(index).map(|parked| parked.page))
    }
}
