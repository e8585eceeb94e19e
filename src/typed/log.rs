//! The record of a buffer's uses on other streams than its own.

use crate::backing::cuda::calls::Marker;
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::host::Access;
use crate::sync::Arc;
use crate::timeline::{Epoch, Timeline};

/// A buffer's visits: at most one for each stream and kind of access.
#[derive(Default)]
pub(super) struct VisitLog {
    held: Vec<HeldVisit>,
    marked: Vec<MarkedVisit>,
    /// The home stream's epoch at its last use outside a capture. Uses on the fast path do not set
    /// it; they are covered by the fence that is recorded when a capture scope opens.
    pub home_eager: Epoch,
    /// The last capture that wrote to the buffer.
    pub written_in: Option<u64>,
}

/// A visit by a stream that the pool holds, on which a fence can be recorded whenever needed.
pub(super) struct HeldVisit {
    access: Access,
    pub stream: Arc<Timeline<Cuda>>,
    /// The stream's epoch at the last use outside a capture.
    pub eager: Epoch,
}

/// A visit by a stream that the pool does not hold. That stream may be destroyed at any time, so
/// cudarc records an event right behind the work.
struct MarkedVisit {
    access: Access,
    id: u64,
    marker: Marker,
}

fn conflict(first: Access, second: Access) -> bool {
    first == Access::Write || second == Access::Write
}

impl VisitLog {
    /// The visits that `access` must wait for, on streams that the pool holds.
    pub fn held(&self, access: Access) -> impl Iterator<Item = &HeldVisit> {
        self.held.iter().filter(move |visit| conflict(visit.access, access))
    }

    /// The markers of the visits that `access` must wait for, on streams that the pool lacks.
    pub fn markers(&self, access: Access) -> impl Iterator<Item = &Marker> {
        let visits = self.marked.iter().filter(move |visit| conflict(visit.access, access));
        visits.map(|visit| &visit.marker)
    }

    pub fn has_conflict(&self, access: Access) -> bool {
        self.held(access).next().is_some() || self.markers(access).next().is_some()
    }

    pub fn forget_conflicts(&mut self, access: Access) {
        self.held.retain(|visit| !conflict(visit.access, access));
        self.marked.retain(|visit| !conflict(visit.access, access));
    }

    /// Notes a use on the home, which is in `capture`.
    pub fn add_home(&mut self, home: &Timeline<Cuda>, access: Access, capture: Option<u64>) {
        self.home_eager = self.home_eager.max(self.begin(home, access, capture));
    }

    /// Notes a use on another stream that the pool holds, and that is in `capture`.
    pub fn add_held(&mut self, stream: &Arc<Timeline<Cuda>>, access: Access, capture: Option<u64>) {
        let eager = self.begin(stream, access, capture);
        let is_same =
            |visit: &&mut HeldVisit| Arc::ptr_eq(&visit.stream, stream) && visit.access == access;
        match self.held.iter_mut().find(is_same) {
            Some(visit) => visit.eager = visit.eager.max(eager),
            None => self.held.push(HeldVisit { access, stream: Arc::clone(stream), eager }),
        }
    }

    /// Notes a write in a capture, and gives the epoch of a use outside one.
    fn begin(&mut self, stream: &Timeline<Cuda>, access: Access, capture: Option<u64>) -> Epoch {
        if access == Access::Write {
            self.written_in = capture.or(self.written_in);
        }
        if capture.is_none() { stream.now() } else { Epoch::PAST }
    }

    /// The marker of the last such visit by a stream with this id and context.
    pub fn marker(&self, access: Access, id: u64, queue: &CudaQueue) -> Option<&Marker> {
        let visits = self.marked.iter().filter(|visit| (visit.access, visit.id) == (access, id));
        let is_in_context = |marker: &&Marker| marker.event().context() == queue.stream().context();
        visits.map(|visit| &visit.marker).find(is_in_context)
    }

    pub fn add_marker(&mut self, access: Access, id: u64, marker: Marker) {
        self.marked.push(MarkedVisit { access, id, marker });
    }
}
