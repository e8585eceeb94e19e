//! The state of a simulated machine, and the rules of its memory calls.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use hashbrown::HashMap;
use rangemap::RangeMap;
use smallvec::SmallVec;

use super::accesses::Accesses;
use super::capture::{Captures, GraphNode};
use super::contents::Contents;
use super::fault::{Call, Fault};
use super::mapping::VirtualMemory;
use super::memory::PhysicalMemory;
use super::notices::Ties;
use super::queues::{Step, WorkQueues};
use super::{MAX_CAPACITY, SimOptions, SimStream, prices};
use crate::backing::{Advice, BackingError, Location, MemoryKind, Result};
use crate::sync::Arc;

const MAX_BREACHES: usize = 100;

#[derive(Default)]
pub(super) struct Machine {
    pub devices: Vec<DeviceState>,
    pub queues: WorkQueues,
    pub captures: Captures,
    pub ties: Ties,
}

/// What lies behind a range of addresses: for each region that the range touches, the region's
/// start and the physical bytes.
pub(super) type Extents = SmallVec<[(u64, Range<u64>); 2]>;

#[derive(Default)]
pub(super) struct DeviceState {
    pub options: SimOptions,
    pub memory: PhysicalMemory,
    /// The addresses that work may touch, by their start.
    pub regions: BTreeMap<u64, Region>,
    pub mapped: VirtualMemory,
    pub accesses: Accesses,
    /// The physical bytes that a fill has set and no work has written since.
    pub filled: RangeMap<u64, u8>,
    lost: Option<BackingError>,
    /// The bytes of the allocations that work has touched.
    pub touched: usize,
    pub faults: Vec<Fault>,
    pub hook: Option<Arc<dyn Fn(Call) + Send + Sync>>,
    pub calls: HashMap<Call, u64>,
    pub driver_time: Duration,
    /// The time outside the driver, once the program has said that any has passed.
    pub program_time: Option<Duration>,
    /// How many of the next bounded waits take time, and how long each.
    pub slow_waits: (u32, Duration),
    /// The least time that a mapping takes by the clock.
    pub mapping_time: Duration,
    pub breaches: Vec<String>,
}

/// One allocation, or one mapping of a chunk.
#[derive(Default)]
pub(super) struct Region {
    pub bytes: usize,
    /// The handle of the chunk behind it; `None` for an allocation.
    pub chunk: Option<u64>,
    /// The work that has used these addresses.
    pub users: Users,
    pub touched: bool,
    pub contents: Contents,
    pub prefetched: Option<Location>,
    pub advice: Vec<Advice>,
}

/// The last work of each stream on a region.
#[derive(Default)]
pub(super) struct Users(BTreeMap<usize, u64>);

