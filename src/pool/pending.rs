//! Dropped pages that even their own stream may not reuse yet.

use std::collections::VecDeque;

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::layout::Request;
use super::miss::Served;
use super::shared::Shared;
use crate::backing::{Backing, BackingError, log_failure};
use crate::sync::Arc;
use crate::timeline::{Epoch, Marks};

/// The pending pages, oldest first. Any thread may add one. Only [`Slow`](super::slow::Slow) takes
/// them out, except in a host-visible pool, where they leave in no other way than by `settle`.
pub(super) struct Pending<B: Backing> {
    pub parked: VecDeque<Parked<B>>,
    /// Covers the marks of them all.
    marks: Marks<B>,
    /// The progress of `marks` when no page was found ready. Until it changes, none can be.
    checked_at: Option<u128>,
}

impl<B: Backing> Pending<B> {
    pub fn new() -> Self {
        Self { parked: VecDeque::new(), marks: Marks::new(), checked_at: None }
    }

    pub fn push(&mut self, parked: Parked<B>) {
        self.marks.merge(&parked.marks);
        if parked.marks.have_passed() {
            self.checked_at = None;
        }
        self.parked.push_back(parked);
    }

    /// All the work that may still use any of them.
    pub fn users(&self) -> Marks<B> {
        let mut users = Marks::new();
        self.parked.iter().for_each(|parked| parked.add_users_to(&mut users));
        users
    }

    pub fn take_if(&mut self, wanted: impl Fn(&Parked<B>) -> bool) -> VecDeque<Parked<B>> {
        let taken;
        (taken, self.parked) = self.parked.drain(..).partition(wanted);
        taken
    }

    fn take_ready(&mut self) -> Vec<Parked<B>> {
        let mut ready = Vec::new();
        if self.marks.streams() == 1 && !self.marks.have_passed() {
            // One stream's pages pass in order, so a deep queue need not be looked through.
            let oldest = || self.parked.pop_front_if(|parked| parked.marks.have_passed());
            return std::iter::from_fn(oldest).collect();
        }
        if self.checked_at == Some(self.marks.progress()) && !self.parked.is_empty() {
            return ready;
        }
        // Noted first, so that a fence that passes during the look causes another.
        self.checked_at = Some(self.marks.progress());
        let mut marks = Marks::new();
        for parked in std::mem::take(&mut self.parked) {
            if parked.marks.have_passed() {
                ready.push(parked);
            } else {
                marks.merge(&parked.marks);
                self.parked.push_back(parked);
            }
        }
        // With fewer streams the measure is another, and cannot be compared.
        self.checked_at = self.checked_at.filter(|_| marks.streams() == self.marks.streams());
        self.marks = marks;
        ready
    }
}

pub(super) struct Parked<B: Backing> {
    pub page: Page,
    /// The stream that the page's epoch refers to.
    pub home: Arc<Lane<B>>,
    /// What must pass before the page is idle there.
    pub marks: Marks<B>,
}

impl<B: Backing> Parked<B> {
    /// All the work that may still use the page.
    pub fn add_users_to(&self, users: &mut Marks<B>) {
        users.merge(&self.marks);
        users.add(&self.home.timeline, self.page.epoch);
    }

    pub fn is_covered_by(&self, marks: &Marks<B>) -> bool {
        marks.covers(&self.marks) && self.page.epoch <= marks.epoch_of(&self.home.timeline)
    }
}

impl<B: Backing> Shared<B> {
    /// The drop of a buffer for which a later fence would not do. `marks` is its work on other
    /// streams than its own.
    pub fn put_fenced(&self, home: &Arc<Lane<B>>, page: Page, bytes: usize, mut marks: Marks<B>) {
        if self.driver.properties.host_visible {
            marks.add(&home.timeline, page.epoch);
        }
        // After a failure the marks stand, so whoever needs the page next records the fence.
        log_failure(marks.fence(&self.driver));
        if home.fence_at_drop {
            log_failure(home.timeline.fence(&self.driver, page.epoch));
        }
        self.keep_within_reach(home);
        if marks.have_passed() {
            return self.put(home, page, Place::Buffer(bytes));
        }
        self.ledger.turn_to(home);
        let mut pending = self.pending.lock();
        home.cache.lock().books.shift(&page, Place::Buffer(bytes), Place::Pending);
        pending.push(Parked { page, home: Arc::clone(home), marks });
    }

    fn pending_marks(&self) -> Marks<B> {
        self.pending.lock().marks.clone()
    }

    /// Makes idle the pending pages whose fences have passed.
    pub fn settle(&self) -> Result<(), BackingError> {
        let polled = self.pending_marks().poll(&self.driver);
        self.shelve_ready();
        polled
    }

    fn shelve_ready(&self) {
        // Held throughout, so that a thread that is short of memory finds each page here or there.
        let mut pending = self.pending.lock();
        for Parked { page, home, .. } in pending.take_ready() {
            self.put(&home, page, Place::Pending);
        }
    }

    /// The usual way for host-visible memory to be reused, so it does not take the slow lock.
    pub fn reuse_pending(&self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        // The stream's own pages first: the rest take calls on streams that other threads are
        // using.
        let own = self.pending.lock().marks.epoch_of(&lane.timeline);
        lane.timeline.has_passed(&self.driver, own)?;
        self.shelve_ready();
        if let Some(page) = self.borrow_own(lane, request) {
            return Ok(Some(page));
        }
        if self.pending_marks().streams() > usize::from(own > Epoch::PAST) {
            self.settle()?;
            if let Some(page) = self.borrow_own(lane, request) {
                return Ok(Some(page));
            }
        }
        if !self.policy.may_wait {
            return Ok(None);
        }
        // A CPU that runs ahead of the device would take memory without end. A whole budget may be
        // in flight, so that the CPU can fill one set of buffers while the device reads another.
        let totals = self.totals();
        let budget = self.policy.budget(totals.recent_peak_with(request.bytes));
        let allowed = budget.max(self.policy.idle_allowance);
        let mut in_flight = totals.books.total.pending.level().now;
        drop(totals);
        if in_flight <= allowed {
            return Ok(None);
        }
        self.rescue_stranded()?;
        let mut oldest = Marks::new();
        let pending = self.pending.lock();
        in_flight = pending.parked.iter().map(|parked| parked.page.size).sum();
        for parked in &pending.parked {
            if in_flight <= allowed {
                break;
            }
            oldest.merge(&parked.marks);
            in_flight -= parked.page.size;
        }
        drop(pending);
        oldest.wait_for_reachable(&self.driver)?;
        self.settle()?;
        Ok(self.borrow_own(lane, request))
    }

    /// Blocks until every page that is pending now is idle, but for those that a capture keeps out
    /// of reach.
    pub fn wait_for_pending(&self) -> Result<(), BackingError> {
        self.rescue_stranded()?;
        self.pending_marks().wait_for_reachable(&self.driver)?;
        self.settle()
    }
}
