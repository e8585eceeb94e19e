//! Where a buffer's page goes when it is dropped.
//!
//! Mostly straight to its stream's cache. If other streams used it, or the CPU can touch it, it is
//! pending until their work has passed. If a graph may use it, the graph keeps it. If another
//! library has registered it, the registry does.

use super::{Buffer, Extras};
use crate::backing::{Backing, log_failure};
use crate::cache::Page;
use crate::graph::{self, DeviceWait};
use crate::inspect::Guards;
use crate::pool::stream::StreamInner;
use crate::pool::{margin, release};
use crate::stats::Place;
use crate::stream::DroppedPage;
use crate::sync::{Arc, Ordering};
use crate::timeline::Marks;

impl<B: Backing> Drop for Buffer<B> {
    #[inline(never)]
    fn drop(&mut self) {
        let StreamInner { cache, clock, core, has_fast_drops, .. } = &*self.home;
        let (clock, core) = (&**clock, &**core);
        // Another thread may free the cache as soon as it is unlocked. So the guard ends with its
        // scope: moved into a function, it would have to stay valid until that returns.
        let _last_reference = if *has_fast_drops
            && self.extras.get().is_none()
            && let Some(page) = &self.page
            && !core.driver.needs_slow_path()
            && let Some(mut cache) = cache.try_enter()
            // Read under the lock: a closing pool then finds the page, or is seen to be closed.
            && !core.closed.load(Ordering::Relaxed)
        {
            let page = Page { epoch: clock.now(), used: true, ..*page };
            cache.put_ordinary(page, Place::Buffer(self.len));
            // SAFETY: `cache` is the stream's, and unlocking it is the last use of either.
            unsafe { self.home.leave(&cache) }
        } else {
            return self.drop_slow();
        };
    }
}

impl<B: Backing> Buffer<B> {
    #[cold]
    fn drop_slow(&mut self) {
        if self.driver().is_in_child() {
            return;
        }
        // An `Arc` of its own, so that the stream is let go of even if a backing panics below.
        let home = self.home.to_arc();
        let cache = home.state.cache.lock();
        // SAFETY: `cache` is the stream's. `home` keeps the stream for the uses below, and no
        // buffer is dropped twice.
        drop(unsafe { self.home.leave(&cache) });
        drop(cache);
        let StreamInner { state, core, region, .. } = &*home;
        if !region.is_rest() {
            region.live.fetch_sub(self.len as u64, Ordering::Relaxed);
        }
        let extras = self.extras.take().map(|mut extras| std::mem::take(extras.get_mut()));
        let advice = extras.iter().flat_map(|extras| &extras.advice);
        advice.for_each(|&advice| log_failure(self.set_advice(advice, false)));
        if let Some(page) = self.page.take() {
            let page = Page { epoch: state.users.now(), used: true, ..page };
            let needs_fence = state.fence_at_drop || core.driver.properties.host_visible;
            if extras.is_some() || needs_fence || core.driver.needs_slow_path() {
                give_back(&home, page, Place::Buffer(self.len), extras.unwrap_or_default());
            } else {
                // It only met a busy lock, `max_cached` or a closed pool.
                state.cache.enter().put(page, Place::Buffer(self.len));
            }
        }
        core.release_gone_graphs();
        release::after_drop(core, self.len);
        margin::after_drop(core, self.len);
    }
}

/// Where a dropped page goes.
enum Destination<B: Backing> {
    /// The graphs that may use it keep it. With a wait, that wait for the device must succeed first.
    Graphs(Option<DeviceWait<B>>),
    /// Its stream's batch, which has one fence for many pending pages.
    Batch,
    /// It is registered, and stays whole.
    Registry,
    Pending,
    Cache,
}

