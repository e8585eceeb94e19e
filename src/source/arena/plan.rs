//! Deciding where a request goes when no free block fits, and which chunks to put under it.
//!
//! This only computes; [`super::attempt`] carries a plan out.

use std::ops::Range;

use super::donors::Donors;
use super::terms::Terms;
use crate::backing::Backing;
use crate::heap::{BlockId, HeapId, Zone};
use crate::policy::ChunkSizes;
use crate::source::Side;
use crate::stream::Streams;
use crate::timeline::{Epoch, Marks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SpanState {
    /// Mapped and idle, but for the work of the heap's stream up to the epoch.
    Free(HeapId, Epoch),
    /// Nothing is mapped here.
    Gap,
}

/// A gap or a free block, as it was when it was looked at.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    /// A free block's id in its heap, until the span is claimed.
    pub block: Option<BlockId>,
    pub start: usize,
    pub end: usize,
    pub zone: Zone,
    pub state: SpanState,
}

impl Span {
    pub fn gap(range: &Range<usize>, zone: Zone) -> Self {
        Self { block: None, start: range.start, end: range.end, zone, state: SpanState::Gap }
    }

    /// A part of the span, once that part has been claimed.
    pub fn piece(&self, part: Range<usize>) -> Self {
        Self { block: None, start: part.start, end: part.end, ..*self }
    }
}

/// A chunk that could be mapped somewhere new.
#[derive(Clone, Copy, Debug)]
pub(super) struct Donor {
    pub chunk: usize,
    pub size: usize,
    pub side: Side,
    /// Where it is now; `None` for an unplaced chunk.
    pub at: Option<usize>,
}

/// A chunk to map.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fill {
    pub start: usize,
    pub size: usize,
    pub side: Side,
    /// `None` for a new chunk.
    pub donor: Option<Donor>,
}

#[derive(Debug)]
pub(super) struct Plan {
    /// Where the page goes. Free blocks and fills cover it, and it is at least as long as the page.
    pub window: Range<usize>,
    /// In address order.
    pub fills: Vec<Fill>,
    /// The bytes in new chunks, on the device and on the host.
    pub growth: usize,
    pub host_growth: usize,
}

impl Plan {
    /// What must be claimed, in address order: the donors, and the window cut at each fill.
    pub fn parts(&self) -> Vec<Range<usize>> {
        let (mut parts, mut next) = (Vec::new(), self.window.start);
        for fill in &self.fills {
            parts.extend([next..fill.start, fill.start..fill.start + fill.size]);
            parts.extend(fill.donor.and_then(|donor| Some(donor.at?..donor.at? + donor.size)));
            next = fill.start + fill.size;
        }
        parts.push(next..self.window.end);
        parts.retain(|part| !part.is_empty());
        parts.sort_unstable_by_key(|part| part.start);
        parts
    }
}

/// The work that may still use the free blocks among `spans`.
pub(super) fn users<B: Backing>(spans: &[Span], streams: &Streams<B>) -> Marks<B> {
    let mut users = Marks::default();
    for span in spans {
        if let SpanState::Free(heap, epoch) = span.state
            && let Some(timeline) = streams.users_of(heap)
        {
            users.add(&timeline, epoch);
        }
    }
    users
}

/// The runs of neighbouring free blocks, whichever heaps they are in.
pub(super) fn free_runs(spans: &[Span]) -> impl Iterator<Item = Range<usize>> {
    let is_free = |span: &Span| span.state != SpanState::Gap;
    let runs = spans.chunk_by(move |a, b| a.end == b.start && is_free(a) && is_free(b));
    runs.filter(move |run| is_free(&run[0])).map(|run| run[0].start..run[run.len() - 1].end)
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

/// The `len` bytes of `spans` with the fewest bytes of gaps; among equals, those in the shortest
/// stretch of neighbouring spans. It keeps to the spans that it `may_use`.
pub(super) fn choose_window(
    spans: &[Span],
    len: usize,
    may_use: impl Fn(&Span) -> bool,
) -> Option<Range<usize>> {
    let (mut best, mut sums) = (None, Vec::new());
    for stretch in spans.chunk_by(|a, b| a.end == b.start && may_use(a) && may_use(b)) {
        let (first, end) = (stretch[0].start, stretch[stretch.len() - 1].end);
        if end - first < len || !may_use(&stretch[0]) {
            continue;
        }
        // Running sums, so that rating a window does not walk through it.
        let gap_len =
            |span: &Span, to: usize| if span.state == SpanState::Gap { to - span.start } else { 0 };
        sums.clear();
        let mut sum = 0;
        for span in stretch {
            sums.push(sum);
            sum += gap_len(span, span.end);
        }
        let gaps_below = |at: usize| {
            let index = stretch.partition_point(|span| span.end < at);
            sums[index] + gap_len(&stretch[index], at)
        };
        // Sliding a window changes what it lacks evenly between the edges of blocks, so a best one
        // starts or ends at an edge.
        let starts = stretch.iter().map(|span| span.start);
        let free = stretch.iter().filter(|span| span.state != SpanState::Gap);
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
    overlapping(spans, window).all(|(span, _)| span.state != SpanState::Gap)
}

/// Chooses chunks for the gaps in `window`.
pub(super) fn fill(
    spans: &[Span],
    mut window: Range<usize>,
    mut donors: Donors,
    terms: &Terms,
) -> Plan {
    let ChunkSizes { usual, for_page, .. } = terms.sizes;
    let mut fills = Vec::new();
    let (mut growth, mut host_growth) = (0, 0);
    for (gap, part) in overlapping(spans, &window).filter(|(s, _)| s.state == SpanState::Gap) {
        // Only a gap at an end of the window is partly inside it. It is filled from the inside out,
        // and the last chunk may stick out.
        let backwards = gap.start < part.start;
        let mut filled = 0;
        while filled < part.len() {
            let (need, room) = (part.len() - filled, gap.end - gap.start - filled);
            let mut new = need.next_multiple_of(usual).min(for_page).min(room);
            let may_move = growth + new > terms.preferred;
            let mut donor = may_move.then(|| donors.take(Side::Device, need, room)).flatten();
            let mut side = Side::Device;
            if donor.is_none() && terms.most_on_host > 0 {
                match terms.most.saturating_sub(growth) / usual * usual {
                    0 => (side, donor) = (Side::Host, donors.take(Side::Host, need, room)),
                    left => new = new.min(left),
                }
            }
            match (donor, side) {
                (Some(_), _) => {}
                (None, Side::Device) => growth += new,
                (None, Side::Host) => host_growth += new,
            }
            let size = donor.map_or(new, |donor| donor.size);
            let start = if backwards { gap.end - filled - size } else { gap.start + filled };
            window = window.start.min(start)..window.end.max(start + size);
            fills.push(Fill { start, size, side, donor });
            filled += size;
        }
    }
    fills.sort_unstable_by_key(|fill| fill.start);
    Plan { window, fills, growth, host_growth }
}
