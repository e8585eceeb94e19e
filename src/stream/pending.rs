//! Dropped pages that even their own stream may not reuse yet.
//!
//! A page is pending if another stream or a graph has used it too, or if the CPU can touch it.

use std::collections::VecDeque;
use std::ops::Range;

use super::StreamState;
use super::batch::Batches;
use crate::backing::{Backing, Driver, Result};
use crate::cache::Page;
use crate::stats::Place;
use crate::sync::{Arc, Mutex};
use crate::timeline::Marks;

/// A page whose buffer has been dropped, and which is in no cache.
pub(crate) struct DroppedPage<B: Backing> {
    pub page: Page,
    /// The stream that the page's epoch refers to, and whose cache it goes back to.
    pub home: Arc<StreamState<B>>,
    /// The work that must pass before even that stream may reuse the page.
    pub marks: Marks<B>,
}

impl<B: Backing> DroppedPage<B> {
    /// Adds all the work that may still use the page, its own stream's included.
    fn add_users_to(&self, users: &mut Marks<B>) {
        users.merge(&self.marks);
        users.add(&self.home.users, self.page.epoch);
    }

    /// Whether no work uses the page but what `marks` covers.
    fn is_covered_by(&self, marks: &Marks<B>) -> bool {
        marks.covers(&self.marks) && self.page.epoch <= marks.epoch_of(&self.home.users)
    }
}

/// The pending pages. Any thread may add one, or make those idle whose work has passed.
#[derive_where::derive_where(Default)]
pub(crate) struct Pending<B: Backing> {
    queue: Mutex<Queue<B>>,
    /// For those that are kept with their streams instead.
    pub batches: Batches,
}

/// A pending page as it was seen, with its place in the queue and all the work that may use it.
pub(crate) struct Found<B: Backing> {
    pub index: usize,
    pub page: Page,
    pub users: Marks<B>,
}

#[derive_where::derive_where(Default)]
struct Queue<B: Backing> {
    /// Oldest first.
    pages: VecDeque<DroppedPage<B>>,
    /// Covers the marks of all the pages.
    marks: Marks<B>,
    /// The progress of `marks` when no page was found ready. Until it changes, none can be.
    checked_at: Option<u128>,
}

impl<B: Backing> Pending<B> {
    pub fn push(&self, dropped: DroppedPage<B>, from: Place) {
        let mut queue = self.queue.lock();
        dropped.home.cache.count_move(&dropped.page, from, Place::Pending);
        queue.push(dropped);
    }

    #[cfg(any(test, fuzzing))]
    pub fn bytes(&self) -> usize {
        self.queue.lock().bytes()
    }

    pub fn addresses(&self) -> Vec<Range<u64>> {
        let addresses = |page: &Page| page.address..page.address + page.size as u64;
        self.queue.lock().pages.iter().map(|dropped| addresses(&dropped.page)).collect()
    }

    /// The work that must pass for all the pages to become idle.
    pub fn marks(&self) -> Marks<B> {
        self.queue.lock().marks.clone()
    }

    /// The work that must pass for the oldest `bytes` to become idle, of the pages whose marks are
    /// `wanted`; `None` if there are fewer. If some bytes are `tolerated`, it is for all the others,
    /// and `None` if there are none.
    pub fn oldest(
        &self,
        mut bytes: usize,
        tolerated: usize,
        wanted: impl Fn(&Marks<B>) -> bool,
    ) -> Option<Marks<B>> {
        let (queue, mut marks) = (self.queue.lock(), Marks::default());
        if tolerated > 0 {
            bytes = bytes.max(queue.bytes().checked_sub(tolerated).filter(|more| *more > 0)?);
        }
        for dropped in queue.pages.iter().filter(|dropped| wanted(&dropped.marks)) {
            marks.merge(&dropped.marks);
            bytes = bytes.saturating_sub(dropped.page.size);
            if bytes == 0 {
                return Some(marks);
            }
        }
        None
    }

