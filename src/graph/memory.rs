//! The memory that a graph keeps, from the drop of a buffer until the graph is released.
//!
//! Its pages are detached from every cache and heap, so no search for idle memory finds them.

use super::Claims;
use super::free_pages::{Fit, FreePages, User};
use crate::backing::{Backing, Result, log_failure};
use crate::cache::{Page, Request};
use crate::source::Env;
use crate::stats::Place;
use crate::stream::{DroppedPage, StreamState};
use crate::sync::{Arc, Mutex};
use crate::timeline::{Epoch, Marks};

/// The memory of one graph, or of several that share it.
pub(crate) struct Graph<B: Backing>(Mutex<Kept<B>>);

struct Kept<B: Backing> {
    /// The pages that captures may reuse now.
    free: FreePages,
    /// The pages that they may reuse once the work outside the graph has passed.
    waiting: Vec<(User, DroppedPage<B>)>,
    /// The pages that join `waiting` when the open scope ends. Several streams of its capture may
    /// have used them, and no stream is ordered after them all.
    held_back: Vec<DroppedPage<B>>,
    /// The pages whose contents each launch needs, each with the other graphs that need it too.
    inputs: Vec<(DroppedPage<B>, Claims<B>)>,
    scope: Option<OpenScope>,
    /// The stream that the last capture began on, which gets the free pages at the release.
    origin: Option<Arc<StreamState<B>>>,
    /// Set at the release: work that takes in the graph's last launches.
    launches: Option<Marks<B>>,
}

struct OpenScope {
    /// Covers the origin's work from before the scope.
    before: Epoch,
    /// The capture that followed, once it has allocated or dropped.
    capture: Option<u64>,
}

impl<B: Backing> Graph<B> {
    /// `can_split` is whether its pages can be cut and joined.
    pub fn new(can_split: bool) -> Self {
        let (waiting, held_back, inputs, scope, origin, launches) = Default::default();
        let free = FreePages::new(can_split);
        Self(Mutex::new(Kept { free, waiting, held_back, inputs, scope, origin, launches }))
    }

    pub(super) fn open_scope(&self, origin: &Arc<StreamState<B>>, before: Epoch) {
        let mut kept = self.0.lock();
        kept.scope = Some(OpenScope { before, capture: None });
        kept.origin = Some(Arc::clone(origin));
    }

    /// The next capture is another graph, which runs wholly before or after this one. So any of its
    /// streams may have any page.
    pub(super) fn close_scope(&self) {
        let Kept { free, waiting, held_back, scope, .. } = &mut *self.0.lock();
        *scope = None;
        free.open_to_all();
        waiting.iter_mut().for_each(|(user, _)| *user = User::Any);
        waiting.extend(held_back.drain(..).map(|dropped| (User::Any, dropped)));
    }

    pub fn kept_bytes(&self) -> usize {
        let Kept { free, waiting, held_back, inputs, .. } = &*self.0.lock();
        let others = waiting.iter().map(|(_, dropped)| dropped).chain(held_back);
        let others = others.chain(inputs.iter().map(|(dropped, _)| dropped));
        free.bytes() + others.map(|dropped| dropped.page.size).sum::<usize>()
    }

    /// Takes out a detached page that `stream` may reuse in the running `capture`.
    pub fn take(
        &self,
        env: Env<'_, B>,
        (stream, capture): (&StreamState<B>, u64),
        request: Request,
        fit: Fit,
    ) -> Result<Option<Page>> {
        let (user, mut kept) = (User::Stream(stream.serial()), self.0.lock());
        kept.scope.iter_mut().for_each(|scope| _ = scope.capture.get_or_insert(capture));
        let mut page = kept.free.take(user, request, fit);
        drop(kept);
        if page.is_none() {
            self.outside_work().poll(env.driver)?;
            let Kept { free, waiting, .. } = &mut *self.0.lock();
            let ready = waiting.extract_if(.., |(_, dropped)| dropped.marks.have_passed());
            ready.for_each(|(user, dropped)| free.put(user, dropped.page));
            page = free.take(user, request, fit);
        }
        Ok(page)
    }

