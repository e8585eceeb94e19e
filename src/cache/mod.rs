//! The cache: the memory that one stream can reuse at once, with no fence and no driver call.
//!
//! Its [`Page`]s lie in [`Bucket`]s, one for each [size class](SizeClasses). A bucket sizes new
//! pages by its [`ExpectedSize`], and sweeps age its idle pages by their [`Suspicion`]. With the
//! arena the cache also has a [`Heap`], which serves what the buckets do not.

mod bucket;
mod expected_size;
mod page;
mod policy;
mod shared;
mod size_class;
mod suspicion;

use self::bucket::Bucket;
pub(crate) use self::bucket::IdlePages;
use self::expected_size::ExpectedSize;
pub(crate) use self::page::Page;
pub(crate) use self::policy::CachePolicy;
pub(crate) use self::shared::{Aggregator, CacheGuard, SharedCache};
pub(crate) use self::size_class::{MAX_REQUEST, Request, SizeClasses};
pub(crate) use self::suspicion::Suspicion;
use crate::heap::{Cut, Heap};
use crate::stats::{Bytes, Count, Counters, Rows};
use crate::timeline::Epoch;

/// Every method that takes a page in or out counts it, so `counters` always matches the contents.
pub(crate) struct Cache {
    policy: CachePolicy,
    buckets: Box<[Bucket]>,
    /// False only if no bucket has a page, which saves a look through them all.
    may_have_pages: bool,
    /// The arena makes it when it first gives the stream memory.
    pub heap: Option<Box<Heap>>,
    /// The changes that are not yet in the pool's totals.
    pub counters: Counters,
    /// The allocations that are left before the stream must stop for the pool's upkeep.
    pub until_upkeep: u64,
}

impl Cache {
    fn new(policy: CachePolicy) -> Self {
        let buckets = (0..policy.buckets).map(|_| Bucket::default()).collect();
        let counters = Counters::new(policy.buckets);
        Self { policy, buckets, may_have_pages: false, heap: None, counters, until_upkeep: 0 }
    }

    /// The page for a new buffer, from its bucket or else the heap. If there is none, or upkeep is
    /// due, nothing changes, so that the request can start again on the slow path.
    #[inline(always)]
    pub fn hit(&mut self, request: Request) -> Option<Page> {
        let left = self.until_upkeep.checked_sub(1)?;
        let page = if request.size > self.policy.max_bucket_page {
            self.cut_from_heap(request, request.size)?
        } else {
            let bucket = &mut self.buckets[usize::from(request.bucket)];
            let expected = bucket.expected_size.with(request.bytes, self.policy.average_weight);
            if let Some(page) = bucket.take(request.size) {
                bucket.expected_size = expected;
                self.reuse(page, request, true)
            } else {
                std::hint::cold_path();
                let page = self.cut_from_heap(request, self.policy.page_size(request, expected))?;
                self.buckets[usize::from(request.bucket)].expected_size = expected;
                page
            }
        };
        self.until_upkeep = left;
        Some(page)
    }

    /// Notes a request that [`hit`](Self::hit) could not serve, though no upkeep was due.
    pub fn note_miss(&mut self, request: Request) {
        self.until_upkeep -= 1;
        if request.size <= self.policy.max_bucket_page {
            let expected = &mut self.buckets[usize::from(request.bucket)].expected_size;
            *expected = expected.with(request.bytes, self.policy.average_weight);
        }
    }

    /// The size that a new page for `request` should have.
    pub fn new_page_size(&self, request: Request) -> usize {
        self.policy.page_size(request, self.buckets[usize::from(request.bucket)].expected_size)
    }

    /// A second look in the bucket, for a request whose miss has been noted.
    pub fn reuse_idle(&mut self, request: Request) -> Option<Page> {
        let page = self.buckets[usize::from(request.bucket)].take(request.size)?;
        Some(self.reuse(page, request, true))
    }

    /// Begins a buffer in a page that was taken from another stream's cache, or was pending.
    pub fn reuse_borrowed(&mut self, page: Page, request: Request) -> Page {
        self.reuse(page, request, false)
    }

    /// Begins a buffer in a page that has had one before, which makes the page less suspect.
    #[inline(always)]
    fn reuse(&mut self, mut page: Page, request: Request, is_from_bucket: bool) -> Page {
        page.suspicion.lower();
        let mut rows = self.counters.rows(page.bucket);
        rows.lower(Bytes::Cached, if is_from_bucket { page.size } else { 0 });
        rows.raise(Bytes::Live, request.bytes).count(Count::Hits);
        page
    }

