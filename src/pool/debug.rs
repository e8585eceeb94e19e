//! The list of live buffers, for finding leaks.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::{Buffer, Pool};
use crate::backing::Backing;
use crate::config::{Config, ConfigError};
use crate::error::{Error, Overrun, Result};
use crate::stats::LiveBuffer;
use crate::sync::Mutex;

pub(super) struct Entry {
    buffer: LiveBuffer,
    since: Instant,
    pub guarded: bool,
}

impl Entry {
    pub fn describe(&self) -> LiveBuffer {
        LiveBuffer { age: self.since.elapsed(), ..self.buffer.clone() }
    }
}

pub(super) struct Tracker {
    /// With `debug_memory`, the bytes of a page that come before its buffer.
    pub front: Option<usize>,
    pub list: Mutex<List>,
}

#[derive(Default)]
pub(super) struct List {
    pub by_address: BTreeMap<u64, Entry>,
    made: u64,
    /// The first that a drop has found since the last was reported.
    pub overrun: Option<Overrun>,
}

impl Tracker {
    pub fn new(config: &Config) -> Option<Self> {
        let front = config.debug_memory.then_some(config.alignment);
        (config.track_buffers || config.debug_memory)
            .then(|| Self { front, list: Mutex::default() })
    }

    pub fn enter<B: Backing>(&self, new: &Buffer<B>, allocated_at: &'static Location<'static>) {
        let guarded = new.extra(|extras| Some(extras.guarded)) == Some(true);
        let (address, bytes, age) = (new.address(), new.len(), Duration::ZERO);
        let mut list = self.list.lock();
        let buffer =
            LiveBuffer { number: list.made, address, bytes, label: None, allocated_at, age };
        list.made += 1;
        list.by_address.insert(address, Entry { buffer, since: Instant::now(), guarded });
    }

    pub fn leave(&self, address: u64) -> Option<Entry> {
        self.list.lock().by_address.remove(&address)
    }

    /// Where the buffer in a page starts.
    pub fn buffer_in(&self, page: &Range<u64>) -> Option<u64> {
        self.list.lock().by_address.range(page.clone()).next().map(|(address, _)| *address)
    }

    /// Fails, once, with what a drop could not report.
    pub fn report(&self) -> Result<()> {
        self.list.lock().overrun.take().map_or(Ok(()), |found| Err(Error::Overrun(found.into())))
    }
}

impl<B: Backing> Pool<B> {
    /// The buffers that have not been dropped, oldest first, without the empty ones. It is an error
    /// unless [`Config::track_buffers`] is on.
    pub fn live_buffers(&self) -> Result<Vec<LiveBuffer>> {
        let shared = &self.owner.shared;
        let off = || ConfigError::new("track_buffers", "is off, so the pool keeps no such list");
        let tracker = shared.tracker.as_ref().ok_or_else(off)?;
        if shared.driver.is_in_child() {
            return Ok(Vec::new());
        }
        let mut all: Vec<_> =
            tracker.list.lock().by_address.values().map(Entry::describe).collect();
        all.sort_unstable_by_key(|buffer| buffer.number);
        Ok(all)
    }
}

impl<B: Backing> Buffer<B> {
    /// Names the buffer in [`Pool::live_buffers`] and in an [`Overrun`]. Without
    /// [`Config::track_buffers`] it does nothing, and the label is not even formatted.
    pub fn set_label(&self, label: impl fmt::Display) {
        let shared = &self.home.shared;
        if let Some(tracker) = shared.tracker.as_ref().filter(|_| !shared.driver.is_in_child()) {
            // Before the lock, as it runs the caller's code.
            let label = label.to_string();
            if let Some(entry) = tracker.list.lock().by_address.get_mut(&self.address()) {
                entry.buffer.label = Some(label);
            }
        }
    }

    pub(super) fn label(&self) -> Option<String> {
        let list = self.home.shared.tracker.as_ref()?.list.lock();
        list.by_address.get(&self.address())?.buffer.label.clone()
    }
}
