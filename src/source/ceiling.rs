//! The ceiling: the most that a pool may reserve, by its limit and by the cap on managed memory.

use crate::backing::{Backing, Driver, MemoryKind, Properties, Result};
use crate::cache::MAX_REQUEST;
use crate::config::Config;
use crate::sync::{AtomicBool, AtomicU64, Ordering};

/// Any thread may read it, but it changes only under the source lock.
pub(crate) struct Ceiling {
    /// Larger requests cannot succeed, whatever the pool gives up.
    pub max_request: usize,
    /// The most bytes of host memory that may stand in beyond the ceiling.
    pub spill: usize,
    /// The limit in the config and the one in force, which is no higher; `usize::MAX` for none.
    configured_limit: usize,
    limit: AtomicU64,
    /// Whether live buffers kept the pool above a lowered limit, when it last tried to shrink.
    is_exceeded: AtomicBool,
    /// How far managed memory may pass the device's free bytes; `None` for other kinds of memory,
    /// which the driver refuses by itself.
    oversubscribe: Option<usize>,
    /// The device's memory that a managed pool last took to be its own to use.
    device_share: AtomicU64,
    /// Whether the driver's margin is out of bounds. It is while host memory can stand in.
    spares_margin: AtomicBool,
}

impl Ceiling {
    pub fn new(config: &Config, &Properties { capacity, kind, margin, .. }: &Properties) -> Self {
        let limit = config.limit.map_or(usize::MAX, |size| size.of(capacity));
        let oversubscribe =
            (kind == MemoryKind::Managed).then(|| config.oversubscribe.of(capacity));
        let most = capacity.saturating_add(oversubscribe.unwrap_or(0));
        let spill = config.spill.of(capacity);
        Self {
            max_request: most.min(limit).saturating_add(spill).min(MAX_REQUEST),
            spill,
            configured_limit: limit,
            limit: AtomicU64::new(limit as u64),
            is_exceeded: AtomicBool::new(false),
            oversubscribe,
            device_share: AtomicU64::new(0),
            spares_margin: AtomicBool::new(spill > 0 && margin > 0),
        }
    }

    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Ordering::Relaxed) as usize).filter(|bytes| *bytes != usize::MAX)
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes.min(self.configured_limit) as u64, Ordering::Relaxed);
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Ordering::Relaxed)
    }

    /// Notes how far the pool could shrink. Hits do not look at the limit, so they are kept off the
    /// fast path for as long as the pool is above it.
    pub fn note_shrunk_to<B>(&self, reserved: usize, driver: &Driver<B>) {
        let is_exceeded = self.limit().is_some_and(|limit| reserved > limit);
        match (self.is_exceeded.swap(is_exceeded, Ordering::Relaxed), is_exceeded) {
            (false, true) => driver.slow_path_reasons.add(1),
            (true, false) => driver.slow_path_reasons.subtract(1),
            _ => {}
        }
    }

    /// The cap on a managed pool, given the device's `free` bytes; `None` for other pools.
    pub fn managed_cap(&self, free: usize, reserved: usize) -> Option<usize> {
        Some(self.oversubscribe?.saturating_add(self.device_share(free, reserved)))
    }

    /// Managed memory counts against the device's free bytes only while it lies there, and the
    /// driver does not say how much does. What is ours to use is thus between `free` and
    /// `free + reserved`, and within those bounds it is taken to be what it was last time.
    fn device_share(&self, free: usize, reserved: usize) -> usize {
        let before = self.device_share.load(Ordering::Relaxed) as usize;
        before.clamp(free, free.saturating_add(reserved))
    }

    /// The bytes by which a pool that has `reserved` may grow, if the device has room.
    pub fn headroom<B: Backing>(&self, driver: &Driver<B>, reserved: usize) -> Result<usize> {
        let mut ceiling = self.limit().unwrap_or(usize::MAX);
        if let Some(extra) = self.oversubscribe {
            let share = self.device_share(driver.free_bytes()?, reserved);
            self.device_share.store(share as u64, Ordering::Relaxed);
            ceiling = ceiling.min(share.saturating_add(extra));
        }
        if self.spares_margin.load(Ordering::Relaxed) {
            let free = driver.free_bytes()?.saturating_sub(driver.properties.margin);
            ceiling = ceiling.min(reserved.saturating_add(free));
        }
        Ok(ceiling.saturating_sub(reserved))
    }

    /// Runs `action` with the driver's margin open to the pool.
    pub fn with_margin_open<T>(&self, action: impl FnOnce() -> T) -> T {
        let spared = self.spares_margin.swap(false, Ordering::Relaxed);
        let outcome = action();
        self.spares_margin.store(spared, Ordering::Relaxed);
        outcome
    }

    /// The most that such a pool could come to reserve now, by the ceiling and the device's room.
    pub fn attainable<B: Backing>(&self, driver: &Driver<B>, reserved: usize) -> Result<usize> {
        let headroom = self.headroom(driver, reserved)?;
        let free = if self.oversubscribe.is_some() { usize::MAX } else { driver.free_bytes()? };
        Ok(reserved.saturating_add(headroom.min(free)))
    }
}
