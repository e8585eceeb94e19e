//! Capture scopes: which streams allocate for which graph.
//!
//! The user opens a scope to name the memory of a capture. Each capture that the backing reports
//! also gets a scope of its own, which serves unless the user's does.

use derive_where::derive_where;
use smallvec::SmallVec;

use super::{Claims, Graph};
use crate::backing::{Backing, BackingError, Driver, Result, log_failure};
use crate::error::Error;
use crate::source::Env;
use crate::stream::{StreamState, Streams};
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};
use crate::timeline::{Epoch, Marks, Timeline};

/// Has the driver's graph from the capture with this number keep the memory of a `Graph`.
pub(crate) type Tie<B> = Box<dyn Fn(&Arc<Graph<B>>, u64) + Send + Sync>;

pub(crate) struct Scope<B: Backing> {
    pub graph: Arc<Graph<B>>,
    of: Subject<B>,
    tie: Option<Tie<B>>,
    /// The last capture that it was tied to. A tie slows launches, so it waits for the first use.
    tied: Mutex<Option<u64>>,
}

enum Subject<B: Backing> {
    /// The user's: whichever capture begins on this stream. Others may join it.
    Stream(Arc<StreamState<B>>),
    /// A capture that the backing has reported, with the id of the stream that it began on.
    Capture { id: u64, origin: u64 },
}

impl<B: Backing> Scope<B> {
    fn new(graph: Arc<Graph<B>>, of: Subject<B>, tie: Option<Tie<B>>) -> Arc<Self> {
        Arc::new(Self { graph, of, tie, tied: Mutex::default() })
    }

    /// The stream that the user has opened it for.
    pub fn origin(&self) -> Option<&Arc<StreamState<B>>> {
        match &self.of {
            Subject::Stream(origin) => Some(origin),
            Subject::Capture { .. } => None,
        }
    }

    fn is_opened_for(&self, stream: &Timeline<B>) -> bool {
        self.origin().is_some_and(|origin| origin.serial() == stream.serial)
    }

    pub fn begins_on(&self, stream: &Timeline<B>, streams: &Streams<B>) -> bool {
        match self.of {
            Subject::Stream(_) => self.is_opened_for(stream),
            Subject::Capture { origin, .. } => {
                streams.find(origin).is_some_and(|origin| origin.serial() == stream.serial)
            }
        }
    }

    fn reported(&self) -> Option<u64> {
        match self.of {
            Subject::Stream(_) => None,
            Subject::Capture { id, .. } => Some(id),
        }
    }

    fn use_in(self: Arc<Self>, id: u64) -> InCapture<B> {
        // Held throughout, or another thread could use the capture and end it before it is tied.
        let mut tied = self.tied.lock();
        if let Some(tie) = self.tie.as_ref().filter(|_| tied.replace(id) != Some(id)) {
            tie(&self.graph, id);
        }
        drop(tied);
        InCapture { scope: self, id }
    }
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
pub(crate) struct Scopes<B: Backing> {
    open: Mutex<Vec<Arc<Scope<B>>>>,
    /// Set where no graph may use a buffer that was allocated outside it and has been dropped.
    pub drops_are_final: AtomicBool,
}

impl<B: Backing> Scopes<B> {
    /// Opens one of the user's.
    pub fn open(
        &self,
        env: Env<'_, B>,
        (graph, tie): (&Arc<Graph<B>>, Option<Tie<B>>),
        origin: &Arc<StreamState<B>>,
    ) -> Result<Arc<Scope<B>>, Error> {
        let (queue, before) = (origin.timeline.stream()?, origin.users.now());
        // No context fence can be recorded while the scope is open.
        env.streams.work_for_context_fence().fence(env.driver)?;
        let scope = Scope::new(Arc::clone(graph), Subject::Stream(Arc::clone(origin)), tie);
        let clashes = |open: &Scope<B>| {
            Arc::ptr_eq(&open.graph, graph) || open.is_opened_for(&origin.timeline)
        };
        if !self.add(env.driver, &scope, clashes) {
            return Err(Error::ScopeOpen);
        }
        graph.open_scope(Some(origin), before);
        env.driver.backing.expect_capture(queue, true);
        Ok(scope)
    }

    /// Opens one, with new memory, for a capture that the backing has reported.
    pub fn open_reported(&self, env: Env<'_, B>, id: u64, origin: u64, tie: Tie<B>) {
        let graph = Arc::new(Graph::new(env.pages.can_split()));
        graph.open_scope(None, Epoch::PAST);
        let scope = Scope::new(graph, Subject::Capture { id, origin }, Some(tie));
        self.add(env.driver, &scope, |open| open.reported() == Some(id));
    }

    fn add(
        &self,
        driver: &Driver<B>,
        scope: &Arc<Scope<B>>,
        clashes: impl Fn(&Scope<B>) -> bool,
    ) -> bool {
        let mut all = self.open.lock();
        let is_new = !all.iter().any(|open| clashes(open));
        if is_new {
            all.push(Arc::clone(scope));
            driver.slow_path_reasons.add(1);
        }
        is_new
    }

