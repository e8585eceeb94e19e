//! A [`Config`] with every `auto` and percentage worked out for one backing.

use std::time::Duration;

use super::layout::{Layout, MAX_REQUEST};
use crate::backing::Properties;
use crate::config::{Config, CrossStream, Source, WasteBudget};

pub(super) struct Policy {
    pub source: Source,
    pub layout: Layout,
    pub buckets: usize,
    /// Larger requests cannot succeed, whatever the pool gives up.
    pub max_request: usize,
    pub limit: Option<usize>,
    pub max_cached: Option<usize>,
    /// A share of the recent peak; infinite for no budget.
    max_waste: f64,
    pub idle_allowance: usize,
    pub may_wait: bool,
    pub average_weight: f64,
    pub suspect_threshold: u8,
    pub sweep_period: u64,
    pub sweep_interval: Duration,
}

impl Policy {
    pub fn new(config: &Config, properties: &Properties) -> Self {
        let capacity = properties.capacity;
        let limit = config.limit.map(|size| size.of(capacity));
        let max_request = capacity.min(MAX_REQUEST).min(limit.unwrap_or(usize::MAX));
        let layout = Layout {
            min_page: config.min_page,
            per_doubling: config.buckets_per_doubling.unwrap_or(1) as usize,
            alignment: config.alignment,
            granule: properties.granule,
        };
        Self {
            source: Source::Direct,
            layout,
            buckets: usize::from(layout.request(max_request.max(1)).bucket) + 1,
            max_request,
            limit,
            max_cached: config.max_cached.map(|size| size.of(capacity)),
            max_waste: match config.max_waste {
                WasteBudget::Auto => 0.5,
                WasteBudget::Unlimited => f64::INFINITY,
                WasteBudget::Percent(percent) => percent / 100.0,
            },
            idle_allowance: config.idle_allowance.of(capacity),
            may_wait: config.cross_stream == CrossStream::Wait,
            average_weight: config.average_weight,
            suspect_threshold: config.suspect_threshold,
            sweep_period: config.sweep_period.unwrap_or(u64::MAX),
            sweep_interval: config.sweep_interval,
        }
    }

    /// The bytes that the waste budget lets the pool reserve, for a `peak` above zero.
    pub fn budget(&self, peak: usize) -> usize {
        (peak as f64 * (1.0 + self.max_waste)) as usize
    }

    /// The bytes that the limit leaves above `reserved`.
    pub fn headroom(&self, reserved: usize) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(reserved))
    }
}
