//! The simulated device's backups. Like the device, they keep only what fills have set.

use std::ops::Range;

use rangemap::RangeMap;

use super::machine::{Machine, breach};
use super::{Call, SimDevice, prices};
use crate::backing::{BackingError, Backup, BackupPart, Result};

pub(super) struct SimBackup {
    device: SimDevice,
    bytes: usize,
    /// By offset.
    filled: RangeMap<u64, u8>,
}

impl SimBackup {
    pub fn new(device: &SimDevice, bytes: usize) -> Result<Self> {
        device.call(Call::CreateBackup, |machine| {
            let host_bytes = &mut machine.devices[device.ordinal].mapped.host_bytes;
            if bytes > device.options.host_memory - *host_bytes {
                return Err(BackingError::OutOfMemory);
            }
            *host_bytes += bytes;
            Ok(Self { device: device.clone(), bytes, filled: RangeMap::new() })
        })
    }

    /// The physical bytes of the parts, each with its offset. It charges for their copy.
    fn pieces(
        &self,
        machine: &mut Machine,
        parts: &[BackupPart],
    ) -> Result<Vec<(Range<u64>, u64)>> {
        let (ordinal, mut pieces, mut end) = (self.device.ordinal, Vec::new(), 0);
        for &BackupPart { address, mut offset, bytes } in parts {
            if offset < end || bytes == 0 || offset + bytes > self.bytes {
                return breach!(
                    "a copy of {bytes} bytes at {offset} of a backup, which is misplaced"
                );
            }
            end = offset + bytes;
            for (_, physical) in machine.extents(ordinal, address, bytes)? {
                if machine.devices[ordinal].accesses.is_busy(&machine.queues, physical.clone()) {
                    return breach!(
                        "a backup races with queued work for the memory at {address:#x}"
                    );
                }
                let len = (physical.end - physical.start) as usize;
                pieces.push((physical, offset as u64));
                offset += len;
            }
            machine.devices[ordinal].driver_time += prices::BACK_UP.of(bytes);
        }
        Ok(pieces)
    }
}

/// Makes `target` from `to` on what `source` is in `from`.
fn copy(source: &RangeMap<u64, u8>, from: Range<u64>, target: &mut RangeMap<u64, u8>, to: u64) {
    let moved = |at: u64| at.clamp(from.start, from.end) - from.start + to;
    target.remove(to..moved(from.end));
    for (range, value) in source.overlapping(&from) {
        target.insert(moved(range.start)..moved(range.end), *value);
    }
}

impl Backup for SimBackup {
    unsafe fn save(&mut self, parts: &[BackupPart]) -> Result<()> {
        self.device.clone().call(Call::Save, |machine| {
            for (physical, offset) in self.pieces(machine, parts)? {
                let filled = &machine.devices[self.device.ordinal].filled;
                copy(filled, physical, &mut self.filled, offset);
            }
            Ok(())
        })
    }

    unsafe fn restore(&self, parts: &[BackupPart]) -> Result<()> {
        self.device.call(Call::Restore, |machine| {
            for (physical, offset) in self.pieces(machine, parts)? {
                let saved = offset..offset + (physical.end - physical.start);
                let filled = &mut machine.devices[self.device.ordinal].filled;
                copy(&self.filled, saved, filled, physical.start);
            }
            Ok(())
        })
    }
}

impl Drop for SimBackup {
    fn drop(&mut self) {
        self.device.with_state(|device| device.mapped.host_bytes -= self.bytes);
    }
}
