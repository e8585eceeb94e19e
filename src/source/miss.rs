//! What a source is told of a miss, and what it answers. The pool decides the order of the rungs.

use std::cell::OnceCell;

use super::Env;
use crate::backing::Backing;
use crate::cache::{Page, Request};
use crate::stream::StreamState;

/// The ways to serve a miss, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rung {
    /// Take new memory, within the larger budget for contention, and leave other streams' alone.
    GrowApart,
    /// Use memory that the pool has and that needs no wait, whichever stream had it last.
    Reuse,
    /// Take new memory within the waste budget. The arena also moves idle chunks.
    Grow,
    /// Use memory that other streams' queued work still holds, and make this stream wait for that
    /// work on the device. The number is from the last [`Outcome::OverBudget`].
    Wait(usize),
    /// Give other streams a moment to finish, so that the next rung finds more memory idle.
    Poll(usize),
    /// Take new memory even past the waste budget, though never past the ceiling.
    GrowPastBudget(usize),
    /// The ceiling or the device is in the way. Ask for the smallest page that will do, give up
    /// idle memory, and let the stream wait whatever `cross_stream` says.
    Squeeze,
    /// The host has waited for all pending pages. Use them, or trade all idle memory for new.
    Flush,
}

pub(crate) enum Outcome {
    Served(Page),
    /// The waste budget is in the way. The number is the bytes of new chunks that the arena would
    /// need, or of idle pages that a direct source would have to free.
    OverBudget(usize),
    /// The rung found no memory, or the ceiling or the device had no room for more.
    NotServed,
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
    peak: OnceCell<usize>,
}

impl<'a, B: Backing> Miss<'a, B> {
    pub fn new(env: Env<'a, B>, stream: &'a StreamState<B>, request: Request) -> Self {
        let page_size = stream.cache.lock().new_page_size(request);
        Self { env, stream, request, page_size, peak: OnceCell::new() }
    }

    /// The recent peak of live bytes, with this request. Budgets are shares of it. It is worked out
    /// only when first asked for, as that locks every stream's cache.
    pub fn peak(&self) -> usize {
        let bytes = self.request.bytes;
        *self.peak.get_or_init(|| self.env.streams.totals(|totals| totals.recent_peak_with(bytes)))
    }

    /// The bytes by which [`Rung::GrowApart`] may grow the pool.
    pub fn room_apart(&self) -> usize {
        self.env.budget.under_contention(self.peak()).saturating_sub(self.env.streams.reserved())
    }
}
