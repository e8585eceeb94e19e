//! Deciding where a request goes when no free block fits, and which chunks to put under it.
//!
//! This only computes; [`super::serve`] carries a plan out.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::blocks::BlockId;
use super::holding::Owner;
use crate::timeline::Epoch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Mapped and idle, but for its owner's work up to the epoch.
    Free(Owner, Epoch),
    /// Nothing is mapped here.
    Gap,
}

/// A gap or a free block, as it was when it was looked at.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    /// Its place in its owner's ranges, until it is claimed.
    pub block: Option<BlockId>,
    pub start: usize,
    pub end: usize,
    pub state: State,
}

impl Span {
    pub fn gap(range: &Range<usize>) -> Self {
        Self { block: None, start: range.start, end: range.end, state: State::Gap }
    }

    /// A part of it, once that has been claimed.
    pub fn piece(&self, part: Range<usize>) -> Self {
        Self { block: None, start: part.start, end: part.end, state: self.state }
    }

    pub fn epoch(&self) -> Epoch {
        match self.state {
            State::Free(_, epoch) => epoch,
            State::Gap => Epoch::PAST,
        }
    }
}

/// A chunk that could be mapped somewhere new.
#[derive(Clone, Copy, Debug)]
pub(super) struct Donor {
    pub chunk: usize,
    pub size: usize,
    /// Where it is now; `None` for a loose chunk.
    pub at: Option<usize>,
}

/// A chunk to map.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fill {
    pub start: usize,
    pub size: usize,
    /// `None` for a new chunk.
    pub donor: Option<Donor>,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// Free blocks and fills cover it, and it is at least as long as the request.
    pub window: Range<usize>,
    /// In address order.
    pub fills: Vec<Fill>,
    /// The bytes in new chunks.
    pub growth: usize,
}

/// The terms on which new chunks may be made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// Bytes that may be made in preference to moving chunks.
    pub allowance: usize,
    /// The size to make them in.
    pub chunk_size: usize,
    /// Whether to make just the bytes that are lacking, rather than whole chunks.
    pub exact: bool,
}

/// The spans that overlap `range`, each with the overlap.
pub(super) fn overlapping<'a>(
    spans: &'a [Span],
    range: &Range<usize>,
) -> impl DoubleEndedIterator<Item = (&'a Span, Range<usize>)> + use<'a> {
    let Range { start, end } = *range;
    let (first, last) =
        (spans.partition_point(|s| s.end <= start), spans.partition_point(|s| s.start < end));
    spans[first..last].iter().map(move |span| (span, span.start.max(start)..span.end.min(end)))
}

fn gaps<'a>(
    spans: &'a [Span],
    window: &Range<usize>,
) -> impl Iterator<Item = (&'a Span, Range<usize>)> + use<'a> {
    overlapping(spans, window).filter(|(span, _)| span.state == State::Gap)
}

/// The `len` bytes of `spans` that lack the least memory; among equals, in the shortest stretch.
pub(super) fn choose_window(spans: &[Span], len: usize) -> Option<Range<usize>> {
    let (mut best, mut sums) = (None, Vec::new());
    for stretch in spans.chunk_by(|a, b| a.end == b.start) {
        let (first, end) = (stretch[0].start, stretch[stretch.len() - 1].end);
        if end - first < len {
            continue;
        }
        // Running sums, so that rating a window does not walk through it.
        let gap_len =
            |span: &Span, to: usize| if span.state == State::Gap { to - span.start } else { 0 };
        sums.clear();
        sums.extend(
            stretch
                .iter()
                .scan(0, |sum, span| Some(std::mem::replace(sum, *sum + gap_len(span, span.end)))),
        );
        let gaps_below = |at: usize| {
            let index = stretch.partition_point(|span| span.end < at);
            sums[index] + gap_len(&stretch[index], at)
        };
        // Sliding a window changes what it lacks evenly between the edges of blocks, so a best one
        // starts or ends at an edge.
        let starts = stretch.iter().map(|span| span.start);
        let free = stretch.iter().filter(|span| span.state != State::Gap);
        for start in starts.chain(free.filter_map(|span| span.end.checked_sub(len))) {
            if first <= start && start + len <= end {
                let rank = (gaps_below(start + len) - gaps_below(start), end - first, start);
                best = Some(best.map_or(rank, |best| rank.min(best)));
            }
        }
    }
    best.map(|(.., start)| start..start + len)
}

pub(super) fn is_backed(spans: &[Span], window: &Range<usize>) -> bool {
    gaps(spans, window).next().is_none()
}

/// Chooses chunks for the gaps in `window`. `donors` are in order of preference.
pub(super) fn fill(
    spans: &[Span],
    mut window: Range<usize>,
    donors: Vec<Donor>,
    terms: Terms,
    unit: usize,
) -> Plan {
    let mut donors = Donors::new(donors);
    let (mut fills, mut growth) = (Vec::new(), 0);
    for (gap, part) in gaps(spans, &window.clone()) {
        // Only a gap at an end of the window is partly inside it. It is filled from the inside out,
        // and the last chunk may stick out.
        let backwards = gap.start < part.start;
        let mut filled = 0;
        while filled < part.len() {
            let (need, room) = (part.len() - filled, gap.end - gap.start - filled);
            let whole = if terms.exact { need.next_multiple_of(unit) } else { room };
            let new = terms.chunk_size.min(whole);
            let donor =
                (growth + new > terms.allowance).then(|| donors.choose(need, room)).flatten();
            let size = donor.map_or(new, |donor| donor.size);
            growth += if donor.is_none() { size } else { 0 };
            let start = if backwards { gap.end - filled - size } else { gap.start + filled };
            window = window.start.min(start)..window.end.max(start + size);
            fills.push(Fill { start, size, donor });
            filled += size;
        }
    }
    fills.sort_unstable_by_key(|fill| fill.start);
    Plan { window, fills, growth }
}

/// For each size, the donors with their places in the order of preference.
struct Donors(BTreeMap<usize, VecDeque<(usize, Donor)>>);

impl Donors {
    fn new(donors: Vec<Donor>) -> Self {
        let mut by_size = BTreeMap::<_, VecDeque<_>>::new();
        for (place, donor) in donors.into_iter().enumerate() {
            by_size.entry(donor.size).or_default().push_back((place, donor));
        }
        Self(by_size)
    }

    /// A call costs the same whatever the size, so this takes one that covers most of the need.
    fn choose(&mut self, need: usize, room: usize) -> Option<Donor> {
        let firsts = self.0.range(..=room).filter_map(|(_, donors)| donors.front());
        let &(_, donor) =
            firsts.min_by_key(|(place, donor)| (need.saturating_sub(donor.size), *place))?;
        self.0.get_mut(&donor.size)?.pop_front();
        Some(donor)
    }
}
