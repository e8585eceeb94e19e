//! How sweeps learn the length of a program's step.
//!
//! If a step has more allocations than a sweep period, memory that each step needs looks idle. It
//! is released, and soon taken from the driver again. From then on, memory that has been reused
//! ages only once in a *stride* of sweeps, which spans that absence. New memory ages at each.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Memory that comes back within this many sweeps was released too soon. It also bounds the stride.
const SOON: u64 = 32;

/// The memory that can stand in for other memory: one bucket's pages in a direct pool, and `None`
/// for the chunks of an arena, which serve any size.
pub(super) type Kind = Option<u16>;

#[derive(Default)]
pub(super) struct Stride {
    /// The sweeps that are skipped for each that ages reused memory.
    skipped: u64,
    sweeps: u64,
    /// What the last [`SOON`] sweeps have released and has not all come back, by kind and sweep.
    releases: BTreeMap<(Kind, u64), Release>,
}

struct Release {
    /// As it was at that sweep.
    skipped: u64,
    bytes: usize,
    /// The part of `bytes` that has not come back.
    absent: usize,
}

impl Stride {
    /// Counts a sweep, and says whether it is to spare reused memory.
    pub fn next_sweep(&mut self) -> bool {
        self.sweeps += 1;
        let old = self.releases.extract_if(.., |(_, sweep), _| self.sweeps - sweep > SOON);
        if old.filter(|(_, release)| !release.was_too_soon()).count() > 0 {
            self.skipped /= 2;
        }
        !self.sweeps.is_multiple_of(self.skipped + 1)
    }

    pub fn note_released(&mut self, kind: Kind, bytes: usize) {
        if bytes > 0 {
            let none = Release { skipped: self.skipped, bytes: 0, absent: 0 };
            let release = self.releases.entry((kind, self.sweeps)).or_insert(none);
            (release.bytes, release.absent) = (release.bytes + bytes, release.absent + bytes);
        }
    }

    /// Whether growth now would take back memory that sweeps have released.
    pub fn expects_regrowth(&self, kind: Kind) -> bool {
        self.releases.range(of(kind)).next().is_some()
    }

    pub fn note_growth(&mut self, kind: Kind, mut bytes: usize) {
        while bytes > 0
            && let Some((&key @ (_, sweep), release)) =
                self.releases.range_mut(of(kind)).next_back()
        {
            let back = bytes.min(release.absent);
            (bytes, release.absent) = (bytes - back, release.absent - back);
            if release.was_too_soon() {
                let absence = self.sweeps - sweep + 1;
                self.skipped = self.skipped.max(release.skipped + absence).min(SOON);
            }
            if release.absent == 0 {
                self.releases.remove(&key);
            }
        }
    }
}

fn of(kind: Kind) -> RangeInclusive<(Kind, u64)> {
    (kind, 0)..=(kind, u64::MAX)
}

impl Release {
    fn was_too_soon(&self) -> bool {
        self.absent <= self.bytes / 2
    }
}
