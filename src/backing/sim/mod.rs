//! A simulated device, for tests and replays without a GPU.
//!
//! Its work touches addresses but no contents, so a device of any size costs next to nothing; only
//! fills, and what the CPU writes to host-visible memory, are kept. It rounds and prices calls as
//! the CUDA driver does, and it is strict: what would be undefined on a GPU is an error here, and
//! is kept in [`SimDevice::breaches`] in case the caller hides it.
//!
//! It refuses a race between streams for the same physical bytes, work on memory that is not
//! allocated, an unmap under pending work, a launch whose memory has changed, a deadlock, and a
//! malformed call.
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
mod all_streams;
mod backing;
mod backup;
mod capture;
mod contents;
mod fault;
mod machine;
mod mapping;
mod memory;
mod notices;
mod order;
mod prices;
mod queues;
mod readers;
mod shared;
mod shortcuts;
mod stall;

use std::fmt;
use std::time::Duration;

pub use self::capture::SimGraph;
pub use self::fault::{Call, Fault};
use self::machine::{DeviceState, Machine};
use self::queues::Step;
use self::shared::SharedMachine;
pub use self::stall::SimStall;
use super::{Advice, BackingError, Location, MemoryKind, Notice, Result};
use crate::size::{GIB, MIB};
use crate::sync::{Arc, MutexGuard};

/// The unit in which the driver hands out physical memory.
pub(crate) const GRANULE: usize = 2 * MIB;
/// The size of the largest simulated device.
pub(crate) const MAX_CAPACITY: usize = 1 << 46;

/// What kind of device to simulate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SimOptions {
    /// Its memory in bytes, up to 64 TiB. Default: 80 GiB.
    pub capacity: usize,
    /// Whether a free waits for the device, as `cuMemFree` does. If not, a free under queued work
    /// is a breach. Default: true.
    pub free_waits: bool,
    /// Whether it offers [`Mapping`](super::Mapping) for device memory. Default: true.
    pub mapping: bool,
    /// Makes device memory [host-visible](super::Properties::host_visible), as the other kinds
    /// always are. Default: false.
    pub host_visible: bool,
    /// The kind of memory. The streams of any device in the machine can use all but device memory.
    /// Managed memory is never refused, and counts as used once work has touched it. Default:
    /// `Device`.
    pub memory: MemoryKind,
    /// Whether it is a driver's stream-ordered pool, which offers
    /// [`StreamOrder`](super::StreamOrder) in place of mapping, and whose frees never wait.
    /// Default: false.
    pub stream_ordered: bool,
    /// Whether it can [record a fence on all streams](super::AllStreams::record_all), as drivers
    /// since CUDA 12.5 can. If not, that call is a breach. Default: true.
    pub context_fence: bool,
    /// The bytes that the host has for [host chunks](super::Mapping::create_host_chunk) and
    /// [backups](super::Backup). With 0 the driver cannot make any. Default: 256 GiB.
    pub host_memory: usize,
    /// The [margin](super::Properties::margin) that it asks pools to leave free. Default: 0.
    pub margin: usize,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self {
            capacity: 80 * GIB,
            free_waits: true,
            mapping: true,
            host_visible: false,
            memory: MemoryKind::Device,
            stream_ordered: false,
            context_fence: true,
            host_memory: 256 * GIB,
            margin: 0,
        }
    }
}

impl SimOptions {
    /// These options, less what the kind of memory rules out.
    fn in_effect(&self) -> Self {
        let on_device = self.memory == MemoryKind::Device;
        Self {
            capacity: self.capacity.min(MAX_CAPACITY),
            free_waits: self.free_waits && !self.stream_ordered,
            mapping: self.mapping && on_device && !self.stream_ordered,
            host_visible: self.host_visible || !on_device,
            ..self.clone()
        }
    }
}

/// A simulated device. Clones refer to the same one, so a test can watch what a pool does with it.
///
/// As with CUDA, a forked child cannot use its parent's machine. There the calls that can fail give
/// [`BackingError::Lost`], counts and lists are empty, and the other calls do nothing. A machine
/// that the child makes for itself works.
#[derive(Clone)]
pub struct SimDevice {
    machine: Arc<SharedMachine>,
    ordinal: usize,
    /// A copy of the machine's, to read without the lock.
    options: SimOptions,
}

/// A stream of a [`SimDevice`]. Its work stays pending until something waits for it.
#[derive(Clone, Debug)]
pub struct SimStream {
    device: SimDevice,
    id: usize,
}

