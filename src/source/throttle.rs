//! Slowing the host down when queued work holds the memory, without ever hanging.
//!
//! Queued work may depend on work that the waiting thread has yet to queue, as a send to another
//! rank does. So a wait is given up when nothing finishes, and the pool concedes some growth. While
//! waits keep failing, the patience and the concession both double: a real stall then costs few
//! waits, and work that is only slow gets little memory before a wait outlasts it.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::lead::Lead;
use super::leeway::Leeway;
use super::{Env, Excess, Miss};
use crate::backing::{Backing, Driver, Result};
use crate::config::{Config, WasteBudget};
use crate::sync::Mutex;
use crate::timeline::{Marks, Waited};

/// The longest wait, as a multiple of the configured patience.
const MAX_PATIENCE: u32 = 32;

/// Memory is worth a wait from this share of the peak on, even if a miss needs more.
const WORTH_A_WAIT: usize = 128;
/// The first concession is at least this share of the reserved bytes.
const FIRST_CONCESSION: usize = 8;

pub(crate) struct Throttle<B: Backing> {
    least_patience: Duration,
    /// A waste budget that the user has set gets no leeway.
    has_leeway: bool,
    made: Instant,
    state: Mutex<State<B>>,
}

struct State<B: Backing> {
    patience: Duration,
    /// The pool may grow to this many bytes without a wait, since one has failed.
    conceded: usize,
    /// What the last of a row of failed waits added to the reserved bytes to get that.
    last_concession: usize,
    /// The work that has outlasted a wait.
    stalled: Marks<B>,
    leeway: Leeway,
    lead: Lead,
}

/// Some bytes, and the first of the work that holds them.
pub(crate) type Held<B> = (usize, Marks<B>);

/// Queued work that holds memory which a miss could use.
pub(crate) struct Holder<B: Backing> {
    work: Marks<B>,
    /// Whether it holds another stream's idle memory, and so may be all that this has queued.
    drains: bool,
    /// What to concede at least, if the wait fails.
    growth: usize,
    reserved: usize,
}

impl<B: Backing> Holder<B> {
    pub fn new(work: Marks<B>, growth: usize, reserved: usize) -> Self {
        Self { work, drains: false, growth: growth.max(reserved / FIRST_CONCESSION), reserved }
    }
}

impl<B: Backing> Throttle<B> {
    pub fn new(&Config { patience, max_waste, .. }: &Config) -> Self {
        let (conceded, last_concession, stalled, leeway, lead) = Default::default();
        let state = State { patience, conceded, last_concession, stalled, leeway, lead };
        let has_leeway = max_waste == WasteBudget::Auto;
        Self {
            least_patience: patience,
            has_leeway,
            made: Instant::now(),
            state: Mutex::new(state),
        }
    }

    /// The time by the backing's clock, so that a replay eases the budget as the live run did.
    fn now(&self, driver: &Driver<B>) -> Duration {
        driver.backing.clock().unwrap_or_else(|| self.made.elapsed())
    }

    /// Whether a pool of this size has to wait for queued work before it grows.
    pub fn applies_at(&self, reserved: usize) -> bool {
        reserved > self.state.lock().conceded
    }

    /// See [`lead`](super::lead).
    pub fn host_has_time_to_spare(&self, driver: &Driver<B>) -> bool {
        let lead = self.state.lock().lead;
        lead.has_time_to_spare(self.now(driver))
    }

