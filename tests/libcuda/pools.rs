//! Stream-ordered pools. A default one is made when it is first asked for, so a library that alters
//! it leaves something held.

use crate::machine::{DEVICES, Machine, NOT_SUPPORTED, Status, require};
use crate::memory::{Kind, Origin, Pool, Region, Storage, devices_in};
use crate::streams::Work;

const RELEASE_THRESHOLD: i32 = 4;
const RESERVED_MEM_CURRENT: i32 = 5;
const USED_MEM_CURRENT: i32 = 7;
const USED_MEM_HIGH: i32 = 8;

fn used(machine: &Machine, pool: u64) -> usize {
    let own = machine.regions.values().filter(|region| region.origin == Origin::Pool(pool));
    own.map(|region| region.bytes.len()).sum()
}

/// What a pool's allocations take, in the blocks of 32 MiB that it reserves.
fn needed(machine: &Machine, pool: u64) -> usize {
    used(machine, pool).next_multiple_of(32 << 20)
}

impl Machine {
    fn add_pool(&mut self, handle: u64, kind: Kind, device: usize) {
        let mut access = [kind == Kind::Managed; DEVICES];
        access[device] = kind != Kind::Pinned;
        let pool = Pool { kind, device, access, threshold: 0, most_reserved: 0, most_used: 0 };
        self.pools.entry(handle).or_insert(pool);
    }

    fn default_pool(&mut self, device: usize) -> u64 {
        let handle = 0x100 + device as u64;
        self.add_pool(handle, Kind::Device, device);
        handle
    }

    fn current_pool(&mut self, device: usize) -> u64 {
        let chosen = self.chosen_pools[device].filter(|pool| self.pools.contains_key(pool));
        chosen.unwrap_or_else(|| self.default_pool(device))
    }

    fn allocate_from(&mut self, pool: u64, len: usize, stream: u64) -> Result<u64, i32> {
        let Pool { kind, device, .. } = self.pools[&pool];
        let origin = match self.stream_mut(stream).capture {
            Some(_) => Origin::Graph,
            None => {
                self.check_uncaptured_pool_call();
                self.eager_stream(stream);
                Origin::Pool(pool)
            }
        };
        let region = Region { kind, origin, device, bytes: Storage::new(len) };
        let address = self.allocate(region, kind != Kind::Device)?;
        let (needed, used) = (needed(self, pool), used(self, pool));
        let Pool { most_reserved, most_used, .. } = self.pools.get_mut(&pool).unwrap();
        (*most_reserved, *most_used) = (needed.max(*most_reserved), used.max(*most_used));
        Ok(address)
    }

    fn allocate_async(&mut self, address: &mut u64, len: usize, stream: u64) -> Status {
        let pool = self.current_pool(self.current());
        *address = if len == 0 { 0 } else { self.allocate_from(pool, len, stream)? };
        Ok(())
    }

    fn free_async(&mut self, address: u64, stream: u64) -> Status {
        let is_graphs = self.regions.get(&address).is_some_and(|r| r.origin == Origin::Graph);
        // A graph keeps its memory here, as it may be launched again.
        if address == 0 || is_graphs {
            return Ok(());
        }
        self.check_uncaptured_pool_call();
        self.eager_stream(stream);
        self.queue(stream, Work::Free(address))
    }
}

driver_calls! { machine;
    fn cuMemPoolCreate(pool: &mut u64, properties: &[i32; 4]) {
        let [allocation, _, location, id] = *properties;
        let (kind, device, since) = match (allocation, location) {
            (1, 1) => (Kind::Device, id as usize, 11020),
            (1, 3) if id == 0 => (Kind::Pinned, 0, 12060),
            (1, 2) => (Kind::Pinned, 0, 13000),
            (2, _) => (Kind::Managed, 0, 13000),
            _ => (Kind::Device, 0, i32::MAX),
        };
        require(machine.version >= since, "a pool that this driver does not have");
        if machine.is("pools-refused") {
            return Err(NOT_SUPPORTED);
        }
        *pool = machine.addresses(1);
        machine.add_pool(*pool, kind, device);
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(pool: &mut u64, device: i32) {
        *pool = machine.default_pool(device as usize);
        Ok(())
    }

    fn cuDeviceGetMemPool(pool: &mut u64, device: i32) {
        *pool = machine.current_pool(device as usize);
        Ok(())
    }

    fn cuDeviceSetMemPool(device: i32, pool: u64) {
        machine.chosen_pools[device as usize] = Some(pool);
        Ok(())
    }

    fn cuMemPoolDestroy(pool: u64) {
        require(machine.pools.remove(&pool).is_some(), "no such pool");
        Ok(())
    }

    fn cuMemPoolSetAccess(pool: u64, access: *const [i32; 3], count: usize) {
        let pool = machine.pools.get_mut(&pool).unwrap();
        devices_in(access, count).for_each(|device| pool.access[device] = true);
        Ok(())
    }

    fn cuMemPoolGetAccess(flags: &mut u32, pool: u64, place: &[i32; 2]) {
        *flags = if machine.pools[&pool].access[place[1] as usize] { 3 } else { 0 };
        Ok(())
    }

    fn cuMemPoolSetAttribute(pool: u64, attribute: i32, value: &usize) {
        let pool = machine.pools.get_mut(&pool).unwrap();
        match attribute {
            RELEASE_THRESHOLD => pool.threshold = *value,
            USED_MEM_HIGH => pool.most_used = *value,
            _ => require(false, "an attribute of a pool that is not expected"),
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: u64, attribute: i32, value: &mut usize) {
        let Pool { threshold, most_reserved, most_used, .. } = machine.pools[&pool];
        match attribute {
            RESERVED_MEM_CURRENT => *value = needed(machine, pool).max(most_reserved.min(threshold)),
            RELEASE_THRESHOLD => *value = threshold,
            USED_MEM_CURRENT => *value = used(machine, pool),
            USED_MEM_HIGH => *value = most_used,
            _ => require(false, "an attribute of a pool that is not expected"),
        }
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: u64, _keep: usize) {
        require(machine.pools.contains_key(&pool), "no such pool");
        Ok(())
    }

    fn cuMemAllocFromPoolAsync(address: &mut u64, len: usize, pool: u64, stream: u64) {
        *address = machine.allocate_from(pool, len, stream)?;
        Ok(())
    }

    fn cuMemAllocAsync(address: &mut u64, len: usize, stream: u64) {
        machine.allocate_async(address, len, stream)
    }

    fn cuMemAllocAsync_ptsz(address: &mut u64, len: usize, stream: u64) {
        machine.allocate_async(address, len, if stream == 0 { 2 } else { stream })
    }

    fn cuMemFreeAsync(address: u64, stream: u64) {
        machine.free_async(address, stream)
    }

    fn cuMemFreeAsync_ptsz(address: u64, stream: u64) {
        machine.free_async(address, if stream == 0 { 2 } else { stream })
    }
}
