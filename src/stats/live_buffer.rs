//! The description of one live buffer, and of all that have one origin.

use std::cmp::Reverse;
use std::collections::BTreeMap;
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

/// The live buffers that have one label, or that have none and come from one call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The label, or the place of the call.
    pub name: String,
    /// How many there are.
    pub buffers: usize,
    /// The bytes that were asked for, in all.
    pub bytes: usize,
}

impl Holder {
    /// The holders of `buffers`, the largest first.
    pub fn largest_of(buffers: &[LiveBuffer]) -> Vec<Self> {
        let mut sums = BTreeMap::<_, (usize, usize)>::new();
        for LiveBuffer { label, allocated_at, bytes, .. } in buffers {
            let name = label.clone().unwrap_or_else(|| allocated_at.to_string());
            let (count, sum) = sums.entry(name).or_default();
            *count += 1;
            *sum += bytes;
        }
        let holder = |(name, (buffers, bytes))| Self { name, buffers, bytes };
        let mut all: Vec<_> = sums.into_iter().map(holder).collect();
        all.sort_by_key(|holder| Reverse(holder.bytes));
        all
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, buffers, bytes } = self;
        let ending = if *buffers == 1 { "" } else { "s" };
        write!(f, "{name:?} holds {} in {buffers} buffer{ending}", rounded(*bytes))
    }
}
