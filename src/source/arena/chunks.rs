//! The arena's physical memory: where each chunk is mapped, and every call that changes that.

use std::collections::BTreeMap;
use std::ops::Range;

use derive_where::derive_where;
use slab::Slab;

use super::ledger::Ledger;
use super::plan::{self, Donor, Fill, Span};
use super::time_slice::TimeSlice;
use crate::backing::{Backing, BackingError, Change, Driver, Mapping, Result};
use crate::cache::{Aging, Suspicion};
use crate::heap::{PerZone, Zone, Zones};
use crate::region::RegionId;
use crate::source::{Env, Side};
use crate::timeline::Marks;

struct Chunk {
    handle: u64,
    size: usize,
    side: Side,
    /// The zone that it is placed in, or was last.
    zone: Zone,
    /// How many mappings it has: one if it is placed, and its stale ones.
    mappings: usize,
    suspicion: Suspicion,
    /// Its first sweep leaves its suspicion alone, since the use that it was made for is no reuse.
    is_new: bool,
}

/// An address that a chunk has left, but that queued work may still use. Unmapping does not wait
/// for that work, so the chunk stays mapped here too until a fence has passed.
struct StaleMapping<B: Backing> {
    start: usize,
    chunk: usize,
    users: Marks<B>,
}

/// The place of a chunk that has been [swapped out](super::swap). Pages lie here, but no memory.
#[derive(Clone, Copy)]
struct Vacancy {
    size: usize,
    zone: Zone,
    /// The key that its chunk had. That may be another's by now.
    former: usize,
}

/// A chunk is placed, at one address, or unplaced. Either may have stale mappings. None overlap.
#[derive_where(Default)]
pub(super) struct Chunks<B: Backing> {
    all: Slab<Chunk>,
    /// Keys into `all`, by current address.
    placed: BTreeMap<usize, usize>,
    /// The chunks with no current address, by key, each with the work that may still use its bytes.
    /// One is released once its stale mappings are gone, unless a miss maps it again first.
    unplaced: BTreeMap<usize, Marks<B>>,
    stale: Vec<StaleMapping<B>>,
    /// By address.
    vacancies: BTreeMap<usize, Vacancy>,
    /// The bytes of the placed chunks.
    pub by_zone: PerZone<usize>,
    pub ledger: Ledger,
}

pub(super) fn mapping<B: Backing>(driver: &Driver<B>) -> Result<&dyn Mapping> {
    let stopped = || BackingError::Failed("the backing has stopped offering mapping".into());
    driver.backing.mapping().ok_or_else(stopped)
}

impl<B: Backing> Chunks<B> {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn suspicion(&self, key: usize) -> Suspicion {
        self.all[key].suspicion
    }

    #[cfg(any(test, fuzzing))]
    pub fn unplaced_bytes(&self) -> usize {
        self.ledger.now.unplaced_bytes
    }

    pub fn largest(&self) -> usize {
        self.all.iter().map(|(_, chunk)| chunk.size).max().unwrap_or(0)
    }

    pub fn host_bytes(&self) -> usize {
        self.ledger.now.host_bytes
    }

    /// The bytes under live pages that the program has put elsewhere than on the device.
    pub fn away_bytes(&self) -> usize {
        self.ledger.away_bytes()
    }

    /// Those that are `wanted` of the zones that may have chunks, in order.
    pub fn zones(&self, wanted: impl Fn(Zone) -> bool) -> Zones {
        self.by_zone.zones().filter(|zone| wanted(*zone)).collect()
    }

    /// A region's placed chunks, on one side or on both, as their addresses and zones.
    pub fn of_region(
        &self,
        region: RegionId,
        side: Option<Side>,
    ) -> impl DoubleEndedIterator<Item = (Range<usize>, Zone)> {
        let chunks = self.within(0..usize::MAX).map(|(at, key)| (at, &self.all[key]));
        let is_wanted = move |chunk: &Chunk| {
            chunk.zone.region() == region && side.is_none_or(|side| side == chunk.side)
        };
        chunks.filter(move |(_, chunk)| is_wanted(chunk)).map(|(at, chunk)| (at, chunk.zone))
    }

