//! A number of bytes that remembers its peak.

use super::Level;

/// In a stream's own counters the value and the peak are both relative to its last report.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gauge {
    peak: i64,
    /// How far the value is below the peak. Kept so, a change is one instruction and a rare branch.
    below: i64,
}

impl Gauge {
    #[inline(always)]
    pub fn raise(&mut self, bytes: usize) {
        self.below -= bytes as i64;
        if self.below < 0 {
            std::hint::cold_path();
            self.peak -= std::mem::take(&mut self.below);
        }
    }

    #[inline(always)]
    pub fn lower(&mut self, bytes: usize) {
        self.below += bytes as i64;
    }

    /// Replays the changes in a relative gauge: up to its peak, then down to where it ended.
    pub fn absorb(&mut self, changes: Self) {
        self.raise(changes.peak as usize);
        self.lower(changes.below as usize);
    }

    pub fn reset_peak(&mut self) {
        *self = Self { peak: self.peak - self.below, below: 0 };
    }

    /// It is clamped, as a total can dip below zero while a racing stream has yet to report.
    #[inline]
    pub fn level(self) -> Level {
        Level { now: (self.peak - self.below).max(0) as usize, peak: self.peak.max(0) as usize }
    }
}