impl Users {
    /// Now and then it forgets finished work, so that past streams take no memory.
    pub fn add(&mut self, work: Step, queues: &WorkQueues) {
        if self.0.insert(work.stream, work.tick).is_none() && self.0.len().is_power_of_two() {
            self.0.retain(|&stream, &mut tick| !queues.is_done(Step { stream, tick }));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Step> {
        self.0.iter().map(|(&stream, &tick)| Step { stream, tick })
    }
}

/// The error for a broken rule: for what would be undefined behaviour on a GPU.
macro_rules! breach {
    ($($rule:tt)+) => { Err($crate::backing::BackingError::Failed(format!($($rule)+))) };
}
pub(super) use breach;

impl DeviceState {
    /// Counts a call, and fails it if a fault strikes or the device is lost.
    pub fn begin(&mut self, call: Call) -> Result<()> {
        *self.calls.entry(call).or_default() += 1;
        // Every fault sees the call, so that each keeps its own count.
        let struck = self.faults.iter_mut().filter_map(|fault| fault.strike(call));
        let error = self.lost.clone().or(struck.reduce(|first, _| first));
        self.lost = error.clone().filter(|error| matches!(error, BackingError::Lost(_)));
        error.map_or(Ok(()), Err)
    }

    /// The allocation that holds all of these bytes, and its start.
    pub fn allocation(&mut self, address: u64, bytes: usize) -> Option<(u64, &mut Region)> {
        let (&start, region) = self.regions.range_mut(..=address).next_back()?;
        let holds = address.checked_add(bytes as u64)? <= start + region.bytes as u64;
        (holds && region.chunk.is_none()).then_some((start, region))
    }

    pub fn region_at(&mut self, address: u64) -> Option<&mut Region> {
        Some(self.allocation(address, 1)?.1)
    }

    pub fn managed_region(&mut self, at: u64, bytes: usize) -> Result<&mut Region> {
        let managed = self.options.memory == MemoryKind::Managed;
        match self.allocation(at, bytes) {
            Some((_, region)) if managed => Ok(region),
            _ => breach!("a hint for {bytes} bytes at {at:#x}, which are not managed memory"),
        }
    }

    /// Keeps the breach, if `outcome` is one.
    pub fn note<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(BackingError::Failed(rule)) = &outcome
            && self.breaches.len() < MAX_BREACHES
        {
            self.breaches.push(rule.clone());
        }
        outcome
    }
}

impl Machine {
    pub fn add_device(&mut self, options: SimOptions) -> usize {
        let ordinal = self.devices.len();
        let room = match options.memory {
            MemoryKind::Managed => MAX_CAPACITY,
            _ => options.capacity,
        };
        let memory = PhysicalMemory::new(room, ((ordinal as u64 % 128) << 56) + (1 << 40));
        self.devices.push(DeviceState { memory, options, ..DeviceState::default() });
        ordinal
    }

    /// Whether the streams of device `user` can use the memory of device `owner`.
    pub fn reaches(&self, user: usize, owner: usize) -> bool {
        user == owner || self.devices[owner].options.memory != MemoryKind::Device
    }

    pub fn synchronize(&mut self, ordinal: usize) {
        for user in 0..self.devices.len() {
            if self.reaches(user, ordinal) {
                self.queues.finish_device(user);
            }
        }
        if !self.queues.stalls.any() {
            self.devices[ordinal].accesses.clear();
        }
    }

    /// Refuses a host wait for all the streams that reach this memory, if it would never end.
    pub fn check_unstalled(&self, ordinal: usize) -> Result<()> {
        if !self.queues.stalls.any() {
            return Ok(());
        }
        let users = (0..self.devices.len()).filter(|user| self.reaches(*user, ordinal));
        let mut ends = users.flat_map(|user| self.queues.ends(user));
        ends.try_for_each(|end| self.queues.stalls.check_host_wait(end))
    }

    /// Like `synchronize`, for a call that cannot return before all the work is done.
    pub fn wait_for_all(&mut self, ordinal: usize) -> Result<()> {
        self.check_unstalled(ordinal).map(|()| self.synchronize(ordinal))
    }

    /// A step behind the work of all the streams that reach this memory.
    pub fn end_of_all(&mut self, ordinal: usize) -> Step {
        let users = (0..self.devices.len()).filter(|user| self.reaches(*user, ordinal));
        let users: SmallVec<[usize; 8]> = users.collect();
        self.queues.end_of_all(ordinal, users.into_iter())
    }

    pub fn allocate(&mut self, ordinal: usize, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return breach!("allocation of zero bytes");
        }
        let device = &mut self.devices[ordinal];
        let address = device.memory.allocate(bytes)?;
        device.regions.insert(address, Region { bytes, ..Region::default() });
        let price = if device.options.memory.is_on_host() { prices::PIN } else { prices::ALLOCATE };
        device.driver_time += price.of(bytes);
        Ok(address)
    }

