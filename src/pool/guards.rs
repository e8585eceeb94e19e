//! The `debug_memory` setting: guard bytes around each buffer, and poison in new and freed memory.
//!
//! The pool waits for a page's work before it touches the page, so a report is never late and its
//! own writes race with nothing.

use super::bucket::Page;
use super::debug::Entry;
use super::lane::Lane;
use super::shared::Shared;
use super::{Buffer, Pool, Stream};
use crate::backing::{Backing, BackingError, log_failure, unless_capturing};
use crate::config::ConfigError;
use crate::error::{Error, Overrun, Result};
use crate::timeline::Marks;

/// The bytes that are checked on each side. No alignment is smaller, so they fit before the buffer.
const GUARD: usize = 256;
const GUARD_BYTE: u8 = 0xA5;
const POISON: u8 = 0xFF;

impl<B: Backing> Pool<B> {
    /// Waits for the pool's streams and checks the guard bytes of every live buffer. It also
    /// reports what a drop has found, as the next allocation would. It is an error unless
    /// [`debug_memory`](crate::Config::debug_memory) is on.
    pub fn check_guards(&self) -> Result<()> {
        let shared = &self.owner.shared;
        let off = || ConfigError::new("debug_memory", "is off, so buffers have no guard bytes");
        let tracker = shared.tracker.as_ref().filter(|t| t.front.is_some()).ok_or_else(off)?;
        shared.driver.check()?;
        tracker.report()?;
        shared.all_work().wait_for_reachable(&shared.driver)?;
        // Held throughout, so that no buffer is dropped under the reads.
        let list = tracker.list.lock();
        for entry in list.by_address.values().filter(|entry| entry.guarded) {
            if let Some(overrun) = shared.find_overrun(entry)? {
                return Err(Error::Overrun(overrun.into()));
            }
        }
        Ok(())
    }

    pub(super) fn allocate_guarded(
        &self,
        bytes: usize,
        front: usize,
        stream: &Stream<B>,
    ) -> Result<Buffer<B>> {
        let (shared, lane) = (&self.owner.shared, &stream.link.lane);
        let page = self.page_for(lane, self.request(bytes, front + GUARD)?)?;
        let start = page.address + front as u64;
        let mut buffer = Buffer::new(Some(page), bytes, stream);
        let waited = lane.timeline.host_wait(&shared.driver, lane.timeline.now());
        if unless_capturing(waited)?.is_some() {
            // SAFETY: all of it lies in the page, which is ours. Its earlier work was on this
            // stream or awaited by it, and has passed.
            unsafe {
                shared.fill(start - GUARD as u64, GUARD, GUARD_BYTE)?;
                shared.fill(start, bytes, POISON)?;
                shared.fill(start + bytes as u64, GUARD, GUARD_BYTE)?;
            }
            buffer.page = buffer.page.take().map(|page| Page { address: start, ..page });
            buffer.extras().guarded = true;
        }
        Ok(buffer)
    }
}

impl<B: Backing> Shared<B> {
    /// Gives back the page of a guarded buffer as it was. With an `entry`, it first checks the
    /// guards and poisons the memory. `others` is the buffer's work on other streams than `home`.
    pub fn remove_guards(
        &self,
        page: Page,
        entry: Option<Entry>,
        home: &Lane<B>,
        others: &Marks<B>,
    ) -> Page {
        let Some((tracker, front)) = self.tracker.as_ref().and_then(|t| Some((t, t.front?))) else {
            return page;
        };
        let page = Page { address: page.address - front as u64, ..page };
        let check = |entry: Entry| {
            let mut work = others.clone();
            work.add(&home.timeline, page.epoch);
            work.wait_for_reachable(&self.driver)?;
            if !work.have_passed() {
                return Ok(());
            }
            if let Some(overrun) = self.find_overrun(&entry)? {
                tracing::error!("{overrun}");
                tracker.list.lock().overrun.get_or_insert(overrun);
            }
            // SAFETY: the page is ours, and its work has passed.
            unsafe { self.fill(page.address, page.size, POISON) }
        };
        log_failure(entry.map_or(Ok(()), check));
        page
    }

    /// # Safety
    ///
    /// As for [`Backing::fill`].
    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<(), BackingError> {
        // SAFETY: the caller's promise is passed on.
        self.driver.timed(|| unsafe { self.driver.backing.fill(address, bytes, value) })
    }

    /// The caller keeps the page of `entry` from being released meanwhile.
    fn find_overrun(&self, entry: &Entry) -> Result<Option<Overrun>, BackingError> {
        let (buffer, [mut before, mut after]) = (entry.describe(), [[0; GUARD]; 2]);
        // SAFETY: both guards lie in the buffer's page, and outside any slice of it.
        self.driver.timed(|| unsafe {
            self.driver.backing.read(buffer.address - GUARD as u64, &mut before)?;
            self.driver.backing.read(buffer.address + buffer.bytes as u64, &mut after)
        })?;
        let past_end = after.iter().position(|byte| *byte != GUARD_BYTE);
        let before_start = before.iter().rev().position(|byte| *byte != GUARD_BYTE);
        let offset = past_end.map(|n| (buffer.bytes + n) as i64);
        let offset = offset.or(before_start.map(|n| -1 - n as i64));
        Ok(offset.map(|offset| Overrun { buffer, offset }))
    }
}
