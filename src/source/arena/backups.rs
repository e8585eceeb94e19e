//! The host memory that keeps the contents of swapped-out chunks. Each region has one backup, in
//! which the bytes of its pages lie end to end.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use super::chunks::mapping;
use crate::backing::{self, Backing, Backup, BackupPart, Driver, if_room, log_failure};
use crate::error::{Error, Result};
use crate::policy::tuning::BACKUP_STEP;
use crate::region::RegionId;

#[derive(Default)]
pub(super) struct Backups {
    all: BTreeMap<RegionId, Saved>,
    /// Whether those that hold nothing stay, for the next time.
    pub are_kept: bool,
}

#[derive(Default)]
pub(super) struct Saved {
    /// With its size. It may outlast its contents, to serve the next time.
    backup: Option<(Box<dyn Backup>, usize)>,
    /// What it holds; `None` unless the region is swapped out.
    parts: Option<Vec<BackupPart>>,
}

impl Backups {
    /// `None` unless the region is swapped out.
    pub fn saved(&self, region: RegionId) -> Option<&Saved> {
        self.all.get(&region).filter(|saved| saved.parts.is_some())
    }

    pub fn swapped_out(&self) -> impl Iterator<Item = RegionId> {
        self.all.keys().copied().filter(|region| self.saved(*region).is_some())
    }

    pub fn sizes(&self) -> impl Iterator<Item = (RegionId, usize)> {
        self.all.iter().map(|(region, saved)| (*region, saved.size()))
    }

    /// Copies `addresses` to the region's backup. After that the region counts as swapped out.
    ///
    /// # Safety
    ///
    /// The addresses are mapped, and no work uses them meanwhile.
    pub unsafe fn save<B: Backing>(
        &mut self,
        driver: &Driver<B>,
        region: RegionId,
        addresses: RangeSet<usize>,
    ) -> Result<()> {
        let (mut parts, mut bytes) = (Vec::new(), 0);
        for range in addresses {
            parts.push(BackupPart {
                address: range.start as u64,
                offset: bytes,
                bytes: range.len(),
            });
            bytes += range.len();
        }
        let saved = self.all.entry(region).or_default();
        if saved.size() < bytes {
            // The old one goes first, to make room.
            saved.backup = None;
            let size = bytes.next_multiple_of(BACKUP_STEP);
            let new = if_room(driver.timed(|| mapping(driver)?.create_backup(size)))?;
            saved.backup = Some((new.ok_or(Error::HostFull { bytes })?, size));
        }
        if let Some((backup, _)) = saved.backup.as_mut().filter(|_| bytes > 0) {
            // SAFETY: the parts are in order and fit, and the caller promises the rest.
            let copied = if_room(driver.timed(|| unsafe { backup.save(&parts) }))?;
            copied.ok_or(Error::HostFull { bytes })?;
            if self.are_kept {
                log_failure(driver.timed(|| backup.prepare_for_reuse()));
            }
        }
        saved.parts = Some(parts);
        Ok(())
    }

    /// The region is swapped in again. Its backup stays until it is [released](Self::release_spare).
    pub fn finish(&mut self, region: RegionId) {
        self.all.entry(region).or_default().parts = None;
    }

    /// Lets go of the contents of a region that stays swapped out.
    pub fn discard(&mut self, region: RegionId) {
        self.all.insert(region, Saved { backup: None, parts: Some(Vec::new()) });
    }

    pub fn release_spare(&mut self) {
        let spare = self.all.values_mut().filter(|it| it.parts.is_none() && !self.are_kept);
        spare.for_each(|saved| saved.backup = None);
    }
}

impl Saved {
    fn size(&self) -> usize {
        self.backup.as_ref().map_or(0, |(_, size)| *size)
    }

    /// What it holds of `addresses`.
    pub fn parts_in(&self, addresses: &RangeSet<usize>) -> Vec<BackupPart> {
        let mut found = Vec::new();
        for &BackupPart { address, offset, bytes } in self.parts.iter().flatten() {
            let part = address as usize..address as usize + bytes;
            for range in addresses.overlapping(&part) {
                let (start, end) = (range.start.max(part.start), range.end.min(part.end));
                let offset = offset + (start - part.start);
                found.push(BackupPart { address: start as u64, offset, bytes: end - start });
            }
        }
        found
    }

    /// Copies that back.
    ///
    /// # Safety
    ///
    /// As for [`Backups::save`].
    pub unsafe fn restore<B: Backing>(
        &self,
        driver: &Driver<B>,
        addresses: &RangeSet<usize>,
    ) -> backing::Result<()> {
        let wanted = self.parts_in(addresses);
        let Some((backup, _)) = self.backup.as_ref().filter(|_| !wanted.is_empty()) else {
            return Ok(());
        };
        // SAFETY: these are pieces of the parts that it has saved, and the caller promises the rest.
        driver.timed(|| unsafe { backup.restore(&wanted) })
    }
}
