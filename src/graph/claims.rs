//! Which graphs may use a buffer.

use super::Graph;
use crate::backing::Backing;
use crate::sync::Arc;

#[derive_where::derive_where(Default)]
pub(crate) struct Claims<B: Backing> {
    pub(super) graphs: Vec<Arc<Graph<B>>>,
    /// The capture that allocated the buffer, which is of the first graph. While this is set, no
    /// launch needs what the buffer held before, so that graph's captures may reuse the page.
    pub(super) made_in: Option<u64>,
    /// The capture that the buffer's stream was in at the drop, unless it had other streams too.
    pub(super) dropped_in: Option<u64>,
}

impl<B: Backing> Claims<B> {
    pub fn made_by(graph: &Arc<Graph<B>>, capture: u64) -> Self {
        Self { graphs: vec![Arc::clone(graph)], made_in: Some(capture), dropped_in: None }
    }

    pub fn add(&mut self, graph: &Arc<Graph<B>>) {
        if !self.graphs.iter().any(|known| Arc::ptr_eq(known, graph)) {
            // A buffer may outlive any number of graphs.
            let first = self.graphs.first().map(Arc::as_ptr);
            self.graphs.retain(|earlier| !earlier.is_over());
            self.made_in = self.made_in.filter(|_| self.graphs.first().map(Arc::as_ptr) == first);
            self.graphs.push(Arc::clone(graph));
        }
    }

    /// Notes a use in `capture`. If another made the buffer, each launch needs its contents.
    pub fn declare(&mut self, graph: &Arc<Graph<B>>, capture: Option<u64>) {
        self.add(graph);
        self.made_in = self.made_in.filter(|made_in| Some(*made_in) == capture);
    }

    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }
}
