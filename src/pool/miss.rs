//! The slow path of a request, from a second look in the cache to running out of memory.
//!
//! A *miss* here is a request that its stream's cache cannot serve. The statistics count it as one
//! only if it then takes new or moved memory from the driver.
//!
//! A miss has no bound on its time or its work. Its usual search is limited, to a sample of the
//! streams and the largest free blocks of each, and so is the number of its waits and tries. But:
//!
//! - It makes driver calls for each chunk that it maps, unmaps or trades. Collecting, emptying
//!   buckets and returning pending pages take longer the more there are.
//! - A search that finds no place is repeated with no limit on the blocks. Trades, sweeps and
//!   running out look at every active stream.
//! - It waits for the source lock, which another thread may hold during a wait of its own.
//! - Each of the throttle's waits lasts for as long as the work makes progress.
//! - Once memory has run out, it waits for queued work with no timeout, and under the source lock.
//!
//! Streams share memory through the source lock, and one that has lost memory to another soon
//! misses in turn. Many busy threads would thus be slower than one. So a miss that has had to queue
//! counts as lost time, and grows the pool within the budget before it takes from another stream.

use std::time::Instant;

use super::{Core, SourceLock, sweep};
use crate::backing::{Backing, Result};
use crate::cache::{Page, Request};
use crate::error::{Error, OutOfMemory};
use crate::policy::Spent;
use crate::source::{Miss, Outcome};
use crate::stream::StreamState;
use crate::timeline::{Epoch, Waited};

/// The most waits, and the most tries, of one request. Other threads may take what each frees, and
/// there may seem to be bytes enough when rounding rules the request out.
const MAX_TRIES: usize = 100;

/// A page by any means but the reclaim hook; `None` if the pool can make no room.
pub(super) fn find_page<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
    may_spill: bool,
) -> Result<Option<Page>, Error> {
    if let Some(page) = look_again(core, stream, request)? {
        return Ok(Some(page));
    }
    let is_filling_batch = core.pending.batches.is_filling(stream, request);
    if !is_filling_batch && let Some(page) = reuse_pending(core, stream, request)? {
        return Ok(Some(page));
    }
    let mut waits_left = if core.throttle.is_on { MAX_TRIES } else { 0 };
    let page = loop {
        let (mut lock, queued) = match SourceLock::try_new(core) {
            Some(lock) => (lock, None),
            None => (SourceLock::new(core), Some(Instant::now())),
        };
        let reserved = core.streams.reserved();
        let is_apart =
            queued.is_some() || is_filling_batch || core.budget.is_contended(&core.driver);
        let outcome = lock.serve(stream, request, is_apart, waits_left > 0)?;
        // Its own time under the lock stands for what it makes others wait. The time in the queue
        // would also count a holder that has lost its core, which no memory can mend.
        if let Some(since) = queued {
            core.budget.note(
                &core.driver,
                Spent::Queueing(since.elapsed().saturating_mul(lock.state.cores)),
            );
        }
        let holder = match outcome {
            Outcome::Served(page) => {
                lock.note_growth_from(reserved);
                break Some(page);
            }
            Outcome::NoRoom if may_spill => break lock.spill(stream, request)?,
            Outcome::NoRoom => break None,
            Outcome::WaitFor(holder) => holder,
        };
        // The work may depend on another thread, which may need the lock to get on.
        drop(lock);
        waits_left = match core.throttle.wait(core.env(), &holder)? {
            Waited::No | Waited::For(_) => waits_left - 1,
            Waited::OutOfReach | Waited::InVain => 0,
        };
    };
    core.scopes.fence_for_capture(&core.driver, stream);
    Ok(page)
}

/// The fast path also gives up when a lock is busy or upkeep is due, so this may yet be a hit.
fn look_again<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>, Error> {
    loop {
        let mut cache = stream.cache.enter();
        if let Some(page) = cache.hit(request) {
            return Ok(Some(page));
        }
        if cache.until_upkeep > 0 {
            cache.note_miss(request);
            return Ok(None);
        }
        drop(cache);
        sweep::upkeep(core, stream)?;
    }
}

