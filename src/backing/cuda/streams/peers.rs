//! The contexts whose streams may use a backing's memory.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::fence::EventPool;
use crate::backing::cuda::driver::CudarcRef;
use crate::sync::Mutex;

/// The backing's own context and its peers. Each has its own pool of events, as an event can be
/// recorded only in the context that made it.
#[derive(Debug)]
pub(crate) struct Peers {
    own: Arc<EventPool>,
    /// The peers. The list only grows, so a context keeps its number.
    others: Mutex<Vec<Arc<EventPool>>>,
}

impl Peers {
    pub fn new(own: CudarcRef<CudaContext>) -> Self {
        Self { own: EventPool::new(own), others: Mutex::default() }
    }

    pub fn own(&self) -> &CudarcRef<CudaContext> {
        &self.own.context
    }

    /// The number of a context, with the backing's own as 0, and its events.
    pub fn find(&self, context: &CudaContext) -> Option<(usize, Arc<EventPool>)> {
        let matches = |events: &EventPool| events.context.cu_ctx() == context.cu_ctx();
        if matches(&self.own) {
            return Some((0, Arc::clone(&self.own)));
        }
        let others = self.others.lock();
        let index = others.iter().position(|events| matches(events))?;
        Some((index + 1, Arc::clone(&others[index])))
    }

    /// Adds a peer. If two threads add the same one, the second entry is never found.
    pub fn add(&self, context: &Arc<CudaContext>) {
        let events = EventPool::new(CudarcRef::context(Arc::clone(context)));
        self.others.lock().push(events);
    }

    pub fn all(&self) -> Vec<CudarcRef<CudaContext>> {
        let others = self.others.lock();
        others.iter().chain([&self.own]).map(|events| events.context.clone()).collect()
    }
}
