//! The memory that a graph keeps, from the drop of a buffer until the graph is released.
//!
//! Its pages are in no lane and in no holding of the arena, so nothing that looks for idle memory
//! can find them.

use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::layout::Request;
use super::pending::Parked;
use super::shared::Shared;
use super::stock::{Fit, Stock, User};
use crate::backing::{Backing, BackingError, Driver, log_failure};
use crate::sync::{Arc, Mutex};
use crate::timeline::{Epoch, Marks};

/// The graphs that may use a buffer.
pub(super) struct Claims<B: Backing> {
    graphs: Vec<Arc<Graph<B>>>,
    /// The capture of the first of them in which it was allocated, if it was.
    made_in: Option<u64>,
    /// The capture that its stream was in at its drop, unless it had other streams too.
    pub dropped_in: Option<u64>,
}

impl<B: Backing> Default for Claims<B> {
    fn default() -> Self {
        Self { graphs: Vec::new(), made_in: None, dropped_in: None }
    }
}

impl<B: Backing> Claims<B> {
    pub fn made_by(graph: &Arc<Graph<B>>, capture: u64) -> Self {
        Self { graphs: vec![Arc::clone(graph)], made_in: Some(capture), dropped_in: None }
    }

    pub fn add(&mut self, graph: &Arc<Graph<B>>) {
        if !self.graphs.iter().any(|known| Arc::ptr_eq(known, graph)) {
            self.graphs.push(Arc::clone(graph));
        }
    }

    /// Notes a use in `capture`. Unless that made the buffer, each launch needs its contents.
    pub fn declare(&mut self, graph: &Arc<Graph<B>>, capture: Option<u64>) {
        self.add(graph);
        self.made_in = self.made_in.filter(|made_in| Some(*made_in) == capture);
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }
}

pub(super) struct Graph<B: Backing>(Mutex<State<B>>);

struct State<B: Backing> {
    /// What captures may reuse.
    stock: Stock,
    /// What they may reuse once the work outside the graph has passed.
    resting: Vec<(User, Parked<B>)>,
    /// What rests once the open scope has ended. Several streams of its capture may have used it,
    /// and none is ordered after them all.
    held_back: Vec<Parked<B>>,
    /// What they may not reuse, each with the other graphs that need it.
    lent: Vec<(Parked<B>, Claims<B>)>,
    open: Option<Open>,
    /// The stream that its last capture began on, which gets the stock at the release.
    origin: Option<Arc<Lane<B>>>,
    /// Once it is released, the work that its last launches are among.
    launches: Option<Marks<B>>,
}

struct Open {
    /// Covers the origin's work from before the scope.
    before: Epoch,
    /// The capture that followed, once it has allocated or dropped.
    capture: Option<u64>,
}

impl<B: Backing> Graph<B> {
    pub fn new(divisible: bool) -> Self {
        let (resting, held_back, lent, open, origin, launches) = Default::default();
        let stock = Stock::new(divisible);
        Self(Mutex::new(State { stock, resting, held_back, lent, open, origin, launches }))
    }

    pub fn open(&self, origin: &Arc<Lane<B>>, before: Epoch) {
        let mut state = self.0.lock();
        state.open = Some(Open { before, capture: None });
        state.origin = Some(Arc::clone(origin));
    }

    /// The next capture is another graph, which runs wholly before or after this one.
    pub fn close(&self) {
        let State { stock, resting, held_back, open, .. } = &mut *self.0.lock();
        *open = None;
        stock.open_to_all();
        resting.iter_mut().for_each(|(user, _)| *user = User::Any);
        resting.extend(held_back.drain(..).map(|kept| (User::Any, kept)));
    }

    pub fn kept_bytes(&self) -> usize {
        let State { stock, resting, held_back, lent, .. } = &*self.0.lock();
        let parked = resting.iter().map(|(_, kept)| kept).chain(held_back);
        let parked = parked.chain(lent.iter().map(|(kept, _)| kept));
        stock.bytes() + parked.map(|kept| kept.page.size).sum::<usize>()
    }

