//! Reuse of a whole page that another stream had last.

use smallvec::SmallVec;

use crate::backing::{Backing, Result, unless_capturing};
use crate::cache::{IdlePages, Page};
use crate::source::{Borrow, Miss};
use crate::stats::Place;
use crate::stream::{Found, Snapshot, StreamState};

/// Serves a miss with a page of its bucket: a pending one, or an idle one of `others`.
pub(super) fn borrow<B: Backing>(
    miss: &Miss<'_, B>,
    others: Snapshot<B>,
    terms: Borrow,
) -> Result<Option<Page>> {
    let &Miss { env, stream, request, .. } = miss;
    // Drops go on during a miss, so the stream's own bucket may have a page by now.
    if let Some(page) = stream.cache.enter().reuse_idle(request) {
        return Ok(Some(page));
    }
    let reuse = |page, from| {
        // The page's last drop must be counted first, and may be that of a racing thread.
        env.streams.recent_totals(|_| ());
        stream.cache.enter().reuse(page, request, from)
    };
    for other in others.iter().filter(|other| other.serial() != stream.serial()) {
        let fitting: SmallVec<[_; 8]> = other.cache.lock().idle_for(request).collect();
        for idle in fitting {
            if let Some(page) = take_idle(miss, other, idle, terms)? {
                return Ok(Some(reuse(page, Place::Bucket)));
            }
        }
    }
    // The CPU may touch host-visible memory at once, and a wait on the device would not stop it.
    if env.driver.properties.host_visible {
        return Ok(None);
    }
    Ok(take_pending(miss, terms)?.map(|page| reuse(page, Place::Pending)))
}

/// Takes one of `owner`'s idle pages out of its bucket, if the miss may have it on these terms.
pub(super) fn take_idle<B: Backing>(
    miss: &Miss<'_, B>,
    owner: &StreamState<B>,
    idle: IdlePages,
    terms: Borrow,
) -> Result<Option<Page>> {
    let (driver, epoch) = (miss.env.driver, idle.epoch);
    let (theirs, ours) = (&owner.users, &miss.stream.timeline);
    let is_safe = if owner.serial() == miss.stream.serial() {
        true
    } else if terms == Borrow::AfterWait {
        unless_capturing(theirs.order_before(driver, epoch, ours))?.is_some()
    } else {
        epoch <= theirs.latest_before(ours) || theirs.has_passed(driver, epoch)?
    };
    // Its stream may have reused the page meanwhile, and dropped it with a later epoch.
    Ok(is_safe.then(|| owner.cache.lock().take_idle(idle, Some(epoch))).flatten())
}

fn take_pending<B: Backing>(miss: &Miss<'_, B>, terms: Borrow) -> Result<Option<Page>> {
    let &Miss { env, stream, request, .. } = miss;
    let fits = |page: &Page| page.bucket == request.bucket && page.size >= request.size;
    let mut from = 0;
    while let Some(Found { index, page, users }) = env.pending.find(from, fits) {
        if terms == Borrow::AfterWait {
            if unless_capturing(users.order_before(env.driver, &stream.timeline))?.is_none() {
                from = index + 1;
                continue;
            }
        } else if !users.are_before(&stream.timeline) {
            // Later pages were dropped later, so they are unlikely to be ready either.
            break;
        }
        return Ok(env.pending.take(index, &page, &users));
    }
    Ok(None)
}
