//! Stream-ordered pools. There are no default ones, so nothing can alter those.

use crate::machine::{DEVICES, NOT_SUPPORTED, require};
use crate::memory::{Kind, Origin, Pool, Region, Storage, devices_in};
use crate::streams::Work;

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
        machine.pools.insert(*pool, Pool { kind, device, access });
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

    fn cuMemPoolTrimTo(pool: u64, _keep: usize) {
        require(machine.pools.contains_key(&pool), "no such pool");
        Ok(())
    }

    fn cuMemAllocFromPoolAsync(address: &mut u64, len: usize, pool: u64, stream: u64) {
        machine.eager_stream(stream);
        let Pool { kind, device, .. } = machine.pools[&pool];
        let region = Region { kind, origin: Origin::Pool(pool), device, bytes: Storage::new(len) };
        *address = machine.allocate(region, kind != Kind::Device)?;
        Ok(())
    }

    fn cuMemFreeAsync(address: u64, stream: u64) {
        machine.eager_stream(stream);
        machine.queue(stream, Work::Free(address))
    }
}
