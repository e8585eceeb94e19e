//! The slow path of a request, from a second look in the cache to running out of memory.
//!
//! [`find_page`] is the way in, and [`SourceLock::climb`] is the ladder. A *miss* here is a
//! request that its stream's cache cannot serve. The statistics count it as one only if it then
//! takes new or moved memory from the driver.

use super::{Core, SourceLock, sweep};
use crate::backing::{Backing, Result};
use crate::cache::{Page, Request};
use crate::config::CrossStream;
use crate::error::{Error, OutOfMemory};
use crate::source::{Miss, Outcome, Rung};
use crate::stream::StreamState;
use crate::sync::Arc;
use crate::timeline::Epoch;

/// The most climbs for one request. There may seem to be bytes enough when rounding rules the
/// request out, and with other threads busy it would then be tried for ever.
const MAX_CLIMBS: usize = 100;

/// The misses that must have queued for the source lock before it counts as contended. A few may
/// just have met a sweep or some growth.
const CONTENDED: u32 = 32;

/// How many misses have had to queue for the source lock.
///
/// Streams share idle memory under that lock, and one that has lost memory soon misses in turn.
/// That is cheap until threads queue. While they do, each stream grows into memory of its own.
#[derive(Default)]
pub(super) struct Contention {
    this_sweep_period: u32,
    last_sweep_period: u32,
}

impl Contention {
    pub fn start_sweep_period(&mut self) {
        self.last_sweep_period = std::mem::take(&mut self.this_sweep_period);
    }

    fn is_high(&self) -> bool {
        self.this_sweep_period.saturating_add(self.last_sweep_period) >= CONTENDED
    }
}

/// A page by any means but the reclaim hook; `None` if the pool can make no room.
pub(super) fn find_page<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>, Error> {
    // The fast path also gives up when a lock is busy or upkeep is due, so this may yet be a hit.
    loop {
        let mut cache = stream.cache.enter();
        if let Some(page) = cache.hit(request) {
            return Ok(Some(page));
        }
        if cache.until_upkeep > 0 {
            cache.note_miss(request);
            break;
        }
        drop(cache);
        sweep::upkeep(core, stream)?;
    }
    if core.driver.properties.host_visible
        && let Some(page) = reuse_pending(core, stream, request)?
    {
        return Ok(Some(page));
    }
    let mut lock = SourceLock::try_new(core).unwrap_or_else(|| {
        let mut lock = SourceLock::new(core);
        let queued = &mut lock.state.contention.this_sweep_period;
        *queued = queued.saturating_add(1);
        lock
    });
    let page = lock.serve(stream, request)?;
    drop(lock);
    core.scopes.fence_for_capture(&core.driver, &stream.timeline);
    Ok(page)
}

/// Every dropped page of host-visible memory is pending at first, so this is its usual way to be
/// reused. That is why it does without the source lock.
fn reuse_pending<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>> {
    let Core { driver, pending, budget, .. } = core;
    let reuse = || stream.cache.enter().reuse_idle(request);
    // The stream's own pages first: the rest take calls on streams that other threads are using.
    let own = pending.marks().epoch_of(&stream.timeline);
    stream.timeline.has_passed(driver, own)?;
    pending.return_passed();
    let mut page = reuse();
    let waits_for_others = || pending.marks().streams() > usize::from(own > Epoch::PAST);
    if page.is_none() && waits_for_others() {
        pending.poll(driver)?;
        page = reuse();
    }
    if page.is_some() || !budget.may_wait() {
        return Ok(page);
    }
    // A CPU that runs ahead of the device would take memory without end, so it waits once the pending
    // bytes alone exceed the budget. It can still fill some while the device reads others.
    let (peak, usage) = core.streams.totals(|t| (t.recent_peak_with(request.bytes), t.usage()));
    let allowed = budget.for_peak(peak).max(budget.idle_allowance);
    if usage.pending.now <= allowed {
        return Ok(None);
    }
    core.unscoped.retry_wait(core.env())?;
    pending.marks_beyond(allowed).wait_for_reachable(driver)?;
    pending.poll(driver)?;
    Ok(reuse())
}

impl<B: Backing> SourceLock<'_, B> {
    /// Climbs the ladder until a climb succeeds, or proves that there is no room.
    ///
    /// Other threads take and drop pages meanwhile, so a climb can find each page in use just when
    /// it looks. It is repeated while there are bytes enough, until two climbs in a row end with
    /// the same hits and live bytes. Without the source lock, other threads change only those.
    fn serve(&mut self, stream: &StreamState<B>, request: Request) -> Result<Option<Page>> {
        let (env, mut last_seen) = (self.env, None);
        for _ in 0..MAX_CLIMBS {
            if let Some(page) = self.climb(stream, request)? {
                return Ok(Some(page));
            }
            let (usage, kept) =
                env.streams.totals(|totals| (totals.usage(), totals.kept_for_graphs()));
            let most = env.ceiling.attainable(env.driver, usage.reserved.now)?;
            let could_fit = most.saturating_sub(usage.live.now + kept) >= request.size;
            let seen = Some((usage.hits, usage.live.now));
            if !could_fit || std::mem::replace(&mut last_seen, seen) == seen {
                break;
            }
        }
        Ok(None)
    }

    /// The ladder: it has the source try one [`Rung`] after another until one serves.
    fn climb(&mut self, stream: &StreamState<B>, request: Request) -> Result<Option<Page>> {
        // Pending pages whose work has passed go back to their caches, maybe to this stream's.
        self.env.pending.poll(self.env.driver)?;
        if let Some(page) = stream.cache.enter().reuse_idle(request) {
            return Ok(Some(page));
        }
        let (miss, bytes) = (Miss::new(self.env, stream, request), request.bytes);
        let mut rung = if self.state.contention.is_high() { Rung::GrowApart } else { Rung::Reuse };
        loop {
            rung = match (rung, self.state.source.try_rung(rung, &miss)?) {
                (_, Outcome::Served(page)) => return Ok(Some(page)),
                (Rung::GrowApart, _) => Rung::Reuse,
                (Rung::Reuse, _) => Rung::Grow,
                (Rung::Grow, Outcome::NeedsMore(n)) => match self.env.budget.cross_stream {
                    CrossStream::Wait | CrossStream::Throttle => Rung::Wait(n),
                    CrossStream::Poll => Rung::Poll(n),
                    CrossStream::Grow => Rung::GrowPastBudget(n),
                },
                (Rung::Wait(_) | Rung::Poll(_), Outcome::NeedsMore(n)) => Rung::GrowPastBudget(n),
                // The ceiling or the device had no room, so more of the budget would not help.
                (Rung::Grow | Rung::Wait(_) | Rung::Poll(_) | Rung::GrowPastBudget(_), _) => {
                    tracing::info!(bytes, "no room to grow; giving up cached memory");
                    Rung::Squeeze
                }
                (Rung::Squeeze, _) => {
                    self.core.wait_for_pending()?;
                    Rung::LastResort
                }
                (Rung::LastResort, _) => return Ok(None),
            };
        }
    }

    /// The report for a request that has just found no room, with the causes that a miss can find.
    pub fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let report = self.core.out_of_memory(requested);
        let is_capturing =
            |of: &Arc<StreamState<B>>| of.timeline.is_capturing(self.env.driver) == Ok(true);
        let has_idle = report.cached + report.pending > 0;
        let in_capture = has_idle && self.env.streams.all().iter().any(is_capturing);
        OutOfMemory { lacks_addresses: self.state.source.lacks_addresses(), in_capture, ..report }
    }
}
