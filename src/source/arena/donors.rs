//! Which idle chunks a plan may move, and which it prefers.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::chunks::Chunks;
use super::plan::{self, Donor, Side, Span};
use super::terms::Terms;
use crate::backing::Backing;

/// A move leaves a sliver at each end of its hole, which nothing can use until the stale mapping
/// between them has gone. Had the hole stayed, a later request might have used all of it, so moves
/// can raise the peak. So once this many holes wait for that, others are spared.
const WAITING_HOLES: usize = 4;
/// A hole is spared if its slivers would be more than one part in this many of it.
const SLIVERS: usize = 8;
/// The spared chunks may never be used, so they are at most one part in this many of the peak.
const SPARED: usize = 128;

/// For each side and size, the donors with their places in the order of preference.
#[derive(Default)]
pub(super) struct Donors(BTreeMap<(Side, usize), VecDeque<(usize, Donor)>>);

impl Donors {
    /// The `unplaced` chunks, and those that are idle among `spans` but outside `window`.
    pub fn find<B: Backing>(
        chunks: &Chunks<B>,
        unplaced: &[Donor],
        (spans, window): (&[Span], &Range<usize>),
        terms: &Terms,
        peak: usize,
    ) -> Self {
        let mut donors = Self::default();
        if terms.moves == 0 {
            return donors;
        }
        let beside_window = |run: Range<usize>| {
            [run.start..run.end.min(window.start), run.start.max(window.end)..run.end]
        };
        let runs = plan::free_runs(spans);
        let mut holes: Vec<_> = runs.flat_map(beside_window).filter(|h| !h.is_empty()).collect();
        // Small holes first: large ones are the likelier to serve a request as they are.
        holes.sort_by_key(Range::len);
        if !terms.is_thorough && chunks.stale_runs().nth(WAITING_HOLES - 1).is_some() {
            let mut left = peak / SPARED;
            holes.retain(|hole| {
                let whole: usize = chunks.within(hole.clone()).map(|(at, _)| at.len()).sum();
                let is_spared = hole.len() - whole > hole.len() / SLIVERS && whole <= left;
                left -= if is_spared { whole } else { 0 };
                !is_spared
            });
        }
        let idle = holes.into_iter().flat_map(|hole| chunks.within(hole).rev());
        let all =
            unplaced.iter().copied().chain(idle.map(|(at, key)| chunks.donor(key, Some(at.start))));
        for (place, donor) in all.filter(|d| terms.donor_sizes.contains(&d.size)).enumerate() {
            donors.0.entry((donor.side, donor.size)).or_default().push_back((place, donor));
        }
        donors
    }

    /// A move costs the same at any size, so this takes the donor that covers most of the need.
    pub fn take(&mut self, side: Side, need: usize, room: usize) -> Option<Donor> {
        let firsts = self.0.range((side, 0)..=(side, room)).filter_map(|(_, list)| list.front());
        let &(_, donor) =
            firsts.min_by_key(|(place, donor)| (need.saturating_sub(donor.size), *place))?;
        self.0.get_mut(&(side, donor.size))?.pop_front();
        Some(donor)
    }
}
