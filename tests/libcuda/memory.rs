//! Plain allocations, who may reach an address, and what the driver says of one.

use std::ptr;

use crate::machine::{
    CAPACITY, DEVICES, INVALID_VALUE, Machine, NOT_INITIALIZED, NOT_SUPPORTED, OUT_OF_MEMORY,
    Status, context_of, require,
};
pub use crate::storage::{Bytes, Storage};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Managed,
    Pinned,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Plain,
    /// Pinned for its own context alone.
    Unportable,
    Pool(u64),
    /// Allocated in a capture.
    Graph,
    /// With the devices that were given access.
    Mapped([bool; DEVICES]),
}

pub struct Pool {
    pub kind: Kind,
    pub device: usize,
    pub access: [bool; DEVICES],
    /// How much of the most that it has reserved it keeps.
    pub threshold: usize,
    pub most_reserved: usize,
    pub most_used: usize,
}

pub struct Region {
    pub kind: Kind,
    pub origin: Origin,
    pub device: usize,
    pub bytes: Bytes,
}

impl Machine {
    pub fn free_bytes(&self, device: usize) -> usize {
        CAPACITY.saturating_sub(self.used_bytes(device) + crate::sharing::used_by_others(device))
    }

    pub fn used_bytes(&self, device: usize) -> usize {
        let takes = |r: &&Region| r.kind == Kind::Device && !matches!(r.origin, Origin::Mapped(_));
        let regions = self.regions.values().filter(takes).map(|r| (r.device, r.bytes.len()));
        let chunks = self.chunks.values().filter_map(|(on, bytes)| Some(((*on)?, bytes.len())));
        let all = regions.chain(chunks);
        all.filter(|(on, _)| *on == device).map(|(_, len)| len).sum()
    }

    /// The device's address of new memory, which is the CPU's too if `shared`.
    pub fn allocate(&mut self, region: Region, shared: bool) -> Result<u64, i32> {
        if region.kind == Kind::Device && region.bytes.len() > self.free_bytes(region.device) {
            self.count("refusal");
            return Err(OUT_OF_MEMORY);
        }
        let address =
            if shared { region.bytes.start as u64 } else { self.addresses(region.bytes.len()) };
        self.regions.insert(address, region);
        Ok(address)
    }

    fn allocate_plain(
        &mut self,
        kind: Kind,
        origin: Origin,
        len: usize,
        shared: bool,
    ) -> Result<u64, i32> {
        let device = self.current();
        self.allocate(Region { kind, origin, device, bytes: Storage::new(len) }, shared)
    }

    fn free_plain(&mut self, address: u64, pinned: bool) -> Status {
        self.synchronize(self.current());
        let region = self.regions.remove(&address);
        let fits = |r: Region| {
            matches!(r.origin, Origin::Plain | Origin::Unportable)
                && pinned == (r.kind == Kind::Pinned)
        };
        require(region.is_some_and(fits), "a free of what that call did not allocate");
        Ok(())
    }

    pub fn region(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes.len() as u64).then_some((start, region))
    }

    /// The device's address for what may be the CPU's.
    pub fn on_device(&self, address: u64) -> u64 {
        let mut pinned = self.regions.iter().filter(|(_, region)| region.kind == Kind::Pinned);
        let found = pinned.find_map(|(start, region)| {
            let offset = address.checked_sub(region.bytes.start as u64)?;
            (offset < region.bytes.len() as u64).then_some(start + offset)
        });
        found.unwrap_or(address)
    }

    /// Calls `visit` with each piece of the memory, as work on `device` finds it.
    pub fn visit(&self, device: usize, address: u64, len: usize, mut visit: impl FnMut(&mut [u8])) {
        let (mut at, end) = (address, address + len as u64);
        while at < end {
            require(self.region(at).is_some(), "work on memory that is not allocated");
            let (start, region) = self.region(at).unwrap();
            let reachable = match (region.origin, region.kind) {
                (Origin::Mapped(access), _) => access[device],
                (Origin::Pool(pool), _) => self.pools[&pool].access[device],
                (Origin::Unportable, _) => region.device == device,
                (_, Kind::Device) => region.device == device || self.peer_enabled[device],
                _ => true,
            };
            require(reachable, "work on memory that its device has no access to");
            let stop = end.min(start + region.bytes.len() as u64);
            let piece =
                ptr::with_exposed_provenance_mut(region.bytes.start + (at - start) as usize);
            // SAFETY: the piece lies in the storage. A test that touches it meanwhile has a bug.
            visit(unsafe { std::slice::from_raw_parts_mut(piece, (stop - at) as usize) });
            at = stop;
        }
    }

    fn hint(&mut self, address: u64, what: String) -> Status {
        self.current();
        let managed = self.region(address).is_some_and(|(_, region)| region.kind == Kind::Managed);
        require(managed, "a hint for memory that is not managed");
        self.count(&what);
        Ok(())
    }

    /// An attribute's value, and its size.
    fn pointer_attribute(&self, address: u64, attribute: i32) -> (u64, usize) {
        let on_device = self.on_device(address);
        let size = if matches!(attribute, 2 | 6 | 8..=10) { 4 } else { 8 };
        let Some((start, region)) = self.region(on_device) else {
            return (if attribute == 9 { -2_i64 as u64 } else { 0 }, size);
        };
        let reservation = self.reservations.range(..=address).next_back();
        let (start, len) = match (region.origin, reservation) {
            (Origin::Mapped(_), Some((start, len))) => (*start, *len),
            _ => (start, region.bytes.len()),
        };
        let in_host_pool = matches!((region.origin, region.kind), (Origin::Pool(_), Kind::Pinned));
        let value = match attribute {
            1 if matches!(region.origin, Origin::Pool(_) | Origin::Mapped(_)) => 0,
            1 => context_of(region.device) as u64,
            2 if region.kind == Kind::Pinned => 1,
            2 => 2,
            11 if in_host_pool => 0,
            3 => on_device,
            6 => 0,
            7 => region.bytes.start as u64,
            10 => (region.origin == Origin::Plain).into(),
            14 => matches!(region.origin, Origin::Mapped(_)).into(),
            8 => (region.kind == Kind::Managed).into(),
            9 => region.device as u64,
            11 => start,
            12 => len as u64,
            _ => panic!("no pointer attribute {attribute} is expected"),
        };
        (value, size)
    }
}