    /// The vacancies that lie wholly in `range`, as their addresses and zones.
    pub fn vacancies(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Zone)> {
        let end = range.end;
        let all = self.vacancies.range(range).map(|(&start, it)| (start..start + it.size, it.zone));
        all.filter(move |(addresses, _)| addresses.end <= end)
    }

    /// The key of the chunk that the vacancy at `start` had.
    pub fn former(&self, start: usize) -> Option<usize> {
        Some(self.vacancies.get(&start)?.former)
    }

    pub fn side(&self, key: usize) -> Side {
        self.all[key].side
    }

    /// A chunk as a donor, from where it is `at` if it is placed.
    pub fn donor(&self, chunk: usize, at: Option<usize>) -> Donor {
        let Chunk { size, side, .. } = self.all[chunk];
        Donor { chunk, size, side, at }
    }

    /// The unplaced chunks, each with the work that may still use it.
    pub fn unplaced(&self) -> impl Iterator<Item = (Donor, &Marks<B>)> {
        self.unplaced.iter().map(|(&key, users)| (self.donor(key, None), users))
    }

    /// Those of them that are on the device.
    pub fn leaving_device(&self) -> impl Iterator<Item = (Donor, &Marks<B>)> {
        self.unplaced().filter(|(chunk, _)| chunk.side == Side::Device)
    }

