//! The throttle: when queued work holds the memory that a miss needs, the host waits for that work
//! instead of growing the pool. A pool that never waited would grow with the host's lead.
//!
//! A wait on the device could deadlock behind work that depends on work yet to be queued, such as a
//! send to another rank. The host can give a wait up, and does when no fence passes within its
//! [`Patience`]. That limits the time without progress, not the whole wait. One wait has no limit:
//! that for host-visible memory with undeclared use, where there are no context fences.
//!
//! It waits for the oldest work, which leaves the device the rest of its queue. Work that has
//! stalled before comes last.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Env, Miss};
use crate::backing::{Backing, Driver, Result};
use crate::config::{Config, CrossStream};
use crate::policy::tuning::{NEGLIGIBLE, PARTS_IN_FLIGHT, REFILL_TIME};
use crate::policy::{Ends, Patience, Spent};
use crate::sync::Mutex;
use crate::timeline::{Marks, Waited};

pub(crate) struct Throttle<B: Backing> {
    /// With `cross_stream=grow` no miss waits while there is room to grow.
    pub is_on: bool,
    patience: Mutex<Patience>,
    /// The work that has outlasted a wait.
    stalled: Mutex<Marks<B>>,
}

/// Some bytes, and the first of the work that holds them.
pub(crate) type Held<B> = (usize, Marks<B>);

/// Queued work that holds memory which a miss could use.
pub(crate) struct Holder<B: Backing> {
    work: Marks<B>,
    /// Whether no later work is known, so that the wait may leave its stream with nothing to do.
    drains: bool,
    /// What to concede at least, if the wait fails.
    growth: usize,
}

impl<B: Backing> Throttle<B> {
    pub fn new(config: &Config) -> Self {
        Self {
            is_on: config.cross_stream == CrossStream::Throttle,
            patience: Mutex::new(Patience::new(config.patience)),
            stalled: Mutex::default(),
        }
    }

    fn patience(&self, driver: &Driver<B>) -> Patience {
        let now = driver.now();
        self.patience.lock().at(now)
    }

    /// Whether a miss has to wait for queued work before it adds `growth` to the pool.
    fn applies(&self, &Miss { env, may_wait, .. }: &Miss<'_, B>, growth: usize) -> bool {
        may_wait && env.streams.reserved() + growth > self.patience(env.driver).conceded
    }

    /// A wait for the work on some idle memory; `None` if the miss is not to wait.
    pub fn wait_for(&self, miss: &Miss<'_, B>, work: Marks<B>) -> Option<Holder<B>> {
        let growth = miss.request.size;
        self.applies(miss, growth).then_some(Holder { work, drains: true, growth })
    }

    /// The work to wait for, so that a miss need not go `excess` past the budget; `None` if no wait
    /// is worth its time. Pending pages come first, as their fences are the oldest.
    ///
    /// `leaving` is the memory that the source holds on its way back to the driver.
    pub fn choose(&self, miss: &Miss<'_, B>, excess: usize, leaving: Held<B>) -> Option<Holder<B>> {
        let &Miss { env, request, .. } = miss;
        let needed = excess.min(request.size);
        if !self.applies(miss, needed) {
            return None;
        }
        let least = needed.min(miss.peak() / NEGLIGIBLE).max(1);
        let (in_flight, all_pending) = (most_in_flight(miss), env.pending.marks());
        let idle = idle_of_others(miss, least, leaving);
        let first = |wanted: &dyn Fn(&Marks<B>) -> bool| {
            if let Some(work) = env.pending.oldest(least, in_flight, wanted) {
                let is_newest = work.covers(&all_pending);
                return Some((work, is_newest));
            }
            idle.iter().find(|work| wanted(work)).map(|work| (work.clone(), true))
        };
        let stalled = self.stalled.lock().clone();
        let (work, drains) =
            first(&|work| !work.are_behind(&stalled)).or_else(|| first(&|_| true))?;
        Some(Holder { work, drains, growth: excess.max(request.size) })
    }

