//! Capture scopes: which streams allocate for which graph.

use std::fmt;

use smallvec::SmallVec;

use super::books::Place;
use super::graph::{Claims, Graph};
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::stock::Fit;
use super::{Buffer, Pool, Stream};
use crate::backing::{Backing, BackingError, log_failure};
use crate::error::{Error, Result};
use crate::sync::Arc;
use crate::timeline::{Marks, Timeline};

/// The memory of one graph, or of several that share it. Clones are cheap.
///
/// What a capture uses stays here when its buffers are dropped, at the same addresses, and is never
/// handed to others, swept, trimmed or moved. Keep this value with the graph. Dropping the last
/// clone releases the memory, behind the work queued so far on every stream that the pool knows,
/// so launch the graph only on streams for which you hold a [`Stream`].
///
/// ```
/// use pagepool::{Config, Pool, backing::sim::SimDevice};
///
/// let pool = Pool::new(SimDevice::default(), &Config::default())?;
/// let queue = pool.backing().new_stream();
/// let stream = pool.stream(queue.clone())?;
///
/// let memory = pool.graph_memory();
/// let scope = memory.capture(&stream)?;
/// queue.begin_capture()?;
/// let scratch = pool.allocate(1 << 20, &stream)?;
/// queue.write(scratch.address(), scratch.len())?;
/// drop(scratch);
/// let graph = queue.end_capture()?;
/// drop(scope);
///
/// pool.trim()?;
/// graph.launch(&queue)?;
/// drop(memory);
/// # Ok::<(), pagepool::Error>(())
/// ```
///
/// A capture reuses its own memory, so a launch may overwrite any buffer that was allocated in it.
/// Allocate inputs outside the capture.
///
/// Graphs that are captured into the same value reuse each other's memory too. Launch them one
/// after the other, in the order of their captures: each may overwrite the buffers of later ones,
/// and a buffer of an earlier one that it dropped, unless it gave that to [`Buffer::use_on`]. What
/// cannot be reused adds up until the release: older buffers that a capture needs, and all pinned
/// and managed memory.
pub struct GraphMemory<B: Backing>(Arc<Keeper<B>>);

struct Keeper<B: Backing> {
    shared: Arc<Shared<B>>,
    graph: Arc<Graph<B>>,
}

/// A capture scope, from [`GraphMemory::capture`]. It ends when this is dropped.
#[must_use = "the scope ends when this is dropped"]
pub struct Capture<B: Backing> {
    scope: Arc<Scope<B>>,
    memory: GraphMemory<B>,
}

pub(super) struct Scope<B: Backing> {
    pub graph: Arc<Graph<B>>,
    pub origin: Arc<Lane<B>>,
    /// Finds the memory that the graph lacks.
    supply: Arc<Lane<B>>,
}

type Claimant<B> = (Arc<Graph<B>>, Option<u64>);

/// A running capture that has a scope.
pub(super) struct Running<B: Backing> {
    pub scope: Arc<Scope<B>>,
    /// The backing's number for it.
    id: u64,
}

impl<B: Backing> Pool<B> {
    /// Empty memory for a graph to be captured into.
    pub fn graph_memory(&self) -> GraphMemory<B> {
        let shared = Arc::clone(&self.owner.shared);
        let graph = Arc::new(Graph::new(shared.arena.is_some()));
        shared.graphs.add(1);
        GraphMemory(Arc::new(Keeper { shared, graph }))
    }

    pub(super) fn allocate_for_graph(
        &self,
        Running { scope, id }: &Running<B>,
        request: Request,
        stream: &Stream<B>,
    ) -> Result<Buffer<B>> {
        let (shared, lane) = (&self.owner.shared, &stream.link.lane);
        let reuse = |fit| {
            let page = scope.graph.take(&shared.driver, (lane, *id), request, fit)?;
            Ok(page.inspect(|page| {
                let mut totals = shared.ledger.open();
                totals.shift(page, Place::Graph, Place::Buffer(request.bytes));
                totals.books.count(page.bucket, |account| &mut account.hits);
            }))
        };
        let page = self.or_reclaim(request, || {
            if let Some(page) = reuse(Fit::Close)? {
                return Ok(Some(page));
            }
            if let Some(page) = shared.find_page(&scope.supply, request)? {
                return Ok(Some(shared.detach(&scope.supply, page)));
            }
            scope.graph.wait_for_resting(&shared.driver)?;
            reuse(Fit::Any)
        })?;
        let buffer = Buffer::new(Some(shared.attach(lane, page)), request.bytes, stream);
        buffer.extras().claims = Claims::made_by(&scope.graph, *id);
        Ok(buffer)
    }
}

