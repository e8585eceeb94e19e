//! Batches: pending pages of one stream that share a fence.
//!
//! Each dropped page of host-visible memory is pending until a fence has passed, and the driver
//! records one fence at a time. So while threads meet there, a stream keeps its small pages in a
//! batch, grows until that is full, and then records one fence for them all.

use super::StreamState;
use crate::backing::{Backing, Counter, Driver, Result, log_failure};
use crate::cache::{Page, Request};
use crate::policy::tuning::{BATCH_PAGES, BATCHES_AFTER_MEETING, MAX_TINY_PAGE};
use crate::stats::Place;
use crate::sync::{AtomicU64, Ordering};

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Batches {
    /// The threads that are in calls on fences.
    in_driver: AtomicU64,
    /// How many more batches to make, unless two threads meet again.
    left: Counter,
}

impl Batches {
    /// Runs calls on fences, and notes it if another thread is in such calls too.
    pub fn watch<T>(&self, calls: impl FnOnce() -> T) -> T {
        if self.in_driver.fetch_add(1, Ordering::Relaxed) > 0 {
            self.left.set(BATCHES_AFTER_MEETING);
        }
        let outcome = calls();
        self.in_driver.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Whether a page that only `stream` has used should go into its batch.
    pub fn wants<B: Backing>(&self, stream: &StreamState<B>, page: &Page) -> bool {
        self.left.get() > 0 && page.size <= MAX_TINY_PAGE && !stream.fence_at_drop
    }

    /// A stream with pages to spare never misses, so a drop fences each batch that has become full.
    pub fn push<B: Backing>(
        &self,
        driver: &Driver<B>,
        of: &StreamState<B>,
        page: Page,
        from: Place,
    ) {
        let mut cache = of.cache.enter();
        cache.counters.rows(page.bucket).shift(page.size, from, Place::Pending);
        cache.batch.push(page);
        let is_full = cache.batch.len().is_multiple_of(BATCH_PAGES);
        drop(cache);
        if is_full {
            log_failure(self.return_passed(driver, of));
        }
    }

    /// Whether a new page for `request` would help to fill the stream's batch.
    pub fn is_filling<B: Backing>(&self, stream: &StreamState<B>, request: Request) -> bool {
        request.size <= MAX_TINY_PAGE && (1..BATCH_PAGES).contains(&stream.cache.lock().batch.len())
    }

    /// Fences the stream's batch, and makes those of its pages idle whose work has passed.
    pub fn return_passed<B: Backing>(&self, driver: &Driver<B>, of: &StreamState<B>) -> Result<()> {
        let Some(latest) = of.cache.lock().batch.last().map(|page| page.epoch) else {
            return Ok(());
        };
        self.left.set(self.left.get().saturating_sub(1));
        self.watch(|| of.users.has_passed(driver, latest))?;
        let passed = of.users.passed();
        let mut cache = of.cache.enter();
        let mut batch = std::mem::take(&mut cache.batch);
        for page in batch.extract_if(.., |page| page.epoch <= passed) {
            cache.put(page, Place::Pending);
        }
        cache.batch = batch;
        Ok(())
    }
}
