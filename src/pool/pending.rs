//! Dropped pages that even their own stream may not reuse yet.

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::shared::Shared;
use super::slow::Slow;
use crate::backing::Backing;
use crate::error::BackingError;
use crate::sync::Arc;
use crate::timeline::{Marks, Timeline};

/// A pending page. Any thread may add one, but only [`Slow`] takes them out.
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
}

impl<B: Backing> Shared<B> {
    /// The drop of a buffer for which a later fence would not do.
    #[cold]
    pub fn put_fenced(
        &self,
        home: &Arc<Lane<B>>,
        page: Page,
        bytes: usize,
        others: &[Arc<Timeline<B>>],
    ) {
        let mut marks = Marks::new();
        others.iter().for_each(|other| marks.add(other, other.now()));
        if self.driver.properties.host_visible {
            marks.add(&home.timeline, page.epoch);
        }
        let mut fenced = marks.fence(&self.driver);
        if home.fence_at_drop {
            fenced = fenced.and(home.timeline.fence(&self.driver, page.epoch));
        }
        if let Err(error) = fenced {
            // The marks stand, so whoever needs the page next records the fence.
            tracing::warn!(%error, "cannot record a fence for a dropped buffer");
        }
        if marks.have_passed() {
            return self.put(home, page, Place::Buffer(bytes));
        }
        self.ledger.turn_to(home);
        let mut pending = self.pending.lock();
        home.cache.lock().books.shift(&page, Place::Buffer(bytes), Place::Pending);
        pending.push(Parked { page, home: Arc::clone(home), marks });
    }
}

impl<B: Backing> Slow<'_, B> {
    fn pending_marks(&self) -> Marks<B> {
        let mut marks = Marks::new();
        self.pending.lock().iter().for_each(|parked| marks.merge(&parked.marks));
        marks
    }

    /// Makes idle the pending pages whose fences have passed.
    pub fn settle(&self) -> Result<(), BackingError> {
        let polled = self.pending_marks().poll(&self.driver);
        let passed: Vec<_> =
            self.pending.lock().extract_if(.., |parked| parked.marks.have_passed()).collect();
        for Parked { page, home, .. } in passed {
            self.put(&home, page, Place::Pending);
        }
        polled
    }

    /// Blocks until every page that is pending now is idle.
    pub fn wait_for_pending(&self) -> Result<(), BackingError> {
        self.pending_marks().host_wait(&self.driver)?;
        self.settle()
    }
}
