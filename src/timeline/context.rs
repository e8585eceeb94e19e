//! Context fences: fences behind the work of all streams, whether the pool knows them or not.
//!
//! One breaks any graph capture in the context, and the driver cannot say whether there is any. The
//! backing refuses while a capture is expected. For captures that nobody has announced, the pool
//! asks the streams that have allocated lately.

use std::collections::VecDeque;
use std::sync::Weak;

use super::{Clock, Timeline};
use crate::backing::{AllStreams, Backing, BackingError, Counter, Driver, Result};
use crate::sync::{Arc, Mutex};

/// The most streams that are asked before a context fence. PyTorch has as many for each device.
const MAX_WATCHED: usize = 128;

pub(crate) struct Context<B: Backing> {
    pub(super) clock: Arc<Clock<B>>,
    /// Without fences, an epoch passes only when the host waits for the whole device.
    pub has_fences: bool,
    /// The most recently watched is last.
    watched: Mutex<VecDeque<Weak<Timeline<B>>>>,
    /// How often a stream has had to make way there.
    evictions: Counter,
    /// How many requests are under way on capturing streams that cannot be watched.
    unwatched_captures: Counter,
}

/// Holds context fences back until it is dropped.
pub(crate) struct Pause<'a>(&'a Counter);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.subtract(1);
    }
}

impl<B: Backing> Context<B> {
    /// `None` if the backing has no calls for all streams.
    pub fn new(driver: &Driver<B>) -> Option<Arc<Self>> {
        let has_fences = driver.backing.all_streams()?.can_record_all();
        let (watched, evictions, unwatched_captures) = Default::default();
        Some(Arc::new(Self {
            clock: Clock::new(true),
            has_fences,
            watched,
            evictions,
            unwatched_captures,
        }))
    }

    /// Makes `stream` one of those that are asked, in place of the longest unused.
    pub fn watch(&self, stream: &Arc<Timeline<B>>) {
        let mut watched = self.watched.lock();
        let known = watched.iter().rposition(|known| known.as_ptr() == Arc::as_ptr(stream));
        known.map(|index| watched.remove(index));
        watched.retain(|stream| stream.strong_count() > 0);
        if watched.len() >= MAX_WATCHED {
            watched.pop_front();
            self.evictions.add(1);
        }
        watched.push_back(Arc::downgrade(stream));
    }

    /// Sees to it that a request on `stream` breaks no capture that the stream is in.
    pub fn protect(&self, driver: &Driver<B>, stream: &Arc<Timeline<B>>) -> Option<Pause<'_>> {
        if !stream.may_be_destroyed() {
            // Each stream is watched from the start, so few programs pay for this lock.
            if self.evictions.get() > 0 {
                self.watch(stream);
            }
            return None;
        }
        (stream.is_capturing(driver) != Ok(false)).then(|| {
            self.unwatched_captures.add(1);
            Pause(&self.unwatched_captures)
        })
    }

    pub(super) fn record(&self, driver: &Driver<B>) -> Result<B::Fence> {
        if !self.has_fences {
            return Err(BackingError::Capturing);
        }
        let all = self.unless_capturing(driver)?;
        driver.call(|| all.record_all())
    }

    /// Blocks until all the epochs so far have passed.
    pub(super) fn wait(&self, driver: &Driver<B>) -> Result<()> {
        let (all, ended) = (self.unless_capturing(driver)?, self.clock.end_epoch());
        driver.host_wait(|| all.wait_for_all()).map(|()| self.clock.note_passed(ended))
    }

    fn unless_capturing<'a>(&self, driver: &'a Driver<B>) -> Result<&'a dyn AllStreams<B::Fence>> {
        let watched: Vec<_> = self.watched.lock().iter().filter_map(Weak::upgrade).collect();
        let mut is_capturing = self.unwatched_captures.get() > 0;
        for stream in watched.iter().rev() {
            is_capturing = is_capturing || stream.is_known_to_capture(driver)?;
        }
        driver.backing.all_streams().filter(|_| !is_capturing).ok_or(BackingError::Capturing)
    }
}