    /// Begins a buffer in a page that is new, or was a graph's. `served` is `Hits` or `Misses`.
    pub fn begin_buffer(&mut self, page: &Page, request: Request, served: Count) {
        self.counters.rows(page.bucket).raise(Bytes::Live, request.bytes).count(served);
    }

    /// Ends a buffer of `bytes` whose page does not come back to this cache yet.
    pub fn end_buffer(&mut self, page: &Page, bytes: usize) {
        self.counters.rows(page.bucket).lower(Bytes::Live, bytes);
    }

    #[inline(always)]
    fn cut_from_heap(&mut self, request: Request, size: usize) -> Option<Page> {
        let cut = self.heap.as_mut()?.take(size)?;
        Some(self.begin_in(cut, size, request, Count::Hits))
    }

    /// Makes a page of a block that was just cut from the heap, and begins a buffer in it.
    #[inline(always)]
    pub fn begin_in(&mut self, cut: Cut, size: usize, request: Request, served: Count) -> Page {
        let mut rows = self.counters.rows(request.bucket);
        // The heap's free blocks are cached bytes of no bucket.
        rows.total.gauge(Bytes::Cached).lower(size);
        rows.bucket.gauge(Bytes::Reserved).raise(size);
        rows.raise(Bytes::Live, request.bytes).count(served);
        Page { block: Some(cut.block), ..self.policy.new_page(cut.address, size, request.bucket) }
    }

    /// Takes in a page whose epoch refers to this stream, and ends its buffer of `live` bytes. That
    /// is 0 for a page that has been pending, as its buffer ended earlier.
    #[inline(always)]
    pub fn put(&mut self, page: Page, live: usize) {
        let mut rows = self.counters.rows(page.bucket);
        rows.lower(Bytes::Live, live);
        if page.size > self.policy.max_bucket_page {
            return free_to_heap(rows, &mut self.heap, page);
        }
        rows.raise(Bytes::Cached, page.size);
        self.may_have_pages = true;
        self.buckets[usize::from(page.bucket)].put(page);
    }

    /// Gives a page of any size to the heap, where it merges with its free neighbours.
    pub fn free_to_heap(&mut self, page: Page) {
        free_to_heap(self.counters.rows(page.bucket), &mut self.heap, page);
    }

    /// The last of the stream's work that may still use a free block of its heap.
    pub fn latest_heap_epoch(&self) -> Epoch {
        self.heap.as_ref().map_or(Epoch::PAST, |heap| heap.latest_epoch())
    }

    pub fn has_idle_pages(&mut self) -> bool {
        let has_any = self.idle().next().is_some();
        self.may_have_pages = has_any;
        has_any
    }

    /// The idle pages of every bucket.
    pub fn idle(&self) -> impl Iterator<Item = IdlePages> {
        let buckets = if self.may_have_pages { &self.buckets[..] } else { &[] };
        buckets.iter().flat_map(Bucket::idle)
    }

    /// The idle pages that could serve `request`, in order of preference.
    pub fn idle_for(&self, request: Request) -> impl Iterator<Item = IdlePages> {
        let idle = self.buckets[usize::from(request.bucket)].idle();
        idle.filter(move |idle| idle.could_serve(request))
    }

    /// Takes out the longest idle of some pages, if its epoch is no later than `latest`.
    pub fn take_idle(&mut self, idle: IdlePages, latest: Option<Epoch>) -> Option<Page> {
        let page = self.buckets[usize::from(idle.bucket)].take_oldest(idle, latest)?;
        self.counters.rows(page.bucket).lower(Bytes::Cached, page.size);
        Some(page)
    }

    /// Ages the idle pages by one sweep, and takes out those that have become too suspect.
    pub fn sweep(&mut self) -> Vec<Page> {
        let (threshold, mut expired) = (self.policy.suspect_threshold, Vec::new());
        self.buckets.iter_mut().for_each(|bucket| bucket.sweep(threshold, &mut expired));
        for page in &expired {
            self.counters.rows(page.bucket).lower(Bytes::Cached, page.size).count(Count::Swept);
        }
        expired
    }

    /// The bytes in idle pages, after checking the buckets.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> usize {
        self.buckets.iter().map(Bucket::check_invariants).sum()
    }
}

#[inline(always)]
fn free_to_heap(rows: Rows<'_>, heap: &mut Option<Box<Heap>>, page: Page) {
    if let (Some(heap), Some(block)) = (heap, page.block) {
        rows.total.gauge(Bytes::Cached).raise(page.size);
        rows.bucket.gauge(Bytes::Reserved).lower(page.size);
        heap.take_back(block, page.epoch, page.used);
    }
}
