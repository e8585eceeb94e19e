//! Swapping chunks out from under live pages, and new ones in.
//!
//! ```text
//!                 save, vacate                        place, restore
//! placed chunk  ---------------->  vacancy + backup  ---------------->  placed chunk
//! ```
//!
//! A pause is the first half, and a resume the second. Both at once change a chunk's side. The
//! heaps never hear of it: their blocks stay as they are.
//!
//! Only the bytes outside free blocks are saved. Budgets count paused bytes and a region's host
//! chunks as reserved, so that the room which a pause gives is not used up as waste.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::Arena;
use super::backups::Saved;
use super::map::{block_at, with_block_at};
use super::plan::{self, Donor, Fill};
use super::scan::{LockedHeaps, Search};
use super::shrink::Scope;
use super::time_slice::TimeSlice;
use crate::backing::{Backing, if_room, log_failure};
use crate::cache::Suspicion;
use crate::error::Result;
use crate::heap::Zone;
use crate::policy::tuning::SWAPPED_AT_ONCE;
use crate::region::RegionId;
use crate::source::{Contents, Effort, Env, PageSource, Side, Swap};

impl<B: Backing> Swap<B> for Arena<B> {
    unsafe fn swap_out(&mut self, env: Env<'_, B>, regions: &[(RegionId, Contents)]) -> Result<()> {
        let mut new = Vec::new();
        let mut attempt = || {
            self.unplace_idle_of(env, regions.iter().map(|(region, _)| *region));
            // Every copy comes before the first chunk goes, as it is the likelier to fail.
            for &(region, contents) in regions {
                if self.is_swapped_out(region) {
                    if self.chunks_of(region, Side::Device).is_empty() {
                        continue;
                    }
                    // Failures have left it half way, and its backup may lack those chunks.
                    self.bring_back(env, region, Side::Device)?;
                }
                let chunks = self.chunks_of(region, Side::Device);
                self.save(env, region, if contents == Contents::Keep { &chunks } else { &[] })?;
                new.push((region, chunks));
            }
            // SAFETY: the caller's promise is passed on.
            new.iter().try_for_each(|(_, chunks)| unsafe { self.vacate(env, chunks) })
        };
        let outcome = attempt();
        match outcome {
            Ok(()) => log_failure(self.release_swapped(env)),
            // No chunk has been released yet, so each goes back where it was.
            Err(_) => new.iter().for_each(|(it, _)| _ = self.bring_back(env, *it, Side::Device)),
        }
        self.finish_swap(env, outcome)
    }

    fn bytes_to_swap_in(&mut self, env: Env<'_, B>, regions: &[RegionId]) -> usize {
        self.end_idle_vacancies(env, Effort::Background);
        regions.iter().flat_map(|region| self.vacancies_of(*region)).map(|(at, _)| at.len()).sum()
    }

    fn swap_in(&mut self, env: Env<'_, B>, regions: &[RegionId]) -> Result<()> {
        let out = regions.iter().copied().filter(|region| self.is_swapped_out(*region));
        let out: Vec<_> = out.collect();
        out.iter().for_each(|region| self.join_vacancies(*region));
        let vacant = out.iter().flat_map(|region| self.vacancies_of(*region));
        let vacant: Vec<_> = vacant.map(|(at, _)| at).collect();
        let filled = out.iter().try_for_each(|region| self.fill(env, *region, Side::Device));
        let outcome = filled.and_then(|()| out.iter().try_for_each(|it| self.restore(env, *it)));
        match outcome {
            Ok(()) => out.into_iter().for_each(|region| self.backups.finish(region)),
            // SAFETY: the regions are still swapped out, so nothing uses their memory.
            Err(_) => _ = unsafe { self.vacate(env, &vacant) },
        }
        self.finish_swap(env, outcome)
    }

    unsafe fn change_side(
        &mut self,
        env: Env<'_, B>,
        region: RegionId,
        to: Side,
        bytes: usize,
        fixed: &[Range<u64>],
    ) -> Result<usize> {
        let from = if to == Side::Host { Side::Device } else { Side::Host };
        let fixed = fixed.iter().filter(|at| !at.is_empty());
        let fixed: RangeSet<_> = fixed.map(|at| at.start as usize..at.end as usize).collect();
        self.unplace_idle_of(env, [region].into_iter());
        let mut chunks: Vec<_> = self.chunks.of_region(region, Some(from)).collect();
        chunks.retain(|(at, _)| !fixed.overlaps(at));
        // Small pages are the last to go and the first to come back: many fit in little room.
        chunks.sort_by_key(|(_, zone)| zone.is_small() == (to == Side::Host));
        let (mut chunks, mut moved) = (chunks.into_iter().map(|(at, _)| at), 0);
        let mut attempt = || loop {
            self.release_swapped(env)?;
            let wanted = bytes.saturating_sub(moved).min(SWAPPED_AT_ONCE);
            let batch = self.create_successors(env, &mut chunks, to, wanted)?;
            if batch.is_empty() {
                return Ok(moved);
            }
            self.save(env, region, &batch)?;
            // SAFETY: the caller's promise is passed on.
            unsafe { self.vacate(env, &batch) }
                .and_then(|()| self.bring_back(env, region, to))
                .inspect_err(|_| _ = self.bring_back(env, region, from))?;
            moved += batch.iter().map(Range::len).sum::<usize>();
        };
        let outcome = attempt();
        self.finish_swap(env, outcome)
    }

