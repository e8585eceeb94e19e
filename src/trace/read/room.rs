//! Growing by what a file holds. Where memory runs out, the file is refused and the process lives.

use std::hash::Hash;

use hashbrown::HashMap;

use crate::size::rounded;
use crate::trace::host_room::{BYTES_PER_BUFFER, has_room};

const MAX_LIVE: usize = 16_000_000;

/// The room for a replay is checked each time that this many more buffers are live.
const CHECK_EVERY: usize = 1 << 16;

pub(super) trait MakeRoom {
    /// Makes room for `more` items.
    fn make_room(&mut self, more: usize) -> Result<(), String>;
}

pub(super) fn no_memory<E>(_: E) -> String {
    "there is not enough memory to read it".into()
}

impl<T> MakeRoom for Vec<T> {
    fn make_room(&mut self, more: usize) -> Result<(), String> {
        self.try_reserve(more).map_err(no_memory)
    }
}

impl<K: Eq + Hash, V> MakeRoom for HashMap<K, V> {
    fn make_room(&mut self, more: usize) -> Result<(), String> {
        self.try_reserve(more).map_err(no_memory)
    }
}

pub(super) fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<(), String> {
    items.make_room(1).map(|()| items.push(item))
}

/// The buffers that are live as a file streams by, so that too many are refused before the rest is
/// read. A free of an older buffer may make the count too low; the builder's is exact.
#[derive(Default)]
pub(super) struct LiveCount {
    now: usize,
    peak: usize,
}

impl LiveCount {
    pub fn allocated(&mut self) -> Result<(), String> {
        self.now += 1;
        if self.now <= self.peak {
            return Ok(());
        }
        self.peak = self.now;
        if self.peak > MAX_LIVE {
            return Err(format!("a trace may have at most {MAX_LIVE} buffers live at once"));
        }
        if self.peak.is_multiple_of(CHECK_EVERY) { self.check_room() } else { Ok(()) }
    }

    pub fn freed(&mut self) {
        self.now = self.now.saturating_sub(1);
    }

    pub fn check_room(&self) -> Result<(), String> {
        let bytes = self.peak * BYTES_PER_BUFFER;
        if self.peak < CHECK_EVERY || has_room(1, bytes) {
            return Ok(());
        }
        Err(format!(
            "there is not enough memory to replay it: {} or more buffers are live at once, which \
             can take {}; record less of the run, or allow the process more memory",
            self.peak,
            rounded(bytes)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_on_the_buffers_that_are_live_at_once() {
        let mut count = LiveCount { now: MAX_LIVE, peak: MAX_LIVE };
        count.freed();
        assert_eq!(count.allocated(), Ok(()));
        let refusal = "a trace may have at most 16000000 buffers live at once";
        assert_eq!(count.allocated(), Err(refusal.into()));
    }
}