    /// A detached page that `lane` may reuse in the running `capture`.
    pub fn take(
        &self,
        driver: &Driver<B>,
        (lane, capture): (&Lane<B>, u64),
        request: Request,
        fit: Fit,
    ) -> Result<Option<Page>, BackingError> {
        let (user, mut state) = (User::Stream(lane.serial), self.0.lock());
        state.open.iter_mut().for_each(|open| _ = open.capture.get_or_insert(capture));
        if let Some(page) = state.stock.take(user, request, fit) {
            return Ok(Some(page));
        }
        drop(state);
        self.resting_work().poll(driver)?;
        let State { stock, resting, .. } = &mut *self.0.lock();
        let ready = resting.extract_if(.., |(_, kept)| kept.marks.have_passed());
        ready.for_each(|(user, kept)| stock.put(user, kept.page));
        Ok(stock.take(user, request, fit))
    }

    pub fn wait_for_resting(&self, driver: &Driver<B>) -> Result<(), BackingError> {
        self.resting_work().wait_for_reachable(driver).map(drop)
    }

    fn resting_work(&self) -> Marks<B> {
        let mut work = Marks::new();
        self.0.lock().resting.iter().for_each(|(_, kept)| work.merge(&kept.marks));
        work
    }
}

impl<B: Backing> State<B> {
    /// Takes back a page of one of this graph's captures, which no other graph needs.
    fn reuse(&mut self, mut kept: Parked<B>, made_in: u64, dropped_in: Option<u64>) {
        let Some(open) = &mut self.open else { return self.resting.push((User::Any, kept)) };
        let user = User::Stream(kept.home.serial);
        let on_origin = self.origin.as_ref().is_some_and(|lane| lane.serial == kept.home.serial);
        match dropped_in {
            Some(capture) if capture == made_in => self.stock.put(user, kept.page),
            Some(capture) if on_origin && *open.capture.get_or_insert(capture) == capture => {
                kept.marks = Marks::new();
                kept.marks.add(&kept.home.timeline, open.before);
                self.resting.push((user, kept));
            }
            _ => self.held_back.push(kept),
        }
    }
}

impl<B: Backing> Shared<B> {
    /// Takes the page of a dropped buffer that graphs may use. Its marks are its work on other
    /// streams than its own.
    pub fn keep_for_graphs(&self, mut kept: Parked<B>, from: Place, mut claims: Claims<B>) {
        kept.marks.add(&kept.home.timeline, kept.page.epoch);
        log_failure(kept.marks.fence(&self.driver));
        self.ledger.open().shift(&kept.page, from, Place::Graph);
        kept.page = self.detach(&kept.home, kept.page);
        // The CPU writes while the graph is captured, not when it runs, so no order protects that.
        if claims.graphs.len() > 1 || self.driver.properties.host_visible {
            claims.made_in = None;
        }
        self.pass_on(kept, claims);
    }

    /// Gives a detached page to one of its graphs that is not released, or else back to the pool.
    fn pass_on(&self, mut kept: Parked<B>, mut claims: Claims<B>) {
        while let Some(graph) = claims.graphs.pop() {
            let mut state = graph.0.lock();
            match (&state.launches, claims.made_in) {
                (Some(launches), _) => kept.marks.merge(launches),
                (None, Some(capture)) => return state.reuse(kept, capture, claims.dropped_in),
                (None, None) => return state.lent.push((kept, claims)),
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
        let Some(home) = state.origin.take() else { return };
        state.launches = Some(launches.clone());
        let State { stock, resting, held_back, lent, .. } = &mut *state;
        let park = |page| Parked { page, home: Arc::clone(&home), marks: Marks::new() };
        let own = stock.drain().map(park).chain(resting.drain(..).map(|(_, kept)| kept));
        let own = own.chain(held_back.drain(..)).map(|kept| (kept, Claims::default()));
        let all: Vec<_> = own.chain(lent.drain(..)).collect();
        drop(state);
        // Now, so that the memory does not wait for work that is queued later.
        log_failure(launches.fence(&self.driver));
        for (mut kept, others) in all {
            kept.marks.merge(&launches);
            self.pass_on(kept, others);
        }
        if self.watches_drops() {
            self.after_drop(usize::MAX);
        }
    }
}