/// A point in a [`SimStream`]. One recorded on an idle stream has passed at once.
pub struct SimFence {
    machine: Arc<SharedMachine>,
    step: Step,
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
        Self::in_machine(Arc::new(SharedMachine::new()), options)
    }

    /// One more device in the same machine. It has its own memory and streams, and its streams may
    /// wait for the fences of the others.
    pub fn add_device(&self, options: &SimOptions) -> Self {
        Self::in_machine(Arc::clone(&self.machine), options)
    }

    fn in_machine(machine: Arc<SharedMachine>, options: &SimOptions) -> Self {
        let options = options.in_effect();
        let ordinal = machine.lock().map_or(0, |mut machine| machine.add_device(options.clone()));
        Self { machine, ordinal, options }
    }

    /// A new stream, with no work.
    pub fn new_stream(&self) -> SimStream {
        let id = self.with_machine(|machine| machine.queues.add(self.ordinal));
        SimStream { device: self.clone(), id }
    }

    /// Finishes the work on all the streams that can use this memory, but for what a
    /// [stall](SimStream::stall) holds.
    pub fn synchronize(&self) {
        self.with_machine(|machine| machine.synchronize(self.ordinal));
        self.report_gone_graphs();
    }

    /// Arranges for calls to fail. A failed call changes nothing.
    pub fn inject(&self, fault: Fault) {
        self.with_state(|device| device.faults.push(fault));
    }

    /// Has each later call run `hook` first, on the calling thread and with no lock held, in place
    /// of any other hook. One that blocks makes the call slow.
    pub fn set_call_hook(&self, hook: impl Fn(Call) + Send + Sync + 'static) {
        let old = self.with_state(|device| device.hook.replace(Arc::new(hook)));
        // The lock is released by now, since the old hook may call the device when it is dropped.
        drop(old);
    }

    /// Removes the faults that have yet to strike.
    pub fn clear_faults(&self) {
        self.with_state(|device| device.faults.clear());
    }

    /// The bytes in use, with the driver's rounding.
    pub fn used_bytes(&self) -> usize {
        self.with_state(|device| device.memory.used())
    }

    /// The bytes in host chunks and backups, which are no part of [`used_bytes`](Self::used_bytes).
    pub fn host_bytes(&self) -> usize {
        self.with_state(|device| device.mapped.host_bytes)
    }

    /// The number of addresses at which chunks are mapped.
    pub fn mappings(&self) -> usize {
        self.with_state(|device| device.mapped.mappings())
    }

    /// The bytes of address space that are reserved for mappings.
    pub fn reserved_addresses(&self) -> usize {
        self.with_state(|device| device.mapped.reserved_addresses())
    }

    /// How often a call has been made, whether or not it failed.
    pub fn calls(&self, call: Call) -> u64 {
        self.with_state(|device| device.calls.get(&call).copied().unwrap_or(0))
    }

    /// What the memory calls so far would have cost on an idle H200. Waits are not priced.
    pub fn driver_time(&self) -> Duration {
        self.with_state(|device| device.driver_time)
    }

    /// Lets the program's own time pass. The device's [clock](super::Backing::clock) is that time
    /// plus [`driver_time`](Self::driver_time). Until the first call it has none, so moves cost a
    /// pool nothing.
    pub fn advance_clock(&self, time: Duration) {
        self.with_state(|device| {
            device.program_time =
                Some(device.program_time.unwrap_or_default().saturating_add(time));
        });
    }

    /// Has the next `count` bounded waits report `each` as their time; later ones take none. The
    /// clock does not move for them, as the program's time includes its waits.
    #[cfg(feature = "trace")]
    pub(crate) fn slow_down_waits(&self, count: u32, each: Duration) {
        self.with_state(|device| device.slow_waits = (count, each));
    }

    /// Has each mapping take at least `time` by the clock. Its price stays what it is.
    #[cfg(feature = "trace")]
    pub(crate) fn slow_down_mappings(&self, time: Duration) {
        self.with_state(|device| device.mapping_time = time);
    }

    /// Where the allocation at `address` was last prefetched to.
    pub fn prefetched(&self, address: u64) -> Option<Location> {
        self.with_state(|device| device.region_at(address)?.prefetched)
    }

    /// The advice that holds on some part of the allocation at `address`.
    pub fn advice(&self, address: u64) -> Vec<Advice> {
        self.with_state(|device| Some(device.region_at(address)?.advice.clone()))
            .unwrap_or_default()
    }

    /// The rules broken on this device so far, up to the first hundred.
    pub fn breaches(&self) -> Vec<String> {
        self.with_state(|device| device.breaches.clone())
    }

    fn machine(&self) -> Result<MutexGuard<'_, Machine>> {
        self.machine.lock()
    }

    /// For methods that cannot fail. In a forked child it skips `action` and gives the default.
    fn with_machine<T: Default>(&self, action: impl FnOnce(&mut Machine) -> T) -> T {
        self.machine().map(|mut machine| action(&mut machine)).unwrap_or_default()
    }

    fn with_state<T: Default>(&self, action: impl FnOnce(&mut DeviceState) -> T) -> T {
        self.with_machine(|machine| action(&mut machine.devices[self.ordinal]))
    }

    fn fence(&self, step: Step) -> SimFence {
        SimFence { machine: Arc::clone(&self.machine), step }
    }

    /// Counts a call and lets faults strike it, then runs it. `action` returns breaches as errors.
    fn call<T>(&self, call: Call, action: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
        let mut machine = self.machine()?;
        if let Some(hook) = machine.devices[self.ordinal].hook.clone() {
            drop(machine);
            hook(call);
            drop(hook);
            machine = self.machine()?;
        }
        machine.devices[self.ordinal].begin(call)?;
        let outcome = action(&mut machine);
        machine.devices[self.ordinal].note(outcome)
    }

    fn check_stream(&self, machine: &Machine, stream: &SimStream) -> Result<()> {
        if !Arc::ptr_eq(&self.machine, &stream.device.machine)
            || !machine.reaches(stream.device.ordinal, self.ordinal)
        {
            return Err(BackingError::Failed("the stream belongs to another device".into()));
        }
        machine.queues.check_alive(stream.id)
    }

    /// Like `check_stream`, for a call that cannot be part of a capture.
    fn check_eager(&self, machine: &Machine, stream: &SimStream) -> Result<()> {
        self.check_stream(machine, stream)?;
        machine.captures.id(stream.id).map_or(Ok(()), |_| Err(BackingError::Capturing))
    }

    fn check_machine(&self, other: &Arc<SharedMachine>) -> Result<()> {
        if Arc::ptr_eq(&self.machine, other) {
            return Ok(());
        }
        Err(BackingError::Failed("the fence or stream belongs to another machine".into()))
    }
}

