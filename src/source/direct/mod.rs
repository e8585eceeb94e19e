//! The direct source: each page is one driver allocation.
//!
//! All its idle memory lies in the streams' buckets, as whole pages. A miss borrows a page from the
//! same bucket of another stream, or allocates one and frees idle pages to stay within the budget.
//! [Pinned memory](pinned) has some rules of its own.
//!
//! It suits any backing, and the driver's own IPC handles. But an idle page cannot be cut or
//! joined, so with varying shapes a direct pool costs either memory or driver time.

mod allocations;
mod borrow;
mod free_queue;
mod pinned;

use std::ops::Range;

use self::allocations::Allocations;
use self::borrow::borrow;
use self::free_queue::FreeQueue;
use super::{Borrow, Effort, Env, Held, Miss, Opened, Outcome, PageSource};
use crate::backing::{Backing, BackingError, Change, MemoryKind, Properties, Result, if_room};
use crate::cache::{Aging, Cache, Page, Request};
use crate::config::Source;
use crate::policy::tuning::DIRECT_WASTE;
use crate::stats::{Count, Place, Totals};
use crate::sync::Arc;
use crate::timeline::{Epoch, Timeline};

pub(super) struct Direct<B: Backing> {
    allocations: Arc<Allocations>,
    free_queue: FreeQueue<B>,
    /// Set once a large allocation has come back less aligned than the granule.
    always_pad: bool,
    is_pinned: bool,
}

impl<B: Backing> PageSource<B> for Direct<B> {
    fn serve(&mut self, miss: &Miss<'_, B>) -> Result<Outcome<B>> {
        let Miss { env, stream, request, .. } = *miss;
        // An idle page of the same bucket, or for pinned memory a larger one, that needs no wait.
        if let Some(page) = borrow(miss, miss.streams(), Borrow::IfPassed)? {
            return Ok(Outcome::Served(page));
        }
        if self.is_pinned
            && let Some(page) = pinned::take_oversized(miss)?
        {
            return Ok(Outcome::Served(page));
        }
        // Past the budget, a wait for queued work that holds such a page. Else idle pages make room.
        let excess = excess(miss);
        if excess > 0 {
            if let Some(holder) = env.throttle.choose(miss, excess, Held::default()) {
                return Ok(Outcome::WaitFor(holder));
            }
            tracing::debug!(excess, "over the waste budget");
            let more = excess.saturating_sub(self.free_queue.bytes());
            if !self.is_pinned {
                self.empty_buckets(env, miss.streams(), more, Some(request));
            } else if let Some(page) = pinned::make_room(miss, &mut self.free_queue, more)? {
                return Ok(Outcome::Served(page));
            }
        }
        let has_outgrown = self.is_pinned && pinned::give_up_outgrown(miss, &mut self.free_queue);
        if excess > 0 || has_outgrown {
            self.free_queue.free_for(env, &stream.timeline)?;
        }
        // A new page.
        if let Some(page) = self.grow(miss, affordable_size(miss))? {
            return Ok(Outcome::Served(page));
        }
        // Memory has run out. It frees what is queued anyway, then enough for the request, then all.
        Ok(self.free_and_retry(miss, &[0, request.size, usize::MAX])?.into())
    }

    fn grow_apart(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        if excess(miss) > 0 { Ok(None) } else { self.grow(miss, affordable_size(miss)) }
    }

    fn last_resort(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        self.free_and_retry(miss, &[usize::MAX])
    }

    fn take_back(&mut self, page: Page, cache: &mut Cache, users: &Arc<Timeline<B>>) {
        self.free_queue.push(page, Place::Bucket, cache, users);
    }

    fn release_idle(&mut self, env: Env<'_, B>, bytes: usize, effort: Effort) -> Result<()> {
        self.empty_buckets(env, env.streams.active(), bytes, None);
        match effort {
            Effort::Background => self.free_queue.free_in_background(env),
            Effort::Quick | Effort::Thorough => self.free_queue.free_all(env),
        }
    }

    fn release_passed(&mut self, env: Env<'_, B>) -> Result<()> {
        if !env.driver.frees_without_blocking() {
            return Ok(());
        }
        self.free_queue.free_in_background(env)
    }

    fn placed(&self) -> Vec<Range<u64>> {
        self.allocations.all()
    }

    fn leaving_bytes(&self) -> usize {
        self.free_queue.bytes()
    }

    fn sweep(&mut self, env: Env<'_, B>, _: &mut Aging, _: bool) -> Result<()> {
        let freed = self.free_queue.free_in_background(env);
        freed.and(self.free_queue.release_stream_ordered(env.driver, false))
    }

    fn finish_trim(&mut self, env: Env<'_, B>) -> Result<()> {
        self.free_queue.release_stream_ordered(env.driver, true)
    }

    #[cfg(any(test, fuzzing))]
    fn check_invariants(&self, _: usize) -> (usize, usize) {
        (0, self.free_queue.bytes())
    }
}

