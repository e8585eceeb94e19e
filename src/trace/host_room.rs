//! Whether the host has the memory for a replay. One that runs out aborts, so it asks beforehand.

use memmap2::MmapOptions;

use crate::backing::cuda::host_room;
use crate::size::KIB;

/// What a replay needs for a live buffer, in the pool, the simulated device and its own tables. The
/// defaults take a third of this, and a page for each buffer nearly all.
pub(super) const BYTES_PER_BUFFER: usize = KIB;

/// Whether `copies` tables of `bytes` each fit the host's free memory, and any cap on the process.
pub(super) fn has_room(copies: usize, bytes: usize) -> bool {
    // A mapping that is never touched costs nothing, but counts against a cap such as `ulimit -v`.
    // A table that grows needs its addresses twice for a moment.
    let addresses = bytes.saturating_mul(copies + 1);
    MmapOptions::new().len(addresses).no_reserve_swap().map_anon().is_ok()
        && host_room::check(bytes * copies).is_ok()
}

/// How many replays of the trace can run at once, from 1 to `most`.
#[cfg(feature = "cli")]
pub fn replays_that_fit(trace: &super::Trace, most: usize) -> usize {
    (2..=most).rfind(|copies| has_room(*copies, trace.slots * BYTES_PER_BUFFER)).unwrap_or(1)
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use super::*;
    use crate::trace::Trace;

    #[test]
    fn fewer_replays_run_at_once_where_the_host_lacks_room() {
        let mut trace = Trace::read("one", "a 1 1 0".as_bytes()).unwrap();
        assert_eq!(replays_that_fit(&trace, 8), 8);
        let (_, total) = host_room::free_and_total().unwrap();
        trace.slots = total / BYTES_PER_BUFFER;
        assert_eq!(replays_that_fit(&trace, 8), 1);
    }
}
