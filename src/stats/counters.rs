//! Bytes and events, counted for each bucket and in total.
//!
//! The figures follow from the [`Place`] of each page. A page that is on its way stays counted
//! where it was, and whatever takes it in counts the whole move, so no snapshot finds it nowhere.
//! The source counts the total of reserved bytes, as only it knows the driver's rounding.
//!
//! `reserved + spilled + paused = live + cached + pending + kept for graphs + slack`, where slack
//! is the rounding of requests to pages and of pages to the driver's blocks.

use super::{Gauge, Usage};

/// Where a page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Not yet allocated, or freed.
    Driver,
    /// In a buffer of this many live bytes.
    Buffer(usize),
    Bucket,
    /// Merged into a heap's free blocks, which are cached bytes of no bucket.
    Heap,
    Pending,
    /// Kept for a graph, and in no bucket. The totals alone have a gauge for that.
    Graph,
}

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

type Change = fn(&mut Gauge, usize);

impl Rows<'_> {
    /// Counts the move of a page. With the places known, it folds to a few additions.
    #[inline(always)]
    pub fn shift(&mut self, size: usize, from: Place, to: Place) -> &mut Self {
        self.change(from, size, Gauge::lower, Gauge::raise);
        self.change(to, size, Gauge::raise, Gauge::lower);
        self
    }

    #[inline(always)]
    fn change(&mut self, place: Place, size: usize, apply: Change, undo: Change) {
        let (gauge, bytes) = match place {
            Place::Buffer(bytes) => (Bytes::Live, bytes),
            Place::Bucket | Place::Heap => (Bytes::Cached, size),
            Place::Pending => (Bytes::Pending, size),
            Place::Driver | Place::Graph => return undo(self.bucket.gauge(Bytes::Reserved), size),
        };
        apply(self.total.gauge(gauge), bytes);
        match place {
            Place::Heap => undo(self.bucket.gauge(Bytes::Reserved), size),
            _ => apply(self.bucket.gauge(gauge), bytes),
        }
    }

    #[inline(always)]
    pub fn count(&mut self, count: Count) -> &mut Self {
        *self.total.count(count) += 1;
        *self.bucket.count(count) += 1;
        self
    }
}

/// Either the pool's totals, or the changes that one stream has yet to report to them.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub total: Row,
    /// Only as far as the highest that has been used, since a pool may have many streams.
    buckets: Vec<Row>,
    /// The buckets that have changed, so that a report need not visit them all.
    changed: Vec<u16>,
}

impl Counters {
    pub fn buckets(&self) -> &[Row] {
        &self.buckets
    }

    #[inline(always)]
    pub fn rows(&mut self, bucket: u16) -> Rows<'_> {
        if !self.buckets.get(usize::from(bucket)).is_some_and(|row| row.is_changed) {
            self.note_change(bucket);
        }
        Rows { total: &mut self.total, bucket: &mut self.buckets[usize::from(bucket)] }
    }

    #[cold]
    fn note_change(&mut self, bucket: u16) {
        self.row(bucket).is_changed = true;
        self.changed.push(bucket);
    }

    fn row(&mut self, bucket: u16) -> &mut Row {
        let index = usize::from(bucket);
        if index >= self.buckets.len() {
            self.buckets.resize(index + 1, Row::default());
            self.changed.reserve(index + 1);
        }
        &mut self.buckets[index]
    }

    /// Adds `changes` to these counters, and clears them.
    pub(super) fn absorb(&mut self, changes: &mut Self) {
        self.total.absorb(std::mem::take(&mut changes.total));
        for bucket in changes.changed.drain(..) {
            self.row(bucket).absorb(std::mem::take(&mut changes.buckets[usize::from(bucket)]));
        }
    }

    pub(super) fn reset_peaks(&mut self) {
        let rows = self.buckets.iter_mut().chain([&mut self.total]);
        rows.flat_map(|row| &mut row.gauges).for_each(Gauge::reset_peak);
    }
}