/// A page that was pending behind the stream's own work. That is the usual way for host-visible
/// memory, so it takes no source lock, and no call on a stream that another thread may be using.
fn reuse_pending<B: Backing>(
    core: &Core<B>,
    stream: &StreamState<B>,
    request: Request,
) -> Result<Option<Page>> {
    let Core { driver, pending, .. } = core;
    pending.batches.return_passed(driver, stream)?;
    if let Some(page) = stream.cache.enter().reuse_idle(request) {
        return Ok(Some(page));
    }
    let own = pending.marks().epoch_of(&stream.users);
    if own == Epoch::PAST {
        return Ok(None);
    }
    stream.users.has_passed(driver, own)?;
    pending.return_passed();
    Ok(stream.cache.enter().reuse_idle(request))
}

impl<B: Backing> SourceLock<'_, B> {
    /// Asks the source until it has an answer, or proves that there is no room. A stream that keeps
    /// `apart` first tries for new memory, so that it need not come back for what others have.
    ///
    /// Other threads take and drop pages meanwhile, so the source can find each page in use just
    /// when it looks. It is asked again while there are bytes enough, until two tries in a row end
    /// with the same hits and live bytes.
    fn serve(
        &mut self,
        stream: &StreamState<B>,
        request: Request,
        is_apart: bool,
        may_wait: bool,
    ) -> Result<Outcome<B>> {
        let (env, source) = (self.env, &mut self.state.source);
        // Another miss may just have found the cache empty, and dropped it from the active ones.
        drop(stream.cache.enter());
        if is_apart && let Some(page) = source.grow_apart(&Miss::new(env, stream, request))? {
            return Ok(Outcome::Served(page));
        }
        let mut last_seen = None;
        for _ in 0..MAX_TRIES {
            // Pending pages whose work has passed go back to their caches, maybe to this stream's.
            env.poll_pending()?;
            if let Some(page) = stream.cache.enter().reuse_idle(request) {
                return Ok(Outcome::Served(page));
            }
            env.streams.next_sample(stream);
            let mut miss = Miss::new(env, stream, request);
            miss.may_wait = may_wait;
            match source.serve(&miss)? {
                Outcome::NoRoom => {}
                answer => return Ok(answer),
            }
            tracing::info!(bytes = request.bytes, "no room to grow; giving up cached memory");
            self.core.wait_for_dropped()?;
            if let Some(page) = source.last_resort(&miss)? {
                return Ok(Outcome::Served(page));
            }
            let (usage, kept, elsewhere) =
                env.streams.totals(|it| (it.usage(), it.kept_for_graphs(), it.bytes_elsewhere()));
            let most =
                env.ceiling.attainable(env.driver, usage.reserved.now)?.saturating_add(elsewhere);
            let could_fit = most.saturating_sub(usage.live.now + kept) >= request.size;
            let seen = Some((usage.hits, usage.live.now));
            if !could_fit || std::mem::replace(&mut last_seen, seen) == seen {
                break;
            }
        }
        Ok(Outcome::NoRoom)
    }

    /// Lets host memory stand in, once the reclaim hook has failed too.
    fn spill(&mut self, stream: &StreamState<B>, request: Request) -> Result<Option<Page>> {
        let env = self.env;
        let mut try_to_spill = || self.state.source.spill(&Miss::new(env, stream, request));
        let outcome = match try_to_spill() {
            // With the host full too, the driver's margin is better used than the job lost.
            Ok(None) if env.driver.properties.margin > 0 => {
                env.ceiling.with_margin_open(try_to_spill)
            }
            outcome => outcome,
        };
        self.note_spill(request.bytes, matches!(outcome, Ok(Some(_))));
        outcome
    }

    /// The report for a request that has just found no room, with the causes that a miss can find.
    pub fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let report = self.core.out_of_memory(requested);
        let has_idle = report.cached + report.pending > 0;
        let in_capture = has_idle && self.core.scopes.is_any_open(self.env.driver);
        self.state.source.explain(OutOfMemory { in_capture, ..report })
    }
}