impl SimStream {
    /// Queues work that writes to memory. It is a breach if the memory is not allocated, or if
    /// pending work that this stream does not wait for touches the same bytes.
    pub fn write(&self, address: u64, bytes: usize) -> Result<()> {
        self.launch(address, bytes, true)
    }

    /// Like [`write`](Self::write), but it does not clash with other reads.
    pub fn read(&self, address: u64, bytes: usize) -> Result<()> {
        self.launch(address, bytes, false)
    }

    /// Puts this stream's later work after what `other` has queued, as an application would with an
    /// event of its own. If `other` is capturing, this stream joins the capture.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        let mut machine = self.device.machine()?;
        let outcome = self.device.check_machine(&other.device.machine).and_then(|()| {
            let Machine { queues, captures, .. } = &mut *machine;
            queues.check_alive(self.id).and(queues.check_alive(other.id))?;
            if !captures.wait(self.id, other.id)? {
                queues.wait(self.id, queues.end(other.id));
            }
            Ok(())
        });
        machine.devices[self.device.ordinal].note(outcome)
    }

    /// Finishes this stream's work, and the work that it waits for, but for what a
    /// [stall](Self::stall) holds.
    pub fn synchronize(&self) {
        self.device.with_machine(|Machine { queues, .. }| queues.finish(queues.end(self.id)));
        self.device.report_gone_graphs();
    }

    /// Makes later work, fences and waits on this stream a breach. Its queued work stays pending.
    pub fn destroy(&self) {
        self.device.tell(&Notice::StreamEnding(self.id as u64));
        self.device.with_machine(|machine| machine.queues.destroy(self.id));
    }

    fn launch(&self, address: u64, bytes: usize, writes: bool) -> Result<()> {
        let mut machine = self.device.machine()?;
        let outcome = machine.launch(self, address, bytes, writes);
        machine.devices[self.device.ordinal].note(outcome)
    }
}

impl fmt::Debug for SimFence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimFence").field(&self.step).finish()
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimDevice").field(&self.ordinal).finish()
    }
}