    /// The work to wait for, so that a miss need not go `excess` past the budget; `None` if no wait
    /// is worth its time. Pending pages come first, as their fences are the oldest.
    ///
    /// `leaving` is the memory that the source holds on its way back to the driver.
    pub fn choose(
        &self,
        miss: &Miss<'_, B>,
        excess: Excess,
        leaving: Held<B>,
    ) -> Option<Holder<B>> {
        let &Miss { env, request, .. } = miss;
        let (reserved, needed) = (env.streams.reserved(), excess.min(request.size));
        if !self.applies_at(reserved + needed) {
            return None;
        }
        let least = needed.min(miss.peak() / WORTH_A_WAIT).max(1);
        let sample = env.streams.sample();
        let others = sample.iter().filter(|other| miss.is_lender(other));
        let mut offers: Vec<_> = others
            .map(|of| (of.cache.lock().offer(request, of.users.passed()), &of.users))
            .collect();
        offers.sort_by_key(|(offer, _)| Reverse((offer.fits, offer.bytes)));
        let held =
            offers.iter().map(|(offer, users)| (offer.bytes, Marks::one(users, offer.epoch)));
        let mut idle: Vec<_> = held
            .chain([leaving])
            .filter(|(bytes, work)| *bytes > 0 && !work.have_passed())
            .collect();
        // Streams outside the sample may hold more.
        let is_little = idle.iter().map(|(bytes, _)| bytes).sum::<usize>() < least;
        let leeway = self.state.lock().leeway;
        let leeway = leeway.share(self.now(env.driver));
        let is_tolerated = ((reserved + excess) as f64) < miss.peak() as f64 * (1.0 + leeway);
        if is_tolerated || is_little && !env.streams.aggregator.active.is_crowded() {
            idle.clear();
        }

        let first = |wanted: &dyn Fn(&Marks<B>) -> bool| {
            // The CPU has waited for pending pages of host-visible memory already, if it should.
            let is_on_device = !env.driver.properties.host_visible;
            let pending = is_on_device.then(|| env.pending.oldest(least, wanted)).flatten();
            let idle = || idle.iter().map(|(_, work)| work).find(|work| wanted(work)).cloned();
            pending.map(|work| (work, false)).or_else(|| Some((idle()?, true)))
        };
        let stalled = self.state.lock().stalled.clone();
        let (work, drains) =
            first(&|work| !work.are_behind(&stalled)).or_else(|| first(&|_| true))?;
        Some(Holder { drains, ..Holder::new(work, excess.max(request.size), reserved) })
    }

    /// Waits for the work, for as long as it makes progress.
    pub fn wait(&self, driver: &Driver<B>, holder: &Holder<B>) -> Result<Waited> {
        let (patience, mut stalled) = (self.state.lock().patience, Marks::default());
        let waited = holder.work.wait_within(driver, patience, &mut stalled)?;
        let most = self.least_patience.saturating_mul(MAX_PATIENCE);
        let (now, mut state) = (self.now(driver), self.state.lock());
        match waited {
            Waited::No | Waited::OutOfReach => {}
            // Work that is slow but steady must not be taken for stalled again and again.
            Waited::For(time) => {
                state.last_concession = 0;
                if !holder.drains {
                    state.lead.note_wait(time, now);
                } else if self.has_leeway {
                    state.leeway.note_wait(time, now);
                }
                state.patience = time.saturating_mul(2).min(most).max(state.patience);
            }
            Waited::InVain => {
                state.last_concession = holder.growth.max(state.last_concession.saturating_mul(2));
                state.conceded = holder.reserved.saturating_add(state.last_concession);
                state.patience = patience.saturating_mul(2).min(most);
                state.stalled.merge(&stalled);
                tracing::info!(
                    ?patience,
                    up_to = state.conceded,
                    "queued work is stalled; growing"
                );
            }
        }
        Ok(waited)
    }

    /// A wait for `work` before `bytes` are freed. While the pool has leave to keep them, it only
    /// looks, and work that has not passed counts as stalled.
    pub fn wait_unless_conceded(
        &self,
        env: Env<'_, B>,
        work: Marks<B>,
        bytes: usize,
    ) -> Result<Waited> {
        let reserved = env.streams.reserved();
        if self.applies_at(reserved) {
            return self.wait(env.driver, &Holder::new(work, bytes, reserved));
        }
        // A fence takes a moment to pass even on an idle stream.
        work.wait_within(env.driver, self.least_patience / 256, &mut Marks::default())
    }

    /// Forgets a little of what stalls have taught it.
    pub fn sweep(&self, reserved: usize) {
        let mut state = self.state.lock();
        state.conceded -= state.conceded.saturating_sub(reserved) / 16;
        state.last_concession /= 2;
        state.patience = (state.patience - state.patience / 8).max(self.least_patience);
        let mut stalled = std::mem::take(&mut state.stalled);
        drop(state);
        // Unlocked, as the last reference to a timeline may destroy its stream.
        stalled.forget_passed();
        self.state.lock().stalled.merge(&stalled);
    }
}
