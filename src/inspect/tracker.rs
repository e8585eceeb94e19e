//! The list of live buffers, for finding leaks and overruns.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::guards::{self, Guards};
use crate::backing::{Backing, BackingError, Driver};
use crate::cache::Page;
use crate::config::Config;
use crate::error::{Error, Overrun, Result};
use crate::region::RegionId;
use crate::stats::LiveBuffer;
use crate::sync::Mutex;

/// The call that allocated a buffer.
pub(crate) type Caller = &'static Location<'static>;

pub(crate) struct Tracker {
    /// Only with `debug_memory`.
    pub guards: Option<Guards>,
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    by_address: BTreeMap<u64, Tracked>,
    made: u64,
    /// The first overrun that a drop has found since the last was reported.
    overrun: Option<Overrun>,
}

pub(crate) struct Tracked {
    buffer: LiveBuffer,
    since: Instant,
    /// Its region, if it has guards.
    guarded_in: Option<RegionId>,
}

impl Tracked {
    fn describe(&self) -> LiveBuffer {
        LiveBuffer { age: self.since.elapsed(), ..self.buffer.clone() }
    }
}

impl Tracker {
    pub fn new(config: &Config) -> Option<Self> {
        let guards = config.debug_memory.then_some(Guards { front: config.alignment });
        (config.track_buffers || config.debug_memory)
            .then(|| Self { guards, list: Mutex::default() })
    }

    pub fn add(
        &self,
        address: u64,
        bytes: usize,
        guarded_in: Option<RegionId>,
        allocated_at: Caller,
    ) {
        let mut list = self.list.lock();
        let (number, age) = (list.made, Duration::ZERO);
        let buffer = LiveBuffer { number, address, bytes, label: None, allocated_at, age };
        list.made += 1;
        list.by_address.insert(address, Tracked { buffer, since: Instant::now(), guarded_in });
    }

    pub fn remove(&self, address: u64) -> Option<Tracked> {
        self.list.lock().by_address.remove(&address)
    }

    /// Oldest first.
    pub fn live_buffers(&self) -> Vec<LiveBuffer> {
        let mut all: Vec<_> = self.list.lock().by_address.values().map(Tracked::describe).collect();
        all.sort_unstable_by_key(|buffer| buffer.number);
        all
    }

    pub fn label(&self, address: u64) -> Option<String> {
        self.list.lock().by_address.get(&address)?.buffer.label.clone()
    }

    pub fn set_label(&self, address: u64, label: String) {
        if let Some(tracked) = self.list.lock().by_address.get_mut(&address) {
            tracked.buffer.label = Some(label);
        }
    }

    /// Where the buffer in a page starts.
    pub fn buffer_in(&self, page: &Range<u64>) -> Option<u64> {
        self.list.lock().by_address.range(page.clone()).next().map(|(address, _)| *address)
    }

    /// Fails, once, with an overrun that a drop has found and had no way to report.
    pub fn report(&self) -> Result<()> {
        self.list.lock().overrun.take().map_or(Ok(()), |found| Err(Error::Overrun(found.into())))
    }

    /// Fails if the guards of any live buffer have changed. It skips the `paused` regions, and the
    /// caller keeps others from being swapped meanwhile.
    pub fn check_live<B: Backing>(&self, driver: &Driver<B>, paused: &[RegionId]) -> Result<()> {
        let has_guards = |it: &&Tracked| it.guarded_in.is_some_and(|it| !paused.contains(&it));
        for tracked in self.list.lock().by_address.values().filter(has_guards) {
            // SAFETY: the list stays locked, and a buffer leaves it before its page goes back.
            if let Some(overrun) = unsafe { guards::find_overrun(driver, tracked.describe()) }? {
                return Err(Error::Overrun(overrun.into()));
            }
        }
        Ok(())
    }

    /// Checks the guards of a dropped buffer and poisons its page.
    ///
    /// # Safety
    ///
    /// `tracked` has guards and lay in `page`, which is mapped and which no work uses any more.
    pub unsafe fn check_dropped<B: Backing>(
        &self,
        driver: &Driver<B>,
        tracked: &Tracked,
        page: &Page,
    ) -> Result<(), BackingError> {
        // SAFETY: the caller has the page.
        if let Some(overrun) = unsafe { guards::find_overrun(driver, tracked.describe()) }? {
            tracing::error!("{overrun}");
            self.list.lock().overrun.get_or_insert(overrun);
        }
        // SAFETY: its work has passed.
        unsafe { guards::poison(driver, page) }
    }
}