impl<B: Backing> Direct<B> {
    pub fn open(&Properties { granule, kind, .. }: &Properties) -> Opened<B> {
        let allocations = Arc::new(Allocations::new(granule));
        let free_queue = FreeQueue::new(Arc::clone(&allocations));
        Opened {
            pages: Arc::<Allocations>::clone(&allocations),
            source: Box::new(Self {
                allocations,
                free_queue,
                always_pad: false,
                is_pinned: kind == MemoryKind::Pinned,
            }),
            kind: Source::Direct,
            granule,
            max_bucket_page: usize::MAX,
            // Of equally suspect pages the smallest is taken, so finer buckets only share less.
            buckets_per_doubling: 1,
            least_waste: DIRECT_WASTE,
        }
    }

    /// Frees each amount of idle bytes in turn, and after each tries for the smallest page.
    #[cold]
    fn free_and_retry(&mut self, miss: &Miss<'_, B>, amounts: &[usize]) -> Result<Option<Page>> {
        for &bytes in amounts {
            self.empty_buckets(miss.env, miss.env.streams.active(), bytes, Some(miss.request));
            self.free_queue.free_all(miss.env)?;
            if let Some(page) = borrow(miss, miss.env.streams.active(), Borrow::AfterWait)? {
                return Ok(Some(page));
            }
            if let Some(page) = self.grow(miss, miss.request.size)? {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    /// A new page of `size` bytes, or `None` if the ceiling or the device has no room for it.
    fn grow(&mut self, miss: &Miss<'_, B>, size: usize) -> Result<Option<Page>> {
        let &Miss { env, stream, request: Request { bucket, .. }, .. } = miss;
        let (headroom, policy) = (env.headroom()?, &env.streams.policy);
        let alignment = policy.classes.alignment;
        let bytes = self.padded(&env.driver.properties, size, alignment);
        if !self.allocations.may_fit(bytes, headroom) {
            return Ok(None);
        }
        let allocated = if_room(env.driver.timed(|| allocate(miss, bytes)))?;
        let Some((base, epoch)) = allocated else { return Ok(None) };
        let address = base.next_multiple_of(alignment as u64);
        let misaligned = address - base > (bytes - size) as u64;
        tracing::debug!(bytes, address, "driver allocation");
        let page = policy.new_page(if misaligned { base } else { address }, size, bucket);
        let add =
            |totals: &mut Totals| self.allocations.add(&page, base, bytes, &mut totals.counters);
        let cost = env.streams.aggregator.with(add);
        env.driver.watchers.tell(Change::Reserved(cost));
        env.driver.watchers.tell(Change::Placed(base..base + bytes as u64));
        if cost <= headroom && !misaligned {
            let mut cache = stream.cache.enter();
            return Ok(Some(cache.begin_buffer(page, miss.request, Place::Driver, Count::Misses)));
        }

        // The driver did not pack or align it as it usually does, so it goes straight back.
        let page = Page { epoch, ..page };
        let (queue, user) = (&mut self.free_queue, env.streams.last_users(stream));
        stream.cache.visit(|cache| queue.push(page, Place::Driver, cache, user));
        self.free_queue.free_all(env)?;
        if !misaligned {
            return Ok(None);
        }
        if std::mem::replace(&mut self.always_pad, true) {
            let problem = format!("the backing gave {base:#x}, less aligned than it promises");
            return Err(BackingError::Failed(problem));
        }
        self.grow(miss, size)
    }

    /// The bytes to ask for so that an aligned page of `size` is sure to lie within them.
    fn padded(&self, properties: &Properties, size: usize, alignment: usize) -> usize {
        let owns_granules = size > properties.granule / 2 && !self.always_pad;
        let given = properties.alignment.max(if owns_granules { properties.granule } else { 1 });
        size + alignment.saturating_sub(given)
    }
}

/// A driver allocation, in stream order if it can be, and the epoch from which its memory is there.
fn allocate<B: Backing>(miss: &Miss<'_, B>, bytes: usize) -> Result<(u64, Epoch)> {
    let (driver, timeline) = (miss.env.driver, &miss.stream.timeline);
    let ordered = driver.stream_order().zip(timeline.stream().ok());
    match ordered.map(|(ordered, stream)| ordered.allocate_on(bytes, stream)) {
        None | Some(Err(BackingError::Capturing)) => {
            Ok((driver.backing.allocate(bytes)?, Epoch::PAST))
        }
        Some(base) => Ok((base?, miss.stream.users.now())),
    }
}

/// The idle bytes that would have to go for a new page to stay within the waste budget. With no
/// more idle than the allowance it is 0, even past the budget.
fn excess<B: Backing>(miss: &Miss<'_, B>) -> usize {
    let (budget, usage) =
        (miss.env.budget, miss.env.streams.recent_totals(|totals| totals.usage()));
    let spare = (usage.cached.now + usage.pending.now).saturating_sub(budget.idle_allowance);
    (usage.reserved.now + miss.page_size).saturating_sub(miss.budget()).min(spare)
}

/// The size of a new page: the bucket's expected size only while the budget has room for that.
fn affordable_size<B: Backing>(miss: &Miss<'_, B>) -> usize {
    let Env { budget, streams, .. } = miss.env;
    let most = miss.budget().saturating_add(budget.idle_allowance);
    if streams.reserved() + miss.page_size <= most {
        return miss.page_size;
    }
    streams.policy.classes.page_size(miss.request.size)
}
