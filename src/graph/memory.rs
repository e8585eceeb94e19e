//! The memory that a graph keeps, from the drop of a buffer until the graph is released.
//!
//! Its pages are detached from every cache and heap, so no search for idle memory finds them.
//!
//! Captures reuse them through a best-fit allocator of the graph's own. What that lacks comes from
//! the pool, which gives a graph only memory whose work has passed.

use super::Claims;
use super::free_pages::{Fit, FreePages, User};
use crate::backing::{Backing, Result, log_failure};
use crate::cache::{Page, Request};
use crate::region::RegionId;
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
    /// The stream that gets the free pages at the release. It is the one that the last capture
    /// began on, if that had a scope of the user's.
    origin: Option<Arc<StreamState<B>>>,
    /// Who keeps the memory: its maker, and each graph of the driver's that it is tied to. It is
    /// released with the last.
    owners: usize,
    /// Work that takes in the last launches which former owners knew of.
    launches: Marks<B>,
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
        Self(Mutex::new(Kept {
            free: FreePages::new(can_split),
            waiting: Vec::new(),
            held_back: Vec::new(),
            inputs: Vec::new(),
            scope: None,
            origin: None,
            owners: 1,
            launches: Marks::default(),
        }))
    }

    /// `origin` is unknown, and not needed, for the only capture that the graph will ever have.
    pub(super) fn open_scope(&self, origin: Option<&Arc<StreamState<B>>>, before: Epoch) {
        let mut kept = self.0.lock();
        kept.scope = Some(OpenScope { before, capture: None });
        kept.origin = origin.cloned();
    }

    /// Adds an owner, unless the memory has been released.
    pub fn add_owner(&self) -> bool {
        let owners = &mut self.0.lock().owners;
        *owners += usize::from(*owners > 0);
        *owners > 0
    }

    /// Whether it has been released, and no launch is left.
    pub(super) fn is_over(&self) -> bool {
        let kept = self.0.lock();
        kept.owners == 0 && kept.launches.have_passed()
    }

    pub fn was_captured(&self) -> bool {
        self.0.lock().origin.is_some()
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
            for (user, DroppedPage { page, .. }) in ready {
                free.put((env.pages.region_at(page.address).unwrap_or_default(), user), page);
            }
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

    /// Takes an owner away, whose `launches` may still run. The last one gives up all the pages.
    pub fn release(&self, env: Env<'_, B>, launches: &Marks<B>) {
        let mut kept = self.0.lock();
        kept.launches.merge(launches);
        kept.owners -= 1;
        if kept.owners > 0 {
            return;
        }
        let Kept { free, waiting, held_back, inputs, origin, launches, .. } = &mut *kept;
        let (home, launches) = (origin.take(), launches.clone());
        let unused =
            |page| Some(DroppedPage { page, home: home.clone()?, marks: Marks::default() });
        let own = free.drain().filter_map(unused).chain(waiting.drain(..).map(|(_, page)| page));
        let own = own.chain(held_back.drain(..)).map(|dropped| (dropped, Claims::default()));
        let all: Vec<_> = own.chain(inputs.drain(..)).collect();
        drop(kept);
        for (mut dropped, others) in all {
            dropped.marks.merge(&launches);
            pass_on(env, dropped, others);
        }
    }
}

impl<B: Backing> Kept<B> {
    /// Takes back a page that a capture of this graph allocated, and that no other graph needs.
    fn take_back(
        &mut self,
        mut dropped: DroppedPage<B>,
        region: RegionId,
        made_in: u64,
        dropped_in: Option<u64>,
    ) {
        let origin = self.origin.get_or_insert_with(|| Arc::clone(&dropped.home));
        let on_origin = Arc::ptr_eq(origin, &dropped.home);
        let Some(scope) = &mut self.scope else { return self.waiting.push((User::Any, dropped)) };
        let user = User::Stream(dropped.home.serial());
        match dropped_in {
            // It lived within one capture and on one stream, so that stream's order protects it.
            Some(capture) if capture == made_in => self.free.put((region, user), dropped.page),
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
    // safe to reuse host-visible memory. And reuse would cut a registered page.
    if env.registry.claim(&page) || claims.graphs.len() > 1 || env.driver.properties.host_visible {
        claims.made_in = None;
    }
    pass_on(env, DroppedPage { page: env.pages.detach(&home, page), home, marks }, claims);
}

/// Gives a detached page to one of its graphs that is not released, or else back to the pool.
fn pass_on<B: Backing>(env: Env<'_, B>, mut dropped: DroppedPage<B>, mut claims: Claims<B>) {
    while let Some(graph) = claims.graphs.pop() {
        let mut kept = graph.0.lock();
        match claims.made_in {
            _ if kept.owners == 0 => dropped.marks.merge(&kept.launches),
            Some(capture) => {
                let region = env.pages.region_at(dropped.page.address).unwrap_or_default();
                return kept.take_back(dropped, region, capture, claims.dropped_in);
            }
            None => return kept.inputs.push((dropped, claims)),
        }
    }
    let DroppedPage { mut page, home, marks } = dropped;
    if env.pages.can_split() {
        page.bucket = env.streams.policy.bucket_of(page.size);
    }
    // The marks cover its own stream too, so the page needs no epoch.
    let page = Page { epoch: Epoch::PAST, ..env.pages.attach(&home, page) };
    let dropped = DroppedPage { page, home, marks };
    if env.registry.claim(&dropped.page) {
        return env.registry.keep(dropped, Place::Graph);
    }
    env.pending.push(dropped, Place::Graph);
}
