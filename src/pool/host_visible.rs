//! The reuse of host-visible memory.
//!
//! The CPU is not ordered by any stream, so each dropped page is pending until a fence has passed,
//! and its usual way to be reused does without the source lock. The driver makes one fence at a
//! time. So while threads meet there, a stream's small pages share one fence for each *batch*.

use super::{Core, SourceLock};
use crate::backing::{Backing, Counter, Result};
use crate::cache::{Page, Request};
use crate::config::CrossStream;
use crate::size::KIB;
use crate::source::{Holder, Miss, Outcome, Rung};
use crate::stats::Place;
use crate::stream::StreamState;
use crate::sync::{AtomicU64, Ordering};
use crate::timeline::Epoch;

const BATCH_PAGES: usize = 32;
/// With this, a batch holds back no more than one of the driver's blocks.
const MAX_BATCHED_PAGE: usize = 64 * KIB;
/// The batches that are made after the last time that two threads met.
const BATCHES_AFTER_MEETING: u64 = 256;

/// Tells when several threads record fences at once.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Crowding {
    in_driver: AtomicU64,
    batches_left: Counter,
}

impl Crowding {
    /// Runs calls on fences, and notes it if another thread is in such calls too.
    pub fn watch<T>(&self, calls: impl FnOnce() -> T) -> T {
        if self.in_driver.fetch_add(1, Ordering::Relaxed) > 0 {
            self.batches_left.set(BATCHES_AFTER_MEETING);
        }
        let outcome = calls();
        self.in_driver.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Puts the page of a buffer that only `stream` used into its batch, or else gives it back.
    pub fn batch<B: Backing>(
        &self,
        stream: &StreamState<B>,
        page: Page,
        from: Place,
    ) -> Option<Page> {
        if self.batches_left.get() == 0 || page.size > MAX_BATCHED_PAGE || stream.fence_at_drop {
            return Some(page);
        }
        let mut cache = stream.cache.enter();
        if cache.batch.len() >= 2 * BATCH_PAGES {
            return Some(page);
        }
        cache.counters.rows(page.bucket).shift(page.size, from, Place::Pending);
        cache.batch.push(page);
        None
    }
}

/// A page for a request that found its bucket empty; `None` if it must climb the ladder.
pub(super) fn reuse<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>> {
    if let Some(page) = fill_or_reuse_batch(core, stream, request)? {
        return Ok(Some(page));
    }
    let Core { driver, pending, .. } = core;
    let reuse = || stream.cache.enter().reuse_idle(request);
    // The stream's own pages first: the rest take calls on streams that other threads are using.
    let own = pending.marks().epoch_of(&stream.users);
    stream.users.has_passed(driver, own)?;
    pending.return_passed();
    let mut page = reuse();
    let waits_for_others = || pending.marks().streams() > usize::from(own > Epoch::PAST);
    if page.is_none() && waits_for_others() {
        pending.poll(driver)?;
        page = reuse();
    }
    if page.is_none() && wait_if_far_ahead(core, request)? {
        pending.poll(driver)?;
        page = reuse();
    }
    Ok(page)
}

/// Grows the pool while the stream's batch is short, and reuses the batch once it is full.
fn fill_or_reuse_batch<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>> {
    let cache = stream.cache.lock();
    let (pages, Some(latest)) = (cache.batch.len(), cache.batch.last().map(|page| page.epoch))
    else {
        return Ok(None);
    };
    drop(cache);
    if pages < BATCH_PAGES
        && request.size <= MAX_BATCHED_PAGE
        && let Some(mut lock) = SourceLock::try_new(core)
    {
        // Another miss may just have taken the batch, and found the cache empty.
        drop(stream.cache.enter());
        let miss = Miss::new(core.env(), stream, request);
        if let Outcome::Served(page) = lock.state.source.try_rung(Rung::Grow, &miss)? {
            return Ok(Some(page));
        }
    }
    let left = &core.crowding.batches_left;
    left.set(left.get().saturating_sub(1));
    core.crowding.watch(|| stream.users.has_passed(&core.driver, latest))?;
    let (passed, mut cache) = (stream.users.passed(), stream.cache.enter());
    let mut batch = std::mem::take(&mut cache.batch);
    batch
        .extract_if(.., |page| page.epoch <= passed)
        .for_each(|page| cache.put(page, Place::Pending));
    cache.batch = batch;
    Ok(cache.reuse_idle(request))
}

/// A CPU that runs ahead of the device would take memory without end, so it waits once the pending
/// bytes alone exceed the budget. It can still fill some pages while the device reads others.
fn wait_if_far_ahead<B: Backing>(core: &Core<B>, request: Request) -> Result<bool> {
    let Core { driver, pending, budget, throttle, .. } = core;
    let (peak, usage) =
        core.streams.recent_totals(|t| (t.recent_peak_with(request.bytes), t.usage()));
    let (allowed, reserved) =
        (budget.for_peak(peak).max(budget.idle_allowance), usage.reserved.now);
    let waits = match budget.cross_stream {
        CrossStream::Wait => true,
        CrossStream::Throttle => throttle.applies_at(reserved + request.size),
        CrossStream::Grow | CrossStream::Poll => false,
    };
    if !waits || usage.pending.now <= allowed {
        return Ok(false);
    }
    core.unscoped.retry_wait(core.env())?;
    let oldest = pending.marks_beyond(allowed);
    if budget.may_wait() || core.streams.needs_device_waits() {
        oldest.wait_for_reachable(driver)?;
    } else {
        throttle.wait(driver, &Holder::new(oldest, request.size, reserved))?;
    }
    Ok(true)
}
