//! Serving a request that none of its stream's free blocks fits.

use std::ops::Range;

use smallvec::SmallVec;

use super::map::Pieces;
use super::plan::{self, Donor, Plan, Terms};
use super::{Cut, Holding, Owner, Span, State, Work, free_runs};
use crate::backing::{Backing, BackingError, if_room};
use crate::sync::Arc;
use crate::timeline::{Epoch, Marks, Timeline};

const MANY_HOLES: usize = 200;

/// A request, and what may be done for it.
pub(crate) struct Asker<'a, B: Backing> {
    pub holding: &'a Arc<Holding>,
    pub timeline: &'a Timeline<B>,
    pub len: usize,
    /// Whether to use other streams' memory at all.
    pub may_borrow: bool,
    /// Whether to use memory that the stream must first wait for, on the device.
    pub may_wait: bool,
    pub may_move: bool,
    /// `None` to use only memory that is mapped already.
    pub terms: Option<Terms>,
    /// The most bytes of new chunks.
    pub max_growth: usize,
    /// The suspicion of a new chunk.
    pub suspicion: u8,
}

pub(crate) enum Outcome<T> {
    Served(T),
    /// It would take new chunks of this many bytes, which is more than allowed.
    Lacks(usize),
    /// The device has no room for the new chunks, or the arena no addresses.
    Full,
}

