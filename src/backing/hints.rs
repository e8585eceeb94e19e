//! What a program can tell the driver about its use of managed memory.

/// A processor that managed memory can move to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// The CPU.
    Host,
    /// The pool's own device.
    Device,
    /// The device with this ordinal.
    Peer(usize),
}

/// How a managed buffer will be used. Advice changes speed, never results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// Seldom written, so each processor that reads it may keep a copy.
    ReadMostly,
    /// Best kept there, even when others touch it. It replaces an earlier preference.
    PreferredLocation(Location),
    /// Touched from there, which should not cause a page fault wherever the memory lies.
    AccessedBy(Location),
}
