//! The simulated device's virtual memory calls, and their rules.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use rangemap::RangeSet;

use super::backup::SimBackup;
use super::machine::{Machine, Region, breach};
use super::{Call, GRANULE, SimDevice, prices};
use crate::backing::{BackingError, Backup, Mapping, Result};

/// A process has 47 bits of addresses.
const MAX_RESERVATION: usize = 1 << 47;

#[derive(Default)]
pub(super) struct VirtualMemory {
    /// The length of each reserved range of addresses, by its start.
    reservations: BTreeMap<u64, usize>,
    /// The chunks by handle. A handle doubles as the chunk's physical address, for finding races.
    chunks: HashMap<u64, PhysicalChunk>,
    /// The sum of the chunks that lie on the host, and of the backups.
    pub host_bytes: usize,
    /// Where graphs may rightly find other memory than they had.
    pub vacated: RangeSet<u64>,
}

struct PhysicalChunk {
    bytes: usize,
    mappings: usize,
    is_on_host: bool,
}

impl VirtualMemory {
    pub fn mappings(&self) -> usize {
        self.chunks.values().map(|chunk| chunk.mappings).sum()
    }

    pub fn reserved_addresses(&self) -> usize {
        self.reservations.values().sum()
    }
}

fn check_size(what: &str, bytes: usize) -> Result<()> {
    if bytes == 0 || !bytes.is_multiple_of(GRANULE) {
        return breach!("{what} of {bytes} bytes, which is not a multiple of the granule");
    }
    Ok(())
}

impl Mapping for SimDevice {
    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        self.call(Call::ReserveAddresses, |machine| {
            check_size("reservation", bytes)?;
            let device = &mut machine.devices[self.ordinal];
            if bytes > MAX_RESERVATION - device.mapped.reserved_addresses() {
                return Err(BackingError::OutOfMemory);
            }
            let address = device.memory.take_addresses(bytes)?;
            device.mapped.reservations.insert(address, bytes);
            device.driver_time += prices::RESERVE_ADDRESSES.of(0);
            Ok(address)
        })
    }

    unsafe fn release_addresses(&self, address: u64, bytes: usize) -> Result<()> {
        self.call(Call::ReleaseAddresses, |machine| {
            let device = &mut machine.devices[self.ordinal];
            if device.mapped.reservations.get(&address) != Some(&bytes) {
                return breach!("release of addresses at {address:#x}, which are no reservation");
            }
            if device.regions.range(address..address + bytes as u64).next().is_some() {
                return breach!("release of addresses at {address:#x} with chunks mapped");
            }
            device.mapped.reservations.remove(&address);
            Ok(())
        })
    }

    fn create_chunk(&self, bytes: usize) -> Result<u64> {
        self.call(Call::CreateChunk, |machine| {
            check_size("chunk", bytes)?;
            let device = &mut machine.devices[self.ordinal];
            let handle = device.memory.allocate(bytes)?;
            device
                .mapped
                .chunks
                .insert(handle, PhysicalChunk { bytes, mappings: 0, is_on_host: false });
            device.driver_time += prices::CREATE_CHUNK.of(bytes);
            Ok(handle)
        })
    }

    fn room_for_host_chunks(&self) -> Result<usize> {
        self.machine.check_process()?;
        if self.options.host_memory == 0 {
            let problem = "the simulated driver cannot map host memory";
            return Err(BackingError::Unavailable(problem.into()));
        }
        Ok(self.options.host_memory - self.host_bytes())
    }

    fn create_host_chunk(&self, bytes: usize) -> Result<u64> {
        self.room_for_host_chunks()?;
        self.call(Call::CreateHostChunk, |machine| {
            check_size("chunk", bytes)?;
            let device = &mut machine.devices[self.ordinal];
            if bytes > self.options.host_memory - device.mapped.host_bytes {
                return Err(BackingError::OutOfMemory);
            }
            let handle = device.memory.take_addresses(bytes)?;
            device
                .mapped
                .chunks
                .insert(handle, PhysicalChunk { bytes, mappings: 0, is_on_host: true });
            device.mapped.host_bytes += bytes;
            device.driver_time += prices::PIN.of(bytes);
            Ok(handle)
        })
    }

    fn create_backup(&self, bytes: usize) -> Result<Box<dyn Backup>> {
        Ok(Box::new(SimBackup::new(self, bytes)?))
    }

    unsafe fn release_chunk(&self, chunk: u64, bytes: usize) -> Result<()> {
        self.call(Call::ReleaseChunk, |machine| {
            let device = &mut machine.devices[self.ordinal];
            let known = device.mapped.chunks.get(&chunk);
            if !known.is_some_and(|known| known.bytes == bytes && known.mappings == 0) {
                let problem = "is mapped, gone or of another size";
                return breach!("release of chunk {chunk:#x}, which {problem}");
            }
            device.filled.remove(chunk..chunk + bytes as u64);
            if device.mapped.chunks.remove(&chunk).is_some_and(|chunk| chunk.is_on_host) {
                device.mapped.host_bytes -= bytes;
                device.driver_time += prices::UNPIN.of(bytes);
            } else {
                device.memory.free(chunk, bytes);
                device.driver_time += prices::RELEASE_CHUNK.of(bytes);
            }
            Ok(())
        })
    }

    unsafe fn map(&self, address: u64, chunk: u64, bytes: usize) -> Result<()> {
        self.call(Call::Map, |machine| {
            let device = &mut machine.devices[self.ordinal];
            let end = address.saturating_add(bytes as u64);
            let reservation = device.mapped.reservations.range(..=address).next_back();
            let reserved = reservation.is_some_and(|(start, length)| end <= start + *length as u64);
            if !reserved || !address.is_multiple_of(GRANULE as u64) {
                return breach!("mapping at {address:#x}, which is not reserved or not aligned");
            }
            let before = device.regions.range(..end).next_back();
            if before.is_some_and(|(start, region)| start + region.bytes as u64 > address) {
                return breach!("mapping at {address:#x} over another");
            }
            let Some(whole) = device.mapped.chunks.get_mut(&chunk).filter(|c| c.bytes == bytes)
            else {
                return breach!("mapping of {bytes} bytes of {chunk:#x}, which is no whole chunk");
            };
            whole.mappings += 1;
            let region = Region { bytes, chunk: Some(chunk), ..Region::default() };
            device.regions.insert(address, region);
            let price = prices::MAP.of(bytes);
            device.driver_time += price;
            if let Some(time) = &mut device.program_time {
                *time = time.saturating_add(device.mapping_time.saturating_sub(price));
            }
            Ok(())
        })
    }

    unsafe fn vacate(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.unmap(address, bytes) }?;
        self.with_state(|device| device.mapped.vacated.insert(address..address + bytes as u64));
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        self.call(Call::Unmap, |Machine { devices, queues, .. }| {
            let device = &mut devices[self.ordinal];
            let region = device.regions.get(&address).filter(|region| region.bytes == bytes);
            let Some(Region { chunk: Some(chunk), users, .. }) = region else {
                return breach!("unmapping of {bytes} bytes at {address:#x}, which is no mapping");
            };
            if !users.iter().all(|work| queues.is_done(work)) {
                return breach!("unmapping of {address:#x} while queued work uses it");
            }
            device.mapped.chunks.entry(*chunk).and_modify(|chunk| chunk.mappings -= 1);
            device.regions.remove(&address);
            device.driver_time += prices::UNMAP.of(bytes);
            Ok(())
        })
    }
}
