//! What a direct source does differently for pinned memory, whose price grows with its size.
//!
//! Varying sizes spread over more buckets than the budget can give pages to, and would have the
//! pool unpin one page to pin the next. Instead a request may take an *oversized* page, an idle one
//! of a higher bucket, and room is made by freeing the smallest pages. So the pool settles on a few
//! large pages that serve every size.
//!
//! Unlike an arena of host chunks, this needs no support from the driver. The hit counts in the
//! request's bucket, and the bytes in the page's.

use std::ops::Range;

use smallvec::SmallVec;

use super::borrow::{borrow, take_idle};
use super::free_queue::FreeQueue;
use crate::backing::{Backing, Result};
use crate::cache::{IdlePages, Page};
use crate::policy::tuning::{MAX_SMALL_PAGE, PINNED_OVERSHOOT, PINNED_OVERSIZE};
use crate::source::{Borrow, Miss};
use crate::stats::{Count, Place};
use crate::stream::{Found, Snapshot, StreamState};
use crate::sync::Arc;

/// Idle pages, each kind with the stream that has it.
type Candidates<'a, B> = SmallVec<[(&'a Arc<StreamState<B>>, IdlePages); 8]>;

/// Serves a miss with the smallest oversized page that needs no wait.
pub(super) fn take_oversized<B: Backing>(miss: &Miss<'_, B>) -> Result<Option<Page>> {
    let &Miss { env, stream, request, .. } = miss;
    let (streams, sizes) = (miss.streams(), sizes_that_serve(miss));
    let serves = |idle: &IdlePages| idle.bucket > request.bucket && sizes.contains(&idle.size);
    for (owner, idle) in smallest_first(&streams, serves) {
        let Some(mut page) = take_idle(miss, owner, idle, Borrow::IfPassed)? else { continue };
        // The page's last drop must be counted first, and may be that of a racing thread.
        env.streams.recent_totals(|_| ());
        page.suspicion.lower();
        // The page stays in its own bucket, so its bytes count there.
        let counters = &mut stream.cache.enter().counters;
        counters.rows(page.bucket).shift(page.size, Place::Bucket, Place::Buffer(request.bytes));
        counters.rows(request.bucket).count(Count::Hits);
        return Ok(Some(page));
    }
    Ok(None)
}

/// The sizes that an oversized page may have for this miss.
fn sizes_that_serve<B: Backing>(miss: &Miss<'_, B>) -> Range<usize> {
    let &Miss { env, stream, request, .. } = miss;
    // Small pages are cheap to pin, and a graph would keep the page.
    if !is_large(miss, request.size) || stream.timeline.stream().is_err() {
        return 0..0;
    }
    let slack = env.streams.recent_totals(|totals| {
        let usage = totals.usage();
        let counted = usage.live.now + usage.cached.now + usage.pending.now;
        usage.reserved.now.saturating_sub(counted + totals.kept_for_graphs())
    });
    // Slack is highest while live bytes are far below their peak, so it may be twice the waste
    // that the budget allows at the peak.
    let peak = miss.peak();
    let most_slack = miss.budget().saturating_sub(peak).saturating_mul(2);
    let by_budget = most_slack.saturating_sub(slack).saturating_add(request.bytes);
    // Should the buffer stay, the same peak must still fit beside it.
    let ceiling = env.ceiling.limit().unwrap_or(usize::MAX).min(env.driver.properties.capacity);
    let by_ceiling = ceiling.saturating_sub(peak + slack);
    request.size..(request.size * PINNED_OVERSIZE).min(by_budget).min(by_ceiling) + 1
}

/// Queues idle pages of `excess` bytes to be freed, unless a short wait gives a page for the miss.
pub(super) fn make_room<B: Backing>(
    miss: &Miss<'_, B>,
    queue: &mut FreeQueue<B>,
    excess: usize,
) -> Result<Option<Page>> {
    let streams = miss.streams();
    let mut pages = smallest_first(&streams, |idle| !idle.could_serve(miss.request));
    // A free would wait for the pending page's work too, and for all the rest.
    if !pages.is_empty() && miss.env.driver.properties.free_waits && await_pending(miss)? {
        let same_bucket = borrow(miss, miss.streams(), Borrow::IfPassed)?;
        if let Some(page) = same_bucket.map_or_else(|| take_oversized(miss), |p| Ok(Some(p)))? {
            return Ok(Some(page));
        }
    }
    // Small pages are the cheapest to pin again, but those that share a granule seldom free it.
    pages.sort_by_key(|(_, idle)| !is_large(miss, idle.size));
    give_up(miss, &pages, queue, excess);
    Ok(None)
}

/// Waits for a pending page that could serve the miss, and says whether there was one.
fn await_pending<B: Backing>(miss: &Miss<'_, B>) -> Result<bool> {
    let (&Miss { env, request, .. }, sizes) = (miss, sizes_that_serve(miss));
    let serves = |page: &Page| {
        page.bucket == request.bucket && page.size >= request.size || sizes.contains(&page.size)
    };
    let Some(Found { users: work, .. }) = env.pending.find(0, serves) else { return Ok(false) };
    env.throttle.wait_unless_conceded(env, work, request.size)?;
    env.pending.return_passed();
    Ok(true)
}

/// Queues the pages that the miss's new one can stand in for, as far as they pass the budget, and
/// says whether there are any. The idle allowance would keep them, though they have little to do.
pub(super) fn give_up_outgrown<B: Backing>(miss: &Miss<'_, B>, queue: &mut FreeQueue<B>) -> bool {
    let &Miss { env, request, .. } = miss;
    let most = miss.budget().max(env.budget.idle_allowance);
    let excess = (env.streams.reserved() + miss.page_size)
        .saturating_sub(most.saturating_add(queue.bytes()));
    let (streams, sizes) = (miss.streams(), request.size.div_ceil(PINNED_OVERSIZE)..request.size);
    let is_outgrown = |idle: &IdlePages| sizes.contains(&idle.size) && is_large(miss, idle.size);
    let pages = if excess > 0 { smallest_first(&streams, is_outgrown) } else { Candidates::new() };
    give_up(miss, &pages, queue, excess);
    !pages.is_empty()
}

/// Queues `pages` to be freed, in their order, until they make `excess` bytes.
fn give_up<B: Backing>(
    miss: &Miss<'_, B>,
    pages: &Candidates<'_, B>,
    queue: &mut FreeQueue<B>,
    mut excess: usize,
) {
    for &(owner, idle) in pages {
        // A page that could serve larger requests is not worth unpinning for a small excess.
        if excess == 0 || idle.size > miss.request.size && idle.size / PINNED_OVERSHOOT > excess {
            return;
        }
        owner.cache.visit(|cache| {
            while excess > 0
                && let Some(page) = cache.take_idle(idle, None)
            {
                excess = excess.saturating_sub(page.size);
                queue.push(page, Place::Bucket, cache, miss.env.streams.last_users(owner));
            }
        });
    }
}

fn smallest_first<B: Backing>(
    streams: &Snapshot<B>,
    wanted: impl Fn(&IdlePages) -> bool,
) -> Candidates<'_, B> {
    let mut pages = Candidates::new();
    for stream in streams {
        pages.extend(stream.cache.lock().idle().filter(&wanted).map(|idle| (stream, idle)));
    }
    pages.sort_by_key(|(_, idle)| idle.size);
    pages
}

/// Whether such a page takes long to pin, and has its granules to itself.
fn is_large<B: Backing>(miss: &Miss<'_, B>, size: usize) -> bool {
    size > MAX_SMALL_PAGE.max(miss.env.driver.properties.granule / 2)
}
