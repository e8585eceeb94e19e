//! Virtual memory management.

use std::sync::Arc;

use crate::machine::{DEVICES, INVALID_VALUE, Machine, NOT_SUPPORTED, OUT_OF_MEMORY, require};
use crate::memory::{Kind, Origin, Region, Storage, devices_in};

const NOT_PERMITTED: i32 = 800;

/// The device that a `CUmemAllocationProp` names, or `None` for the host.
fn place(machine: &Machine, properties: &[i32; 8]) -> Result<Option<usize>, i32> {
    let for_rdma = properties[6].to_ne_bytes()[1] != 0;
    match *properties {
        [1, 1, 1, ..] if machine.is("refuses-exportable") => Err(NOT_SUPPORTED),
        [1, 9, 1, ..] if !machine.is("fabric") => Err(NOT_PERMITTED),
        [1, 0 | 1 | 9, 1, device, ..] => {
            let is_right = for_rdma == machine.is("rdma") || machine.is("wsl");
            require(is_right, "a chunk that is not as the network needs it");
            Ok(Some(device as usize))
        }
        [1, 0, 3, ..] if machine.version < 12020 || machine.is("no-host-chunks") => {
            Err(INVALID_VALUE)
        }
        [1, 0, 3, node, ..] => {
            let nearest = if machine.is("numa") { machine.current() + 1 } else { 0 };
            require(node as usize == nearest, "a host chunk on a far node, or on none");
            require(!for_rdma, "a host chunk for a network card");
            Ok(None)
        }
        _ => Err(INVALID_VALUE),
    }
}

driver_calls! { machine;
    fn cuMemGetAllocationGranularity(bytes: &mut usize, properties: &[i32; 8], _which: i32) {
        let is_coarse = place(machine, properties)?.is_none() && machine.is("coarse-host-chunks");
        *bytes = if is_coarse { 512 << 20 } else { 2 << 20 };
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

    fn cuMemCreate(chunk: &mut u64, len: usize, properties: &[i32; 8], _flags: u64) {
        let device = place(machine, properties)?;
        if device.is_some_and(|device| len > machine.free_bytes(device)) {
            machine.count("refusal");
            return Err(OUT_OF_MEMORY);
        }
        *chunk = machine.addresses(1);
        machine.chunks.insert(*chunk, (device, Storage::for_chunk(len)));
        // WSL 2 makes a chunk for a network card, and then opens it to no device.
        let for_rdma = properties[6].to_ne_bytes()[1] != 0;
        if (for_rdma && machine.is("wsl")) || machine.is("refuses-access") {
            machine.closed_chunks.push(Arc::downgrade(&machine.chunks[chunk].1));
        }
        machine.handle_types.insert(*chunk, properties[1]);
        machine.count(if device.is_some() { "device chunk" } else { "host chunk" });
        Ok(())
    }

    fn cuMemRelease(chunk: u64) {
        require(machine.chunks.remove(&chunk).is_some(), "no such chunk");
        machine.handle_types.remove(&chunk);
        Ok(())
    }

    fn cuMemMap(address: u64, len: usize, _offset: usize, chunk: u64, _flags: u64) {
        let (device, bytes) = machine.chunks[&chunk].clone();
        require(bytes.len() == len, "a mapping of part of a chunk");
        let origin = Origin::Mapped([false; DEVICES]);
        let kind = if device.is_some() { Kind::Device } else { Kind::Pinned };
        let device = device.unwrap_or_else(|| machine.current());
        machine.regions.insert(address, Region { kind, origin, device, bytes });
        Ok(())
    }

    fn cuMemSetAccess(address: u64, len: usize, access: *const [i32; 3], count: usize) {
        let region = machine.regions.get_mut(&address).filter(|region| region.bytes.len() == len);
        let Some(Region { origin: Origin::Mapped(granted), bytes, .. }) = region else {
            require(false, "access to what is no mapping");
            unreachable!()
        };
        if machine.closed_chunks.iter().any(|closed| closed.as_ptr() == Arc::as_ptr(bytes)) {
            return Err(NOT_SUPPORTED);
        }
        devices_in(access, count).for_each(|device| granted[device] = true);
        Ok(())
    }

    fn cuMemUnmap(address: u64, _len: usize) {
        require(machine.regions.remove(&address).is_some(), "no such mapping");
        Ok(())
    }
}
