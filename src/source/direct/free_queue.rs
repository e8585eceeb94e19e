//! Pages on their way back to the driver.
//!
//! A plain free waits for the whole device, and would hang behind stalled work. So unless memory
//! has run out or the user trims, the pool first waits as the throttle does, and keeps the pages if
//! that wait fails.

use super::Allocations;
use crate::backing::{Backing, Change, Driver, Result, unless_capturing};
use crate::cache::{Cache, Page};
use crate::source::Env;
use crate::stats::Place;
use crate::sync::Arc;
use crate::timeline::{Epoch, Marks, Timeline, Waited};

/// Its pages count as pending. One stays here until its work has passed and its free has succeeded.
pub(super) struct FreeQueue<B: Backing> {
    /// Each with the stream that its epoch refers to.
    pages: Vec<(Page, Arc<Timeline<B>>)>,
    /// Covers the frees that were queued on streams, until the driver has let go of their memory.
    stream_ordered: Marks<B>,
    allocations: Arc<Allocations>,
}

impl<B: Backing> FreeQueue<B> {
    pub fn new(allocations: Arc<Allocations>) -> Self {
        Self { pages: Vec::new(), stream_ordered: Marks::default(), allocations }
    }

    pub fn push(&mut self, page: Page, from: Place, cache: &mut Cache, user: &Arc<Timeline<B>>) {
        cache.counters.rows(page.bucket).shift(page.size, from, Place::Pending);
        self.pages.push((page, Arc::clone(user)));
    }

    pub fn bytes(&self) -> usize {
        self.pages.iter().map(|(page, _)| page.size).sum()
    }

    /// The work that may still use the pages.
    fn users(&self) -> Marks<B> {
        let mut users = Marks::default();
        self.pages.iter().for_each(|(page, user)| users.add(user, page.epoch));
        users
    }

    /// Waits for the work on the pages, and frees them. That is one batch, since the first free may
    /// wait for the whole device.
    pub fn free_all(&mut self, env: Env<'_, B>) -> Result<()> {
        if self.pages.is_empty() {
            return Ok(());
        }
        if !self.users().wait_for_reachable(env.driver)? && env.driver.properties.free_waits {
            env.driver.counts.host_waits.add(1);
        }
        self.free_passed(env)
    }

    /// Like [`free_all`](Self::free_all), for callers that nobody asked to block. Where a free need
    /// not block, pages whose work has not passed are left for a later call.
    pub fn free_in_background(&mut self, env: Env<'_, B>) -> Result<()> {
        if !env.driver.frees_without_blocking() {
            return self.free_unless_stalled(env);
        }
        self.users().poll(env.driver)?;
        self.free_passed(env)
    }

    /// Like [`free_all`](Self::free_all), but it leaves the pages for later if the work that it
    /// would block on makes no progress.
    fn free_unless_stalled(&mut self, env: Env<'_, B>) -> Result<()> {
        if self.pages.is_empty() {
            return Ok(());
        }
        let mut work = self.users();
        if env.driver.properties.free_waits {
            work.merge(&env.streams.device_work());
        }
        match env.throttle.wait_unless_conceded(env, work, self.bytes())? {
            Waited::InVain => Ok(()),
            // During a capture there is no telling whether the device would ever come to an end.
            Waited::OutOfReach if env.streams.context.as_ref().is_some_and(|c| c.has_fences) => {
                Ok(())
            }
            Waited::For(_) => self.free_passed(env),
            Waited::No | Waited::OutOfReach => self.free_all(env),
        }
    }

    /// Frees the pages to make room for an allocation on `timeline`'s stream. With a stream-ordered
    /// backing that allocation can have their memory at once, and the host does not wait.
    pub fn free_for(&mut self, env: Env<'_, B>, timeline: &Arc<Timeline<B>>) -> Result<()> {
        let Some(ordered) = env.driver.stream_order().filter(|_| !self.pages.is_empty()) else {
            return self.free_unless_stalled(env);
        };
        let users = self.users();
        if env.throttle.is_on && !users.are_before(timeline) {
            env.throttle.wait_unless_conceded(env, users.clone(), self.bytes())?;
        }
        if !users.are_before(timeline) {
            return self.free_in_background(env);
        }
        // SAFETY: `free_each` passes live allocations that no buffer has, here only those whose
        // work the stream is behind.
        let free = |base, bytes| unsafe { ordered.free_on(base, bytes, timeline.stream()?) };
        let outcome = self.free_each(env, |user| user.latest_before(timeline), free);
        self.stream_ordered.add(timeline, timeline.now());
        unless_capturing(outcome)?.map_or_else(|| self.free_all(env), Ok)
    }

    /// Has the driver let go of what was freed in stream order, if those frees have taken place or
    /// `wait` says to wait for them.
    pub fn release_stream_ordered(&mut self, driver: &Driver<B>, wait: bool) -> Result<()> {
        let frees = &mut self.stream_ordered;
        let Some(ordered) = driver.stream_order().filter(|_| frees.streams() > 0) else {
            return Ok(());
        };
        if wait {
            frees.wait_for_reachable(driver)?;
        }
        frees.poll(driver)?;
        if frees.have_passed() {
            driver.timed(|| ordered.release_freed())?;
            *frees = Marks::default();
        }
        Ok(())
    }

    fn free_passed(&mut self, env: Env<'_, B>) -> Result<()> {
        // SAFETY: `free_each` passes live allocations that no buffer has, here only those whose
        // work has passed.
        let free = |base, bytes| unsafe { env.driver.backing.free(base, bytes) };
        self.free_each(env, Timeline::passed, free)
    }

    /// Calls `free` with the address and size of each page's allocation, if the page's epoch is no
    /// later than what `safe` gives for its stream.
    fn free_each(
        &mut self,
        env: Env<'_, B>,
        safe: impl Fn(&Timeline<B>) -> Epoch,
        free: impl Fn(u64, usize) -> Result<()>,
    ) -> Result<()> {
        let ready = self.pages.extract_if(.., |(page, user)| page.epoch <= safe(user));
        let ready: Vec<_> = ready.collect();
        if !ready.is_empty() {
            tracing::debug!(pages = ready.len(), "driver frees");
        }
        let mut outcome = Ok(());
        for (page, user) in ready {
            let Some((base, bytes)) = self.allocations.hide(&page) else { continue };
            match env.driver.timed(|| free(base, bytes)) {
                Ok(()) => {
                    let returned = (env.streams.aggregator)
                        .with(|totals| self.allocations.remove(&page, &mut totals.counters));
                    env.driver.watchers.tell(Change::Unplaced(base..base + bytes as u64));
                    env.driver.watchers.tell(Change::Released(returned));
                }
                Err(error) => {
                    self.pages.push((page, user));
                    outcome = outcome.and(Err(error));
                }
            }
        }
        outcome
    }
}
