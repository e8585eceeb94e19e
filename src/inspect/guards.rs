//! The `debug_memory` setting: guard bytes around each buffer, and poison in new and freed memory.
//!
//! The pool waits for a page's work before it touches the page, so a report is never late and its
//! own writes race with nothing.

use crate::backing::{Backing, Driver, Result, unless_capturing};
use crate::cache::Page;
use crate::error::Overrun;
use crate::stats::LiveBuffer;
use crate::timeline::Timeline;

/// The bytes that are checked on each side. No alignment is smaller, so they fit before the buffer.
const GUARD: usize = 256;
const GUARD_BYTE: u8 = 0xA5;
const POISON: u8 = 0xFF;

#[derive(Clone, Copy)]
pub(crate) struct Guards {
    /// The bytes of a page that come before its buffer: the pool's alignment.
    pub(super) front: usize,
}

impl Guards {
    /// The bytes that a page needs besides those of its buffer.
    pub fn extra_bytes(self) -> usize {
        self.front + GUARD
    }

    /// Writes the guards and the poison, and moves the page's address up to its buffer of `bytes`.
    /// If a capture keeps the page's work out of reach, it does nothing and says so with `false`.
    ///
    /// # Safety
    ///
    /// The page has room for `bytes` and the [extra bytes](Self::extra_bytes). No work uses it but
    /// what `stream` has queued or waits for.
    pub unsafe fn add<B: Backing>(
        self,
        driver: &Driver<B>,
        stream: &Timeline<B>,
        page: &mut Page,
        bytes: usize,
    ) -> Result<bool> {
        if unless_capturing(stream.host_wait(driver, stream.now()))?.is_none() {
            return Ok(false);
        }
        let start = page.address + self.front as u64;
        let (before, after) = (start - GUARD as u64, start + bytes as u64);
        for (at, len, value) in
            [(before, GUARD, GUARD_BYTE), (start, bytes, POISON), (after, GUARD, GUARD_BYTE)]
        {
            // SAFETY: the range lies in the page, which is ours, and whose work has passed.
            driver.timed(|| unsafe { driver.backing.fill(at, len, value) })?;
        }
        page.address = start;
        Ok(true)
    }

    /// Moves the page's address back to where it was before [`add`](Self::add).
    pub fn remove(self, page: Page) -> Page {
        Page { address: page.address - self.front as u64, ..page }
    }
}

/// # Safety
///
/// No work uses the page.
pub(super) unsafe fn poison<B: Backing>(driver: &Driver<B>, page: &Page) -> Result<()> {
    // SAFETY: whoever has a page has its memory, and the caller promises the rest.
    driver.timed(|| unsafe { driver.backing.fill(page.address, page.size, POISON) })
}

/// # Safety
///
/// The buffer has guards, and its page is not released meanwhile.
pub(super) unsafe fn find_overrun<B: Backing>(
    driver: &Driver<B>,
    buffer: LiveBuffer,
) -> Result<Option<Overrun>> {
    let [mut before, mut after] = [[0; GUARD]; 2];
    // SAFETY: both guards lie in the buffer's page, and outside any slice of it.
    driver.timed(|| unsafe {
        driver.backing.read(buffer.address - GUARD as u64, &mut before)?;
        driver.backing.read(buffer.address + buffer.bytes as u64, &mut after)
    })?;
    let past_end = after.iter().position(|byte| *byte != GUARD_BYTE);
    let before_start = before.iter().rev().position(|byte| *byte != GUARD_BYTE);
    let offset = past_end.map(|n| (buffer.bytes + n) as i64);
    let offset = offset.or(before_start.map(|n| -1 - n as i64));
    Ok(offset.map(|offset| Overrun { buffer, offset }))
}