/// Finds all that may still use the page of a buffer, tells the observers, and sends it on.
#[inline(never)]
fn give_back<B: Backing>(home: &StreamInner<B>, page: Page, from: Place, mut extras: Extras<B>) {
    let (StreamInner { state, core, .. }, driver) = (home, &home.core.driver);
    core.recording.iter().for_each(|recording| recording.writer.freed(page.address));
    let graphs = find_graphs(home, &mut extras);
    let mut marks = Marks::now(&extras.other_streams);
    let page = end_tracking(home, page, extras.guards, graphs.is_none().then_some(&marks));
    if core.scopes.drops_are_final.load(Ordering::Relaxed) || core.closed.load(Ordering::Relaxed) {
        core.registry.forget(driver, &page);
    }

    let destination = graphs.unwrap_or_else(|| classify(home, &page, &mut marks));
    let dropped = |page| DroppedPage { page, home: Arc::clone(state), marks };
    match destination {
        Destination::Graphs(None) => graph::keep(core.env(), dropped(page), extras.claims, from),
        Destination::Graphs(Some(wait)) => {
            core.unscoped.push((dropped(page), extras.claims, wait), from);
        }
        Destination::Batch => core.pending.batches.push(driver, state, page, from),
        Destination::Registry => core.registry.keep(dropped(page), from),
        Destination::Pending => core.pending.push(dropped(page), from),
        Destination::Cache => state.cache.enter().put(page, from),
    }
}

/// Adds the claims of running captures, and gives [`Destination::Graphs`] if any graph may use the
/// buffer.
fn find_graphs<B: Backing>(
    home: &StreamInner<B>,
    extras: &mut Extras<B>,
) -> Option<Destination<B>> {
    let StreamInner { state, core, .. } = home;
    if core.scopes.is_any_open(&core.driver) {
        let streams = extras.other_streams.iter().chain([&state.timeline]);
        let streams: Vec<_> = streams.map(|stream| &**stream).collect();
        core.scopes.add_claims(&core.driver, &mut extras.claims, &streams);
    }
    let wait = extras.wait_for_graphs.filter(|_| extras.has_unscoped_graph);
    let failed_wait = wait.filter(|wait| graph::wait_for_device(core.env(), *wait).is_err());
    (failed_wait.is_some() || !extras.claims.is_empty()).then_some(Destination::Graphs(failed_wait))
}

/// Takes the buffer off the tracker's list, and gives its page without the guards. It checks those
/// if it has the `marks` of all other streams that use the page, and no graph does.
fn end_tracking<B: Backing>(
    home: &StreamInner<B>,
    page: Page,
    guards: Option<Guards>,
    marks: Option<&Marks<B>>,
) -> Page {
    let StreamInner { state, core, region, .. } = home;
    let Some(tracker) = &core.tracker else { return page };
    let tracked = tracker.remove(page.address);
    let Some(guards) = guards else { return page };
    let page = guards.remove(page);
    if let Some((tracked, marks)) = tracked.zip(marks) {
        let mut users = marks.clone();
        users.add(&state.users, page.epoch);
        log_failure(users.wait_for_reachable(&core.driver));
        let _swapping = core.regions.swapping.lock();
        if users.have_passed() && !region.is_paused() {
            // SAFETY: this is that buffer's page, and is mapped. No graph uses it, so those were
            // all its users.
            log_failure(unsafe { tracker.check_dropped(&core.driver, &tracked, &page) });
        }
    }
    page
}

/// The destination of a page that no graph uses. It completes the `marks` and records their fences.
fn classify<B: Backing>(
    home: &StreamInner<B>,
    page: &Page,
    marks: &mut Marks<B>,
) -> Destination<B> {
    let (StreamInner { state, core, .. }, driver) = (home, &home.core.driver);
    let batches = &core.pending.batches;
    // The CPU is not ordered by any stream, so host-visible memory waits for its own stream too.
    if driver.properties.host_visible {
        if marks.streams() == 0 && !core.scopes.is_any_open(driver) && batches.wants(state, page) {
            return Destination::Batch;
        }
        marks.add(&state.users, page.epoch);
    }
    // Fenced now, as a later fence would wait for later work too, and a stream may be gone by then.
    // After a failure the marks stand, so whoever needs the page next records the fence.
    if marks.streams() > 0 {
        log_failure(batches.watch(|| marks.fence(driver)));
    }
    if state.fence_at_drop {
        log_failure(state.users.fence(driver, page.epoch));
    }
    core.scopes.fence_for_capture(driver, state);
    if core.registry.claim(page) {
        Destination::Registry
    } else if marks.have_passed() {
        Destination::Cache
    } else {
        Destination::Pending
    }
}