impl<B: Backing> GraphMemory<B> {
    /// Opens a scope for a capture on `stream`. Begin the capture next, with no work on `stream` in
    /// between, and drop the scope after the capture has ended; the pool does neither itself.
    ///
    /// The graph keeps the memory of each buffer that is allocated on a stream of the capture,
    /// dropped while one of its streams is in the capture, or given such a stream in
    /// [`Buffer::use_on`]. The pool finds the side streams that join by itself.
    ///
    /// It blocks while another thread's [`HostBuffer`](crate::HostBuffer) waits for the device.
    pub fn capture(&self, stream: &Stream<B>) -> Result<Capture<B>> {
        let Keeper { shared, graph } = &*self.0;
        stream.link.check_usable(shared)?;
        let (origin, queue) = (Arc::clone(&stream.link.lane), stream.queue()?);
        let before = origin.timeline.now();
        let supply = shared.lanes.lock().supply(shared.policy.buckets, shared.arena.as_ref());
        let scope = Arc::new(Scope { graph: Arc::clone(graph), origin, supply });

        let mut scopes = shared.scopes.lock();
        let clashes = |open: &Arc<Scope<B>>| {
            Arc::ptr_eq(&open.graph, graph) || Arc::ptr_eq(&open.origin, &scope.origin)
        };
        if scopes.iter().any(clashes) {
            return Err(Error::ScopeOpen);
        }
        scopes.push(Arc::clone(&scope));
        drop(scopes);
        graph.open(&scope.origin, before);
        shared.driver.detours.add(1);
        shared.driver.backing.expect_capture(queue, true);
        let capture = Capture { scope, memory: self.clone() };
        // Any stream may join, and what it has dropped so far would then be out of reach.
        shared.all_work().fence(&shared.driver)?;
        Ok(capture)
    }

    /// The bytes that it keeps and that no buffer has.
    pub fn kept_bytes(&self) -> usize {
        if self.0.shared.driver.is_in_child() { 0 } else { self.0.graph.kept_bytes() }
    }
}

impl<B: Backing> Shared<B> {
    pub fn all_work(&self) -> Marks<B> {
        self.lanes.lock().all_work()
    }

    /// While a scope is open any stream may join its capture, and then takes no fence. So idle
    /// memory gets its fence at once.
    pub fn keep_within_reach(&self, lane: &Lane<B>) {
        if !self.open_scopes().is_empty() {
            log_failure(lane.timeline.fence(&self.driver, lane.timeline.now()));
        }
    }

    fn open_scopes(&self) -> SmallVec<[Arc<Scope<B>>; 2]> {
        if !self.driver.has_detour() {
            return SmallVec::new();
        }
        self.scopes.lock().iter().cloned().collect()
    }

    /// The capture that `stream` is in, if it has a scope.
    pub fn capture_on(&self, stream: &Timeline<B>) -> Result<Option<Running<B>>, BackingError> {
        let scopes = self.open_scopes();
        let asked = (!scopes.is_empty()).then(|| stream.capture_id(&self.driver));
        let Some(id) = asked.transpose()?.flatten() else { return Ok(None) };
        let mut unsure = Vec::new();
        for scope in scopes {
            let origin = &scope.origin.timeline;
            let is_origin = origin.serial == stream.serial;
            match if is_origin { Ok(Some(id)) } else { origin.capture_id(&self.driver) } {
                Ok(theirs) if theirs == Some(id) => return Ok(Some(Running { scope, id })),
                Ok(_) => {}
                // No other thread can ask about a thread's own default stream.
                Err(BackingError::Capturing) => unsure.push(Running { scope, id }),
                Err(error) => return Err(error),
            }
        }
        if unsure.len() > 1 { Err(BackingError::Capturing) } else { Ok(unsure.pop()) }
    }

    /// The graph that keeps the buffers that are used on `stream` now, and its capture if that is
    /// running. The scope's own stream counts throughout, as keeping too much does no harm.
    pub fn graph_on(&self, stream: &Timeline<B>) -> Result<Option<Claimant<B>>, BackingError> {
        if let Some(Running { scope, id }) = self.capture_on(stream)? {
            return Ok(Some((Arc::clone(&scope.graph), Some(id))));
        }
        let own = self.open_scopes().into_iter().find(|scope| scope.origin.serial == stream.serial);
        Ok(own.map(|scope| (Arc::clone(&scope.graph), None)))
    }

    /// Adds the graphs that are being captured on the streams of a buffer that is being dropped.
    pub fn add_open_claims(
        &self,
        claims: &mut Claims<B>,
        home: &Lane<B>,
        others: &[Arc<Timeline<B>>],
    ) {
        for stream in others.iter().chain([&home.timeline]) {
            match self.graph_on(stream) {
                Ok(None) => {}
                Ok(Some((graph, capture))) => {
                    claims.add(&graph);
                    claims.dropped_in = capture.filter(|_| others.is_empty());
                }
                // If the driver will not say, keeping it is the safe side.
                Err(_) => self.open_scopes().iter().for_each(|scope| claims.add(&scope.graph)),
            }
        }
    }
}

impl<B: Backing> Drop for Capture<B> {
    fn drop(&mut self) {
        let shared = &self.memory.0.shared;
        if shared.driver.is_in_child() {
            return;
        }
        self.scope.graph.close();
        shared.scopes.lock().retain(|scope| !Arc::ptr_eq(scope, &self.scope));
        shared.driver.detours.subtract(1);
        if let Ok(queue) = self.scope.origin.timeline.stream() {
            shared.driver.backing.expect_capture(queue, false);
        }
    }
}

impl<B: Backing> Drop for Keeper<B> {
    fn drop(&mut self) {
        if !self.shared.driver.is_in_child() {
            self.shared.release_graph(&self.graph);
            self.shared.graphs.subtract(1);
        }
    }
}

impl<B: Backing> Clone for GraphMemory<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: Backing> fmt::Debug for GraphMemory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphMemory({} bytes kept)", self.kept_bytes())
    }
}

impl<B: Backing> fmt::Debug for Capture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Capture(on Stream({}))", self.scope.origin.serial)
    }
}
