//! The handles for graph memory and capture scopes.

use std::fmt;

use super::{Core, Stream, release, ties};
use crate::backing::{Backing, log_failure};
use crate::error::Result;
use crate::graph::{Graph, Scope};
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::timeline::Marks;

/// Memory that several graphs share, or that a capture has on a backing with no
/// [notices](crate::backing::Notices). Clones are cheap. Other captures need none.
///
/// What a capture uses stays here when its buffers are dropped, at the same addresses, and is never
/// handed to others, swept, trimmed or moved. It is released once the last clone and the graphs
/// are all gone. With no notices the pool cannot see a graph's end: keep this value with the graph,
/// and launch that only on streams for which you hold a [`Stream`].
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
/// drop((graph, memory));
/// # Ok::<(), pagepool::Error>(())
/// ```
///
/// A capture reuses its own memory, so a launch may overwrite any buffer that was allocated in it.
/// Allocate inputs outside the capture.
///
/// Graphs that are captured into the same value reuse each other's memory too. Launch them one
/// after the other, in the order of their captures: each may overwrite the buffers of later ones,
/// and a buffer of an earlier one that it dropped, unless it gave that to
/// [`use_on`](crate::Buffer::use_on). What cannot be reused adds up until the release: older
/// buffers that a capture needs, and all pinned and managed memory.
///
/// So do not share one with a graph that you capture again and again.
///
/// # During a capture
///
/// A graph may run on any stream, so it gets only memory whose earlier work is done. Past the waste
/// budget the capturing thread waits for such work, unless `cross_stream` is `Grow`. Each
/// allocation and drop in the process's pools makes a few driver calls.
///
/// With no notices, open a scope in every pool whose memory the graph uses. End no capture while
/// another thread calls the pool on its streams. While two scopes are open, side streams are
/// refused.
#[derive_where::derive_where(Clone)]
pub struct GraphMemory<B: Backing>(Arc<GraphMemoryInner<B>>);

struct GraphMemoryInner<B: Backing> {
    core: Arc<Core<B>>,
    graph: Arc<Graph<B>>,
    /// Whether the driver's graphs keep the memory too.
    is_tied: AtomicBool,
}

/// A capture scope, from [`GraphMemory::capture`]. It ends when this is dropped.
#[must_use = "the scope ends when this is dropped"]
pub struct Capture<B: Backing> {
    scope: Arc<Scope<B>>,
    memory: GraphMemory<B>,
}

impl<B: Backing> GraphMemory<B> {
    pub(super) fn new(core: Arc<Core<B>>) -> Self {
        let graph = Arc::new(Graph::new(core.pages.can_split()));
        core.graphs.add(1);
        Self(Arc::new(GraphMemoryInner { core, graph, is_tied: AtomicBool::new(true) }))
    }

    /// Has the drop of the last clone release what later captures use, even if their graphs are
    /// still there. It goes behind the work queued so far on every stream that the pool knows.
    ///
    /// # Safety
    ///
    /// None of those graphs is launched after that drop, or on a stream that the pool does not know.
    pub unsafe fn untie(&self) {
        self.0.is_tied.store(false, Ordering::Relaxed);
    }

    /// Opens a scope for a capture on `stream`. Begin the capture next, with no work on `stream` in
    /// between, and drop the scope after the capture has ended; the pool does neither itself.
    /// Do not let `stream` join another capture meanwhile.
    ///
    /// The graph keeps the memory of each buffer that is allocated on a stream of the capture,
    /// dropped while one of its streams is in the capture, or given such a stream in
    /// [`use_on`](crate::Buffer::use_on). The pool finds the side streams that join by itself.
    pub fn capture(&self, stream: &Stream<B>) -> Result<Capture<B>> {
        let GraphMemoryInner { core, graph, is_tied } = &*self.0;
        stream.check_usable(core)?;
        let tie = is_tied.load(Ordering::Relaxed).then(|| ties::tie_to(Arc::downgrade(core)));
        let scope = core.scopes.open(core.env(), (graph, tie), &stream.inner.state)?;
        let capture = Capture { scope, memory: self.clone() };
        // Any stream may join, and could then take no fence for what it has dropped so far.
        core.streams.all_work().fence(&core.driver)?;
        Ok(capture)
    }

    /// The bytes that it keeps and that no buffer has.
    pub fn kept_bytes(&self) -> usize {
        if self.0.core.driver.is_in_child() { 0 } else { self.0.graph.kept_bytes() }
    }
}

impl<B: Backing> Drop for Capture<B> {
    fn drop(&mut self) {
        let core = &self.memory.0.core;
        if !core.driver.is_in_child() {
            core.scopes.close(&core.driver, &self.scope);
        }
    }
}

impl<B: Backing> Drop for GraphMemoryInner<B> {
    fn drop(&mut self) {
        let Self { core, graph, .. } = self;
        if core.driver.is_in_child() {
            return;
        }
        core.release_gone_graphs();
        let launches =
            if graph.was_captured() { core.streams.all_work() } else { Marks::default() };
        // Fenced now, so that the memory does not wait for work that is queued later.
        log_failure(launches.fence(&core.driver));
        graph.release(core.env(), &launches);
        release::after_drop(core, usize::MAX);
        core.graphs.subtract(1);
    }
}

impl<B: Backing> fmt::Debug for GraphMemory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphMemory({} bytes kept)", self.kept_bytes())
    }
}

impl<B: Backing> fmt::Debug for Capture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.scope.origin().map_or(0, |origin| origin.serial());
        write!(f, "Capture(on Stream({origin}))")
    }
}
