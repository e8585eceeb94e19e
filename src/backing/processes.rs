//! The optional ability to deal with the other processes on a device.

use std::fmt;
use std::ops::Range;

use crate::size::rounded;

/// No call fails, and each waits for a bounded time: the other process may be stopped or dead.
pub trait Processes: Send + Sync {
    /// Asks them to give up their idle memory, and waits until they have or `has_room` says yes.
    fn ask_for_room(&self, has_room: &dyn Fn() -> bool);

    /// Waits for them to unmap the memory that this process had shared, and has released since.
    fn await_returns(&self);

    /// Unmaps the memory of theirs that this process has kept for the next time.
    fn return_borrowed(&self);

    /// The buffers of this process that others have open, as far as they have said.
    fn lent(&self) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Calls `action` once, with those buffers. No process opens another until it returns.
    fn hold_openings(&self, action: &mut dyn FnMut(&[Range<u64>])) {
        action(&self.lent());
    }

    /// Those that have memory on the device, the largest first.
    fn list(&self) -> Vec<OtherProcess>;
}

/// Another process that has memory on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OtherProcess {
    /// As the driver knows it. In a container that may be the host's number, and this process may
    /// then be listed too.
    pub pid: u32,
    /// All that it has there, its contexts included.
    pub bytes: usize,
}

impl OtherProcess {
    /// For a backing of your own.
    pub fn new(pid: u32, bytes: usize) -> Self {
        Self { pid, bytes }
    }
}

impl fmt::Display for OtherProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Process {} has {} in use", self.pid, rounded(self.bytes))
    }
}
