//! Bytes and events, counted for each bucket and in total.
//!
//! Whatever holds pages counts them as they come and go, so no caller has to:
//!
//! | Bytes | Counted by |
//! |---|---|
//! | Live | A stream's cache, when a buffer begins or ends |
//! | Cached | A stream's cache, for idle pages; the arena's chunks, for the heaps' free blocks |
//! | Pending | The lists of pages that wait for the device; the arena's chunks with no address |
//! | Reserved | The source. A bucket's row has only its pages, without the driver's rounding |
//!
//! `reserved = live + cached + pending + kept for graphs + slack`, where slack is the rounding of
//! requests to pages and of pages to the driver's blocks.

use super::{Gauge, Usage};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bytes {
    Live,
    Reserved,
    Cached,
    Pending,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Hits,
    Misses,
    DriverAllocations,
    DriverFrees,
    Swept,
}

/// The counters of one bucket, or of all together.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub(crate) struct Row {
    gauges: [Gauge; 4],
    counts: [u64; 5],
    is_changed: bool,
}

impl Row {
    #[inline(always)]
    pub fn gauge(&mut self, bytes: Bytes) -> &mut Gauge {
        &mut self.gauges[bytes as usize]
    }

    #[inline(always)]
    pub fn count(&mut self, count: Count) -> &mut u64 {
        &mut self.counts[count as usize]
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        let [live, reserved, cached, pending] = self.gauges.map(Gauge::level);
        let [hits, misses, driver_allocations, driver_frees, swept] = self.counts;
        Usage {
            live,
            reserved,
            cached,
            pending,
            hits,
            misses,
            driver_allocations,
            driver_frees,
            swept,
        }
    }

    fn absorb(&mut self, changes: Self) {
        self.gauges.iter_mut().zip(changes.gauges).for_each(|(gauge, more)| gauge.absorb(more));
        self.counts.iter_mut().zip(changes.counts).for_each(|(count, more)| *count += more);
    }
}

/// A bucket's row and the total, for the changes that go into both.
pub(crate) struct Rows<'a> {
    pub total: &'a mut Row,
    pub bucket: &'a mut Row,
}

impl Rows<'_> {
    #[inline(always)]
    pub fn raise(&mut self, gauge: Bytes, bytes: usize) -> &mut Self {
        self.total.gauge(gauge).raise(bytes);
        self.bucket.gauge(gauge).raise(bytes);
        self
    }

    #[inline(always)]
    pub fn lower(&mut self, gauge: Bytes, bytes: usize) -> &mut Self {
        self.total.gauge(gauge).lower(bytes);
        self.bucket.gauge(gauge).lower(bytes);
        self
    }

    #[inline(always)]
    pub fn count(&mut self, count: Count) -> &mut Self {
        *self.total.count(count) += 1;
        *self.bucket.count(count) += 1;
        self
    }
}

/// Either the pool's totals, or the changes that one stream has yet to report to them.
#[derive(Debug)]
pub(crate) struct Counters {
    pub total: Row,
    buckets: Box<[Row]>,
    /// The buckets that have changed, so that a report need not visit them all.
    changed: Vec<u16>,
}

impl Counters {
    pub fn new(buckets: usize) -> Self {
        let changed = Vec::with_capacity(buckets);
        Self { total: Row::default(), buckets: vec![Row::default(); buckets].into(), changed }
    }

    pub fn buckets(&self) -> &[Row] {
        &self.buckets
    }

    #[inline(always)]
    pub fn rows(&mut self, bucket: u16) -> Rows<'_> {
        #[cold]
        fn note_change(row: &mut Row, changed: &mut Vec<u16>, bucket: u16) {
            row.is_changed = true;
            changed.push(bucket);
        }

        let row = &mut self.buckets[usize::from(bucket)];
        if !row.is_changed {
            note_change(row, &mut self.changed, bucket);
        }
        Rows { total: &mut self.total, bucket: row }
    }

    /// Adds `changes` to these counters, and clears them.
    pub(super) fn absorb(&mut self, changes: &mut Self) {
        self.total.absorb(std::mem::take(&mut changes.total));
        for bucket in changes.changed.drain(..).map(usize::from) {
            self.buckets[bucket].absorb(std::mem::take(&mut changes.buckets[bucket]));
        }
    }

    pub(super) fn reset_peaks(&mut self) {
        let rows = self.buckets.iter_mut().chain([&mut self.total]);
        rows.flat_map(|row| &mut row.gauges).for_each(Gauge::reset_peak);
    }
}
