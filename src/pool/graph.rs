//! The memory that a graph keeps, from the drop of a buffer until the graph is released.
//!
//! Its pages are in no lane and in no holding of the arena, so nothing that looks for idle memory
//! can find them.

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::layout::Request;
use super::pending::Parked;
use super::release::log_failure;
use super::shared::Shared;
use super::stock::{Stock, User};
use crate::backing::Backing;
use crate::driver::Driver;
use crate::error::BackingError;
use crate::sync::{Arc, Mutex};
use crate::timeline::{Epoch, Marks};

/// The graphs that may use a buffer.
pub(super) struct Claims<B: Backing> {
    graphs: Vec<Arc<Graph<B>>>,
    /// The scope of the first of them in which it was allocated, if it was.
    made_in: Option<u64>,
}

impl<B: Backing> Default for Claims<B> {
    fn default() -> Self {
        Self { graphs: Vec::new(), made_in: None }
    }
}

impl<B: Backing> Claims<B> {
    pub fn made_by(graph: &Arc<Graph<B>>, scope: u64) -> Self {
        Self { graphs: vec![Arc::clone(graph)], made_in: Some(scope) }
    }

    pub fn add(&mut self, graph: &Arc<Graph<B>>) {
        if !self.graphs.iter().any(|known| Arc::ptr_eq(known, graph)) {
            self.graphs.push(Arc::clone(graph));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }
}

pub(super) struct Graph<B: Backing>(Mutex<State<B>>);

struct State<B: Backing> {
    /// What captures may reuse.
    stock: Stock,
    /// What they may reuse once the work outside the graph has passed. `None` is for memory that
    /// several streams of the open scope may have used, which none of them is ordered after.
    resting: Vec<(Option<User>, Parked<B>)>,
    /// What they may not reuse, each with the other graphs that need it.
    lent: Vec<(Parked<B>, Vec<Arc<Graph<B>>>)>,
    open: Option<Open>,
    /// The streams that its captures began on. They stay known to the pool, and the last gets the
    /// stock at the release.
    origins: Vec<Arc<Lane<B>>>,
    /// Once it is released, the work that its last launches are among.
    launches: Option<Marks<B>>,
}

#[derive(Clone, Copy)]
struct Open {
    scope: u64,
    origin: u64,
    /// Covers the origin's work from before the scope.
    before: Epoch,
}

impl<B: Backing> Graph<B> {
    pub fn new(divisible: bool) -> Self {
        let (resting, lent, open, origins, launches) = Default::default();
        let stock = Stock::new(divisible);
        Self(Mutex::new(State { stock, resting, lent, open, origins, launches }))
    }

    pub fn open(&self, scope: u64, origin: &Arc<Lane<B>>, before: Epoch) {
        let mut state = self.0.lock();
        state.open = Some(Open { scope, origin: origin.serial, before });
        state.origins.retain(|known| known.serial != origin.serial);
        state.origins.push(Arc::clone(origin));
    }

    /// The next capture is another graph, which runs wholly before or after this one.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.open = None;
        state.stock.open_to_all();
        state.resting.iter_mut().for_each(|(user, _)| *user = Some(User::Any));
    }

    pub fn kept_bytes(&self) -> usize {
        let state = self.0.lock();
        let resting = state.resting.iter().map(|(_, parked)| parked);
        let parked = resting.chain(state.lent.iter().map(|(parked, _)| parked));
        state.stock.bytes() + parked.map(|parked| parked.page.size).sum::<usize>()
    }

    /// A detached page that `lane` may reuse in the open scope.
    pub fn take(
        &self,
        driver: &Driver<B>,
        lane: &Lane<B>,
        request: Request,
    ) -> Result<Option<Page>, BackingError> {
        let user = User::Stream(lane.serial);
        if let Some(page) = self.0.lock().stock.take(user, request) {
            return Ok(Some(page));
        }
        self.resting_work().poll(driver)?;
        let State { stock, resting, .. } = &mut *self.0.lock();
        let ready =
            resting.extract_if(.., |(user, kept)| user.is_some() && kept.marks.have_passed());
        ready.for_each(|(user, kept)| stock.put(user.unwrap_or(User::Any), kept.page));
        Ok(stock.take(user, request))
    }

