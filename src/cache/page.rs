//! The exclusive page, the unit in which memory is handed out.

use super::Suspicion;
use crate::heap::BlockId;
use crate::timeline::Epoch;

/// Memory that holds at most one buffer. It is not `Clone`: whoever has the value has the memory.
#[derive(Debug)]
pub(crate) struct Page {
    pub address: u64,
    pub size: usize,
    /// Covers the work that its stream had queued when the page was last dropped.
    pub epoch: Epoch,
    /// Its block in its stream's heap. A driver allocation has none, nor has a page of a graph.
    pub block: Option<BlockId>,
    pub bucket: u16,
    pub suspicion: Suspicion,
    /// Whether it has held a buffer since the last sweep.
    pub used: bool,
}
