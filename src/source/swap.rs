//! Swapping: changing the memory behind live pages, whose addresses stay as they are.

use std::ops::Range;

use super::Env;
use crate::backing::Backing;
use crate::error::Result;
use crate::region::RegionId;

/// Where a chunk's memory lies. In a pool of host-visible memory, `Device` is the backing's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Device,
    Host,
}

impl Side {
    /// How many of a chunk's `bytes` are on the host.
    pub fn on_host(self, bytes: usize) -> usize {
        if self == Self::Host { bytes } else { 0 }
    }
}

/// What becomes of the contents of chunks that are swapped out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Keep,
    Discard,
}

/// Each call that fails puts back what it has changed. If that fails too, the region stays
/// [swapped out](Self::is_swapped_out) with its contents safe.
pub(crate) trait Swap<B: Backing> {
    /// Gives the driver the device's chunks of these regions.
    ///
    /// # Safety
    ///
    /// No queued work uses their memory, and nothing will until they are swapped in.
    unsafe fn swap_out(&mut self, env: Env<'_, B>, regions: &[(RegionId, Contents)]) -> Result<()>;

    /// The bytes of new chunks that [`swap_in`](Self::swap_in) would take.
    fn bytes_to_swap_in(&mut self, env: Env<'_, B>, regions: &[RegionId]) -> usize;

    /// Puts chunks behind all the pages of these regions again, with the contents that were kept.
    fn swap_in(&mut self, env: Env<'_, B>, regions: &[RegionId]) -> Result<()>;

    /// Moves `bytes` of a region's chunks to a side, or as many as that has room for, and gives
    /// the bytes that it moved. It leaves the chunks that have any of the `fixed` addresses.
    ///
    /// # Safety
    ///
    /// No queued work uses the region's memory, and nothing will until this returns.
    unsafe fn change_side(
        &mut self,
        env: Env<'_, B>,
        region: RegionId,
        to: Side,
        bytes: usize,
        fixed: &[Range<u64>],
    ) -> Result<usize>;

    fn is_swapped_out(&self, region: RegionId) -> bool;

    /// Whether a backup stays for the next time, once its region is swapped in.
    fn keep_backups(&mut self, env: Env<'_, B>, keep: bool);
}