    /// Takes in a stream's [batch](crate::cache::Cache::batch), which counts as pending already.
    pub fn take_batch(&self, home: &Arc<StreamState<B>>) {
        let mut queue = self.queue.lock();
        for page in home.cache.lock().batch.drain(..) {
            let marks = Marks::one(&home.users, page.epoch);
            queue.push(DroppedPage { page, home: Arc::clone(home), marks });
        }
    }

    /// The work that another stream must come after to use all the pages.
    pub fn users(&self) -> Marks<B> {
        let mut users = Marks::default();
        self.queue.lock().pages.iter().for_each(|dropped| dropped.add_users_to(&mut users));
        users
    }

    /// The first page that `fits`, from the index `from` on.
    pub fn find(&self, from: usize, fits: impl Fn(&Page) -> bool) -> Option<Found<B>> {
        let (queue, mut users) = (self.queue.lock(), Marks::default());
        let mut rest = queue.pages.iter().enumerate().skip(from);
        let (index, dropped) = rest.find(|(_, dropped)| fits(&dropped.page))?;
        dropped.add_users_to(&mut users);
        Some(Found { index, page: Page { ..dropped.page }, users })
    }

    /// Takes out a page that was found, unless another thread has made any idle since. It may even
    /// have been dropped again, with later users.
    pub fn take(&self, index: usize, page: &Page, users: &Marks<B>) -> Option<Page> {
        let mut queue = self.queue.lock();
        let there = queue.pages.get(index)?;
        let is_same = there.page.address == page.address && there.is_covered_by(users);
        is_same.then(|| queue.pages.remove(index)).flatten().map(|dropped| dropped.page)
    }

    /// Takes out the pages that no work uses but what `marks` covers.
    pub fn take_covered_by(&self, marks: &Marks<B>) -> VecDeque<DroppedPage<B>> {
        let is_covered = |dropped: &DroppedPage<B>| dropped.is_covered_by(marks);
        let mut queue = self.queue.lock();
        let taken;
        (taken, queue.pages) = queue.pages.drain(..).partition::<VecDeque<_>, _>(is_covered);
        taken
    }

    /// Asks the driver what has passed, and then does [`return_passed`](Self::return_passed).
    pub fn poll(&self, driver: &Driver<B>) -> Result<()> {
        let polled = self.marks().poll(driver);
        self.return_passed();
        polled
    }

    /// Puts the pages whose marks are known to have passed back in their streams' caches.
    pub fn return_passed(&self) {
        // Held throughout, so that a thread that is short of memory finds each page here or there.
        let mut queue = self.queue.lock();
        for DroppedPage { page, home, .. } in queue.take_passed() {
            home.cache.enter().put(page, Place::Pending);
        }
    }
}

impl<B: Backing> Queue<B> {
    fn push(&mut self, dropped: DroppedPage<B>) {
        self.marks.merge(&dropped.marks);
        if dropped.marks.have_passed() {
            self.checked_at = None;
        }
        self.pages.push_back(dropped);
    }

    fn bytes(&self) -> usize {
        self.pages.iter().map(|dropped| dropped.page.size).sum()
    }

    fn take_passed(&mut self) -> Vec<DroppedPage<B>> {
        let mut passed = Vec::new();
        if self.marks.streams() == 1 && !self.marks.have_passed() {
            // One stream's pages pass in order, so a deep queue need not be looked through.
            let oldest = || self.pages.pop_front_if(|dropped| dropped.marks.have_passed());
            return std::iter::from_fn(oldest).collect();
        }
        if self.checked_at == Some(self.marks.progress()) && !self.pages.is_empty() {
            return passed;
        }
        // Noted first, so that a fence that passes during the look causes another look.
        self.checked_at = Some(self.marks.progress());
        let mut marks = Marks::default();
        for dropped in std::mem::take(&mut self.pages) {
            if dropped.marks.have_passed() {
                passed.push(dropped);
            } else {
                marks.merge(&dropped.marks);
                self.pages.push_back(dropped);
            }
        }
        // Progress is a sum over the streams, so with fewer streams it cannot be compared.
        self.checked_at = self.checked_at.filter(|_| marks.streams() == self.marks.streams());
        self.marks = marks;
        passed
    }
}
