//! Which idle chunks a plan may move, and which it prefers.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::chunks::Chunks;
use super::plan::{self, Donor, Span};
use super::terms::Terms;
use crate::backing::Backing;
use crate::source::Side;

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
    ) -> Self {
        let mut donors = Self::default();
        if !terms.may_move {
            return donors;
        }
        let beside_window = |run: Range<usize>| {
            [run.start..run.end.min(window.start), run.start.max(window.end)..run.end]
        };
        let runs = plan::free_runs(spans);
        let mut holes: Vec<_> = runs.flat_map(beside_window).filter(|h| !h.is_empty()).collect();
        // Small holes first: large ones are the likelier to serve a request as they are.
        holes.sort_by_key(Range::len);
        spare_ragged(&mut holes, chunks, terms.most_spared);
        let idle = holes.into_iter().flat_map(|hole| chunks.within(hole).rev());
        let all =
            unplaced.iter().copied().chain(idle.map(|(at, key)| chunks.donor(key, Some(at.start))));
        for (place, donor) in all.filter(|d| d.size <= terms.sizes.tolerated).enumerate() {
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

/// Leaves small holes whole, with up to `left` bytes of chunks in all. A move leaves a sliver at
/// each end of its hole, where a pool that keeps growing would have used all of it, so moves can
/// raise the peak. The more holes they have lately cut up, the smaller a part of the next one its
/// slivers may be.
fn spare_ragged<B: Backing>(holes: &mut Vec<Range<usize>>, chunks: &Chunks<B>, mut left: usize) {
    let cut_up = chunks.stale_runs();
    holes.retain(|hole| {
        if cut_up == 0 || left == 0 {
            return true;
        }
        let whole: usize = chunks.within(hole.clone()).map(|(at, _)| at.len()).sum();
        let is_spared = hole.len() - whole > hole.len() / cut_up && whole <= left;
        left -= if is_spared { whole } else { 0 };
        !is_spared
    });
}
