//! One attempt to serve a miss: scan the map, make a plan, claim its addresses, and map its chunks.

use super::Arena;
use super::donors::Donors;
use super::plan::{self, Donor, Plan, Span, SpanState};
use super::scan::{Pieces, Search};
use super::terms::Terms;
use crate::backing::{Backing, Result, if_room};
use crate::cache::{Page, Suspicion};
use crate::config::MAX_CHUNK;
use crate::heap::{Zone, ZoneKind};
use crate::policy::Spent;
use crate::region::RegionId;
use crate::source::Miss;
use crate::timeline::{Epoch, Marks};

pub(super) struct Attempt<'a, B: Backing> {
    pub arena: &'a mut Arena<B>,
    pub miss: &'a Miss<'a, B>,
    pub terms: &'a Terms,
}

/// How an attempt has ended.
pub(super) enum Tried {
    Served(Page),
    /// It would take this many bytes of new chunks, which is more than its terms allow.
    NeedsMore(usize),
    /// The device had no room, or the process no addresses.
    NoRoom,
}

impl Tried {
    pub fn page(self) -> Option<Page> {
        if let Self::Served(page) = self { Some(page) } else { None }
    }
}

impl<B: Backing> Attempt<'_, B> {
    pub fn run(mut self) -> Result<Tried> {
        let (zone, zones) = (Some(self.terms.zone), &self.terms.donor_zones[..]);
        let search = if self.terms.is_thorough {
            Search { zone, zones, min_len: 0, enough: None }
        } else {
            // Not all of a free block is whole chunks, so it looks for more than it needs.
            let enough = Some(self.terms.len.saturating_mul(4));
            Search { zone, zones, min_len: self.terms.len.min(self.arena.range.unit), enough }
        };
        let outcome = self.cut_page(search);
        // An attempt that fails may have changed chunks too.
        self.arena.chunks.ledger.report_to(self.miss.env.streams, Some(self.miss.request.bucket));
        outcome
    }

    fn cut_page(&mut self, search: Search<'_>) -> Result<Tried> {
        let ours = self.miss.stream.cache.id;
        // These ask the driver, so they come before the map is locked.
        let (lenders, unplaced) = (self.lenders()?, self.usable_unplaced()?);
        let is_usable = |span: &Span| match span.state {
            SpanState::Free(heap, epoch) => lenders
                .binary_search_by_key(&heap, |(id, _)| *id)
                .is_ok_and(|index| epoch <= lenders[index].1),
            SpanState::Gap => true,
        };
        let ids = || lenders.iter().map(|(id, _)| *id);

        let mut map = self.arena.map.lock();
        let mut heaps = map.lock_heaps(ids());
        heaps.scan(search, &mut self.arena.spans);
        self.arena.spans.retain(is_usable);
        let plan = match self.plan(&unplaced) {
            Some(plan)
                if plan.growth > self.terms.most || plan.host_growth > self.terms.most_on_host =>
            {
                return Ok(Tried::NeedsMore(plan.growth + plan.host_growth));
            }
            Some(plan) => plan,
            None => {
                drop(heaps);
                drop(map);
                let has_more = search.enough.is_some() || self.add_addresses()?;
                let search = Search { enough: None, ..search };
                return if has_more { self.cut_page(search) } else { Ok(Tried::NoRoom) };
            }
        };
        let claimed = heaps.claim(&self.arena.spans, &plan.parts());
        drop(heaps);
        drop(map);

        let (window, donors): (Vec<_>, Vec<_>) =
            claimed.into_iter().partition(|pieces| plan.window.contains(&pieces[0].start));
        let mut window: Vec<_> = window.into_iter().flatten().collect();
        let had_room = self.carry_out(&plan, &mut window, &donors);

        // After a failure too, each piece goes back as what it has become. After a success they are
        // all free blocks of this stream, and merge into one.
        let mut map = self.arena.map.lock();
        let (mut heaps, mut whole) = (map.lock_heaps(ids()), None);
        for run in window.chunk_by(|a, b| a.state == b.state) {
            let piece = Span { end: run[run.len() - 1].end, ..run[0] };
            let largest = self.arena.chunks.largest_under(piece.start..piece.end);
            whole = heaps.restore(&piece, largest.saturating_sub(self.arena.range.unit));
        }
        let (Some(whole), true) = (whole, had_room?) else { return Ok(Tried::NoRoom) };
        let cut = heaps.heap(ours).cut_front(whole, self.terms.len);
        drop(heaps);
        drop(map);
        Ok(Tried::Served(self.arena.make_page(self.miss, cut, self.terms.len)))
    }

    /// Reserves more addresses, for when live pages have cut the rest into pieces that are too
    /// short. If stale mappings are the cause it declines, so that the last resort waits for them.
    /// Nor does it enlarge a zone that the page does not belong in.
    fn add_addresses(&mut self) -> Result<bool> {
        let (&Terms { zone, len, .. }, arena) = (self.terms, &mut *self.arena);
        let is_guest = zone != Zone::of(zone.region(), len) && zone.kind() != ZoneKind::Spill;
        if is_guest || arena.chunks.stale_bytes() > arena.addresses.total() / 4 {
            return Ok(false);
        }
        // There may be many regions, so each gets addresses as it grows.
        let range = match zone.region() {
            RegionId::REST => arena.addresses.reserve(self.miss.env.driver)?,
            _ => {
                let memory = arena.chunks.by_zone[zone].saturating_add(len);
                arena.addresses.reserve_for(self.miss.env.driver, memory)?
            }
        };
        arena.lacks_addresses = range.is_none();
        range.into_iter().for_each(|range| arena.map.lock().extend(zone, range));
        Ok(!arena.lacks_addresses)
    }

    /// The best window among the scanned spans, and chunks for its gaps; `None` if there is none.
    fn plan(&self, unplaced: &[Donor]) -> Option<Plan> {
        let Arena { chunks, spans, .. } = &*self.arena;
        let terms = self.terms;
        let fill = |window| {
            let donors = Donors::find(chunks, unplaced, (spans, &window), terms);
            plan::fill(spans, window, donors, terms)
        };
        let is_in_zone = |span: &Span| span.zone == terms.zone;
        let window = plan::choose_window(spans, terms.len, is_in_zone)?;
        if plan::is_backed(spans, &window) {
            return Some(Plan { window, fills: Vec::new(), growth: 0, host_growth: 0 });
        }
        let plan = fill(window);
        if !terms.is_thorough || plan.growth == 0 {
            return Some(plan);
        }
        // The idle chunks may have been too large for a short gap. Any fits a long one.
        let is_roomy = |span: &Span| {
            span.state != SpanState::Gap || span.end - span.start >= terms.len + MAX_CHUNK
        };
        let other =
            plan::choose_window(spans, terms.len, |span| is_in_zone(span) && is_roomy(span));
        let other = other.filter(|other| !plan.window.contains(&other.start)).map(fill);
        Some(other.filter(|other| other.growth < plan.growth).unwrap_or(plan))
    }

    /// Orders the stream after the memory's last users, and maps the chunks. It updates the states
    /// in `window` as it goes, and says whether the device had room.
    fn carry_out(&mut self, plan: &Plan, window: &mut [Span], donors: &[Pieces]) -> Result<bool> {
        let (&Miss { env, stream, .. }, chunks) = (self.miss, &mut self.arena.chunks);
        donors.iter().for_each(|pieces| chunks.unplace(pieces, env));
        let mut users: Marks<B> = plan::users(window, env.streams);
        let moving: Vec<_> = plan.fills.iter().filter_map(|fill| fill.donor).collect();
        moving.iter().for_each(|donor| chunks.add_users(donor.chunk, &mut users));
        users.order_before(env.driver, &stream.timeline)?;
        // Read after the waits were queued, so that it stands for what they wait for.
        let epoch = if users.have_passed() { Epoch::PAST } else { stream.users.now() };
        let ours = SpanState::Free(stream.cache.id, epoch);
        let (gaps, mapped): (Vec<_>, Vec<_>) =
            window.iter_mut().partition(|piece| piece.state == SpanState::Gap);
        mapped.into_iter().for_each(|piece| piece.state = ours);
        if plan.fills.is_empty() {
            return Ok(true);
        }

        let (count, moved) = (plan.fills.len(), moving.len());
        tracing::debug!(chunks = count, moved, growth = plan.growth, "mapping");
        // Chunk by chunk, a hopeless request would fill the device before it failed. This call also
        // tells of a lost device, which the calls on chunks may not.
        if plan.growth + plan.host_growth > self.arena.range.unit {
            let free = env.driver.free_bytes()?;
            self.arena.device_room = Some(env.streams.reserved().saturating_add(free));
            if plan.growth > free {
                return Ok(false);
            }
        }
        let start = env.driver.backing.clock();
        let suspicion = Suspicion::of_new(env.streams.policy.suspect_threshold);
        for (fill, gap) in plan.fills.iter().zip(gaps) {
            if if_room(chunks.place(env.driver, fill, self.terms.zone, suspicion))?.is_none() {
                return Ok(false);
            }
            gap.state = ours;
        }
        if let Some((start, end)) = start.zip(env.driver.backing.clock()) {
            let time = end.saturating_sub(start);
            let for_moves = time.mul_f64(moved as f64 / count as f64);
            if self.miss.raises_peak() {
                env.budget.note(env.driver, Spent::Growing(time.saturating_sub(for_moves)));
            }
            env.budget.note(env.driver, Spent::Moving(for_moves));
            // Pinning takes milliseconds, and would swamp the mean.
            if plan.host_growth == 0 {
                env.driver.counts.mappings.add(count as u64, time);
            }
        }
        // Fenced now, so that the stale mappings do not wait for work that is queued later.
        chunks.stale_users().fence(env.driver)?;
        Ok(true)
    }
}
