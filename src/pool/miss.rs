//! The slow path of a request, from a second look in the cache to running out of memory.
//!
//! [`find_page`] is the way in, and [`SourceLock::climb`] is the ladder. A *miss* here is a
//! request that its stream's cache cannot serve. The statistics count it as one only if it then
//! takes new or moved memory from the driver.

use super::{Core, SourceLock, host_visible, sweep};
use crate::backing::{Backing, Result};
use crate::cache::{Page, Request, Suspicion};
use crate::config::CrossStream;
use crate::error::{Error, OutOfMemory};
use crate::source::{Env, Holder, Miss, Outcome, Rung};
use crate::stream::StreamState;
use crate::timeline::Waited;

/// The most climbs for one request. There may seem to be bytes enough when rounding rules the
/// request out, and with other threads busy it would then be tried for ever.
const MAX_CLIMBS: usize = 100;

/// The most waits of one request under a throttle. Other threads may take what each wait frees.
const MAX_WAITS: usize = 100;

/// The misses that must have queued for the source lock before it counts as contended. A few may
/// just have met a sweep or some growth.
const CONTENDED: u32 = 32;

/// For how many sweep periods it is remembered that several threads have missed at once.
const THREADS_REMEMBERED: u8 = 64;

/// How many misses have had to queue for the source lock.
///
/// Streams share idle memory under that lock, and one that has lost memory soon misses in turn.
/// That is cheap until threads queue. While they do, each stream grows into memory of its own.
#[derive(Default)]
pub(super) struct Contention {
    this_sweep_period: u32,
    last_sweep_period: u32,
    /// The sweep periods left before it is forgotten that several misses have queued.
    remembered: u8,
}

impl Contention {
    pub fn start_sweep_period(&mut self) {
        self.last_sweep_period = std::mem::take(&mut self.this_sweep_period);
        self.remembered = self.remembered.saturating_sub(1);
    }

    fn note_queued(&mut self) {
        self.this_sweep_period = self.this_sweep_period.saturating_add(1);
        if self.this_sweep_period.saturating_add(self.last_sweep_period) >= CONTENDED / 4 {
            self.remembered = THREADS_REMEMBERED;
        }
    }

    fn is_high(&self) -> bool {
        self.this_sweep_period.saturating_add(self.last_sweep_period) >= CONTENDED
    }
}

/// A page for a new buffer.
pub(super) struct Found {
    pub page: Page,
    /// Whether it is the common cache's, and only [lent](super::lending).
    pub is_lent: bool,
}

impl Found {
    pub fn own(page: Page) -> Self {
        Self { page, is_lent: false }
    }
}

/// A page by any means but the reclaim hook; `None` if the pool can make no room.
pub(super) fn find_page<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
    may_spill: bool,
) -> Result<Option<Found>, Error> {
    // The fast path also gives up when a lock is busy or upkeep is due, so this may yet be a hit.
    loop {
        let mut cache = stream.cache.enter();
        if let Some(page) = cache.hit(request) {
            return Ok(Some(Found::own(page)));
        }
        if cache.until_upkeep > 0 {
            cache.note_miss(request);
            break;
        }
        drop(cache);
        sweep::upkeep(core, stream)?;
    }
    if core.driver.properties.host_visible
        && let Some(page) = host_visible::reuse(core, stream, request)?
    {
        return Ok(Some(Found::own(page)));
    }
    core.lending.iter().for_each(|lending| lending.note_miss(stream));
    if let Some(lent) = lend(core, stream, request) {
        return Ok(Some(lent));
    }
    let mut waits_left =
        if core.budget.cross_stream == CrossStream::Throttle { MAX_WAITS } else { 0 };
    let page = loop {
        let mut lock = SourceLock::try_new(core).unwrap_or_else(|| {
            let mut lock = SourceLock::new(core);
            lock.state.contention.note_queued();
            lock
        });
        let reserved = core.streams.reserved();
        let holder = match lock.serve(stream, request, waits_left > 0)? {
            Climb::Served(page) => {
                lock.note_growth_from(reserved);
                break Some(page);
            }
            Climb::NoRoom if may_spill => break lock.spill(stream, request)?.map(Found::own),
            Climb::NoRoom => break None,
            Climb::WaitFor(holder) => holder,
        };
        // The work may depend on another thread, which may need the lock to get on.
        drop(lock);
        waits_left = match core.throttle.wait(&core.driver, &holder)? {
            Waited::No | Waited::For(_) => waits_left - 1,
            Waited::OutOfReach | Waited::InVain => 0,
        };
    };
    core.scopes.fence_for_capture(&core.driver, stream);
    Ok(page)
}

/// A graph keeps its pages, so it is lent none.
fn lend<B: Backing>(core: &Core<B>, stream: &StreamState<B>, request: Request) -> Option<Found> {
    let lending = core.lending.as_ref().filter(|_| stream.timeline.stream().is_ok())?;
    Some(Found { page: lending.lend(&core.streams, request)?, is_lent: true })
}

/// How a climb ends.
enum Climb<B: Backing> {
    Served(Found),
    NoRoom,
    /// The thread is to wait for this work, and climb again.
    WaitFor(Holder<B>),
}

