//! The figures of regions.

use std::fmt;

use smallvec::SmallVec;

use crate::region::{RegionId, RegionState};
use crate::size::rounded;
use crate::sync::Ordering;

/// Where the memory of one [`Region`](crate::Region) is, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RegionStats {
    /// The name that it was made with.
    pub name: String,
    /// Whether it is paused.
    pub is_paused: bool,
    /// Asked for by its buffers, wherever they lie.
    pub live: usize,
    /// On the device. What is idle of that goes to any other buffer that needs it.
    pub reserved: usize,
    /// In host memory that stands in for the device's.
    pub spilled: usize,
    /// What a resume has to take from the device again.
    pub paused: usize,
    /// The host memory that holds its contents, or is kept for the next pause.
    pub backup: usize,
}

impl RegionStats {
    pub(crate) fn new(region: &RegionState, footprints: &Footprints) -> Self {
        let Footprint { reserved, spilled, paused, backup } = footprints.get(region.id);
        let (name, live) = (region.name.clone(), region.live.load(Ordering::Relaxed) as usize);
        Self { name, is_paused: region.is_paused(), live, reserved, spilled, paused, backup }
    }
}

impl fmt::Display for RegionStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (live, reserved) = (rounded(self.live), rounded(self.reserved));
        write!(f, "region {:?}: {live} live, {reserved} reserved", self.name)?;
        [(self.spilled, "spilled"), (self.paused, "paused"), (self.backup, "of backup")]
            .into_iter()
            .filter(|(bytes, _)| *bytes > 0)
            .try_for_each(|(bytes, what)| write!(f, ", {} {what}", rounded(bytes)))
    }
}

/// The arena's part of a [`RegionStats`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    pub reserved: usize,
    pub spilled: usize,
    pub paused: usize,
    pub backup: usize,
}

/// One for each region, the rest first.
#[derive(Default)]
pub(crate) struct Footprints(SmallVec<[Footprint; 1]>);

impl Footprints {
    pub fn get(&self, region: RegionId) -> Footprint {
        self.0.get(region.index()).copied().unwrap_or_default()
    }

    pub fn get_mut(&mut self, region: RegionId) -> &mut Footprint {
        self.0.resize(self.0.len().max(region.index() + 1), Footprint::default());
        &mut self.0[region.index()]
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.0.clone_from(&other.0);
    }

    pub fn paused(&self) -> usize {
        self.0.iter().map(|footprint| footprint.paused).sum()
    }

    /// The bytes that the program has put elsewhere than on the device.
    pub fn away(&self) -> usize {
        self.paused() + self.spilled_in_regions()
    }

    pub fn backups(&self) -> usize {
        self.0.iter().map(|footprint| footprint.backup).sum()
    }

    /// The host chunks of all regions but the rest. They may stay for as long as the program runs.
    pub fn spilled_in_regions(&self) -> usize {
        self.0.iter().skip(1).map(|footprint| footprint.spilled).sum()
    }
}