impl<B: Backing> Work<'_, B> {
    pub fn serve(&mut self, asker: &Asker<'_, B>) -> Result<Outcome<Cut>, BackingError> {
        self.shop.lacked_addresses = false;
        self.arena.map.lock().admit(asker.holding);
        if asker.terms.is_none()
            && let Some(cut) = self.take_passed(asker)?
        {
            return Ok(Outcome::Served(cut));
        }
        let safe = if asker.may_borrow { self.safe_epochs(asker)? } else { Vec::new() };
        let usable = |span: &Span| match span.state {
            State::Free(Owner::NOBODY, _) => true,
            State::Free(owner, _) if !asker.may_borrow => owner == asker.holding.owner,
            State::Free(owner, epoch) if owner != asker.holding.owner => {
                epoch == Epoch::PAST || safe.iter().any(|(of, safe)| *of == owner && epoch <= *safe)
            }
            _ => true,
        };
        let may_fill = asker.may_move && asker.terms.is_some();
        let loose = if may_fill { self.usable_loose(asker)? } else { Vec::new() };

        let mut map = self.arena.map.lock();
        let mut all = map.freeze();
        // A stream's own blocks have merged, and a hit has looked among them.
        if asker.terms.is_none() && all.owners().all(|owner| owner == asker.holding.owner) {
            return Ok(Outcome::Full);
        }
        all.survey(self.least_useful(asker), &mut self.shop.spans);
        self.shop.spans.retain(usable);
        let plan = match self.plan(asker, loose) {
            Some(plan) if plan.growth <= asker.max_growth => plan,
            Some(plan) => return Ok(Outcome::Lacks(plan.growth)),
            None if asker.terms.is_none() => return Ok(Outcome::Full),
            None => {
                drop(all);
                drop(map);
                return if self.add_addresses()? { self.serve(asker) } else { Ok(Outcome::Full) };
            }
        };
        let claimed = all.claim(&self.shop.spans, &parts(&plan));
        drop(all);
        drop(map);

        let (window, donors): (Vec<_>, Vec<_>) =
            claimed.into_iter().partition(|blocks| plan.window.contains(&blocks[0].start));
        let mut window: Vec<_> = window.into_iter().flatten().collect();
        let done = self.carry_out(asker, &plan, &mut window, &donors);

        // After a failure too, each block goes back as what it has become.
        let mut map = self.arena.map.lock();
        let mut all = map.freeze();
        let runs = window.chunk_by(|a, b| a.state == b.state);
        let whole =
            runs.fold(None, |_, run| all.restore(&Span { end: run[run.len() - 1].end, ..run[0] }));
        let (Some(whole), true) = (whole, done?) else { return Ok(Outcome::Full) };
        Ok(Outcome::Served(all.cut_front(asker.holding.owner, whole, asker.len)))
    }

    /// The size below which a free block is worth a look only beside a larger one.
    fn least_useful(&self, asker: &Asker<'_, B>) -> usize {
        let exact = asker.terms.is_some_and(|terms| terms.exact);
        if exact { 0 } else { asker.len.min(self.arena.unit) }
    }

    /// A range from another owner's block whose work has passed. It takes no survey, so a stream
    /// can go through the memory that another has left at a constant cost for each request.
    fn take_passed(&self, asker: &Asker<'_, B>) -> Result<Option<Cut>, BackingError> {
        let fit = |holding: &Arc<Holding>| {
            let ranges = &holding.lock().ranges;
            let block = ranges.block(ranges.find(asker.len)?);
            Some((block.len, block.epoch()?, Arc::clone(holding)))
        };
        let mut fits: SmallVec<[_; 4]> = self.arena.map.lock().holdings().filter_map(fit).collect();
        fits.sort_by_key(|(len, ..)| *len);
        for (_, seen, holding) in fits {
            let is_ours = holding.owner == asker.holding.owner;
            let mut safe = seen;
            if !is_ours
                && let Some(timeline) = self.owners.0(holding.owner)
                && !timeline.has_passed(self.driver, seen)?
            {
                // A survey would find a better place, but among many holes it costs too much.
                if self.shop.surveyed() < MANY_HOLES {
                    continue;
                }
                safe = timeline.passed();
            }
            let mut held = holding.lock();
            let ranges = &mut held.ranges;
            let serves = |id: &_| {
                ranges.block(*id).len >= asker.len && ranges.block(*id).epoch() <= Some(safe)
            };
            let others =
                ranges.free_blocks(asker.len).take(if safe < seen { MANY_HOLES } else { 0 });
            let Some(free) = ranges.find(asker.len).into_iter().chain(others).find(serves) else {
                continue;
            };
            if is_ours {
                return Ok(Some(ranges.take_from(free, asker.len)));
            }
            // Blocks of different owners never merge, so a small rest comes along. Left behind, such
            // rests cut the arena into ever shorter pieces.
            let whole = ranges.block(free).len;
            let len = if whole <= 2 * asker.len { whole } else { asker.len };
            let Cut { block, address } = ranges.take_from(free, len);
            drop(held);
            self.arena.detach(&holding, block);
            let block = self.arena.attach(asker.holding, address, len);
            asker.holding.lock().ranges.shorten(block, asker.len);
            return Ok(Some(Cut { block, address }));
        }
        Ok(None)
    }

    /// Reserves more addresses, for when live pages have cut the rest into pieces that are too
    /// short. If old mappings are the cause it declines, so that the caller waits for them.
    fn add_addresses(&mut self) -> Result<bool, BackingError> {
        if self.shop.chunks.vacated_bytes() > self.shop.addresses.total() / 4 {
            return Ok(false);
        }
        let Some(range) = self.shop.addresses.reserve(self.driver)? else {
            self.shop.lacked_addresses = true;
            return Ok(false);
        };
        self.arena.map.lock().gaps.insert(range);
        Ok(true)
    }

    /// For each other owner of useful free blocks, the last epoch that the asker may have: one that
    /// it need not wait for, or if it may wait, one that it can.
    fn safe_epochs(&mut self, asker: &Asker<'_, B>) -> Result<Vec<(Owner, Epoch)>, BackingError> {
        let mut map = self.arena.map.lock();
        let all = map.freeze();
        if all.owners().all(|owner| owner == asker.holding.owner) {
            return Ok(Vec::new());
        }
        all.survey(self.least_useful(asker), &mut self.shop.spans);
        drop(all);
        drop(map);
        let mut latest: Vec<(Owner, Epoch)> = Vec::new();
        for span in &self.shop.spans {
            if let State::Free(owner, epoch) = span.state
                && owner != asker.holding.owner
            {
                match latest.iter_mut().find(|(known, _)| *known == owner) {
                    Some((_, known)) => *known = epoch.max(*known),
                    None => latest.push((owner, epoch)),
                }
            }
        }
        for (owner, epoch) in &mut latest {
            if let Some(timeline) = self.owners.0(*owner) {
                if asker.may_wait {
                    *epoch = timeline.fence(self.driver, *epoch)?;
                    continue;
                }
                timeline.has_passed(self.driver, *epoch)?;
                *epoch = timeline.behind(asker.timeline);
                if *epoch > timeline.passed() {
                    // The asker has paid for a wait, so it takes all that the wait covers. As its
                    // own the blocks can merge, and serve hits.
                    let ours = State::Free(asker.holding.owner, asker.timeline.now());
                    self.arena.map.lock().freeze().hand_over(*owner, *epoch, ours);
                }
            }
        }
        Ok(latest)
    }

    fn usable_loose(&self, asker: &Asker<'_, B>) -> Result<Vec<Donor>, BackingError> {
        let (chunks, mut donors) = (&self.shop.chunks, Vec::new());
        for (&chunk, users) in &chunks.loose {
            if users.are_behind(asker.timeline) || asker.may_wait && users.fence(self.driver)? {
                donors.push(Donor { chunk, size: chunks.all[chunk].size, at: None });
            }
        }
        Ok(donors)
    }

    fn plan(&self, asker: &Asker<'_, B>, mut donors: Vec<Donor>) -> Option<Plan> {
        let (chunks, spans) = (&self.shop.chunks, &self.shop.spans);
        let window = plan::choose_window(spans, asker.len)?;
        if plan::is_backed(spans, &window) {
            return Some(Plan { window, fills: Vec::new(), growth: 0 });
        }
        let terms = asker.terms?;
        if asker.may_move {
            let beside_window = |run: Range<usize>| {
                [run.start..run.end.min(window.start), run.start.max(window.end)..run.end]
            };
            let mut holes: Vec<_> = free_runs(spans)
                .flat_map(beside_window)
                .filter(|hole| hole.len() >= self.arena.unit)
                .collect();
            // Small holes first: large ones are the likelier to serve a request as they are.
            holes.sort_by_key(Range::len);
            let idle = holes.into_iter().flat_map(|hole| chunks.within(hole).rev());
            donors.extend(idle.map(|(range, chunk)| Donor {
                chunk,
                size: range.len(),
                at: Some(range.start),
            }));
        }
        Some(plan::fill(spans, window, donors, terms, self.arena.unit))
    }

    /// Orders the stream after the memory's last users, and maps the chunks. It updates the states
    /// in `window` as it goes, and says whether the device had room.
    fn carry_out(
        &mut self,
        asker: &Asker<'_, B>,
        plan: &Plan,
        window: &mut [Span],
        donors: &[Pieces],
    ) -> Result<bool, BackingError> {
        donors.iter().for_each(|blocks| self.lift(blocks));
        let mut users = Marks::new();
        window.iter().for_each(|block| self.owners.add_users(block.state, &mut users));
        let moving: Vec<_> = plan.fills.iter().filter_map(|fill| fill.donor).collect();
        let loose = &self.shop.chunks.loose;
        moving
            .iter()
            .filter_map(|donor| loose.get(&donor.chunk))
            .for_each(|more| users.merge(more));
        users.order(self.driver, asker.timeline)?;
        // Read after the waits were queued, so that it stands for what they wait for.
        let epoch = if users.have_passed() { Epoch::PAST } else { asker.timeline.now() };
        let ours = State::Free(asker.holding.owner, epoch);
        window
            .iter_mut()
            .filter(|block| block.state != State::Gap)
            .for_each(|block| block.state = ours);
        if plan.fills.is_empty() {
            return Ok(true);
        }

        tracing::debug!(
            chunks = plan.fills.len(),
            moved = moving.len(),
            growth = plan.growth,
            "mapping"
        );
        // Chunk by chunk, a hopeless request would fill the device before it failed.
        let new_chunks = plan.fills.len() - moving.len();
        if new_chunks > 1 && plan.growth > self.driver.free_bytes()? {
            return Ok(false);
        }
        let chunks = &mut self.shop.chunks;
        for (fill, block) in
            plan.fills.iter().zip(window.iter_mut().filter(|block| block.state == State::Gap))
        {
            let chunk = match fill.donor {
                Some(donor) => Some(donor.chunk),
                None => chunks.create(self.driver, fill.size, asker.suspicion)?,
            };
            let Some(chunk) = chunk else { return Ok(false) };
            if if_room(chunks.place(self.driver, chunk, fill.start))?.is_none() {
                return Ok(false);
            }
            chunks.tally.moved += u64::from(fill.donor.is_some());
            block.state = ours;
        }
        // Now, so that the old addresses do not wait for work that is queued later.
        chunks.vacated_users().fence(self.driver)?;
        Ok(true)
    }
}

/// What a plan must claim, in address order: its donors, and its window with a part for each fill.
fn parts(plan: &Plan) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let mut next = plan.window.start;
    for fill in &plan.fills {
        parts.extend([next..fill.start, fill.start..fill.start + fill.size]);
        parts.extend(fill.donor.and_then(|donor| Some(donor.at?..donor.at? + donor.size)));
        next = fill.start + fill.size;
    }
    parts.push(next..plan.window.end);
    parts.retain(|part| !part.is_empty());
    parts.sort_unstable_by_key(|part| part.start);
    parts
}
