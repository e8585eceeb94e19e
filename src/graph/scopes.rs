//! Capture scopes: which streams allocate for which graph.

use derive_where::derive_where;
use smallvec::SmallVec;

use super::{Claims, Graph};
use crate::backing::{Backing, BackingError, Driver, Result, log_failure};
use crate::error::Error;
use crate::source::Env;
use crate::stream::StreamState;
use crate::sync::{Arc, Mutex, this_thread};
use crate::timeline::Timeline;

/// The user's notice that a capture on one stream is for one graph.
pub(crate) struct Scope<B: Backing> {
    pub graph: Arc<Graph<B>>,
    /// The stream that the capture begins on. Others may join it.
    pub origin: Arc<StreamState<B>>,
    /// Stands in for a stream when the graph asks the pool for memory that it lacks.
    pub supply: Arc<StreamState<B>>,
    /// The thread that opened it, and so the one that will end its capture.
    thread: u64,
}

/// A running capture that has a scope.
pub(crate) struct InCapture<B: Backing> {
    pub scope: Arc<Scope<B>>,
    /// The backing's number for the capture.
    pub id: u64,
}

/// A graph, and the number of its capture if that is running.
type Claim<B> = (Arc<Graph<B>>, Option<u64>);

/// The scopes that are open. While there is one, hits and drops are kept off the fast path.
#[derive_where(Default)]
pub(crate) struct Scopes<B: Backing>(Mutex<Vec<Arc<Scope<B>>>>);

impl<B: Backing> Scopes<B> {
    pub fn open(
        &self,
        env: Env<'_, B>,
        graph: &Arc<Graph<B>>,
        origin: &Arc<StreamState<B>>,
    ) -> Result<Arc<Scope<B>>, Error> {
        let (queue, before) = (origin.timeline.stream()?, origin.users.now());
        // No context fence can be recorded while the scope is open.
        env.streams.work_for_context_fence().fence(env.driver)?;
        let (supply, thread) = (env.streams.for_graphs(), this_thread());
        let scope =
            Arc::new(Scope { graph: graph.clone(), origin: origin.clone(), supply, thread });
        let mut all = self.0.lock();
        let clashes = |s: &Scope<B>| Arc::ptr_eq(&s.graph, graph) || Arc::ptr_eq(&s.origin, origin);
        if all.iter().any(|open| clashes(open)) {
            return Err(Error::ScopeOpen);
        }
        all.push(Arc::clone(&scope));
        drop(all);
        graph.open_scope(origin, before);
        env.driver.slow_path_reasons.add(1);
        env.driver.backing.expect_capture(queue, true);
        Ok(scope)
    }

    pub fn close(&self, driver: &Driver<B>, scope: &Arc<Scope<B>>) {
        scope.graph.close_scope();
        self.0.lock().retain(|open| !Arc::ptr_eq(open, scope));
        driver.slow_path_reasons.subtract(1);
        if let Ok(queue) = scope.origin.timeline.stream() {
            driver.backing.expect_capture(queue, false);
        }
    }

    fn all(&self) -> SmallVec<[Arc<Scope<B>>; 2]> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn is_any_open(&self, driver: &Driver<B>) -> bool {
        driver.needs_slow_path() && !self.0.lock().is_empty()
    }

    /// While a scope is open any stream may join its capture, and can then take no fence. So a
    /// stream that has gained idle memory is fenced at once, or others could not have that memory.
    pub fn fence_for_capture(&self, driver: &Driver<B>, stream: &StreamState<B>) {
        if self.is_any_open(driver) {
            log_failure(stream.users.fence(driver, stream.users.now()));
        }
    }

    /// The capture that `stream` is in, if it has a scope.
    pub fn capture_on(
        &self,
        driver: &Driver<B>,
        stream: &Timeline<B>,
    ) -> Result<Option<InCapture<B>>> {
        let asked = self.is_any_open(driver).then(|| stream.capture_id(driver));
        let Some(id) = asked.transpose()?.flatten() else { return Ok(None) };
        let (mut all, mut unsure) = (self.all(), Vec::new());
        // The captures that other threads may be ending come last, and so are seldom asked about.
        all.sort_by_key(|s| s.thread != this_thread() && s.origin.serial() != stream.serial);
        for scope in all {
            let origin = &scope.origin.timeline;
            let is_origin = origin.serial == stream.serial;
            match if is_origin { Ok(Some(id)) } else { origin.capture_id(driver) } {
                Ok(theirs) if theirs == Some(id) => return Ok(Some(InCapture { scope, id })),
                Ok(_) => {}
                // No other thread can ask about a thread's own default stream.
                Err(BackingError::Capturing) => unsure.push(InCapture { scope, id }),
                Err(error) => return Err(error),
            }
        }
        if unsure.len() > 1 { Err(BackingError::Capturing) } else { Ok(unsure.pop()) }
    }

    /// The graph that must keep the buffers that are used on `stream` now. A scope's origin counts
    /// even before and after its capture, as keeping too much does no harm.
    pub fn graph_on(&self, driver: &Driver<B>, stream: &Timeline<B>) -> Result<Option<Claim<B>>> {
        if !self.is_any_open(driver) {
            return Ok(None);
        }
        let running = self.capture_on(driver, stream)?;
        Ok(running.map(|c| (Arc::clone(&c.scope.graph), Some(c.id))).or_else(|| self.own(stream)))
    }

    /// The graph of the scope that `stream` is the origin of.
    fn own(&self, stream: &Timeline<B>) -> Option<Claim<B>> {
        let own = self.all().into_iter().find(|scope| scope.origin.serial() == stream.serial);
        own.map(|scope| (Arc::clone(&scope.graph), None))
    }

    /// At the drop of a buffer, adds the graphs that are being captured on any of its `streams`.
    pub fn add_claims(&self, driver: &Driver<B>, claims: &mut Claims<B>, streams: &[&Timeline<B>]) {
        // Another thread may be ending its capture. Only a buffer that it may reuse needs the id.
        let all = self.all();
        let may_ask = all.iter().all(|s| s.thread == this_thread())
            || all.iter().any(|s| claims.were_made_by(&s.graph));
        for stream in streams {
            let graph = match self.own(stream) {
                // A use in the capture has made its claim already.
                None if stream.may_be_destroyed() => Ok(None),
                _ if may_ask => self.graph_on(driver, stream),
                None if stream.is_capturing(driver) != Ok(false) => Err(BackingError::Capturing),
                own => Ok(own),
            };
            match graph {
                Ok(None) => {}
                Ok(Some((graph, capture))) => {
                    claims.add(&graph);
                    claims.dropped_in = capture.filter(|_| streams.len() == 1);
                }
                // If the graph is not known, keeping the page is the safe side.
                Err(_) => self.all().iter().for_each(|scope| claims.add(&scope.graph)),
            }
        }
    }
}
