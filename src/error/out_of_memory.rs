//! The report of a request that does not fit, with advice on what to change.

use std::fmt;

use crate::backing::{MemoryKind, OtherProcess};
use crate::size::{GIB, rounded};
use crate::stats::Holder;

/// How many processes and holders the text names.
const NAMED: usize = 5;

/// A request that does not fit, and where the memory is. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// What was asked for.
    pub requested: usize,
    /// In buffers that have not been dropped, and are not paused.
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
    /// Host memory that stands in for the device's. It is not part of `reserved`.
    pub spilled: usize,
    /// What resumes would have to take. It is not part of `reserved`.
    pub paused: usize,
    /// The other processes that have memory on the device, the largest first, if the driver says.
    /// A [reclaim hook](crate::Pool::set_reclaim_hook) is given neither these nor the holders.
    pub other_processes: Vec<OtherProcess>,
    /// Who has the live buffers, the largest first, with
    /// [`track_buffers`](crate::Config::track_buffers).
    pub holders: Vec<Holder>,
    /// The part of `live` that is in named regions.
    pub(crate) in_regions: usize,
    /// The most that may be spilled; `None` if this pool could not spill.
    pub(crate) spill: Option<usize>,
    pub(crate) kind: MemoryKind,
    /// Whether a smaller `chunk_size` would have made any chunk smaller.
    pub(crate) has_large_chunks: bool,
    pub(crate) lacks_addresses: bool,
    pub(crate) host_is_full: bool,
    pub(crate) in_capture: bool,
}

impl OutOfMemory {
    /// The most that the pool could reserve if it had no limit.
    fn left_to_us(&self) -> usize {
        let left = self.device_free.map_or(self.device_capacity, |free| free + self.reserved);
        self.managed_cap.unwrap_or(left)
    }

    fn ceiling(&self) -> usize {
        self.limit.unwrap_or(usize::MAX).min(self.left_to_us())
    }

    /// The cause, and what would remove it.
    fn advice(&self) -> String {
        let (needed, ceiling) = (self.live.saturating_add(self.requested), self.ceiling());
        let could_fit = needed <= ceiling;
        // The driver's own context takes about this much, and nobody can free that.
        let usable = self.device_capacity - GIB.min(self.device_capacity / 8);
        let advice = if could_fit && needed.saturating_add(self.kept_for_graphs) > ceiling {
            "Release the memory of graphs that are done with, or let graphs share theirs"
        } else if self.managed_cap == Some(ceiling) && !could_fit {
            "Drop buffers first or use smaller ones, or raise the cap with `oversubscribe`"
        } else if self.requested > self.device_capacity && self.kind.is_on_host() {
            "The request is larger than the host's memory: check how its size was computed"
        } else if self.requested > self.device_capacity && self.managed_cap.is_none() {
            "The request is larger than the device: check how its size was computed"
        } else if self.lacks_addresses && self.spill.is_some_and(|most| most > 0) {
            "The arena has no addresses left between its live buffers: use source=direct, spill=0"
        } else if self.lacks_addresses {
            "The arena has no addresses left between its live buffers: use source=direct"
        } else if could_fit && self.in_capture {
            "A running capture keeps some memory out of reach: free it before the capture begins"
        } else if could_fit {
            return self.advice_on_waste();
        } else if needed <= self.left_to_us() {
            "Raise `limit`, or drop buffers first"
        } else if needed <= usable && self.limit.is_some_and(|limit| needed > limit) {
            "Memory held outside this pool is in the way too: free that, and raise `limit`"
        } else if needed <= usable {
            "Memory held outside this pool would cover it: free that, or use smaller buffers"
        } else {
            "Drop buffers first or use smaller ones, as with a smaller batch"
        };
        advice.into()
    }

    /// For a request that would fit beside the live bytes.
    fn advice_on_waste(&self) -> String {
        let is_limited = self.ceiling() < self.left_to_us();
        let more = if is_limited { "raise `limit`" } else { "drop buffers first" };
        let (room, idle) =
            (self.ceiling().saturating_sub(self.reserved), self.cached + self.pending);
        if idle == 0 || room + idle < self.requested {
            return format!("It does not fit once buffers are rounded up to whole blocks: {more}");
        }
        let smaller = if self.has_large_chunks { "set a smaller `chunk_size`, or " } else { "" };
        format!(
            "The idle memory would do, but lies between live buffers in pieces too small to move \
             or release: {smaller}{more}"
        )
    }

    fn would_fit_after_a_pause(&self) -> bool {
        let rest = self.live.saturating_sub(self.in_regions);
        self.in_regions > 0 && rest.saturating_add(self.requested) <= self.ceiling()
    }

    fn advice_on_spilling(&self) -> Option<&'static str> {
        let most = self.spill.filter(|_| !self.lacks_addresses)?;
        if self.host_is_full {
            Some("The host has no memory to spare for `spill`")
        } else if self.requested > self.device_capacity.saturating_add(most) {
            None
        } else if most > 0 {
            Some("A larger `spill` would let it through")
        } else {
            Some("For a rare spike, `spill` lets host memory stand in")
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
        if self.paused > 0 {
            write!(f, "; {} are paused", rounded(self.paused))?;
        }
        if let Some(most) = self.spill.filter(|most| *most > 0) {
            write!(f, "; {} are spilled, of {}", rounded(self.spilled), rounded(most))?;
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
        write!(f, "; the {place} has {free} free of {capacity}. {}.", self.advice())?;
        if self.would_fit_after_a_pause() {
            write!(f, " Regions hold {}: pause one that is not in use.", rounded(self.in_regions))?;
        }
        self.advice_on_spilling().map_or(Ok(()), |advice| write!(f, " {advice}."))?;
        name_largest(f, &self.other_processes, |other| other.bytes, "processes")?;
        name_largest(f, &self.holders, |holder| holder.bytes, "holders")
    }
}

/// A sentence for each of the first of `all`, and one for the rest.
fn name_largest<T: fmt::Display>(
    f: &mut fmt::Formatter<'_>,
    all: &[T],
    bytes: fn(&T) -> usize,
    plural: &str,
) -> fmt::Result {
    // One more is named as briefly as it is summed up.
    let (named, rest) = all.split_at(if all.len() > NAMED + 1 { NAMED } else { all.len() });
    named.iter().try_for_each(|one| write!(f, " {one}."))?;
    if rest.is_empty() {
        return Ok(());
    }
    write!(f, " {} more {plural} have {}.", rest.len(), rounded(rest.iter().map(bytes).sum()))
}
