//! The most that a pool may reserve: its limit, and the cap on managed memory.

use super::Pool;
use super::lane::Lane;
use super::shared::Shared;
use super::slow::Slow;
use crate::arena::Search;
use crate::backing::{Backing, BackingError};
use crate::config::ConfigError;
use crate::error::{OutOfMemory, Result};
use crate::size::Size;
use crate::sync::{Arc, Ordering};

impl<B: Backing> Pool<B> {
    /// Limits a pool that is in use, or with `None` lifts that again. It never raises the pool past
    /// [`Config::limit`](crate::Config::limit).
    ///
    /// Idle memory above the limit goes back at once. Live buffers stay. While they keep the pool
    /// above it, each allocation first gives back what it can, which may wait for the device.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<()> {
        let shared = &self.owner.shared;
        shared.driver.check()?;
        if let Some(Size::Percent(percent)) = limit
            && !(0.0..=100.0).contains(&percent)
        {
            let problem = format!("must be between 0% and 100%, not {percent}%");
            return Err(ConfigError::new("limit", problem).into());
        }
        let wanted = limit.map_or(usize::MAX, |size| size.of(shared.driver.properties.capacity));
        let bytes = wanted.min(shared.policy.limit.unwrap_or(usize::MAX));
        let mut slow = shared.slow();
        shared.limit.store(bytes as u64, Ordering::Relaxed);
        Ok(slow.shrink_to_limit()?)
    }

    /// The limit in force, in bytes.
    pub fn limit(&self) -> Option<usize> {
        self.owner.shared.limit()
    }
}

impl<B: Backing> Shared<B> {
    fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Ordering::Relaxed) as usize).filter(|bytes| *bytes != usize::MAX)
    }

    /// The cap on a pool of managed memory, and the part of it that is the device's memory.
    ///
    /// Managed memory counts against the device's free bytes only while it lies there, and the
    /// driver does not say how much does. What is ours to use is thus between `free` and
    /// `free + reserved`, and within those bounds it is taken to be what it was.
    fn managed_cap(&self, free: usize, reserved: usize) -> Option<(usize, usize)> {
        let extra = self.policy.oversubscribe?;
        let before = self.device_share.load(Ordering::Relaxed) as usize;
        let share = before.clamp(free, free.saturating_add(reserved));
        Some((share.saturating_add(extra), share))
    }

    pub fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let totals = self.totals();
        let (usage, kept) = (totals.books.total.usage(), totals.kept_for_graphs.level());
        drop(totals);
        let device_free = self.driver.call(|| self.driver.backing.free_bytes()).ok();
        let cap = device_free.and_then(|free| self.managed_cap(free, usage.reserved.now));
        OutOfMemory {
            requested,
            live: usage.live.now,
            reserved: usage.reserved.now,
            cached: usage.cached.now,
            pending: usage.pending.now,
            kept_for_graphs: kept.now,
            limit: self.limit(),
            device_free,
            device_capacity: self.driver.properties.capacity,
            managed_cap: cap.map(|(cap, _)| cap),
            kind: self.driver.properties.kind,
            lacks_addresses: false,
            in_capture: false,
        }
    }
}

impl<B: Backing> Slow<'_, B> {
    /// Hits do not look at the limit, so they take a detour for as long as the pool is above it.
    pub fn shrink_to_limit(&mut self) -> Result<(), BackingError> {
        let limit = self.limit().unwrap_or(usize::MAX);
        let trimmed =
            if self.reserved() > limit { self.trim_to(limit, Search::Thorough) } else { Ok(()) };
        let is_over = self.reserved() > limit;
        match (self.over_limit.swap(is_over, Ordering::Relaxed), is_over) {
            (false, true) => self.driver.detours.add(1),
            (true, false) => self.driver.detours.subtract(1),
            _ => {}
        }
        trimmed
    }

    /// The error for a request that has just found no room.
    pub fn shortage(&self, requested: usize) -> OutOfMemory {
        let shortage = self.out_of_memory(requested);
        let is_capturing = |lane: &Arc<Lane<B>>| {
            lane.timeline.capture_id(&self.driver).is_ok_and(|id| id.is_some())
        };
        OutOfMemory {
            lacks_addresses: self.state.workshop.as_ref().is_some_and(|shop| shop.lacked_addresses),
            in_capture: shortage.cached + shortage.pending > 0
                && self.lane_list().iter().any(is_capturing),
            ..shortage
        }
    }

    /// The bytes that a request could have, if nothing but `in_use` bytes stood in its way.
    pub fn spare_bytes(&self, in_use: usize) -> Result<usize, BackingError> {
        let mut growth = self.headroom()?;
        if self.policy.oversubscribe.is_none() {
            growth = growth.min(self.driver.free_bytes()?);
        }
        Ok(self.reserved().saturating_add(growth).saturating_sub(in_use))
    }

    /// The bytes by which the pool may grow.
    pub fn headroom(&self) -> Result<usize, BackingError> {
        let reserved = self.reserved();
        let mut ceiling = self.limit().unwrap_or(usize::MAX);
        if self.policy.oversubscribe.is_some() {
            let free = self.driver.free_bytes()?;
            if let Some((cap, share)) = self.managed_cap(free, reserved) {
                self.device_share.store(share as u64, Ordering::Relaxed);
                ceiling = ceiling.min(cap);
            }
        }
        Ok(ceiling.saturating_sub(reserved))
    }
}
