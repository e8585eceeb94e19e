//! A simulated device, for tests and replays without a GPU.
//!
//! It keeps addresses but no contents, so a device of any size costs next to nothing. It rounds and
//! prices calls as the CUDA driver does, and it is strict: what would be undefined on a GPU is an
//! error here, and is kept in [`SimDevice::breaches`] in case the caller hides it.
//!
//! ```
//! use pagepool::{Config, Pool, backing::sim::SimDevice};
//!
//! let device = SimDevice::new(1 << 30);
//! let pool = Pool::new(device.clone(), &Config::default())?;
//! let queue = device.new_stream();
//! let buffer = pool.allocate(4096, &pool.stream(queue.clone())?)?;
//!
//! queue.write(buffer.address(), buffer.len())?;
//! // Nothing orders this stream after the write, which is still pending.
//! assert!(device.new_stream().read(buffer.address(), 1).is_err());
//! # Ok::<(), pagepool::Error>(())
//! ```

mod accesses;
mod fault;
mod machine;
mod mapping;
mod memory;
mod prices;
mod queues;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use self::fault::{Call, Fault};
use self::machine::Machine;
use self::memory::{ALIGNMENT, GRANULE};
use self::queues::Clock;
use super::{Backing, Mapping, Properties, StreamInfo};
use crate::error::BackingError;
use crate::size::{GIB, rounded};

/// What kind of device to simulate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SimOptions {
    /// Its memory in bytes, up to 64 TiB. Default: 80 GiB.
    pub capacity: usize,
    /// Whether a free waits for the device, as `cuMemFree` does. If not, a free under queued work
    /// is a breach. Default: true.
    pub free_waits: bool,
    /// Whether it offers [`Mapping`]. Default: true.
    pub mapping: bool,
    /// See [`Properties::host_visible`]. Default: false.
    pub host_visible: bool,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self { capacity: 80 * GIB, free_waits: true, mapping: true, host_visible: false }
    }
}

/// A simulated device. Clones refer to the same one, so a test can watch what a pool does with it.
#[derive(Clone)]
pub struct SimDevice {
    machine: Arc<Mutex<Machine>>,
    ordinal: usize,
}

/// A stream of a [`SimDevice`]. Its work stays pending until something waits for it.
#[derive(Clone, Debug)]
pub struct SimStream {
    device: SimDevice,
    id: usize,
}

/// A point in a [`SimStream`]. One recorded on an idle stream has passed at once.
#[derive(Debug)]
pub struct SimFence {
    device: SimDevice,
    clock: Clock,
}

impl Default for SimDevice {
    fn default() -> Self {
        Self::with_options(&SimOptions::default())
    }
}

impl SimDevice {
    /// A device with `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self::with_options(&SimOptions { capacity, ..SimOptions::default() })
    }

    /// The first device of a new machine.
    pub fn with_options(options: &SimOptions) -> Self {
        Self { machine: Arc::default(), ordinal: 0 }.add_device(options)
    }

    /// One more device in the same machine. It has its own memory and streams, and its streams may
    /// wait for the fences of the others.
    pub fn add_device(&self, options: &SimOptions) -> Self {
        Self { machine: Arc::clone(&self.machine), ordinal: self.machine().add_device(options) }
    }

    /// A new stream, with no work.
    pub fn new_stream(&self) -> SimStream {
        SimStream { device: self.clone(), id: self.machine().queues.add(self.ordinal) }
    }

    /// Finishes the work on all of this device's streams.
    pub fn synchronize(&self) {
        self.machine().synchronize(self.ordinal);
    }

    /// Arranges for calls to fail. A failed call changes nothing.
    pub fn inject(&self, fault: Fault) {
        self.machine().devices[self.ordinal].faults.push(fault);
    }

    /// Removes the faults that have yet to strike.
    pub fn clear_faults(&self) {
        self.machine().devices[self.ordinal].faults.clear();
    }

    /// The bytes in use, with the driver's rounding.
    pub fn used_bytes(&self) -> usize {
        self.machine().devices[self.ordinal].memory.used()
    }

    /// The number of addresses at which chunks are mapped.
    pub fn mappings(&self) -> usize {
        self.machine().devices[self.ordinal].mapped.mappings()
    }

    /// The bytes of address space that are reserved for mappings.
    pub fn reserved_addresses(&self) -> usize {
        self.machine().devices[self.ordinal].mapped.reserved_addresses()
    }

    /// How often a call has been made, whether or not it failed.
    pub fn calls(&self, call: Call) -> u64 {
        self.machine().devices[self.ordinal].calls.get(&call).copied().unwrap_or(0)
    }

    /// What the memory calls so far would have cost on an idle H200. Waits are not priced.
    pub fn driver_time(&self) -> Duration {
        self.machine().devices[self.ordinal].driver_time
    }

    /// The rules broken on this device so far, up to the first hundred.
    pub fn breaches(&self) -> Vec<String> {
        self.machine().devices[self.ordinal].breaches.clone()
    }

    fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call and lets faults strike it, then runs it. `action` returns breaches as errors.
    fn call<T>(
        &self,
        call: Call,
        action: impl FnOnce(&mut Machine) -> Result<T, BackingError>,
    ) -> Result<T, BackingError> {
        let mut machine = self.machine();
        machine.devices[self.ordinal].begin(call)?;
        let outcome = action(&mut machine);
        machine.devices[self.ordinal].note(outcome)
    }

    fn check_stream(&self, machine: &Machine, stream: &SimStream) -> Result<(), BackingError> {
        if !Arc::ptr_eq(&self.machine, &stream.device.machine)
            || self.ordinal != stream.device.ordinal
        {
            return Err(BackingError::Failed("the stream belongs to another device".into()));
        }
        machine.queues.check_alive(stream.id)
    }

    fn check_machine(&self, other: &Self) -> Result<(), BackingError> {
        if Arc::ptr_eq(&self.machine, &other.machine) {
            return Ok(());
        }
        Err(BackingError::Failed("the fence or stream belongs to another machine".into()))
    }
}