impl<B: Backing> SourceLock<'_, B> {
    /// Climbs the ladder until a climb succeeds, or proves that there is no room.
    ///
    /// Other threads take and drop pages meanwhile, so a climb can find each page in use just when
    /// it looks. It is repeated while there are bytes enough, until two climbs in a row end with
    /// the same hits and live bytes. Without the source lock, other threads change only those.
    fn serve(
        &mut self,
        stream: &StreamState<B>,
        request: Request,
        may_wait: bool,
    ) -> Result<Climb<B>> {
        let (env, mut last_seen) = (self.env, None);
        for _ in 0..MAX_CLIMBS {
            match self.climb(stream, request, may_wait)? {
                Climb::NoRoom => {}
                other => return Ok(other),
            }
            let (usage, kept, spilled) =
                env.streams.totals(|t| (t.usage(), t.kept_for_graphs(), t.spilled_bytes()));
            let most =
                env.ceiling.attainable(env.driver, usage.reserved.now)?.saturating_add(spilled);
            let could_fit = most.saturating_sub(usage.live.now + kept) >= request.size;
            let seen = Some((usage.hits, usage.live.now));
            if !could_fit || std::mem::replace(&mut last_seen, seen) == seen {
                break;
            }
        }
        Ok(Climb::NoRoom)
    }

    /// The ladder: it has the source try one [`Rung`] after another until one serves.
    fn climb(
        &mut self,
        stream: &StreamState<B>,
        request: Request,
        may_wait: bool,
    ) -> Result<Climb<B>> {
        // Pending pages whose work has passed go back to their caches, maybe to this stream's.
        self.env.poll_pending()?;
        if let Some(page) = stream.cache.enter().reuse_idle(request) {
            return Ok(Climb::Served(Found::own(page)));
        }
        let has_rivals = self.state.contention.remembered > 0;
        self.core.lending.iter().for_each(|lending| lending.review(self.env.streams, has_rivals));
        if let Some(lent) = lend(self.core, stream, request) {
            return Ok(Climb::Served(lent));
        }
        self.env.streams.next_sample(stream);
        let (mut miss, bytes) = (Miss::new(self.env, stream, request), request.bytes);
        miss.has_rivals = has_rivals;
        let kind = self.kind(request.bucket);
        let kept = self.state.stride.expects_regrowth(kind).then(|| self.kept());
        if kept.is_some() {
            miss.suspicion = Suspicion::default();
        }
        let mut rung = if self.state.contention.is_high() { Rung::GrowApart } else { Rung::Reuse };
        loop {
            rung = match (rung, self.state.source.try_rung(rung, &miss)?) {
                (_, Outcome::Served(page)) => {
                    let growth = kept.map(|was| self.kept().saturating_sub(was));
                    self.state.stride.note_growth(kind, growth.unwrap_or(0));
                    return Ok(Climb::Served(Found::own(page)));
                }
                (Rung::GrowApart, _) => Rung::Reuse,
                (Rung::Reuse, _) => Rung::Grow,
                (Rung::Grow, Outcome::NeedsMore(n)) => match self.env.budget.cross_stream {
                    CrossStream::Throttle
                        if may_wait
                            && let Some(holder) = self.env.throttle.choose(
                                &miss,
                                n,
                                self.state.source.leaving(&miss),
                            ) =>
                    {
                        return Ok(Climb::WaitFor(holder));
                    }
                    CrossStream::Wait => Rung::Wait(n),
                    CrossStream::Poll => Rung::Poll(n),
                    CrossStream::Grow | CrossStream::Throttle => Rung::GrowPastBudget(n),
                },
                (Rung::Wait(_) | Rung::Poll(_), Outcome::NeedsMore(n)) => Rung::GrowPastBudget(n),
                // The ceiling or the device had no room, so more of the budget would not help.
                (Rung::Grow | Rung::Wait(_) | Rung::Poll(_) | Rung::GrowPastBudget(_), _) => {
                    tracing::info!(bytes, "no room to grow; giving up cached memory");
                    Rung::Squeeze
                }
                (Rung::Squeeze, _) => {
                    let Env { driver, streams, .. } = self.env;
                    // A capture may begin at any moment, and rules a context fence out. A wait can
                    // still show that undeclared use has ended.
                    if streams.context_for_all().is_some() && streams.usage().cached.now > 0 {
                        streams.all_work().wait_for_reachable(driver)?;
                    }
                    self.core.wait_for_pending()?;
                    Rung::LastResort
                }
                (Rung::LastResort | Rung::Spill, _) => return Ok(Climb::NoRoom),
            };
        }
    }

    /// The rung beyond the ladder.
    fn spill(&mut self, stream: &StreamState<B>, request: Request) -> Result<Option<Page>> {
        let env = self.env;
        let mut try_to_spill =
            || self.state.source.try_rung(Rung::Spill, &Miss::new(env, stream, request));
        let outcome = match try_to_spill() {
            // With the host full too, the driver's margin is better used than the job lost.
            Ok(Outcome::NotServed) if env.driver.properties.margin > 0 => {
                env.ceiling.with_margin_open(try_to_spill)
            }
            outcome => outcome,
        };
        self.note_spill(request.bytes, matches!(outcome, Ok(Outcome::Served(_))));
        Ok(if let Outcome::Served(page) = outcome? { Some(page) } else { None })
    }

    /// The report for a request that has just found no room, with the causes that a miss can find.
    pub fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let report = self.core.out_of_memory(requested);
        let has_idle = report.cached + report.pending > 0;
        let in_capture = has_idle && self.core.scopes.is_any_open(self.env.driver);
        self.state.source.explain(OutOfMemory { in_capture, ..report })
    }
}
