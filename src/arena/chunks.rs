//! The arena's physical memory: where each chunk is mapped, and every call that changes that.

use std::collections::BTreeMap;
use std::ops::Range;

use slab::Slab;

use crate::backing::{Backing, BackingError, Driver, Mapping, if_room};
use crate::timeline::Marks;

pub(super) struct Chunk {
    handle: u64,
    pub size: usize,
    /// Its current address, if it has one, and its old ones.
    mappings: usize,
    /// As for a page: raised by sweeps that find it unused, lowered by those that do not.
    pub suspicion: u8,
    /// Until its first sweep, since the use that it was made for is no reuse.
    pub new: bool,
}

/// An address that a chunk has left, but that queued work may still use.
pub(super) struct Vacated<B: Backing> {
    start: usize,
    chunk: usize,
    users: Marks<B>,
}

/// Running totals, from which the pool keeps its books.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    /// Bytes in chunks that have a current address.
    pub placed: usize,
    /// Bytes in chunks that have none.
    pub loose: usize,
    pub created: u64,
    pub released: u64,
    pub moved: u64,
    pub swept: u64,
}

/// Every chunk is either placed or loose, and no address is both placed and vacated.
pub(super) struct Chunks<B: Backing> {
    pub all: Slab<Chunk>,
    /// Keys into `all`, by current address.
    pub placed: BTreeMap<usize, usize>,
    /// The chunks with no current address, each with the work that may still use its bytes. One is
    /// released once its old addresses are unmapped, unless a request takes it first.
    pub loose: BTreeMap<usize, Marks<B>>,
    vacated: Vec<Vacated<B>>,
    pub tally: Tally,
}

pub(super) fn mapping<B: Backing>(driver: &Driver<B>) -> Result<&dyn Mapping, BackingError> {
    driver
        .backing
        .mapping()
        .ok_or_else(|| BackingError::Failed("the backing has stopped offering mapping".into()))
}

impl<B: Backing> Chunks<B> {
    pub fn new() -> Self {
        let (all, placed, loose, vacated, tally) = Default::default();
        Self { all, placed, loose, vacated, tally }
    }

    /// The placed chunks that lie wholly in `range`, as their addresses and keys.
    pub fn within(
        &self,
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (Range<usize>, usize)> {
        let end = range.end;
        let chunks =
            self.placed.range(range).map(|(&start, &key)| (start..start + self.all[key].size, key));
        chunks.filter(move |(addresses, _)| addresses.end <= end)
    }

    /// Makes a loose chunk; `None` if the device is full.
    pub fn create(
        &mut self,
        driver: &Driver<B>,
        size: usize,
        suspicion: u8,
    ) -> Result<Option<usize>, BackingError> {
        let mapping = mapping(driver)?;
        let Some(handle) = if_room(driver.timed(|| mapping.create_chunk(size)))? else {
            return Ok(None);
        };
        let chunk = self.all.insert(Chunk { handle, size, mappings: 0, suspicion, new: true });
        self.loose.insert(chunk, Marks::new());
        self.tally.loose += size;
        self.tally.created += 1;
        Ok(Some(chunk))
    }

    /// Maps a loose chunk at `start`, which the caller has taken out of a gap.
    pub fn place(
        &mut self,
        driver: &Driver<B>,
        key: usize,
        start: usize,
    ) -> Result<(), BackingError> {
        let (mapping, chunk) = (mapping(driver)?, &mut self.all[key]);
        // SAFETY: chunks in the table are live. A gap lies in our reservation, and an address
        // becomes one only once it is unmapped.
        driver.timed(|| unsafe { mapping.map(start as u64, chunk.handle, chunk.size) })?;
        chunk.mappings += 1;
        self.loose.remove(&key);
        self.placed.insert(start, key);
        self.tally.loose -= chunk.size;
        self.tally.placed += chunk.size;
        Ok(())
    }

    /// Makes the chunk at `start` loose. Its addresses were free but for `users`, and are claimed.
    pub fn lift(&mut self, start: usize, users: Marks<B>) {
        let Some(chunk) = self.placed.remove(&start) else { return };
        self.tally.placed -= self.all[chunk].size;
        self.tally.loose += self.all[chunk].size;
        self.loose.insert(chunk, users.clone());
        self.vacated.push(Vacated { start, chunk, users });
    }

    pub fn vacated_bytes(&self) -> usize {
        self.vacated.iter().map(|vacated| self.all[vacated.chunk].size).sum()
    }

    /// The work that keeps old addresses mapped.
    pub fn vacated_users(&self) -> Marks<B> {
        let mut users = Marks::new();
        self.vacated.iter().for_each(|vacated| users.merge(&vacated.users));
        users
    }

    /// Unmaps the old addresses whose work has passed, and hands each to `unmapped`.
    pub fn unmap_passed(
        &mut self,
        driver: &Driver<B>,
        mut unmapped: impl FnMut(Range<usize>),
    ) -> Result<(), BackingError> {
        let mapping = mapping(driver)?;
        let mut outcome = self.vacated_users().poll(driver);
        self.vacated.retain(|vacated| {
            if outcome.is_err() || !vacated.users.have_passed() {
                return true;
            }
            let chunk = &mut self.all[vacated.chunk];
            // SAFETY: it is a whole mapping. Its addresses were claimed when they were last free,
            // so no buffer is there, and the work of the buffers before has passed.
            outcome = driver.timed(|| unsafe { mapping.unmap(vacated.start as u64, chunk.size) });
            if outcome.is_ok() {
                chunk.mappings -= 1;
                unmapped(vacated.start..vacated.start + chunk.size);
            }
            outcome.is_err()
        });
        outcome
    }

    /// Releases the loose chunks that are mapped nowhere.
    pub fn release_unmapped(&mut self, driver: &Driver<B>) -> Result<(), BackingError> {
        let mapping = mapping(driver)?;
        let mut outcome = Ok(());
        self.loose.retain(|&key, _| {
            let Chunk { handle, size, mappings, .. } = self.all[key];
            if outcome.is_err() || mappings > 0 {
                return true;
            }
            // SAFETY: chunks in the table are live, and this one has no mapping.
            outcome = driver.timed(|| unsafe { mapping.release_chunk(handle, size) });
            if outcome.is_ok() {
                self.all.remove(key);
                self.tally.loose -= size;
                self.tally.released += 1;
            }
            outcome.is_err()
        });
        outcome
    }

    /// The current addresses of chunks, and those with the old ones, after checking the table.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> (rangemap::RangeSet<usize>, Vec<Range<usize>>) {
        let size = |key: &usize| self.all[*key].size;
        assert_eq!(self.tally.placed, self.placed.values().map(size).sum::<usize>());
        assert_eq!(self.tally.loose, self.loose.keys().map(size).sum::<usize>());
        assert_eq!(self.all.len(), self.placed.len() + self.loose.len());
        let range = |(at, key): (&usize, &usize)| *at..at + size(key);
        let old = self.vacated.iter().map(|vacated| (&vacated.start, &vacated.chunk));
        let mut mapped: Vec<_> = self.placed.iter().chain(old).map(range).collect();
        assert_eq!(mapped.len(), self.all.iter().map(|(_, chunk)| chunk.mappings).sum::<usize>());
        mapped.sort_by_key(|range| range.start);
        assert!(mapped.windows(2).all(|pair| pair[0].end <= pair[1].start));
        (self.placed.iter().map(range).collect(), mapped)
    }
}
