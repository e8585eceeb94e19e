//! A pool's way to its backing: every call that costs is counted and timed here.

use std::time::{Duration, Instant};

use crate::backing::{Backing, Properties, StreamOrder};
use crate::error::BackingError;
use crate::sync::{AtomicU64, Ordering};

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub(crate) struct Driver<B> {
    pub backing: B,
    pub properties: Properties,
    pub fences: Counter,
    pub stream_waits: Counter,
    pub host_waits: Counter,
    nanoseconds: Counter,
}

impl<B: Backing> Driver<B> {
    pub fn new(backing: B) -> Result<Self, BackingError> {
        let properties = backing.properties();
        properties.validate()?;
        Ok(Self {
            backing,
            properties,
            fences: Counter::default(),
            stream_waits: Counter::default(),
            host_waits: Counter::default(),
            nanoseconds: Counter::default(),
        })
    }

    /// Never for host-visible memory, as no stream holds the CPU back.
    pub fn stream_order(&self) -> Option<&dyn StreamOrder<B::Stream>> {
        self.backing.stream_order().filter(|_| !self.properties.host_visible)
    }

    /// Whether a free costs no wait once the work on that memory has passed.
    pub fn frees_without_blocking(&self) -> bool {
        self.backing.stream_order().is_some() && !self.properties.free_waits
    }

    /// Runs a memory call or a host wait on the driver's clock.
    pub fn timed<T>(&self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.nanoseconds.add(start.elapsed().as_nanos() as u64);
        result
    }

    /// Runs a call that blocks on the device.
    pub fn host_wait<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.host_waits.add(1);
        self.timed(wait)
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.get())
    }
}

/// Turns the driver's lack of room into `None`, which callers answer by making some.
pub(crate) fn if_room<T>(result: Result<T, BackingError>) -> Result<Option<T>, BackingError> {
    match result {
        Err(BackingError::OutOfMemory) => Ok(None),
        other => other.map(Some),
    }
}