    pub fn wait_for_resting(&self, driver: &Driver<B>) -> Result<(), BackingError> {
        self.resting_work().wait_for_reachable(driver).map(drop)
    }

    fn resting_work(&self) -> Marks<B> {
        let (state, mut work) = (self.0.lock(), Marks::new());
        let usable = state.resting.iter().filter(|(user, _)| user.is_some());
        usable.for_each(|(_, kept)| work.merge(&kept.marks));
        work
    }
}

impl<B: Backing> State<B> {
    /// Takes back a page that was allocated in the scope `made_in`, and that no other graph needs.
    fn reuse(&mut self, mut kept: Parked<B>, made_in: u64) {
        let Some(open) = self.open else { return self.resting.push((Some(User::Any), kept)) };
        let (user, alone) = (User::Stream(kept.home.serial), kept.marks.streams() == 1);
        if alone && made_in == open.scope {
            self.stock.put(user, kept.page);
        } else if alone && kept.home.serial == open.origin {
            kept.marks = Marks::new();
            kept.marks.add(&kept.home.timeline, open.before);
            self.resting.push((Some(user), kept));
        } else {
            self.resting.push((None, kept));
        }
    }
}

impl<B: Backing> Shared<B> {
    /// The drop of a buffer that graphs may use. `marks` is its work on other streams than its own.
    pub fn keep_for_graphs(
        &self,
        home: &Arc<Lane<B>>,
        page: Page,
        bytes: usize,
        mut marks: Marks<B>,
        claims: Claims<B>,
    ) {
        marks.add(&home.timeline, page.epoch);
        log_failure(marks.fence(&self.driver));
        self.ledger.open().shift(&page, Place::Buffer(bytes), Place::Graph);
        let kept = Parked { page: self.detach(home, page), home: Arc::clone(home), marks };
        // The CPU writes while the graph is captured, not when it runs, so no order protects that.
        let is_private = claims.graphs.len() == 1 && !self.driver.properties.host_visible;
        self.pass_on(kept, claims.graphs, claims.made_in.filter(|_| is_private));
    }

    /// Gives a detached page to one of `graphs` that is not released, or else back to the pool.
    fn pass_on(&self, mut kept: Parked<B>, mut graphs: Vec<Arc<Graph<B>>>, made_in: Option<u64>) {
        while let Some(graph) = graphs.pop() {
            let mut state = graph.0.lock();
            match (&state.launches, made_in) {
                (Some(launches), _) => kept.marks.merge(launches),
                (None, Some(scope)) => return state.reuse(kept, scope),
                (None, None) => return state.lent.push((kept, graphs)),
            }
        }
        if self.arena.is_some() {
            kept.page.bucket = self.policy.bucket_of(kept.page.size);
        }
        // Its own stream is among the marks, and a graph that used it may have run on any.
        kept.page = Page { epoch: Epoch::PAST, ..self.attach(&kept.home, kept.page) };
        let mut pending = self.pending.lock();
        self.ledger.open().shift(&kept.page, Place::Graph, Place::Pending);
        pending.push(kept);
    }

    pub fn release_graph(&self, graph: &Graph<B>) {
        let launches = self.all_work();
        let mut state = graph.0.lock();
        let origins = std::mem::take(&mut state.origins);
        let Some(home) = origins.last() else { return };
        state.launches = Some(launches.clone());
        let park =
            |page| (Parked { page, home: Arc::clone(home), marks: Marks::new() }, Vec::new());
        let mut all: Vec<_> = state.stock.drain().map(park).collect();
        all.extend(state.resting.drain(..).map(|(_, kept)| (kept, Vec::new())));
        all.append(&mut state.lent);
        drop(state);
        // Now, so that the memory does not wait for work that is queued later.
        log_failure(launches.fence(&self.driver));
        for (mut kept, others) in all {
            kept.marks.merge(&launches);
            self.pass_on(kept, others, None);
        }
        if self.watches_drops() {
            self.after_drop(usize::MAX);
        }
    }
}
