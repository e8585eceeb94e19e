//! The report of a request that does not fit, with advice on what to change.

use std::fmt;

use crate::backing::MemoryKind;
use crate::size::rounded;

/// A request that does not fit, and where the memory is. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What was asked for.
    pub requested: usize,
    /// In buffers that have not been dropped.
    pub live: usize,
    /// Held by the pool, in all.
    pub reserved: usize,
    /// Held by the pool and idle.
    pub cached: usize,
    /// Dropped, but waiting for the device.
    pub pending: usize,
    /// In no buffer, but kept by a [`GraphMemory`](crate::GraphMemory).
    pub kept_for_graphs: usize,
    /// The limit in force.
    pub limit: Option<usize>,
    /// Free on the device, if the driver would say; for pinned memory, on the host.
    pub device_free: Option<usize>,
    /// The size of the device; for pinned memory, of the host.
    pub device_capacity: usize,
    /// The most that a pool of managed memory may reserve at present, whatever its `limit`.
    pub managed_cap: Option<usize>,
    pub(crate) kind: MemoryKind,
    pub(crate) lacks_addresses: bool,
    pub(crate) in_capture: bool,
}

impl OutOfMemory {
    fn advice(&self) -> &'static str {
        let needed = self.live.saturating_add(self.requested);
        let left_to_us = self.device_free.map_or(self.device_capacity, |free| free + self.reserved);
        let left_to_us = self.managed_cap.unwrap_or(left_to_us);
        let ceiling = self.limit.map_or(left_to_us, |limit| limit.min(left_to_us));
        if needed <= ceiling && needed.saturating_add(self.kept_for_graphs) > ceiling {
            "Release the memory of graphs that are done with, or let graphs share theirs"
        } else if self.managed_cap == Some(ceiling) && needed > ceiling {
            "Drop buffers first or use smaller ones, or raise the cap with `oversubscribe`"
        } else if self.requested > self.device_capacity && self.kind.is_on_host() {
            "The request is larger than the host's memory: check how its size was computed"
        } else if self.requested > self.device_capacity && self.managed_cap.is_none() {
            "The request is larger than the device: check how its size was computed"
        } else if self.lacks_addresses {
            "The arena has no addresses left between its live buffers: use source=direct"
        } else if needed <= ceiling && self.in_capture {
            "A running capture keeps some memory out of reach: free it before the capture begins"
        } else if needed <= ceiling && self.reserved == 0 {
            "It does not fit once it is rounded up to the driver's blocks: allow more memory"
        } else if needed <= ceiling {
            "It would fit but for rounding and slack: allow a little more, or try preset=low_memory"
        } else if ceiling < left_to_us {
            "Raise `limit`, or drop buffers first"
        } else if self.device_capacity.saturating_sub(left_to_us) >= self.requested {
            "Memory held outside this pool would cover it: free that, or use smaller buffers"
        } else {
            "Drop buffers first or use smaller ones, as with a smaller batch"
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "out of memory: asked for {} with {} live, {} cached and {} pending of {} reserved",
            rounded(self.requested),
            rounded(self.live),
            rounded(self.cached),
            rounded(self.pending),
            rounded(self.reserved),
        )?;
        if self.kept_for_graphs > 0 {
            write!(f, "; graphs keep {}", rounded(self.kept_for_graphs))?;
        }
        if let Some(limit) = self.limit {
            write!(f, "; the limit is {}", rounded(limit))?;
        }
        if let Some(cap) = self.managed_cap {
            write!(f, "; managed memory is capped at {}", rounded(cap))?;
        }
        let place = if self.kind.is_on_host() { "host" } else { "device" };
        let free = self.device_free.map_or_else(|| "an unknown amount".into(), rounded);
        let capacity = rounded(self.device_capacity);
        write!(f, "; the {place} has {free} free of {capacity}. {}.", self.advice())
    }
}
