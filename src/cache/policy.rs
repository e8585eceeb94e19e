//! The settings that every stream's cache goes by.

use super::{ExpectedSize, Page, Request, SizeClasses, Suspicion};
use crate::region::RegionId;
use crate::timeline::Epoch;

#[derive(Clone, Copy, Debug)]
pub(crate) struct CachePolicy {
    pub classes: SizeClasses,
    /// Enough for the largest request that can succeed.
    pub buckets: usize,
    pub average_weight: f64,
    pub suspect_threshold: u8,
    /// Larger pages are not kept in buckets. They go back to the stream's heap at their drop.
    pub max_bucket_page: usize,
    /// Larger pages are made to fit their request, not their bucket's expected size.
    pub max_expected_page: usize,
}

impl CachePolicy {
    /// Whether the heap alone serves `request`. Buckets keep no region's pages.
    #[inline(always)]
    pub fn skips_buckets(&self, request: Request) -> bool {
        request.size > self.max_bucket_page || request.region != RegionId::REST
    }

    /// The size of a new page. One that its bucket will keep should suit the next requests too.
    #[inline(never)]
    pub(super) fn page_size(&self, request: Request, expected: ExpectedSize) -> usize {
        if self.skips_buckets(request) {
            return request.size;
        }
        let expected = if request.size > self.max_expected_page { 0 } else { expected.bytes() };
        self.classes.page_size(expected.max(request.size))
    }

    /// The bucket for a page that was not made for any request.
    pub fn bucket_of(&self, size: usize) -> u16 {
        self.classes.request(size).bucket.min(self.buckets as u16 - 1)
    }

    #[inline(always)]
    pub fn new_page(&self, address: u64, size: usize, bucket: u16) -> Page {
        let suspicion = Suspicion::of_new(self.suspect_threshold);
        Page { address, size, block: None, bucket, epoch: Epoch::PAST, suspicion, used: false }
    }
}
