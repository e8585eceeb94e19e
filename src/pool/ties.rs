//! Graph memory that lasts for as long as the driver's graph does, whoever owns that.
//!
//! The driver reports a graph's end from a place where nothing may call it. So the report only
//! queues the memory, and the pool's next request, drop, trim or look at the stats releases it.

use std::mem::ManuallyDrop;
use std::sync::Weak;
use std::thread;

use super::Core;
use crate::backing::{Backing, Counter, Result, unless_capturing};
use crate::graph::{Graph, Tie};
use crate::stats::Usage;
use crate::sync::{Arc, Mutex};
use crate::timeline::Marks;

#[derive_where::derive_where(Default)]
pub(super) struct Ties<B: Backing> {
    /// How many there are, with those in `gone`.
    count: Counter,
    /// Each is a reason to take the slow path.
    gone: Mutex<Vec<Arc<Graph<B>>>>,
}

pub(super) fn tie_to<B: Backing>(core: Weak<Core<B>>) -> Tie<B> {
    Box::new(move |graph, capture| {
        let Some(core) = core.upgrade() else { return };
        if let Some(notices) = core.driver.backing.notices().filter(|_| graph.add_owner()) {
            core.ties.count.add(1);
            // The graph may outlive every handle of the pool, and keeps its memory all the same.
            let (core, graph) = (Arc::clone(&core), Arc::clone(graph));
            notices.tie(capture, Box::new(move || on_gone(core, graph)));
        }
    })
}

fn on_gone<B: Backing>(core: Arc<Core<B>>, graph: Arc<Graph<B>>) {
    if core.driver.is_in_child() {
        return std::mem::forget((core, graph));
    }
    core.driver.slow_path_reasons.add(1);
    core.ties.gone.lock().push(graph);
    // The pool's last drop calls the driver. Without a thread for that, its memory is leaked.
    if let Some(last) = Arc::into_inner(core).map(ManuallyDrop::new) {
        let release = move || drop(ManuallyDrop::into_inner(last));
        let _ = thread::Builder::new().name("pagepool-release".into()).spawn(release);
    }
}

impl<B: Backing> Core<B> {
    /// Releases the memory of graphs that are gone, and says whether there were any. It makes no
    /// driver call. The caller holds no lock of the pool's, unless it is the source lock.
    pub(super) fn release_gone_graphs(&self) -> bool {
        if self.ties.count.get() == 0 {
            return false;
        }
        let gone = std::mem::take(&mut *self.ties.gone.lock());
        for graph in &gone {
            graph.release(self.env(), &Marks::default());
            self.ties.count.subtract(1);
            self.driver.slow_path_reasons.subtract(1);
        }
        !gone.is_empty()
    }

    /// Comes before a capture takes `bytes` from the pool. Graph after graph would otherwise grow it
    /// whenever the driver is late to report the end of the one before.
    pub(super) fn await_late_graphs(&self, bytes: usize) {
        let lacks = |usage: Usage| usage.cached.now + usage.pending.now < bytes;
        // One tie is the capture's own.
        if self.ties.count.get() > 1
            && lacks(self.streams.usage())
            && let Some(notices) = self.driver.backing.notices()
        {
            notices.await_late_graphs();
            self.release_gone_graphs();
        }
    }

    /// Releases them after a wait for the last launches of any that keep memory.
    pub(super) fn settle_graphs(&self) -> Result<bool> {
        let had_any = self.release_gone_graphs();
        if self.ties.count.get() > 0
            && self.streams.totals(|totals| totals.kept_for_graphs()) > 0
            && let Some(notices) = self.driver.backing.notices()
        {
            unless_capturing(self.driver.host_wait(|| notices.settle_graphs()))?;
        }
        Ok(self.release_gone_graphs() || had_any)
    }
}
