//! Where a buffer's page goes when it is dropped.
//!
//! Mostly straight to its stream's cache. If other streams used it, or the CPU can touch it, it is
//! pending until their work has passed. If a graph may use it, the graph keeps it. If another
//! library has registered it, the registry does.

use super::{Buffer, Extras};
use crate::backing::{Backing, log_failure};
use crate::cache::Page;
use crate::graph;
use crate::pool::stream::StreamInner;
use crate::pool::{margin, release};
use crate::stats::Place;
use crate::stream::DroppedPage;
use crate::sync::{Arc, Ordering};
use crate::timeline::{Epoch, Marks};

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
            cache.put_unspilled(page, Place::Buffer(self.len));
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
        let StreamInner { state, core, .. } = &*home;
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

/// Sends the page of a buffer where its extras say.
#[inline(never)]
fn give_back<B: Backing>(home: &StreamInner<B>, mut page: Page, from: Place, extras: Extras<B>) {
    let (StreamInner { state, core, .. }, driver) = (home, &home.core.driver);
    let Extras {
        other_streams,
        mut claims,
        wait_for_graphs,
        has_unscoped_graph,
        guards,
        is_lent,
        ..
    } = extras;
    core.recording.iter().for_each(|recording| recording.writer.freed(page.address));
    if core.scopes.is_any_open(driver) {
        let streams: Vec<_> = other_streams.iter().chain([&state.timeline]).map(|s| &**s).collect();
        core.scopes.add_claims(driver, &mut claims, &streams);
    }
    let wait = wait_for_graphs.filter(|_| has_unscoped_graph);
    let failed_wait = wait.filter(|wait| graph::wait_for_device(core.env(), *wait).is_err());
    let is_for_graphs = failed_wait.is_some() || !claims.is_empty();
    let mut marks = Marks::now(&other_streams);

    if let Some(tracker) = &core.tracker {
        let tracked = tracker.remove(page.address);
        if let Some(guards) = guards {
            page = guards.remove(page);
            if let Some(tracked) = tracked.filter(|_| !is_for_graphs) {
                let mut users = marks.clone();
                users.add(&state.users, page.epoch);
                // SAFETY: this is that buffer's page. No graph uses it, so these are all its users.
                log_failure(unsafe { tracker.check_dropped(driver, &tracked, &page, &users) });
            }
        }
    }

    if core.scopes.drops_are_final.load(Ordering::Relaxed) || core.closed.load(Ordering::Relaxed) {
        core.registry.forget(driver, &page);
    }

    // To the common cache, the buffer's own stream is one more that has used the page.
    let dropped = |page: Page, mut marks: Marks<B>| {
        if !is_lent {
            return DroppedPage { page, home: Arc::clone(state), marks };
        }
        marks.add(&state.users, page.epoch);
        let home = Arc::clone(&core.streams.common);
        DroppedPage { page: Page { epoch: Epoch::PAST, ..page }, home, marks }
    };
    if is_for_graphs {
        let dropped = dropped(page, marks);
        return match failed_wait {
            Some(wait) => core.unscoped.push((dropped, claims, wait), from),
            None => graph::keep(core.env(), dropped, claims, from),
        };
    }

    // The CPU is not ordered by any stream, so host-visible memory waits for its own stream too.
    if driver.properties.host_visible {
        if marks.streams() == 0 && !core.scopes.is_any_open(driver) {
            let Some(refused) = core.crowding.batch(state, page, from) else { return };
            page = refused;
        }
        marks.add(&state.users, page.epoch);
    }
    // Fenced now, as a later fence would wait for later work too, and a stream may be gone by then.
    // After a failure the marks stand, so whoever needs the page next records the fence.
    if marks.streams() > 0 {
        log_failure(core.crowding.watch(|| marks.fence(driver)));
    }
    if state.fence_at_drop {
        log_failure(state.users.fence(driver, page.epoch));
    }
    core.scopes.fence_for_capture(driver, state);
    if core.registry.claim(&page) {
        return core.registry.keep(dropped(page, marks), from);
    }
    if marks.have_passed() && !is_lent {
        return state.cache.enter().put(page, from);
    }
    core.pending.push(dropped(page, marks), from);
}