    /// The work outside the graph that its waiting pages are behind.
    pub fn outside_work(&self) -> Marks<B> {
        let mut work = Marks::default();
        self.0.lock().waiting.iter().for_each(|(_, dropped)| work.merge(&dropped.marks));
        work
    }

    /// Gives up all its pages, behind the work queued so far on every stream. It says whether the
    /// graph was ever captured; if not, it has none.
    pub fn release(&self, env: Env<'_, B>) -> bool {
        let launches = env.streams.all_work();
        let mut kept = self.0.lock();
        let Some(home) = kept.origin.take() else { return false };
        kept.launches = Some(launches.clone());
        let Kept { free, waiting, held_back, inputs, .. } = &mut *kept;
        let unused = |page| DroppedPage { page, home: Arc::clone(&home), marks: Marks::default() };
        let own = free.drain().map(unused).chain(waiting.drain(..).map(|(_, dropped)| dropped));
        let own = own.chain(held_back.drain(..)).map(|dropped| (dropped, Claims::default()));
        let all: Vec<_> = own.chain(inputs.drain(..)).collect();
        drop(kept);
        // Fenced now, so that the memory does not wait for work that is queued later.
        log_failure(launches.fence(env.driver));
        for (mut dropped, others) in all {
            dropped.marks.merge(&launches);
            pass_on(env, dropped, others);
        }
        true
    }
}

impl<B: Backing> Kept<B> {
    /// Takes back a page that a capture of this graph allocated, and that no other graph needs.
    fn take_back(&mut self, mut dropped: DroppedPage<B>, made_in: u64, dropped_in: Option<u64>) {
        let Some(scope) = &mut self.scope else { return self.waiting.push((User::Any, dropped)) };
        let user = User::Stream(dropped.home.serial());
        let on_origin =
            self.origin.as_ref().is_some_and(|origin| Arc::ptr_eq(origin, &dropped.home));
        match dropped_in {
            // It lived within one capture and on one stream, so that stream's order protects it.
            Some(capture) if capture == made_in => self.free.put(user, dropped.page),
            // An earlier capture made it, and work from before this scope may have used it since.
            Some(capture) if on_origin && *scope.capture.get_or_insert(capture) == capture => {
                dropped.marks = Marks::default();
                dropped.marks.add(&dropped.home.users, scope.before);
                self.waiting.push((user, dropped));
            }
            _ => self.held_back.push(dropped),
        }
    }
}

/// Takes the page of a dropped buffer that the graphs in `claims` may use.
pub(crate) fn keep<B: Backing>(
    env: Env<'_, B>,
    DroppedPage { page, home, mut marks }: DroppedPage<B>,
    mut claims: Claims<B>,
    from: Place,
) {
    home.cache.count_move(&page, from, Place::Graph);
    marks.add(&home.users, page.epoch);
    log_failure(marks.fence(env.driver));
    // The CPU writes while a graph is captured, not when it runs, so no order in the graph makes it
    // safe to reuse host-visible memory.
    if claims.graphs.len() > 1 || env.driver.properties.host_visible {
        claims.made_in = None;
    }
    pass_on(env, DroppedPage { page: env.pages.detach(&home, page), home, marks }, claims);
}

/// Gives a detached page to one of its graphs that is not released, or else back to the pool.
fn pass_on<B: Backing>(env: Env<'_, B>, mut dropped: DroppedPage<B>, mut claims: Claims<B>) {
    while let Some(graph) = claims.graphs.pop() {
        let mut kept = graph.0.lock();
        match (&kept.launches, claims.made_in) {
            (Some(launches), _) => dropped.marks.merge(launches),
            (None, Some(capture)) => return kept.take_back(dropped, capture, claims.dropped_in),
            (None, None) => return kept.inputs.push((dropped, claims)),
        }
    }
    let DroppedPage { mut page, home, marks } = dropped;
    if env.pages.can_split() {
        page.bucket = env.streams.policy.bucket_of(page.size);
    }
    // The marks cover its own stream too, so the page needs no epoch.
    let page = Page { epoch: Epoch::PAST, ..env.pages.attach(&home, page) };
    env.pending.push(DroppedPage { page, home, marks }, Place::Graph);
}
