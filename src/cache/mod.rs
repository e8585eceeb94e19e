//! The cache: the memory that one stream can reuse at once, with no fence and no driver call.
//!
//! Its [`Page`]s lie in [`Bucket`]s, one for each [size class](SizeClasses). A bucket sizes new
//! pages by its [`ExpectedSize`], and sweeps age its idle pages by their [`Suspicion`]. With the
//! arena the cache also has a [`Heap`], which serves what the buckets do not.
//!
//! With the arena the buckets are only a front cache for small pages, which they serve faster than
//! the heap does. Keeping larger pages there would save no time, and each idle one would hold its
//! chunks in place. The statistics count requests by bucket under both sources, whatever their
//! size.

mod active;
mod bucket;
mod expected_size;
mod page;
mod policy;
mod shared;
mod size_class;
mod suspicion;

pub(crate) use self::active::{Active, Caches};
use self::bucket::Bucket;
pub(crate) use self::bucket::IdlePages;
use self::expected_size::ExpectedSize;
pub(crate) use self::page::Page;
pub(crate) use self::policy::CachePolicy;
pub(crate) use self::shared::{Aggregator, CacheGuard, SharedCache};
pub(crate) use self::size_class::{MAX_REQUEST, Request, SizeClasses};
pub(crate) use self::suspicion::{Aging, Suspicion};
use crate::heap::{Cut, Heap, Idle, Zone};
use crate::region::RegionId;
use crate::stats::{Count, Counters, Place};
use crate::timeline::Epoch;

/// Every method that takes a page in, or begins a buffer, counts that move.
pub(crate) struct Cache {
    policy: CachePolicy,
    /// Only as far as the highest that has been used, since a pool may have many streams.
    buckets: Vec<Bucket>,
    /// False only if no bucket has a page, which saves a look through them all.
    may_have_pages: bool,
    /// The arena makes it when it first gives the stream memory.
    pub heap: Option<Box<Heap>>,
    /// The changes that are not yet in the pool's totals.
    pub counters: Counters,
    /// The allocations that are left before the stream must stop for the pool's upkeep.
    pub until_upkeep: u64,
    /// Pending pages of host-visible memory that share one fence, oldest first.
    pub batch: Vec<Page>,
    /// Whether it is in the set of [active](active) caches.
    is_active: bool,
}

/// Idle memory of one stream, as another's miss sees it.
pub(crate) struct Offer {
    /// Whether one piece of it would serve the request.
    pub fits: bool,
    pub bytes: usize,
    /// The work on that piece, or else the first work whose end frees any of it.
    pub epoch: Epoch,
}

impl Cache {
    fn new(policy: CachePolicy) -> Self {
        Self {
            policy,
            buckets: Vec::new(),
            may_have_pages: false,
            heap: None,
            counters: Counters::default(),
            until_upkeep: 0,
            batch: Vec::new(),
            is_active: false,
        }
    }

    #[inline(always)]
    fn bucket(&mut self, bucket: u16) -> &mut Bucket {
        if usize::from(bucket) >= self.buckets.len() {
            std::hint::cold_path();
            self.buckets.resize_with(usize::from(bucket) + 1, Bucket::default);
        }
        &mut self.buckets[usize::from(bucket)]
    }

    /// Whether it has no memory that another stream, a sweep or a trim could take.
    fn is_empty(&mut self) -> bool {
        self.idle_blocks().bytes == 0 && !self.has_pages()
    }

    pub fn has_pages(&mut self) -> bool {
        !self.batch.is_empty() || self.has_idle_pages()
    }

    /// Gives the host back the tables of a cache that is empty, and has reported its counts.
    fn shrink(&mut self) {
        (self.buckets, self.counters, self.batch) = Default::default();
        self.heap.iter_mut().for_each(|heap| heap.shrink());
    }

    /// The page for a new buffer, from its bucket or else the heap. If there is none, or upkeep is
    /// due, nothing changes, so that the request can start again on the slow path.
    #[inline(always)]
    pub fn hit(&mut self, request: Request) -> Option<Page> {
        let left = self.until_upkeep.checked_sub(1)?;
        let page = if self.policy.skips_buckets(request) {
            self.cut_from_heap(request, request.size)?
        } else {
            let weight = self.policy.average_weight;
            let bucket = self.bucket(request.bucket);
            let expected = bucket.expected_size.with(request.bytes, weight);
            if let Some(page) = bucket.take(request.size) {
                bucket.expected_size = expected;
                self.reuse(page, request, Place::Bucket)
            } else {
                std::hint::cold_path();
                let page = self.cut_from_heap(request, self.policy.page_size(request, expected))?;
                self.bucket(request.bucket).expected_size = expected;
                page
            }
        };
        self.until_upkeep = left;
        Some(page)
    }

    /// Notes a request that [`hit`](Self::hit) could not serve, though no upkeep was due.
    pub fn note_miss(&mut self, request: Request) {
        self.until_upkeep -= 1;
        if !self.policy.skips_buckets(request) {
            let weight = self.policy.average_weight;
            let expected = &mut self.bucket(request.bucket).expected_size;
            *expected = expected.with(request.bytes, weight);
        }
    }

    /// The size that a new page for `request` should have.
    pub fn new_page_size(&self, request: Request) -> usize {
        let bucket = self.buckets.get(usize::from(request.bucket));
        self.policy
            .page_size(request, bucket.map(|bucket| bucket.expected_size).unwrap_or_default())
    }

