//! The description of one live buffer.

use std::fmt;
use std::panic::Location;
use std::time::Duration;

use crate::size::rounded;

/// A buffer that has not been dropped, from [`Pool::live_buffers`](crate::Pool::live_buffers).
/// It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveBuffer {
    /// How many buffers the pool had made before it.
    pub number: u64,
    /// Its first byte.
    pub address: u64,
    /// The bytes that were asked for.
    pub bytes: usize,
    /// From [`Buffer::set_label`](crate::Buffer::set_label).
    pub label: Option<String>,
    /// The call that allocated it. Mark your own wrappers `#[track_caller]` to see past them.
    pub allocated_at: &'static Location<'static>,
    /// How long it had been live when this was made.
    pub age: Duration,
}

impl fmt::Display for LiveBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, address, allocated_at, age, .. } = self;
        write!(f, "buffer {number}")?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        write!(f, ": {} at {address:#x}, from {allocated_at}, {age:.1?} old", rounded(self.bytes))
    }
}
