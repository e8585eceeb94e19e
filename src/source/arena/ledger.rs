//! The account of the arena's chunks, from which the statistics follow.

use crate::backing::Backing;
use crate::region::RegionId;
use crate::source::Side;
use crate::stats::{Bytes, Count, Footprint, Footprints, Totals};
use crate::stream::Streams;

/// What has happened to the chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub placed_bytes: usize,
    pub unplaced_bytes: usize,
    /// The part of those two that is in host chunks.
    pub host_bytes: usize,
    pub vacant_bytes: usize,
    created: u64,
    released: u64,
    pub moved: u64,
    pub swept: u64,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub now: Tally,
    /// The tally as the pool's totals last saw it.
    reported: Tally,
    footprints: Footprints,
    has_new_footprints: bool,
}

impl Ledger {
    pub fn created(&mut self, size: usize, side: Side) {
        self.now.unplaced_bytes += size;
        self.now.host_bytes += side.on_host(size);
        self.now.created += 1;
    }

    pub fn released(&mut self, size: usize, side: Side) {
        self.now.unplaced_bytes -= size;
        self.now.host_bytes -= side.on_host(size);
        self.now.released += 1;
    }

    pub fn placed(&mut self, region: RegionId, size: usize, side: Side) {
        self.now.unplaced_bytes -= size;
        self.now.placed_bytes += size;
        *self.on_side(region, side) += size;
    }

    pub fn unplaced(&mut self, region: RegionId, size: usize, side: Side) {
        self.now.placed_bytes -= size;
        self.now.unplaced_bytes += size;
        *self.on_side(region, side) -= size;
    }

    pub fn vacated(&mut self, region: RegionId, size: usize) {
        self.now.vacant_bytes += size;
        self.footprint(region).paused += size;
    }

    pub fn vacancy_ended(&mut self, region: RegionId, size: usize) {
        self.now.vacant_bytes -= size;
        self.footprint(region).paused -= size;
    }

    pub fn away_bytes(&self) -> usize {
        self.footprints.away()
    }

    pub fn footprint(&mut self, region: RegionId) -> &mut Footprint {
        self.has_new_footprints = true;
        self.footprints.get_mut(region)
    }

    fn on_side(&mut self, region: RegionId, side: Side) -> &mut usize {
        match side {
            Side::Device => &mut self.footprint(region).reserved,
            Side::Host => &mut self.footprint(region).spilled,
        }
    }

    /// Like [`report`](Self::report), but it locks the totals, and only if there is any change.
    pub fn report_to<B: Backing>(&mut self, streams: &Streams<B>, bucket: Option<u16>) {
        if self.now != self.reported || self.has_new_footprints {
            streams.aggregator.with(|totals| self.report(totals, bucket));
        }
    }

    /// Whether a chunk has been made or moved since the last report.
    pub fn has_mapped(&self) -> bool {
        self.now.created > self.reported.created || self.now.moved > self.reported.moved
    }

    /// Counts what has happened since the last report, which was for a request in `bucket` if any.
    /// Placed chunks and vacancies count as cached until pages are cut from them, and unplaced
    /// chunks as pending.
    pub fn report(&mut self, totals: &mut Totals, bucket: Option<u16>) {
        let (old, new) = (std::mem::replace(&mut self.reported, self.now), self.now);
        let total = &mut totals.counters.total;
        let bytes = |Tally { placed_bytes, unplaced_bytes, host_bytes, vacant_bytes, .. }| {
            let reserved = placed_bytes + unplaced_bytes - host_bytes;
            [reserved, placed_bytes + vacant_bytes, unplaced_bytes]
        };
        for (n, gauge) in [Bytes::Reserved, Bytes::Cached, Bytes::Pending].into_iter().enumerate() {
            total.gauge(gauge).lower(bytes(old)[n]);
            total.gauge(gauge).raise(bytes(new)[n]);
        }
        *total.count(Count::DriverAllocations) += new.created - old.created;
        *total.count(Count::DriverFrees) += new.released - old.released;
        *total.count(Count::Swept) += new.swept - old.swept;
        totals.spilled.lower(old.host_bytes);
        totals.spilled.raise(new.host_bytes);
        totals.chunk_moves += new.moved - old.moved;
        if let Some(rows) = bucket.map(|bucket| totals.counters.rows(bucket)) {
            *rows.bucket.count(Count::DriverAllocations) += new.created - old.created;
        }
        if std::mem::take(&mut self.has_new_footprints) {
            totals.footprints.copy_from(&self.footprints);
        }
    }
}