driver_calls! { machine;
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        // As when the page cache has the rest, which allocations can still take.
        let most = if machine.is("little-free") { 16 << 20 } else { CAPACITY };
        (*free, *total) = (machine.free_bytes(machine.current()).min(most), CAPACITY);
        Ok(())
    }

    fn cuMemAlloc_v2(address: &mut u64, len: usize) {
        *address = machine.allocate_plain(Kind::Device, Origin::Plain, len, false)?;
        Ok(())
    }

    fn cuMemAllocManaged(address: &mut u64, len: usize, flags: u32) {
        require(flags == 1, "managed memory that not every stream may use");
        require(!machine.is("no-concurrent-access"), "managed memory that could crash the CPU");
        *address = machine.allocate_plain(Kind::Managed, Origin::Plain, len, true)?;
        Ok(())
    }

    fn cuMemHostAlloc(pointer: &mut usize, len: usize, flags: u32) {
        let origin = if flags & 1 == 0 { Origin::Unportable } else { Origin::Plain };
        // The device sees write-combined memory at an address of its own.
        let address = machine.allocate_plain(Kind::Pinned, origin, len, flags & 4 == 0)?;
        *pointer = machine.regions[&address].bytes.start;
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(address: &mut u64, pointer: u64, _flags: u32) {
        *address = machine.on_device(pointer);
        Ok(())
    }

    // Copies treat such memory as they do any of the host's.
    fn cuMemHostRegister_v2(_pointer: usize, _len: usize, _flags: u32) {
        machine.count("pinned in place");
        Ok(())
    }

    fn cuMemHostUnregister(_pointer: usize) {
        machine.count("unpinned");
        Ok(())
    }

    fn cuMemFree_v2(address: u64) {
        machine.free_plain(address, false)
    }

    fn cuMemFreeHost(pointer: u64) {
        require(pointer < 1 << 60, "a free of pinned memory by the device's address");
        machine.free_plain(machine.on_device(pointer), true)
    }

    fn cuMemAdvise(address: u64, _len: usize, advice: i32, device: i32) {
        if machine.region(address).is_some_and(|(_, r)| matches!(r.origin, Origin::Pool(_))) {
            return Err(NOT_SUPPORTED);
        }
        machine.hint(address, format!("advice {advice} for {device}"))
    }

    fn cuMemPrefetchAsync(address: u64, _len: usize, device: i32, stream: u64) {
        machine.eager_stream(stream);
        machine.hint(address, format!("prefetch to {device}"))
    }

    fn cuMemGetAddressRange_v2(start: &mut u64, len: &mut usize, address: u64) {
        machine.current();
        let (found, region) = machine.region(address).ok_or(INVALID_VALUE)?;
        (*start, *len) = (found, region.bytes.len());
        Ok(())
    }

    fn cuPointerGetAttribute(place: *mut u8, name: i32, address: u64) {
        machine.region(address).ok_or(INVALID_VALUE)?;
        let (value, size) = machine.pointer_attribute(address, name);
        // SAFETY: the place has the size of the attribute.
        unsafe { place.copy_from(value.to_le_bytes().as_ptr(), size) };
        Ok(())
    }

    fn cuPointerSetAttribute(_value: usize, _name: i32, address: u64) {
        let (_, region) = machine.region(address).ok_or(INVALID_VALUE)?;
        if matches!(region.origin, Origin::Mapped(_)) { Err(NOT_SUPPORTED) } else { Ok(()) }
    }

    fn cuPointerGetAttributes(count: u32, names: *const i32, places: *const *mut u8, address: u64) {
        for index in 0..count as usize {
            // SAFETY: both arrays have `count` entries, and each place the size of its attribute.
            unsafe {
                let (value, size) = machine.pointer_attribute(address, names.add(index).read());
                places.add(index).read().copy_from(value.to_le_bytes().as_ptr(), size);
            }
        }
        if machine.started { Ok(()) } else { Err(NOT_INITIALIZED) }
    }
}

/// `CUmemAccessDesc`: the type of location, the device, and the flags.
pub fn devices_in(access: *const [i32; 3], count: usize) -> impl Iterator<Item = usize> {
    // SAFETY: the caller passes that many.
    let all = unsafe { std::slice::from_raw_parts(access, count) }.to_vec();
    all.into_iter().map(|[kind, device, flags]| {
        require((kind, flags) == (1, 3), "access that is not a device's, to read and write");
        device as usize
    })
}
