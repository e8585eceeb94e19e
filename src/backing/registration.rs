//! What another library has been told of a page.

use std::ops::Range;

/// A page that another library takes for one allocation of the driver's. It may have cached the
/// range, mapped the memory elsewhere, or given it to a network card. All that holds for as long as
/// the pool keeps this value.
///
/// A registered page is never cut, joined or moved. Once idle, it serves the next request that
/// needs at least half of it. Sweeps, `max_cached` and the needs of other libraries and processes
/// leave it alone. While there is any, allocations and drops take the slow path. Asking only what
/// kind of memory an address is, as `cudaPointerGetAttributes` does, registers nothing.
#[derive(Debug)]
#[non_exhaustive]
pub struct Registration {
    /// From the start of its buffers to the end of the page.
    pub addresses: Range<u64>,
    /// No other registration in the process has it, and none of the driver's allocations.
    pub id: u64,
}

impl Registration {
    /// One with a new id.
    pub fn new(addresses: Range<u64>) -> Self {
        use std::hash::{BuildHasher, RandomState};
        // Random, as a process may have several copies of this crate. The driver counts from 1.
        Self { id: RandomState::new().hash_one(addresses.start) >> 2 | 1 << 62, addresses }
    }
}
