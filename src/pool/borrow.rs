//! Reuse of a page that another stream had last.

use smallvec::SmallVec;

use super::books::Place;
use super::bucket::{Page, Stock};
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::slow::Slow;
use crate::backing::{Backing, BackingError, unless_capturing};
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
        let mut cache = self.enter(lane);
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
        let reuse = |page, from| self.enter(lane).reuse(page, from, request.bytes);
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
                if unless_capturing(theirs.order(&self.driver, stock.epoch, ours))?.is_none() {
                    continue;
                }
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
        let mut from = 0;
        loop {
            let mut users = Marks::new();
            let pending = self.pending.lock();
            let fits = |page: &Page| page.bucket == request.bucket && page.size >= request.size;
            let mut rest = pending.parked.iter().enumerate().skip(from);
            let Some((index, parked)) = rest.find(|(_, parked)| fits(&parked.page)) else {
                return Ok(None);
            };
            parked.add_users_to(&mut users);
            drop(pending);
            let ordered = match wait {
                Wait::OnDevice => unless_capturing(users.order(&self.driver, &lane.timeline))?,
                Wait::No if users.are_behind(&lane.timeline) => Some(()),
                Wait::No => return Ok(None),
            };
            if ordered.is_some() {
                // The index still holds: others only add at the end.
                return Ok(self.pending.lock().parked.remove(index).map(|parked| parked.page));
            }
            from = index + 1;
        }
    }
}