    /// Carries out a wait that a miss has chosen.
    pub fn wait(&self, env: Env<'_, B>, holder: &Holder<B>) -> Result<Waited> {
        // Every page of such a pool would otherwise stay pending for good.
        if env.driver.properties.host_visible && env.streams.needs_device_waits() {
            holder.work.wait_for_reachable(env.driver)?;
        }
        self.wait_patiently(env, holder)
    }

    /// Waits for the work, for as long as it makes progress.
    fn wait_patiently(&self, env: Env<'_, B>, holder: &Holder<B>) -> Result<Waited> {
        let (driver, mut stalled) = (env.driver, Marks::default());
        let waited = holder.work.wait_within(driver, self.patience(driver).limit, &mut stalled)?;
        let now = driver.now();
        match waited {
            Waited::No | Waited::OutOfReach => {}
            Waited::For(time) => {
                self.update(now, |patience| patience.after_wait(time, now));
                if holder.drains {
                    env.budget.note(driver, Spent::Draining(time));
                } else {
                    env.budget.note(driver, Spent::Waiting(time));
                }
            }
            Waited::InVain => {
                let reserved = env.streams.reserved();
                let Patience { conceded, .. } =
                    self.update(now, |patience| patience.after_stall(reserved, holder.growth, now));
                self.stalled.lock().merge(&stalled);
                tracing::info!(up_to = conceded, "queued work is stalled; growing");
            }
        }
        Ok(waited)
    }

    fn update(&self, now: Duration, change: impl FnOnce(Patience) -> Patience) -> Patience {
        let mut patience = self.patience.lock();
        *patience = change(patience.at(now));
        *patience
    }

    /// A wait for `work` before `bytes` are freed. While the pool has leave to keep them, it only
    /// looks, and work that has not passed counts as stalled.
    pub fn wait_unless_conceded(
        &self,
        env: Env<'_, B>,
        work: Marks<B>,
        bytes: usize,
    ) -> Result<Waited> {
        if env.streams.reserved() > self.patience(env.driver).conceded {
            return self.wait_patiently(env, &Holder { work, drains: false, growth: bytes });
        }
        // A fence takes a moment to pass even on an idle stream.
        work.wait_within(env.driver, REFILL_TIME, &mut Marks::default())
    }

    /// Lets go of the streams whose stall has ended.
    pub fn forget_passed(&self) {
        // Unlocked meanwhile, as the last reference to a timeline may destroy its stream.
        let mut stalled = std::mem::take(&mut *self.stalled.lock());
        stalled.forget_passed();
        self.stalled.lock().merge(&stalled);
    }
}

/// The bytes that may be pending with no wait, so that the host can stay ahead of the device.
fn most_in_flight<B: Backing>(miss: &Miss<'_, B>) -> usize {
    let Env { budget, driver, .. } = miss.env;
    if driver.properties.host_visible {
        // The CPU fills some pages while the device reads others, so it needs a second set.
        miss.budget().max(budget.idle_allowance)
    } else {
        budget.allowance(driver, miss.peak(), Ends::NONE).easing.min(miss.peak() / PARTS_IN_FLIGHT)
    }
}

/// The work on other streams' idle memory, the most useful first, and then on what is `leaving`.
/// There is none if all that comes to less than `least` bytes.
fn idle_of_others<B: Backing>(miss: &Miss<'_, B>, least: usize, leaving: Held<B>) -> Vec<Marks<B>> {
    let streams = miss.env.streams;
    let sample = streams.sample();
    let others = sample.iter().filter(|other| miss.is_other(other));
    let mut offers: Vec<_> = others
        .map(|of| (of.cache.lock().offer(miss.request, of.users.passed()), &of.users))
        .collect();
    offers.sort_by_key(|(offer, _)| Reverse((offer.fits, offer.bytes)));
    let held = offers.iter().map(|(offer, users)| (offer.bytes, Marks::one(users, offer.epoch)));
    let (bytes, work): (Vec<_>, Vec<_>) =
        held.chain([leaving]).filter(|(bytes, work)| *bytes > 0 && !work.have_passed()).unzip();
    // Streams outside the sample may hold more.
    let is_enough = bytes.iter().sum::<usize>() >= least || streams.aggregator.active.is_crowded();
    if is_enough { work } else { Vec::new() }
}
