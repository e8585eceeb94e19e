//! Virtual memory management.

use crate::machine::{DEVICES, OUT_OF_MEMORY, require};
use crate::memory::{Kind, Origin, Region, Storage, devices_in};

driver_calls! { machine;
    fn cuMemGetAllocationGranularity(bytes: &mut usize, _properties: &[i32; 4], _which: i32) {
        *bytes = 2 << 20;
        Ok(())
    }

    fn cuMemAddressReserve(start: &mut u64, len: usize, _align: usize, _near: u64, _flags: u64) {
        *start = machine.addresses(len);
        machine.reservations.insert(*start, len);
        Ok(())
    }

    fn cuMemAddressFree(start: u64, len: usize) {
        require(machine.reservations.remove(&start) == Some(len), "no such reservation");
        Ok(())
    }

    fn cuMemCreate(chunk: &mut u64, len: usize, properties: &[i32; 4], _flags: u64) {
        let [1, _, 1, device] = *properties else { panic!("a chunk off the device") };
        if len > machine.free_bytes(device as usize) {
            machine.count("refusal");
            return Err(OUT_OF_MEMORY);
        }
        *chunk = machine.addresses(1);
        machine.chunks.insert(*chunk, (device as usize, Storage::new(len)));
        Ok(())
    }

    fn cuMemRelease(chunk: u64) {
        require(machine.chunks.remove(&chunk).is_some(), "no such chunk");
        Ok(())
    }

    fn cuMemMap(address: u64, len: usize, _offset: usize, chunk: u64, _flags: u64) {
        let (device, bytes) = machine.chunks[&chunk].clone();
        require(bytes.len() == len, "a mapping of part of a chunk");
        let origin = Origin::Mapped([false; DEVICES]);
        machine.regions.insert(address, Region { kind: Kind::Device, origin, device, bytes });
        Ok(())
    }

    fn cuMemSetAccess(address: u64, len: usize, access: *const [i32; 3], count: usize) {
        let region = machine.regions.get_mut(&address).filter(|region| region.bytes.len() == len);
        let Some(Region { origin: Origin::Mapped(granted), .. }) = region else {
            require(false, "access to what is no mapping");
            unreachable!()
        };
        devices_in(access, count).for_each(|device| granted[device] = true);
        Ok(())
    }

    fn cuMemUnmap(address: u64, _len: usize) {
        require(machine.regions.remove(&address).is_some(), "no such mapping");
        Ok(())
    }
}