    /// A second look in the bucket, for a request whose miss has been noted.
    pub fn reuse_idle(&mut self, request: Request) -> Option<Page> {
        let bucket = self.buckets.get_mut(usize::from(request.bucket));
        let page = bucket.filter(|_| request.region == RegionId::REST)?.take(request.size)?;
        Some(self.reuse(page, request, Place::Bucket))
    }

    /// Begins a buffer in a page that has had one before, which makes the page less suspect.
    #[inline(always)]
    pub fn reuse(&mut self, mut page: Page, request: Request, from: Place) -> Page {
        page.suspicion.lower();
        self.begin_buffer(page, request, from, Count::Hits)
    }

    /// `served` is `Hits` or `Misses`.
    #[inline(always)]
    pub fn begin_buffer(&mut self, page: Page, of: Request, from: Place, served: Count) -> Page {
        let mut rows = self.counters.rows(page.bucket);
        rows.shift(page.size, from, Place::Buffer(of.bytes)).count(served);
        page
    }

    #[inline(always)]
    fn cut_from_heap(&mut self, request: Request, size: usize) -> Option<Page> {
        let cut = self.heap.as_mut()?.take(Zone::of(request.region, size), size)?;
        Some(self.begin_in(cut, size, request, Count::Hits))
    }

    /// Makes a page of a block that was just cut from the heap, and begins a buffer in it.
    #[inline(always)]
    pub fn begin_in(&mut self, cut: Cut, size: usize, request: Request, served: Count) -> Page {
        let page = self.policy.new_page(cut.address, size, request.bucket);
        self.begin_buffer(Page { block: Some(cut.block), ..page }, request, Place::Heap, served)
    }

    /// Takes in a page whose epoch refers to this stream. No bucket keeps a spilled one or a
    /// region's, or any hit would hand it out.
    pub fn put(&mut self, page: Page, from: Place) {
        if self.zone_of(&page).is_ordinary() {
            self.put_ordinary(page, from)
        } else {
            self.free_to_heap(page, from)
        }
    }

    /// For a page of this stream's. An allocation of the driver's counts as in an ordinary zone.
    pub fn zone_of(&self, page: &Page) -> Zone {
        let block = self.heap.as_ref().zip(page.block).map(|(heap, id)| heap.block(id));
        block.map(|block| block.zone).unwrap_or_default()
    }

    /// [`put`](Self::put) for the fast path, which is closed to a region's buffers, and to all
    /// while anything else is spilled.
    #[inline(always)]
    pub fn put_ordinary(&mut self, page: Page, from: Place) {
        if page.size > self.policy.max_bucket_page {
            return self.free_to_heap(page, from);
        }
        self.counters.rows(page.bucket).shift(page.size, from, Place::Bucket);
        self.may_have_pages = true;
        self.bucket(page.bucket).put(page);
    }

    /// Gives a page of any size to the heap, where it merges with its free neighbours.
    #[inline(always)]
    pub fn free_to_heap(&mut self, page: Page, from: Place) {
        if let (Some(heap), Some(block)) = (&mut self.heap, page.block) {
            self.counters.rows(page.bucket).shift(page.size, from, Place::Heap);
            heap.take_back(block, page.epoch, page.used);
        }
    }

    /// The free blocks of its heap.
    pub fn idle_blocks(&self) -> Idle {
        self.heap.as_ref().map(|heap| heap.idle).filter(|idle| idle.bytes > 0).unwrap_or(Idle::NONE)
    }

    /// What another stream could use for `request`, once the work on it has passed.
    pub fn offer(&self, request: Request, passed: Epoch) -> Offer {
        let Some(heap) = &self.heap else {
            let pages = self.idle_for(request).min_by_key(|pages| pages.epoch);
            let (bytes, epoch) = pages.map_or((0, Epoch::PAST), |pages| (pages.size, pages.epoch));
            return Offer { fits: bytes > 0, bytes, epoch };
        };
        let fit = heap.find(Zone::of(request.region, request.size), request.size);
        let (fit, idle) = (fit.map(|id| heap.block(id)), self.idle_blocks());
        let epoch = fit.map_or(idle.earliest, |block| block.used_until);
        // Blocks that have passed may not have been collected.
        let epoch = if epoch > passed { epoch } else { idle.latest };
        Offer { fits: fit.is_some(), bytes: idle.bytes, epoch }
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
        let idle = self.buckets.get(usize::from(request.bucket)).into_iter().flat_map(Bucket::idle);
        idle.filter(move |idle| idle.could_serve(request))
    }

    /// Takes out the longest idle of some pages, if its epoch is no later than `latest`.
    pub fn take_idle(&mut self, idle: IdlePages, latest: Option<Epoch>) -> Option<Page> {
        self.buckets.get_mut(usize::from(idle.bucket))?.take_oldest(idle, latest)
    }

    /// Ages the idle pages by one sweep, and takes out those that have become too suspect.
    pub fn sweep(&mut self, aging: &mut Aging) -> Vec<Page> {
        let mut expired = Vec::new();
        self.buckets.iter_mut().for_each(|bucket| bucket.sweep(aging, &mut expired));
        expired
    }

    /// The bytes in idle pages, after checking the buckets.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&mut self) -> usize {
        assert!(self.is_active || self.is_empty());
        self.buckets.iter().map(Bucket::check_invariants).sum()
    }
}
