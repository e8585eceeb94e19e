//! Slowing the host down when queued work holds the memory, without ever hanging.
//!
//! Queued work may depend on work that the waiting thread has yet to queue, as a send to another
//! rank does. So a wait is given up when nothing finishes, and the pool concedes some growth. While
//! waits keep failing, the patience and the concession both double: a real stall then costs few
//! waits, and work that is only slow gets little memory before a wait outlasts it.

use std::time::Duration;

use super::{Env, Excess, Miss};
use crate::backing::{Backing, Driver, Result};
use crate::config::Config;
use crate::stream::StreamState;
use crate::sync::{Arc, Mutex};
use crate::timeline::{Marks, Waited};

/// The longest wait, as a multiple of the configured patience.
const MAX_PATIENCE: u32 = 32;

fn knob(name: &str, default: f64) -> f64 {
    static ALL: std::sync::OnceLock<Vec<(String, String)>> = std::sync::OnceLock::new();
    let all = ALL.get_or_init(|| std::env::vars().filter(|(k, _)| k.starts_with("PP_")).collect());
    all.iter().find(|(k, _)| k == name).map_or(default, |(_, v)| v.parse().unwrap())
}

pub(crate) struct Throttle<B: Backing> {
    least_patience: Duration,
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
    /// For how many more sweeps it counts that a wait for another stream has taken real time.
    drains: u8,
}

/// Queued work that holds memory which a miss could use.
pub(crate) struct Holder<B: Backing> {
    work: Marks<B>,
    /// Whether it is all that a stream has queued, so that the wait leaves the stream idle.
    drains: bool,
    /// What to concede at least, if the wait fails.
    growth: usize,
    reserved: usize,
}

impl<B: Backing> Holder<B> {
    pub fn new(work: Marks<B>, growth: usize, reserved: usize) -> Self {
        Self { work, drains: false, growth, reserved }
    }
}

impl<B: Backing> Throttle<B> {
    pub fn new(&Config { patience, .. }: &Config) -> Self {
        let (conceded, last_concession, stalled, drains) = Default::default();
        let state = State { patience, conceded, last_concession, stalled, drains };
        Self { least_patience: patience, state: Mutex::new(state) }
    }

    /// Whether a pool of this size has to wait for queued work before it grows.
    pub fn applies_at(&self, reserved: usize) -> bool {
        reserved > self.state.lock().conceded
    }

    /// The work to wait for, so that a miss need not go `excess` past the budget; `None` if no wait
    /// is worth its time. Pending pages come first, as their fences are the oldest.
    pub fn choose(&self, miss: &Miss<'_, B>, excess: Excess) -> Option<Holder<B>> {
        let (env, reserved) = (miss.env, miss.env.streams.reserved());
        let size = miss.request.size;
        if !self.applies_at(reserved + excess.min(size)) {
            return None;
        }
        let (stalled, drains) = {
            let state = self.state.lock();
            (state.stalled.clone(), state.drains > 0)
        };
        let (least, peak) = (size.min(excess), miss.peak());
        let others =
            env.streams.sample().into_iter().filter(|s| s.serial() != miss.stream.serial());
        let offer = |stream: Arc<StreamState<B>>| {
            let offer = stream.cache.lock().offer(miss.request);
            (offer.bytes > 0).then(|| (offer.bytes, Marks::one(&stream.users, offer.earliest)))
        };
        let mut offers: Vec<_> = others.filter_map(offer).collect();
        offers.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        let held: usize = offers.iter().map(|(bytes, _)| bytes).sum();
        let is_tolerated = drains
            && ((held as f64) < knob("PP_HELD", 0.0) * peak as f64
                || ((reserved + excess) as f64) < (1.0 + knob("PP_WIDE", 0.0)) * peak as f64);
        if (held < least || is_tolerated) && !env.streams.aggregator.active.is_crowded() {
            offers.clear();
        }
        let spare = ((reserved + excess) as f64) < (1.0 + knob("PP_PEND", 0.0)) * peak as f64;

        let holder = |wanted: &dyn Fn(&Marks<B>) -> bool| {
            // The CPU has waited for pending pages of host-visible memory already, if it should.
            let waits = !env.driver.properties.host_visible && !(drains && spare);
            let pending = waits.then(|| env.pending.oldest(least, wanted)).flatten();
            let idle = || offers.iter().map(|(_, work)| work).find(|work| wanted(work)).cloned();
            pending.map(|work| (work, false)).or_else(|| Some((idle()?, true)))
        };
        let (work, drains) =
            holder(&|work| !work.are_behind(&stalled)).or_else(|| holder(&|_| true))?;
        Some(Holder { work, drains, growth: excess.max(size).max(peak / 8), reserved })
    }

    /// Waits for the work, for as long as it makes progress.
    pub fn wait(&self, driver: &Driver<B>, holder: &Holder<B>) -> Result<Waited> {
        let (patience, mut stalled) = (self.state.lock().patience, Marks::default());
        let waited = holder.work.wait_within(driver, patience, &mut stalled)?;
        let mut state = self.state.lock();
        match waited {
            Waited::No | Waited::OutOfReach => {}
            Waited::For(time) => {
                state.last_concession = 0;
                if holder.drains && time.as_secs_f64() * 1e6 > knob("PP_COST", 200.0) {
                    state.drains = 16;
                }
            }
            Waited::InVain => {
                state.last_concession = holder.growth.max(state.last_concession.saturating_mul(2));
                state.conceded = holder.reserved.saturating_add(state.last_concession);
                let most = self.least_patience.saturating_mul(MAX_PATIENCE);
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
            return self.wait(env.driver, &Holder::new(work, bytes.max(reserved / 8), reserved));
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
        state.drains = state.drains.saturating_sub(1);
        let mut stalled = std::mem::take(&mut state.stalled);
        drop(state);
        // Unlocked, as the last reference to a timeline may destroy its stream.
        stalled.forget_passed();
        self.state.lock().stalled.merge(&stalled);
    }
}
