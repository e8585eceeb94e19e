//! What a source is told of a miss, and what it answers. The pool decides the order of the rungs.

use std::cell::OnceCell;

use super::Env;
use crate::backing::Backing;
use crate::cache::{Page, Request, Suspicion};
use crate::heap::HeapId;
use crate::stats::Totals;
use crate::stream::{Snapshot, StreamState};

/// The ways to serve a miss. From `Reuse` on, each costs more than those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rung {
    /// Only under contention: take new memory within a larger budget, and none of other streams.
    GrowApart,
    /// Use memory that the pool has and that needs no wait, whichever stream had it last.
    Reuse,
    /// Take new memory within the waste budget. The arena also moves idle chunks.
    Grow,
    /// Make this stream wait, on the device, for memory that other streams' queued work still
    /// holds. The arena may add new chunks to it, if fewer than without the wait.
    Wait(Excess),
    /// Serve nothing, but give other streams a moment to finish. Only the arena gains by it.
    Poll(Excess),
    /// Take new memory whatever the budget says, up to the ceiling. A direct source first frees
    /// the excess, which may block the host.
    GrowPastBudget(Excess),
    /// Growth has failed. Ask for the smallest page that will do, and let the stream wait whatever
    /// `cross_stream` says. A direct source frees idle pages, which blocks the host.
    Squeeze,
    /// The host has waited for all pending pages. Use them, or trade all idle memory for new.
    LastResort,
    /// Only with `spill`, once the reclaim hook has failed too: let host memory stand in.
    Spill,
}

/// The bytes of new chunks that an arena needs, or of idle pages that a direct source must free.
pub(crate) type Excess = usize;

pub(crate) enum Outcome {
    Served(Page),
    /// It would take more new memory than this rung allows. A later rung may allow more.
    NeedsMore(Excess),
    /// The rung found no memory, or there was no room for more.
    NotServed,
}

/// Which memory of other streams a rung may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Borrow {
    Never,
    /// That whose work has passed, or that the stream waits for already.
    IfPassed,
    /// Any, after a wait on the device.
    AfterWait,
}

impl From<Option<Page>> for Outcome {
    fn from(page: Option<Page>) -> Self {
        page.map_or(Self::NotServed, Self::Served)
    }
}

/// A request that its stream's own cache could not serve.
pub(crate) struct Miss<'a, B: Backing> {
    pub env: Env<'a, B>,
    pub stream: &'a StreamState<B>,
    pub request: Request,
    /// The size that a new page should have while there is room; at least `request.size`.
    pub page_size: usize,
    /// Whether threads have lately queued for the source lock.
    pub has_rivals: bool,
    /// What new memory starts with.
    pub suspicion: Suspicion,
    /// The recent peak of live bytes, without this request and with it.
    peaks: OnceCell<[usize; 2]>,
}

impl<'a, B: Backing> Miss<'a, B> {
    pub fn new(env: Env<'a, B>, stream: &'a StreamState<B>, request: Request) -> Self {
        let page_size = stream.cache.lock().new_page_size(request);
        let suspicion = Suspicion::of_new(env.streams.policy.suspect_threshold);
        Self {
            env,
            stream,
            request,
            page_size,
            has_rivals: false,
            suspicion,
            peaks: OnceCell::new(),
        }
    }

    /// The recent peak of live bytes, with this request. Budgets are shares of it. It is worked out
    /// only when first asked for, as that locks several caches.
    pub fn peak(&self) -> usize {
        self.peaks()[1]
    }

    pub fn raises_peak(&self) -> bool {
        self.peaks()[0] < self.peak()
    }

    fn peaks(&self) -> [usize; 2] {
        let peaks =
            |totals: &mut Totals| [0, self.request.bytes].map(|b| totals.recent_peak_with(b));
        *self.peaks.get_or_init(|| self.env.streams.recent_totals(peaks))
    }

    /// Whether `other` is a stream, and not the one that asks.
    pub fn is_lender(&self, other: &StreamState<B>) -> bool {
        ![HeapId::COMMON, self.stream.cache.id].contains(&other.cache.id)
    }

    /// The stream itself, and a bounded number of others that may have idle memory.
    pub fn streams(&self) -> Snapshot<B> {
        self.env.streams.sample_with(self.stream)
    }

    /// The bytes by which [`Rung::GrowApart`] may grow the pool.
    pub fn room_apart(&self) -> usize {
        self.env.budget.under_contention(self.peak()).saturating_sub(self.env.streams.reserved())
    }
}