    fn is_swapped_out(&self, region: RegionId) -> bool {
        self.backups.saved(region).is_some()
    }

    fn keep_backups(&mut self, env: Env<'_, B>, keep: bool) {
        self.backups.are_kept = keep;
        self.report_swap(env);
    }
}

impl<B: Backing> Arena<B> {
    fn chunks_of(&self, region: RegionId, side: Side) -> Vec<Range<usize>> {
        self.chunks.of_region(region, Some(side)).map(|(at, _)| at).collect()
    }

    fn vacancies_of(&self, region: RegionId) -> impl Iterator<Item = (Range<usize>, Zone)> {
        self.chunks.vacancies(0..usize::MAX).filter(move |(_, zone)| zone.region() == region)
    }

    /// Takes the chunks with no page out of these regions, so that they need no successors.
    fn unplace_idle_of(&mut self, env: Env<'_, B>, regions: impl Iterator<Item = RegionId>) {
        let zones: Vec<_> = regions.flat_map(Zone::all_of).collect();
        self.empty_buckets_in(env, &zones);
        self.unplace(env, Scope::Zones(&zones), |chunks, spans, _| {
            plan::free_runs(spans).flat_map(|run| chunks.within(run)).map(|(at, _)| at).collect()
        });
    }

    fn empty_buckets_in(&mut self, env: Env<'_, B>, zones: &[Zone]) {
        if zones.iter().any(|zone| zone.is_ordinary()) {
            self.empty_buckets(env, env.streams.active(), usize::MAX, None);
        }
    }

    /// Copies the parts of `chunks` that are not free to the host. The region then counts as
    /// swapped out.
    fn save(&mut self, env: Env<'_, B>, region: RegionId, chunks: &[Range<usize>]) -> Result<()> {
        let mut in_use: RangeSet<_> = chunks.iter().cloned().collect();
        self.scan_free(env, &Zone::all_of(region), |_, _, _| ());
        plan::free_runs(&self.spans).for_each(|run| in_use.remove(run));
        // SAFETY: those are placed chunks, and no work uses a region that is being swapped out.
        unsafe { self.backups.save(env.driver, region, in_use) }
    }

    /// # Safety
    ///
    /// As for [`Chunks::vacate`](super::Chunks::vacate), for each of the `chunks`.
    unsafe fn vacate(&mut self, env: Env<'_, B>, chunks: &[Range<usize>]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        Ok(chunks.iter().try_for_each(|at| unsafe { self.chunks.vacate(env.driver, at.start) })?)
    }

    /// New chunks on a side for the next of `chunks`, until they make `bytes` or there is no room.
    /// It gives the addresses that they are for.
    fn create_successors(
        &mut self,
        env: Env<'_, B>,
        chunks: &mut impl Iterator<Item = Range<usize>>,
        side: Side,
        bytes: usize,
    ) -> Result<Vec<Range<usize>>> {
        let room = if side == Side::Host { self.room_on_host(env)? } else { env.headroom()? };
        let suspicion = Suspicion::of_new(env.streams.policy.suspect_threshold);
        let (mut batch, mut made) = (Vec::new(), 0);
        while made < bytes
            && let Some(at) = chunks.next().filter(|at| made + at.len() <= room)
            && if_room(self.chunks.create(env.driver, at.len(), side, suspicion))?.is_some()
        {
            made += at.len();
            batch.push(at);
        }
        Ok(batch)
    }

    /// Joins the vacancies that lie within one page. A chunk costs the same time at any size, and
    /// these become idle together.
    fn join_vacancies(&mut self, region: RegionId) {
        let all = self.vacancies_of(region).map(|(at, _)| at).filter(|_| self.may_move);
        let mut all = all.collect::<Vec<_>>().into_iter().peekable();
        while let Some(mut run) = all.next() {
            let (start, first_end) = (run.start, run.end);
            let page = block_at(&self.map, start as u64).filter(|block| block.epoch().is_none());
            let most =
                page.map_or(0, |page| page.range().end).min(start + self.range.for_lone_page());
            while let Some(next) = all.next_if(|next| next.start == run.end && next.end <= most) {
                run.end = next.end;
            }
            if run.end > first_end {
                let overhang = run.len() - self.range.unit;
                with_block_at(&self.map, start as u64, |heap, id| {
                    heap.set_overhang(id, overhang.max(heap.block(id).overhang()));
                });
                self.chunks.join_vacancies(run);
            }
        }
    }

