//! How much memory the host has left. The system may kill a process rather than refuse it memory,
//! so the backing asks before it pins any.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::backing::{BackingError, Result};
use crate::size::{GIB, MIB};

/// Allocations from this size on are checked against the host's free memory first. Beside the time
/// to pin that much, the check costs little.
const CHECKED_SIZE: usize = 2 * MIB;

/// The bytes in the process's host chunks. The driver owns their pages, so a container's count of
/// resident memory leaves them out.
static IN_CHUNKS: AtomicUsize = AtomicUsize::new(0);

/// The host's available and total memory, within a container's limit.
pub(crate) fn free_and_total() -> Result<(usize, usize)> {
    let unknown = |why| BackingError::Failed(format!("cannot tell the host's memory: {why}"));
    let mut system = sysinfo::System::new().map_err(|error| unknown(error.to_string()))?;
    system.refresh_memory();
    let (mut free, mut total) = (system.available_memory(), system.total_memory());
    if total == 0 {
        return Err(unknown("the system reports none".into()));
    }
    if let Some(group) = system.cgroup_limits() {
        // Not its `free_memory`, which counts the page cache as used.
        let used = group.rss.saturating_add(IN_CHUNKS.load(Ordering::Relaxed) as u64);
        free = free.min(group.total_memory.saturating_sub(used));
        total = total.min(group.total_memory);
    }
    Ok((free as usize, total as usize))
}

/// Refuses more than the host has free.
pub(crate) fn check(bytes: usize) -> Result<()> {
    if bytes >= CHECKED_SIZE && free_and_total().is_ok_and(|(free, _)| bytes > free) {
        return Err(BackingError::OutOfMemory);
    }
    Ok(())
}

/// The room that one host chunk takes, for as long as this lives.
#[derive(Debug)]
pub(crate) struct ChunkRoom(usize);

impl ChunkRoom {
    pub fn take(bytes: usize) -> Result<Self> {
        if bytes > for_chunks()? {
            return Err(BackingError::OutOfMemory);
        }
        IN_CHUNKS.fetch_add(bytes, Ordering::Relaxed);
        Ok(Self(bytes))
    }
}

impl Drop for ChunkRoom {
    fn drop(&mut self) {
        IN_CHUNKS.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// The bytes that new host chunks may take.
pub(crate) fn for_chunks() -> Result<usize> {
    free_and_total().map(|(free, total)| room_for_chunks(free, total))
}

/// The program has not planned for these chunks and they cannot be swapped out, so they leave it a
/// margin to go on with.
fn room_for_chunks(free: usize, total: usize) -> usize {
    free.saturating_sub((total / 16).clamp(256 * MIB, 8 * GIB))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_leave_a_margin_that_follows_the_size_of_the_host() {
        assert_eq!(room_for_chunks(GIB, 2 * GIB), 768 * MIB);
        assert_eq!(room_for_chunks(3 * GIB, 64 * GIB), 0);
        assert_eq!(room_for_chunks(10 * GIB, 64 * GIB), 6 * GIB);
        assert_eq!(room_for_chunks(10 * GIB, 2048 * GIB), 2 * GIB);
    }
}
