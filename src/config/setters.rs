//! A chainable setter for each field.

use std::path::PathBuf;
use std::time::Duration;

use super::{Config, ConfigError, CrossStream, Source, WasteBudget};
use crate::size::Size;

macro_rules! setters {
    ($($setter:ident($field:ident: $type:ty);)+) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $setter(self, $field: $type) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )+};
}

/// Chainable setters. The ranges are checked by [`validate`](Self::validate), or by the pool.
impl Config {
    /// Like [`set`](Self::set), as a link in a chain.
    pub fn with(mut self, key: &str, value: &str) -> Result<Self, ConfigError> {
        self.set(key, value).map(|()| self)
    }

    setters! {
        with_source(source: Source);
        with_limit(limit: impl Into<Option<Size>>);
        with_spill(spill: Size);
        with_max_cached(max_cached: impl Into<Option<Size>>);
        with_max_waste(max_waste: WasteBudget);
        with_max_move_time(max_move_time: f64);
        with_idle_allowance(idle_allowance: Size);
        with_cross_stream(cross_stream: CrossStream);
        with_patience(patience: Duration);
        with_undeclared_use(undeclared_use: bool);
        with_alignment(alignment: usize);
        with_min_page(min_page: usize);
        with_buckets_per_doubling(buckets_per_doubling: impl Into<Option<u32>>);
        with_average_weight(average_weight: f64);
        with_suspect_threshold(suspect_threshold: u8);
        with_sweep_period(sweep_period: impl Into<Option<u64>>);
        with_sweep_interval(sweep_interval: Duration);
        with_sweep_thread(sweep_thread: bool);
        with_chunk_size(chunk_size: usize);
        with_move_chunks(move_chunks: bool);
        with_max_bucket_page(max_bucket_page: usize);
        with_oversubscribe(oversubscribe: Size);
        with_prefetch(prefetch: bool);
        with_debug_memory(debug_memory: bool);
        with_track_buffers(track_buffers: bool);
    }

    /// Sets [`record`](Self::record).
    #[must_use]
    pub fn with_record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: Some(path.into()), ..self }
    }
}
