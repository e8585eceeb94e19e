//! A [`Config`] with every `auto` and percentage worked out for one backing.

use std::time::Duration;

use super::bucket::Average;
use super::lane::Cache;
use super::layout::{Layout, MAX_REQUEST, Request};
use crate::backing::{MemoryKind, Properties};
use crate::config::{Config, CrossStream, Source, WasteBudget};
use crate::size::MIB;

/// New chunks are this small a part of a small pool, which bounds the waste at their edges.
const CHUNKS_AT_PEAK: usize = 8;

/// Threads out of step with each other peak at different times, so memory of their own adds up to
/// far more than their common peak.
const CROWD_WASTE: f64 = 1.0;

pub(super) struct Policy {
    pub source: Source,
    pub layout: Layout,
    pub buckets: usize,
    /// Larger requests cannot succeed, whatever the pool gives up.
    pub max_request: usize,
    pub prefetch: bool,
    pub limit: Option<usize>,
    /// How far the pool may pass the device's free bytes; `None` where the driver would refuse.
    pub oversubscribe: Option<usize>,
    pub max_cached: Option<usize>,
    /// A share of the recent peak; infinite for no budget.
    max_waste: f64,
    /// The same while threads [queue for memory](super::crowd).
    max_waste_in_crowd: f64,
    pub idle_allowance: usize,
    pub may_wait: bool,
    pub may_poll: bool,
    pub average_weight: f64,
    pub suspect_threshold: u8,
    pub sweep_period: u64,
    pub sweep_interval: Duration,
    /// Larger pages are not kept in buckets.
    pub max_bucket_page: usize,
    /// Larger pages are made to fit their request, not their bucket's expected size.
    max_shared_page: usize,
    pub move_chunks: bool,
    chunk_sizes: std::ops::RangeInclusive<usize>,
}

impl Policy {
    /// `unit` is that of the arena, if the pool has one.
    pub fn new(config: &Config, properties: &Properties, unit: Option<usize>) -> Self {
        let (source, per_doubling, max_waste, granule, max_bucket_page) = match unit {
            Some(_) => (Source::Arena, 8, 0.01, 1, config.max_bucket_page),
            None => (Source::Direct, 1, 0.5, properties.granule, usize::MAX),
        };
        let unit = unit.unwrap_or(1);
        let capacity = properties.capacity;
        let limit = config.limit.map(|size| size.of(capacity));
        let managed = properties.kind == MemoryKind::Managed;
        let oversubscribe = managed.then(|| config.oversubscribe.of(capacity));
        let most = capacity.saturating_add(oversubscribe.unwrap_or(0));
        let max_request = most.min(MAX_REQUEST).min(limit.unwrap_or(usize::MAX));
        let share = match config.max_waste {
            WasteBudget::Auto => None,
            WasteBudget::Unlimited => Some(f64::INFINITY),
            WasteBudget::Percent(percent) => Some(percent / 100.0),
        };
        let per_doubling = config.buckets_per_doubling.unwrap_or(per_doubling) as usize;
        let layout = Layout::new(config.min_page, per_doubling, config.alignment, granule);
        Self {
            source,
            layout,
            buckets: usize::from(layout.request(max_request.max(1)).bucket) + 1,
            max_request,
            prefetch: managed && config.prefetch,
            limit,
            oversubscribe,
            max_cached: config.max_cached.map(|size| size.of(capacity)),
            max_waste: share.unwrap_or(max_waste),
            max_waste_in_crowd: share.unwrap_or(CROWD_WASTE),
            idle_allowance: config.idle_allowance.of(capacity),
            may_wait: config.cross_stream == CrossStream::Wait,
            may_poll: config.cross_stream == CrossStream::Poll,
            average_weight: config.average_weight,
            suspect_threshold: config.suspect_threshold,
            sweep_period: config.sweep_period.unwrap_or(u64::MAX),
            sweep_interval: config.sweep_interval,
            max_bucket_page,
            // Each spare byte of pinned memory is taken from the system, and takes time to pin.
            max_shared_page: if properties.kind == MemoryKind::Pinned { MIB } else { usize::MAX },
            move_chunks: config.move_chunks,
            chunk_sizes: unit..=config.chunk_size.next_multiple_of(unit),
        }
    }

    pub fn new_page_size(&self, cache: &mut Cache, request: Request) -> usize {
        self.size_for(request, cache.bucket(request.bucket).average)
    }

    /// The size of a new page. One that its bucket will keep should suit the next requests too.
    #[inline(never)]
    pub fn size_for(&self, request: Request, average: Average) -> usize {
        if request.size > self.max_bucket_page {
            return request.size;
        }
        if request.size > self.max_shared_page {
            return self.layout.page_size(request.size);
        }
        self.layout.page_size(average.expected_size().max(request.size))
    }

    /// The bucket for a page that was not made for any request.
    pub fn bucket_of(&self, size: usize) -> u16 {
        self.layout.request(size.min(self.max_request)).bucket
    }

    /// That of a new page or chunk: one idle sweep from release.
    #[inline]
    pub fn first_suspicion(&self) -> u8 {
        self.suspect_threshold - 1
    }

    /// The size of new chunks for a pool with this peak of live bytes.
    pub fn chunk_size(&self, peak: usize) -> usize {
        let share = (peak / CHUNKS_AT_PEAK).max(1);
        (1_usize << share.ilog2()).clamp(*self.chunk_sizes.start(), *self.chunk_sizes.end())
    }

    /// The bytes that the waste budget lets the pool reserve, for a `peak` above zero.
    pub fn budget(&self, peak: usize) -> usize {
        (peak as f64 * (1.0 + self.max_waste)) as usize
    }

    pub fn budget_in_crowd(&self, peak: usize) -> usize {
        (peak as f64 * (1.0 + self.max_waste_in_crowd)) as usize
    }
}
