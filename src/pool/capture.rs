//! Capture scopes: which streams allocate for which graph.

use std::fmt;

use smallvec::SmallVec;

use super::books::Place;
use super::graph::{Claims, Graph};
use super::lane::Lane;
use super::layout::Request;
use super::shared::Shared;
use super::{Buffer, Pool, Stream};
use crate::backing::Backing;
use crate::error::{BackingError, Error, Result};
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
/// Graphs that are captured into the same value reuse each other's memory. They must then never run
/// at the same time, and a launch of one may overwrite the buffers of any that was captured later.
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
    /// Finds the memory that the graph lacks. Its serial names the scope.
    supply: Arc<Lane<B>>,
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
        scope: &Scope<B>,
        request: Request,
        stream: &Stream<B>,
    ) -> Result<Buffer<B>> {
        stream.link.check_in_service()?;
        let (shared, lane) = (&self.owner.shared, &stream.link.lane);
        let reuse = || {
            let page = scope.graph.take(&shared.driver, lane, request)?;
            Ok::<_, Error>(page.inspect(|page| {
                let mut totals = shared.ledger.open();
                totals.shift(page, Place::Graph, Place::Buffer(request.bytes));
                totals.books.count(page.bucket, |account| &mut account.hits);
            }))
        };
        let page = match reuse()? {
            Some(page) => page,
            None => match self.page_for(&scope.supply, request) {
                Ok(page) => shared.detach(&scope.supply, page),
                // What the reclaim hook dropped, or the pool waited for, may be the graph's.
                Err(error @ Error::OutOfMemory(_)) => {
                    scope.graph.wait_for_resting(&shared.driver)?;
                    reuse()?.ok_or(error)?
                }
                Err(error) => return Err(error),
            },
        };
        let buffer = Buffer::new(Some(shared.attach(lane, page)), request.bytes, stream);
        buffer.extras().claims = Claims::made_by(&scope.graph, scope.supply.serial);
        Ok(buffer)
    }
}

impl<B: Backing> GraphMemory<B> {
    /// Opens a scope for a capture that begins on `stream`. Open it before the capture begins, and
    /// drop it after the capture has ended; the pool does neither itself.
    ///
    /// It covers `stream`, and any other stream while that has joined the capture. The graph keeps
    /// the memory of each buffer that is allocated on one of those, dropped while one of its streams
    /// is one of those, or given one of those in [`Buffer::use_on`].
    pub fn capture(&self, stream: &Stream<B>) -> Result<Capture<B>> {
        let Keeper { shared, graph } = &*self.0;
        stream.link.check(shared)?;
        stream.link.check_in_service()?;
        let (origin, queue) = (Arc::clone(&stream.link.lane), stream.queue()?);
        let before = origin.timeline.now();
        // Any stream may join, and what it has dropped so far would then be out of reach.
        shared.all_work().fence(&shared.driver)?;
        shared.try_slow().inspect(|slow| slow.forget_unused_streams());
        let supply = shared.lanes.lock().add(None, shared.policy.buckets, shared.arena.as_ref());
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
        graph.open(scope.supply.serial, &scope.origin, before);
        shared.driver.detours.add(1);
        shared.driver.backing.expect_capture(queue, true);
        Ok(Capture { scope, memory: self.clone() })
    }

    /// The bytes that it keeps and that no buffer has.
    pub fn kept_bytes(&self) -> usize {
        if self.0.shared.driver.is_in_child() { 0 } else { self.0.graph.kept_bytes() }
    }
}

impl<B: Backing> Shared<B> {
    /// What every stream has queued so far.
    pub fn all_work(&self) -> Marks<B> {
        Marks::now(self.lane_list().iter().map(|lane| &lane.timeline))
    }

    fn open_scopes(&self) -> SmallVec<[Arc<Scope<B>>; 2]> {
        if !self.driver.has_detour() {
            return SmallVec::new();
        }
        self.scopes.lock().iter().cloned().collect()
    }

    /// The scope that covers `stream` now, if any.
    pub fn scope_of(&self, stream: &Timeline<B>) -> Result<Option<Arc<Scope<B>>>, BackingError> {
        let scopes = self.open_scopes();
        let as_origin = scopes.iter().find(|scope| scope.origin.serial == stream.serial);
        if as_origin.is_some() || scopes.is_empty() {
            return Ok(as_origin.cloned());
        }
        let Some(id) = stream.capture_id(&self.driver)? else { return Ok(None) };
        let mut unsure = None;
        for scope in scopes {
            match scope.origin.timeline.capture_id(&self.driver) {
                Ok(theirs) if theirs == Some(id) => return Ok(Some(scope)),
                Ok(_) => {}
                // No other thread can ask about a thread's own default stream.
                Err(BackingError::Capturing) => unsure = Some(scope),
                Err(error) => return Err(error),
            }
        }
        Ok(unsure)
    }

    /// Adds the graphs that are being captured on the streams of a buffer that is being dropped.
    pub fn add_open_claims(
        &self,
        claims: &mut Claims<B>,
        home: &Lane<B>,
        others: &[Arc<Timeline<B>>],
    ) {
        for stream in others.iter().chain([&home.timeline]) {
            match self.scope_of(stream) {
                Ok(scope) => scope.iter().for_each(|scope| claims.add(&scope.graph)),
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
