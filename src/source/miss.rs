//! What a source is told of a miss, and what it answers.

use std::cell::OnceCell;

use super::{Env, Holder};
use crate::backing::Backing;
use crate::cache::{Page, Request};
use crate::heap::{HeapId, Zone};
use crate::policy::Ends;
use crate::stats::Totals;
use crate::stream::{Snapshot, StreamState};

/// How a source answers a miss.
pub(crate) enum Outcome<B: Backing> {
    /// The page is counted as live already.
    Served(Page),
    /// The thread is to wait for this work with no lock held, and ask again.
    WaitFor(Holder<B>),
    NoRoom,
}

impl<B: Backing> From<Option<Page>> for Outcome<B> {
    fn from(page: Option<Page>) -> Self {
        page.map_or(Self::NoRoom, Self::Served)
    }
}

/// Which memory of other streams a miss may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Borrow {
    Never,
    /// That whose work has passed, or that the stream waits for already.
    IfPassed,
    /// Any, after a wait on the device.
    AfterWait,
}

/// A request that its stream's own cache could not serve.
pub(crate) struct Miss<'a, B: Backing> {
    pub env: Env<'a, B>,
    pub stream: &'a StreamState<B>,
    pub request: Request,
    /// The size that a new page should have while there is room; at least `request.size`.
    pub page_size: usize,
    /// Whether the answer may be [`Outcome::WaitFor`].
    pub may_wait: bool,
    /// The recent peak of live bytes, without this request and with it.
    peaks: OnceCell<[usize; 2]>,
}

impl<'a, B: Backing> Miss<'a, B> {
    pub fn new(env: Env<'a, B>, stream: &'a StreamState<B>, request: Request) -> Self {
        let page_size = stream.cache.lock().new_page_size(request);
        Self { env, stream, request, page_size, may_wait: false, peaks: OnceCell::new() }
    }

    /// Where in an arena the page belongs.
    pub fn zone(&self) -> Zone {
        Zone::of(self.request.region, self.page_size)
    }

    /// The recent peak of live bytes, with this request. Budgets are shares of it. It is worked out
    /// only when first asked for, as that locks several caches.
    pub fn peak(&self) -> usize {
        self.peaks()[1]
    }

    fn peaks(&self) -> [usize; 2] {
        let peaks =
            |totals: &mut Totals| [0, self.request.bytes].map(|b| totals.recent_peak_with(b));
        *self.peaks.get_or_init(|| self.env.streams.recent_totals(peaks))
    }

    /// The bytes that the pool may reserve, if it need not mind the end of memory.
    pub fn budget(&self) -> usize {
        let Env { budget, driver, .. } = self.env;
        self.peak().saturating_add(budget.allowance(driver, self.peak(), Ends::NONE).bytes)
    }

    pub fn raises_peak(&self) -> bool {
        self.peaks()[0] < self.peak()
    }

    /// Whether `other` is a stream, and not the one that asks.
    pub fn is_other(&self, other: &StreamState<B>) -> bool {
        ![HeapId::COMMON, self.stream.cache.id].contains(&other.cache.id)
    }

    /// The stream itself, and a bounded number of others that may have idle memory.
    pub fn streams(&self) -> Snapshot<B> {
        self.env.streams.sample_with(self.stream)
    }
}