    /// Frees an allocation: in the order of `stream` if there is one, and else at once.
    pub fn free(
        &mut self,
        ordinal: usize,
        address: u64,
        bytes: usize,
        stream: Option<usize>,
    ) -> Result<()> {
        if self.devices[ordinal].options.free_waits {
            self.check_unstalled(ordinal)?;
        }
        let device = &mut self.devices[ordinal];
        let is_whole = |region: &&Region| region.bytes == bytes && region.chunk.is_none();
        let Some(region) = device.regions.get(&address).filter(is_whole) else {
            return breach!("free of {bytes} bytes at {address:#x}, which is no allocation");
        };
        let in_time = match stream {
            Some(stream) => {
                let mut past = self.queues.past(stream);
                region.users.iter().all(|work| past.includes(work))
            }
            None => {
                device.options.free_waits
                    || region.users.iter().all(|work| self.queues.is_done(work))
            }
        };
        if !in_time {
            return breach!("free of {address:#x} while queued work uses it");
        }
        device.touched -= if region.touched { bytes } else { 0 };
        device.regions.remove(&address);
        device.memory.free(address, bytes);
        device.filled.remove(address..address + bytes as u64);
        if stream.is_some() {
            // The driver keeps these bytes from other streams until the free has taken place.
            device.accesses.forget(address..address + bytes as u64);
        }
        let price = if device.options.memory.is_on_host() { prices::UNPIN } else { prices::FREE };
        device.driver_time += price.of(bytes);
        if device.options.free_waits {
            self.synchronize(ordinal);
        }
        Ok(())
    }

    /// The device whose memory a stream of device `ordinal` finds at `address`.
    fn owner(&self, ordinal: usize, address: u64) -> usize {
        // An address has its device in the top byte.
        let owner = Some((address >> 56) as usize)
            .filter(|owner| *owner < self.devices.len() && self.reaches(ordinal, *owner))
            .filter(|owner| *owner != ordinal % 128);
        owner.unwrap_or(ordinal)
    }

    pub fn extents(&self, ordinal: usize, address: u64, bytes: usize) -> Result<Extents> {
        let (regions, mut extents) =
            (&self.devices[self.owner(ordinal, address)].regions, Extents::new());
        let (mut at, end) = (address, address.saturating_add(bytes as u64));
        while at < end {
            let region = regions.range(..=at).next_back();
            // Work may span mappings that lie side by side, but not allocations that happen to.
            let covers = |start: u64, region: &Region| match region.chunk {
                Some(_) => at < start + region.bytes as u64,
                None => start <= address && end <= start + region.bytes as u64,
            };
            let Some((&start, region)) = region.filter(|(start, region)| covers(**start, region))
            else {
                return breach!("work on the memory at {at:#x}, which is not allocated");
            };
            let (stop, physical) =
                (end.min(start + region.bytes as u64), region.chunk.unwrap_or(start));
            extents.push((start, physical + (at - start)..physical + (stop - start)));
            at = stop;
        }
        Ok(extents)
    }

    pub fn launch(
        &mut self,
        on: &SimStream,
        address: u64,
        bytes: usize,
        writes: bool,
    ) -> Result<()> {
        let (ordinal, stream) = (on.device.ordinal, on.id);
        self.queues.check_alive(stream)?;
        let extents = self.extents(ordinal, address, bytes)?;
        if self.captures.id(stream).is_some() {
            return self.captures.add(stream, GraphNode { address, bytes, writes, extents });
        }
        let owner = self.owner(ordinal, address);
        let DeviceState { regions, accesses, touched, filled, .. } = &mut self.devices[owner];
        let mut past = self.queues.past(stream);
        for (_, physical) in &extents {
            if let Some(other) = accesses.clash(&mut past, physical.clone(), writes) {
                let other = other.stream;
                return breach!("streams {stream} and {other} race for the memory at {address:#x}");
            }
        }
        let work = self.queues.enqueue(stream);
        for (start, physical) in extents {
            regions.entry(start).and_modify(|region| {
                region.users.add(work, &self.queues);
                if region.chunk.is_none() && !std::mem::replace(&mut region.touched, true) {
                    *touched += region.bytes;
                }
            });
            if writes && !filled.is_empty() {
                filled.remove(physical.clone());
            }
            accesses.note(&self.queues, physical, work, writes);
        }
        Ok(())
    }
}