impl SimStream {
    /// Queues work that writes to memory. It is a breach if the memory is not allocated, or if
    /// pending work that this stream does not wait for touches the same bytes.
    pub fn write(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        self.launch(address, bytes, true)
    }

    /// Like [`write`](Self::write), but it does not clash with other reads.
    pub fn read(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        self.launch(address, bytes, false)
    }

    /// Puts this stream's later work after what `other` has queued, as an application would with an
    /// event of its own.
    pub fn wait_for(&self, other: &Self) -> Result<(), BackingError> {
        let mut machine = self.device.machine();
        let outcome = self.device.check_machine(&other.device).and_then(|()| {
            let queues = &mut machine.queues;
            queues.check_alive(self.id).and(queues.check_alive(other.id))?;
            queues.wait(self.id, &queues.clock(other.id));
            Ok(())
        });
        machine.devices[self.device.ordinal].note(outcome)
    }

    /// Finishes this stream's work, and the work that it waits for.
    pub fn synchronize(&self) {
        let queues = &mut self.device.machine().queues;
        queues.finish(&queues.clock(self.id));
    }

    /// Makes later work, fences and waits on this stream a breach. Its queued work stays pending.
    pub fn destroy(&self) {
        self.device.machine().queues.destroy(self.id);
    }

    fn launch(&self, address: u64, bytes: usize, writes: bool) -> Result<(), BackingError> {
        let mut machine = self.device.machine();
        let outcome = machine.launch(self.device.ordinal, self.id, address, bytes, writes);
        machine.devices[self.device.ordinal].note(outcome)
    }
}

impl Backing for SimDevice {
    type Stream = SimStream;
    type Fence = SimFence;

    fn properties(&self) -> Properties {
        let options = self.machine().devices[self.ordinal].options.clone();
        Properties {
            name: format!("sim:{} (simulated, {})", self.ordinal, rounded(options.capacity)),
            capacity: options.capacity,
            alignment: ALIGNMENT,
            granule: GRANULE,
            free_waits: options.free_waits,
            host_visible: options.host_visible,
        }
    }

    fn free_bytes(&self) -> Result<usize, BackingError> {
        self.call(Call::FreeBytes, |machine| {
            let device = &mut machine.devices[self.ordinal];
            device.driver_time += prices::FREE_BYTES.of(0);
            Ok(device.memory.available())
        })
    }

    fn allocate(&self, bytes: usize) -> Result<u64, BackingError> {
        self.call(Call::Allocate, |machine| machine.allocate(self.ordinal, bytes))
    }

    unsafe fn free(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        self.call(Call::Free, |machine| machine.free(self.ordinal, address, bytes))
    }

    fn identify(&self, stream: &SimStream) -> Result<StreamInfo, BackingError> {
        self.check_stream(&self.machine(), stream)?;
        Ok(StreamInfo::new(stream.id as u64))
    }

    fn record(&self, stream: &SimStream) -> Result<SimFence, BackingError> {
        self.call(Call::Record, |machine| {
            self.check_stream(machine, stream)?;
            Ok(SimFence { device: self.clone(), clock: machine.queues.clock(stream.id) })
        })
    }

    fn has_passed(&self, fence: &SimFence) -> Result<bool, BackingError> {
        self.call(Call::HasPassed, |machine| {
            self.check_machine(&fence.device).map(|()| machine.queues.has_passed(&fence.clock))
        })
    }

    fn stream_wait(&self, stream: &SimStream, fence: &SimFence) -> Result<(), BackingError> {
        self.call(Call::StreamWait, |machine| {
            self.check_stream(machine, stream)?;
            self.check_machine(&fence.device).map(|()| machine.queues.wait(stream.id, &fence.clock))
        })
    }

    fn host_wait(&self, fence: &SimFence) -> Result<(), BackingError> {
        self.call(Call::HostWait, |machine| {
            self.check_machine(&fence.device).map(|()| machine.queues.finish(&fence.clock))
        })
    }

    fn mapping(&self) -> Option<&dyn Mapping> {
        self.machine().devices[self.ordinal].options.mapping.then_some(self)
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimDevice").field(&self.ordinal).finish()
    }
}
