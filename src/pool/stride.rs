//! How sweeps learn the length of a program's step.
//!
//! If a step has more allocations than a sweep period, memory that each step needs looks idle. It
//! is released, and soon taken from the driver again. From then on, memory that has been reused ages
//! only once in a *stride* of sweeps, which spans that absence. New memory ages at every sweep.

/// Memory that comes back within this many sweeps was released too soon. It also bounds the stride.
const SOON: u64 = 32;

#[derive(Default)]
pub(super) struct Stride {
    /// The sweeps that are skipped for each that ages reused memory.
    skipped: u64,
    sweeps: u64,
    /// Those of the last [`SOON`] sweeps whose memory has not all come back, oldest first.
    releases: Vec<Release>,
}

struct Release {
    sweep: u64,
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
        if self.releases.first().is_some_and(|release| self.sweeps - release.sweep > SOON)
            && !self.releases.remove(0).was_too_soon()
        {
            self.skipped /= 2;
        }
        !self.sweeps.is_multiple_of(self.skipped + 1)
    }

    pub fn note_released(&mut self, bytes: usize) {
        if bytes > 0 {
            let (sweep, skipped) = (self.sweeps, self.skipped);
            self.releases.push(Release { sweep, skipped, bytes, absent: bytes });
        }
    }

    /// Whether growth now would take back memory that sweeps have released.
    pub fn expects_regrowth(&self) -> bool {
        !self.releases.is_empty()
    }

    pub fn note_growth(&mut self, mut bytes: usize) {
        while bytes > 0
            && let Some(release) = self.releases.last_mut()
        {
            let back = bytes.min(release.absent);
            (bytes, release.absent) = (bytes - back, release.absent - back);
            if release.was_too_soon() {
                let absence = self.sweeps - release.sweep + 1;
                self.skipped = self.skipped.max(release.skipped + absence).min(SOON);
            }
            self.releases.pop_if(|release| release.absent == 0);
        }
    }
}

impl Release {
    fn was_too_soon(&self) -> bool {
        self.absent <= self.bytes / 2
    }
}