    /// Adds the work that may still use an unplaced chunk.
    pub fn add_users(&self, key: usize, users: &mut Marks<B>) {
        self.unplaced.get(&key).into_iter().for_each(|more| users.merge(more));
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

    /// The size of the largest of those, or 0.
    pub fn largest_within(&self, range: Range<usize>) -> usize {
        self.within(range).map(|(addresses, _)| addresses.len()).max().unwrap_or(0)
    }

    /// The size of the largest placed chunk that has a part of `range`, or 0.
    pub fn largest_under(&self, range: Range<usize>) -> usize {
        let below_end = self.placed.range(..range.end).rev();
        let sizes = below_end.map(|(start, key)| (start, self.all[*key].size));
        let under = sizes.take_while(|(start, size)| *start + size > range.start);
        under.map(|(_, size)| size).max().unwrap_or(0)
    }

    /// A new chunk. It is released later, unless it is placed first.
    pub fn create(
        &mut self,
        driver: &Driver<B>,
        size: usize,
        side: Side,
        suspicion: Suspicion,
    ) -> Result<Donor> {
        let mapping = mapping(driver)?;
        let handle = driver.timed(|| match side {
            Side::Device => mapping.create_chunk(size),
            Side::Host => mapping.create_host_chunk(size),
        })?;
        let zone = Zone::default();
        let key = self.all.insert(Chunk {
            handle,
            size,
            side,
            zone,
            mappings: 0,
            suspicion,
            is_new: true,
        });
        self.unplaced.insert(key, Marks::default());
        self.ledger.created(size, side);
        driver.watchers.tell(Change::Reserved(size - side.on_host(size)));
        Ok(self.donor(key, None))
    }

    /// Maps the fill's donor, which must be unplaced, or else a new chunk. It gets at most
    /// `suspicion`. The fill's addresses are a vacancy, or were claimed from a gap of `zone`.
    pub fn place(
        &mut self,
        driver: &Driver<B>,
        &Fill { start, size, side, donor }: &Fill,
        zone: Zone,
        suspicion: Suspicion,
    ) -> Result<()> {
        let mapping = mapping(driver)?;
        let key = donor.map_or_else(|| self.create(driver, size, side, suspicion), Ok)?.chunk;
        let chunk = &mut self.all[key];
        // SAFETY: chunks in the table are live. Gaps and vacancies lie in our reservation, and an
        // address becomes either only once it is unmapped.
        driver.timed(|| unsafe { mapping.map(start as u64, chunk.handle, chunk.size) })?;
        chunk.mappings += 1;
        (chunk.zone, chunk.suspicion) = (zone, chunk.suspicion.min(suspicion));
        self.by_zone[zone] += size;
        self.unplaced.remove(&key);
        self.placed.insert(start, key);
        self.end_vacancy(start);
        self.ledger.placed(zone.region(), size, side);
        self.ledger.now.moved += u64::from(donor.is_some());
        driver.watchers.tell(Change::Placed(start as u64..(start + size) as u64));
        Ok(())
    }

    /// Takes a chunk off its address, given the claimed free blocks that cover it. It makes no
    /// driver call: the mapping only becomes stale.
    pub fn unplace(&mut self, pieces: &[Span], env: Env<'_, B>) {
        let (start, users) = (pieces[0].start, plan::users(pieces, env.streams));
        if let Some(chunk) = self.take_off(env.driver, start, users.clone()) {
            self.stale.push(StaleMapping { start, chunk, users });
        }
    }

    /// Unmaps the placed chunk at `start` from under its pages, and leaves a vacancy.
    ///
    /// # Safety
    ///
    /// No queued work uses its addresses, and nothing will while they are a vacancy.
    pub unsafe fn vacate(&mut self, driver: &Driver<B>, start: usize) -> Result<()> {
        let Some(&key) = self.placed.get(&start) else { return Ok(()) };
        let (mapping, &Chunk { size, zone, .. }) = (mapping(driver)?, &self.all[key]);
        // SAFETY: it is a whole mapping, and the caller promises the rest.
        driver.timed(|| unsafe { mapping.vacate(start as u64, size) })?;
        self.all[key].mappings -= 1;
        self.take_off(driver, start, Marks::default());
        self.vacancies.insert(start, Vacancy { size, zone, former: key });
        self.ledger.vacated(zone.region(), size);
        Ok(())
    }

    /// Makes one vacancy of neighbours that fill `range`.
    pub fn join_vacancies(&mut self, range: Range<usize>) {
        self.vacancies.extract_if(range.start + 1..range.end, |_, _| true).for_each(drop);
        self.vacancies.entry(range.start).and_modify(|first| first.size = range.len());
    }

    pub fn end_vacancy(&mut self, start: usize) {
        if let Some(Vacancy { size, zone, .. }) = self.vacancies.remove(&start) {
            self.ledger.vacancy_ended(zone.region(), size);
        }
    }

    fn take_off(&mut self, driver: &Driver<B>, start: usize, users: Marks<B>) -> Option<usize> {
        let key = self.placed.remove(&start)?;
        let Chunk { size, zone, side, .. } = self.all[key];
        self.by_zone[zone] -= size;
        self.ledger.unplaced(zone.region(), size, side);
        self.unplaced.insert(key, users);
        driver.watchers.tell(Change::Unplaced(start as u64..(start + size) as u64));
        Some(key)
    }

    /// Ages the placed chunks by one sweep, in address order, and gives the addresses of those that
    /// are now too suspect. `is_idle` says whether a chunk had no page since the last sweep.
    pub fn sweep(
        &mut self,
        aging: &mut Aging,
        mut is_idle: impl FnMut(Range<usize>, Zone) -> bool,
    ) -> Vec<Range<usize>> {
        let mut expired = Vec::new();
        for (&start, &key) in &self.placed {
            let chunk = &mut self.all[key];
            if std::mem::take(&mut chunk.is_new) {
                continue;
            }
            if !is_idle(start..start + chunk.size, chunk.zone) {
                chunk.suspicion.lower();
            } else if chunk.suspicion.raise(aging, chunk.size) {
                expired.push(start..start + chunk.size);
            }
        }
        self.ledger.now.swept += expired.len() as u64;
        expired
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// How many separate stretches of addresses are stale, or a few more.
    pub fn stale_runs(&self) -> usize {
        let end = |stale: &StaleMapping<B>| stale.start + self.all[stale.chunk].size;
        self.stale.chunk_by(move |a, b| end(a) == b.start).count()
    }

    pub fn stale_bytes(&self) -> usize {
        self.stale.iter().map(|stale| self.all[stale.chunk].size).sum()
    }

    /// The work that the stale mappings wait for.
    pub fn stale_users(&self) -> Marks<B> {
        let mut users = Marks::default();
        self.stale.iter().for_each(|stale| users.merge(&stale.users));
        users
    }

    /// Unmaps the stale mappings whose work has passed, and hands each to `unmapped`.
    pub fn unmap_passed(
        &mut self,
        driver: &Driver<B>,
        slice: TimeSlice,
        mut unmapped: impl FnMut(Range<usize>),
    ) -> Result<()> {
        let mapping = mapping(driver)?;
        let mut outcome = self.stale_users().poll(driver);
        self.stale.retain(|stale| {
            // The unmapping after a move is paid for, and a backlog would keep gaps from reuse.
            let can_wait = || self.unplaced.contains_key(&stale.chunk) && slice.is_over(driver);
            if outcome.is_err() || !stale.users.have_passed() || can_wait() {
                return true;
            }
            let chunk = &mut self.all[stale.chunk];
            // SAFETY: it is a whole mapping. Its addresses were claimed when they were last free,
            // so no buffer is there, and the work of the buffers before has passed.
            outcome = driver.timed(|| unsafe { mapping.unmap(stale.start as u64, chunk.size) });
            if outcome.is_ok() {
                chunk.mappings -= 1;
                unmapped(stale.start..stale.start + chunk.size);
            }
            outcome.is_err()
        });
        outcome
    }

    /// Releases the unplaced chunks that are mapped nowhere.
    pub fn release_unmapped(&mut self, driver: &Driver<B>, slice: TimeSlice) -> Result<()> {
        let mapping = mapping(driver)?;
        let mut outcome = Ok(());
        self.unplaced.retain(|&key, _| {
            let Chunk { handle, size, side, mappings, .. } = self.all[key];
            if outcome.is_err() || mappings > 0 || slice.is_over(driver) {
                return true;
            }
            // SAFETY: chunks in the table are live, and this one has no mapping.
            outcome = driver.timed(|| unsafe { mapping.release_chunk(handle, size) });
            if outcome.is_ok() {
                self.all.remove(key);
                self.ledger.released(size, side);
                driver.watchers.tell(Change::Released(size - side.on_host(size)));
            }
            outcome.is_err()
        });
        outcome
    }

    /// The addresses of the placed chunks, and those of all mappings, after checking the table.
    /// Vacancies count as both.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> (rangemap::RangeSet<usize>, Vec<Range<usize>>) {
        let size = |key: &usize| self.all[*key].size;
        assert_eq!(self.ledger.now.placed_bytes, self.placed.values().map(size).sum::<usize>());
        assert_eq!(self.ledger.now.unplaced_bytes, self.unplaced.keys().map(size).sum::<usize>());
        assert_eq!(self.ledger.now.placed_bytes, self.by_zone.values().sum::<usize>());
        let on_host = self.all.iter().map(|(_, chunk)| chunk.side.on_host(chunk.size));
        assert_eq!(self.ledger.now.host_bytes, on_host.sum::<usize>());
        let is_in_place = |chunk: &Chunk| chunk.side == Side::Device || !chunk.zone.is_ordinary();
        assert!(self.placed.values().all(|key| is_in_place(&self.all[*key])));
        assert_eq!(self.all.len(), self.placed.len() + self.unplaced.len());
        let range = |(at, key): (&usize, &usize)| *at..at + size(key);
        let old = self.stale.iter().map(|stale| (&stale.start, &stale.chunk));
        let mut mapped: Vec<_> = self.placed.iter().chain(old).map(range).collect();
        assert_eq!(mapped.len(), self.all.iter().map(|(_, chunk)| chunk.mappings).sum::<usize>());
        let vacant = || self.vacancies(0..usize::MAX).map(|(at, _)| at);
        assert_eq!(self.ledger.now.vacant_bytes, vacant().map(|at| at.len()).sum::<usize>());
        mapped.extend(vacant());
        mapped.sort_by_key(|range| range.start);
        assert!(mapped.windows(2).all(|pair| pair[0].end <= pair[1].start));
        (self.placed.iter().map(range).chain(vacant()).collect(), mapped)
    }
}
