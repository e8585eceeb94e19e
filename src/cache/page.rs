//! The exclusive page, the unit in which memory is handed out.

use super::Suspicion;
use crate::heap::BlockId;
use crate::timeline::Epoch;

/// Memory that holds at most one buffer. It is not `Clone`: whoever has the value has the memory.
///
/// The order of the fields is fixed to keep `address` and `size` apart. A drop would otherwise load
/// both at once, which stalls the CPU if the allocation has only just stored them one by one.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Page {
    pub address: u64,
    /// Covers the work that its stream had queued when the page was last dropped.
    pub epoch: Epoch,
    pub size: usize,
    /// Its block in its stream's heap. A driver allocation has none, nor has a page of a graph.
    pub block: Option<BlockId>,
    pub bucket: u16,
    pub suspicion: Suspicion,
    /// Set by a drop and cleared by a sweep, which spares the page then.
    pub used: bool,
}
