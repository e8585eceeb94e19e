//! One attempt to serve a miss: scan the map, make a plan, claim its addresses, and map its chunks.

use std::ops::Range;

use super::Arena;
use super::plan::{self, Donor, Plan, Span, SpanState};
use super::policy::Growth;
use super::scan::{Pieces, Search};
use crate::backing::{Backing, Result, if_room};
use crate::cache::Suspicion;
use crate::source::{Borrow, Miss, Outcome};
use crate::timeline::{Epoch, Marks};

pub(super) struct Attempt<'a, B: Backing> {
    pub arena: &'a mut Arena<B>,
    pub miss: &'a Miss<'a, B>,
    /// The size of the page to cut.
    pub len: usize,
    pub borrow: Borrow,
    pub growth: Growth,
}

impl<B: Backing> Attempt<'_, B> {
    pub fn run(mut self) -> Result<Outcome> {
        let search = if self.growth.exact {
            Search { min_len: 0, enough: None }
        } else {
            // Not all of a free block is whole chunks, so it looks for more than it needs.
            let enough = Some(self.len.saturating_mul(4));
            Search { min_len: self.len.min(self.arena.policy.unit), enough }
        };
        let outcome = self.cut_page(search);
        // An attempt that fails may have changed chunks too.
        self.arena.chunks.report_to(self.miss.env.streams, Some(self.miss.request.bucket));
        outcome
    }

    fn cut_page(&mut self, search: Search) -> Result<Outcome> {
        let ours = self.miss.stream.cache.id;
        self.arena.lacks_addresses = false;
        // These two ask the driver, so they come before the map is locked.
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
        let plan = match self.plan(unplaced) {
            Some(plan) if plan.growth > self.growth.most => {
                return Ok(Outcome::NeedsMore(plan.growth));
            }
            Some(plan) => plan,
            None => {
                drop(heaps);
                drop(map);
                let has_more = search.enough.is_some() || self.add_addresses()?;
                let search = Search { enough: None, ..search };
                return if has_more { self.cut_page(search) } else { Ok(Outcome::NotServed) };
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
            whole = heaps.restore(&Span { end: run[run.len() - 1].end, ..run[0] });
        }
        let (Some(whole), true) = (whole, had_room?) else { return Ok(Outcome::NotServed) };
        let cut = heaps.heap(ours).cut_front(whole, self.len);
        drop(heaps);
        drop(map);
        Ok(self.arena.make_page(self.miss, cut, self.len))
    }

    /// Reserves more addresses, for when live pages have cut the rest into pieces that are too
    /// short. If stale mappings are the cause it declines, so that a later rung waits for them.
    fn add_addresses(&mut self) -> Result<bool> {
        let arena = &mut *self.arena;
        if arena.chunks.stale_bytes() > arena.addresses.total() / 4 {
            return Ok(false);
        }
        let range = arena.addresses.reserve(self.miss.env.driver)?;
        arena.lacks_addresses = range.is_none();
        arena.map.lock().gaps.extend(range);
        Ok(!arena.lacks_addresses)
    }

    /// The best window among the scanned spans, and chunks for its gaps; `None` if there is none.
    /// `donors` starts as the unplaced chunks.
    fn plan(&self, mut donors: Vec<Donor>) -> Option<Plan> {
        let Arena { chunks, spans, policy, .. } = &*self.arena;
        let window = plan::choose_window(spans, self.len)?;
        if plan::is_backed(spans, &window) {
            return Some(Plan { window, fills: Vec::new(), growth: 0 });
        }
        let growth = self.growth;
        if growth.may_move {
            let beside_window = |run: Range<usize>| {
                [run.start..run.end.min(window.start), run.start.max(window.end)..run.end]
            };
            let holes = plan::free_runs(spans).flat_map(beside_window);
            let mut holes: Vec<_> = holes.filter(|hole| hole.len() >= policy.unit).collect();
            // Small holes first: large ones are the likelier to serve a request as they are.
            holes.sort_by_key(Range::len);
            for (range, chunk) in holes.into_iter().flat_map(|hole| chunks.within(hole).rev()) {
                donors.push(Donor { chunk, size: range.len(), at: Some(range.start) });
            }
        }
        Some(plan::fill(spans, window, donors, growth, policy.unit))
    }

    /// Orders the stream after the memory's last users, and maps the chunks. It updates the states
    /// in `window` as it goes, and says whether the device had room.
    fn carry_out(&mut self, plan: &Plan, window: &mut [Span], donors: &[Pieces]) -> Result<bool> {
        let (&Miss { env, stream, .. }, chunks) = (self.miss, &mut self.arena.chunks);
        donors.iter().for_each(|pieces| chunks.unplace(pieces, env.streams));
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
        // Chunk by chunk, a hopeless request would fill the device before it failed.
        if count - moved > 1 && plan.growth > env.driver.free_bytes()? {
            return Ok(false);
        }
        let suspicion = Suspicion::of_new(env.streams.policy.suspect_threshold);
        for (fill, gap) in plan.fills.iter().zip(gaps) {
            if if_room(chunks.place(env.driver, fill, suspicion))?.is_none() {
                return Ok(false);
            }
            gap.state = ours;
        }
        // Fenced now, so that the stale mappings do not wait for work that is queued later.
        chunks.stale_users().fence(env.driver)?;
        Ok(true)
    }
}
