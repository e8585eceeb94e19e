//! Stream-ordered pools. There are no default ones, so nothing can alter those.

use crate::machine::{DEVICES, Machine, NOT_SUPPORTED, require};
use crate::memory::{Kind, Origin, Pool, Region, Storage, devices_in};
use crate::streams::Work;

const RELEASE_THRESHOLD: i32 = 4;
const RESERVED_MEM_CURRENT: i32 = 5;

/// What a pool's allocations take, in the blocks of 32 MiB that it reserves.
fn needed(machine: &Machine, pool: u64) -> usize {
    let own = machine.regions.values().filter(|region| region.origin == Origin::Pool(pool));
    own.map(|region| region.bytes.len()).sum::<usize>().next_multiple_of(32 << 20)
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
        let mut access = [kind == Kind::Managed; DEVICES];
        access[device] = kind != Kind::Pinned;
        *pool = machine.addresses(1);
        machine.pools.insert(*pool, Pool { kind, device, access, threshold: 0, most_reserved: 0 });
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

    fn cuMemPoolSetAttribute(pool: u64, attribute: i32, value: &usize) {
        require(attribute == RELEASE_THRESHOLD, "an attribute of a pool that is not expected");
        machine.pools.get_mut(&pool).unwrap().threshold = *value;
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: u64, attribute: i32, value: &mut usize) {
        require(attribute == RESERVED_MEM_CURRENT, "an attribute of a pool that is not expected");
        let Pool { threshold, most_reserved, .. } = machine.pools[&pool];
        *value = needed(machine, pool).max(most_reserved.min(threshold));
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: u64, _keep: usize) {
        require(machine.pools.contains_key(&pool), "no such pool");
        Ok(())
    }

    fn cuMemAllocFromPoolAsync(address: &mut u64, len: usize, pool: u64, stream: u64) {
        machine.eager_stream(stream);
        let Pool { kind, device, .. } = machine.pools[&pool];
        let region = Region { kind, origin: Origin::Pool(pool), device, bytes: Storage::new(len) };
        *address = machine.allocate(region, kind != Kind::Device)?;
        let needed = needed(machine, pool);
        let most = &mut machine.pools.get_mut(&pool).unwrap().most_reserved;
        *most = needed.max(*most);
        Ok(())
    }

    fn cuMemFreeAsync(address: u64, stream: u64) {
        machine.eager_stream(stream);
        machine.queue(stream, Work::Free(address))
    }
}