    /// Swaps one region in, on a side.
    fn bring_back(&mut self, env: Env<'_, B>, region: RegionId, side: Side) -> Result<()> {
        self.fill(env, region, side)?;
        self.restore(env, region)?;
        self.backups.finish(region);
        Ok(())
    }

    /// Places a chunk in each of a region's vacancies: the one that it had, or else another unplaced
    /// one of that size, or else a new one.
    fn fill(&mut self, env: Env<'_, B>, region: RegionId, side: Side) -> Result<()> {
        let mut ready = BTreeMap::<(usize, usize), Donor>::new();
        for (donor, users) in self.chunks.unplaced() {
            if donor.side == side && users.have_passed() {
                ready.insert((donor.size, donor.chunk), donor);
            }
        }
        let suspicion = Suspicion::of_new(env.streams.policy.suspect_threshold);
        for (at, zone) in self.vacancies_of(region).collect::<Vec<_>>() {
            let former =
                self.chunks.former(at.start).and_then(|key| ready.remove(&(at.len(), key)));
            let of_its_size = (at.len(), 0)..(at.len() + 1, 0);
            let donor =
                former.or_else(|| Some(ready.extract_if(of_its_size, |_, _| true).next()?.1));
            let fill = Fill { start: at.start, size: at.len(), side, donor };
            self.chunks.place(env.driver, &fill, zone, suspicion)?;
        }
        Ok(())
    }

    /// Copies back what was saved, but for the addresses that the region has given up since.
    fn restore(&mut self, env: Env<'_, B>, region: RegionId) -> Result<()> {
        let placed = self.chunks.of_region(region, None).map(|(at, _)| at).collect();
        // SAFETY: those are placed chunks, and no work uses a region that is swapped out.
        let restore = |saved: &Saved| unsafe { saved.restore(env.driver, &placed) };
        Ok(self.backups.saved(region).map_or(Ok(()), restore)?)
    }

    /// Turns the vacancies whose pages have all been dropped into gaps. A backup that is left with
    /// nothing goes too, but not in the background, as its release may wait for the device.
    pub(super) fn end_idle_vacancies(&mut self, env: Env<'_, B>, effort: Effort) {
        let zones: Vec<_> = self.backups.swapped_out().flat_map(Zone::all_of).collect();
        if zones.is_empty() {
            return;
        }
        self.empty_buckets_in(env, &zones);
        let idle = self.scan_free(env, &zones, |heaps, spans, chunks| {
            let idle = plan::free_runs(spans).flat_map(|run| chunks.vacancies(run));
            let idle: Vec<_> = idle.map(|(at, _)| at).collect();
            heaps.claim(spans, &idle);
            idle
        });
        for at in idle {
            self.chunks.end_vacancy(at.start);
            self.map.lock().add_gap(at);
        }
        for region in
            self.backups.swapped_out().filter(|_| effort != Effort::Background).collect::<Vec<_>>()
        {
            let left = self.vacancies_of(region).chain(self.chunks.of_region(region, None));
            let left = left.map(|(at, _)| at).collect();
            if self.backups.saved(region).is_some_and(|saved| saved.parts_in(&left).is_empty()) {
                self.backups.discard(region);
            }
        }
        self.report_swap(env);
    }

    /// Scans for every free block of `zones`, and runs `then` before any can change.
    fn scan_free<T>(
        &mut self,
        env: Env<'_, B>,
        zones: &[Zone],
        then: impl FnOnce(&mut LockedHeaps<'_>, &[plan::Span], &super::Chunks<B>) -> T,
    ) -> T {
        let (active, mut map) = (env.streams.aggregator.active.all(), self.map.lock());
        let mut heaps = map.lock_heaps(active.iter().map(|cache| cache.id));
        heaps.scan(Search { zone: None, zones, min_len: 0, enough: None }, &mut self.spans);
        then(&mut heaps, &self.spans, &self.chunks)
    }

    /// Releases the chunks that have been taken out. Some may first need a fence to pass.
    fn release_swapped(&mut self, env: Env<'_, B>) -> crate::backing::Result<()> {
        self.chunks.stale_users().wait_for_reachable(env.driver)?;
        self.release_unplaced(env, TimeSlice::ENDLESS)
    }

    fn finish_swap<T>(&mut self, env: Env<'_, B>, outcome: Result<T>) -> Result<T> {
        self.device_room = None;
        log_failure(self.release_unplaced(env, TimeSlice::ENDLESS));
        self.report_swap(env);
        outcome
    }

    fn report_swap(&mut self, env: Env<'_, B>) {
        self.backups.release_spare();
        for (region, bytes) in self.backups.sizes() {
            self.chunks.ledger.footprint(region).backup = bytes;
        }
        self.chunks.ledger.report_to(env.streams, None);
    }
}