    /// Closes one of the user's.
    pub fn close(&self, driver: &Driver<B>, scope: &Arc<Scope<B>>) {
        scope.graph.close_scope();
        self.remove(driver, |open| Arc::ptr_eq(open, scope));
        if let Some(Ok(queue)) = scope.origin().map(|origin| origin.timeline.stream()) {
            driver.backing.expect_capture(queue, false);
        }
    }

    /// From here on only the driver's graph keeps that scope's memory.
    pub fn close_reported(&self, env: Env<'_, B>, id: u64) {
        if let Some(scope) = self.remove(env.driver, |open| open.reported() == Some(id)) {
            scope.graph.close_scope();
            scope.graph.release(env, &Marks::default());
        }
    }

    fn remove(
        &self,
        driver: &Driver<B>,
        is_it: impl FnMut(&mut Arc<Scope<B>>) -> bool,
    ) -> Option<Arc<Scope<B>>> {
        let removed = self.open.lock().extract_if(.., is_it).next();
        removed.inspect(|_| driver.slow_path_reasons.subtract(1))
    }

    fn all(&self) -> SmallVec<[Arc<Scope<B>>; 2]> {
        self.open.lock().iter().cloned().collect()
    }

    #[inline]
    pub fn is_any_open(&self, driver: &Driver<B>) -> bool {
        driver.needs_slow_path() && !self.open.lock().is_empty()
    }

    /// How many captures are running or expected. One may have a scope of each kind.
    #[cold]
    pub fn captures(&self) -> usize {
        let all = self.open.lock();
        let reported = all.iter().filter_map(|scope| scope.reported()).count();
        reported.max(all.len() - reported)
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
        let all = self.all();
        if let Some(own) = all.iter().find(|scope| scope.is_opened_for(stream)) {
            return Ok(Some(Arc::clone(own).use_in(id)));
        }
        let (mut sure, mut unsure) = (Vec::new(), Vec::new());
        for (scope, origin) in all.iter().filter_map(|scope| Some((scope, scope.origin()?))) {
            match origin.timeline.capture_id(driver) {
                Ok(theirs) => sure.extend((theirs == Some(id)).then_some(scope)),
                // The backing may be unable to ask about another thread's default stream.
                Err(BackingError::Capturing) => unsure.push(scope),
                Err(error) => return Err(error),
            }
        }
        let reported = all.iter().filter(|scope| scope.reported() == Some(id)).collect();
        match [sure, reported, unsure].iter().find(|scopes| !scopes.is_empty()).map(Vec::as_slice) {
            None => Ok(None),
            Some([scope]) => Ok(Some(Arc::clone(scope).use_in(id))),
            Some(_) => Err(BackingError::Capturing),
        }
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

    /// The graph of the scope that was opened for `stream`.
    fn own(&self, stream: &Timeline<B>) -> Option<Claim<B>> {
        let own = self.all().into_iter().find(|scope| scope.is_opened_for(stream));
        own.map(|scope| (Arc::clone(&scope.graph), None))
    }

    /// At the drop of a buffer, adds the graphs that are being captured on any of its `streams`.
    pub fn add_claims(&self, driver: &Driver<B>, claims: &mut Claims<B>, streams: &[&Timeline<B>]) {
        if self.drops_are_final.load(Ordering::Relaxed) {
            return;
        }
        for stream in streams {
            let may_ask = !stream.may_end_unseen || self.own(stream).is_some();
            match may_ask.then(|| self.graph_on(driver, stream)) {
                Some(Ok(None)) => {}
                Some(Ok(Some((graph, capture)))) => {
                    claims.add(&graph);
                    claims.dropped_in = capture.filter(|_| streams.len() == 1);
                }
                // If the graph is not known, keeping the page is the safe side.
                Some(Err(_)) | None => self.graphs().iter().for_each(|graph| claims.add(graph)),
            }
        }
    }

    /// The graph that must keep the buffers whose addresses this capture has.
    pub fn graph_of(&self, driver: &Driver<B>, id: u64) -> Option<Arc<Graph<B>>> {
        let all = self.all();
        let is_in_it =
            |origin: &Arc<StreamState<B>>| origin.timeline.capture_id(driver) == Ok(Some(id));
        let users = all.iter().find(|scope| scope.origin().is_some_and(is_in_it));
        let scope = users.or_else(|| all.iter().find(|scope| scope.reported() == Some(id)));
        let scope = scope.filter(|_| !self.drops_are_final.load(Ordering::Relaxed))?;
        Some(Arc::clone(&Arc::clone(scope).use_in(id).scope.graph))
    }

    /// The graphs of all the open scopes, for a buffer that any of them may use.
    fn graphs(&self) -> Vec<Arc<Graph<B>>> {
        let used = |scope: Arc<Scope<B>>| match scope.reported() {
            Some(id) => scope.use_in(id).scope,
            None => scope,
        };
        self.all().into_iter().map(|scope| Arc::clone(&used(scope).graph)).collect()
    }
}
