//! CubeCL's own memory manager, one for each stream as in its CUDA runtime, over a storage that
//! only counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::relocation::{CopyQueue, RelocationReason, StorageCopy};
use cubecl_server::memory_management::{
    Cleanup, ErrorGraph, ManagedMemoryHandle, MemoryConfiguration, MemoryManagement,
    MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};

use crate::events::Events;
use crate::passes::{self, Clock, Contender, Pass, Run};

/// What it is told that the device has, as for pagepool. The storage refuses nothing, since the
/// exclusive pages outgrow this in some warm passes.
const CAPACITY: u64 = 80 << 30;
/// What CubeCL's CUDA runtime asks for.
const ALIGNMENT: u64 = 512;

/// The bytes that all streams hold, with the driver's rounding.
#[derive(Default)]
struct Reserved {
    now: AtomicU64,
    peak: AtomicU64,
}

fn as_the_driver_rounds(size: u64) -> u64 {
    if size > 1 << 20 { size.next_multiple_of(2 << 20) } else { size }
}

struct Counting {
    reserved: Arc<Reserved>,
    sizes: HashMap<StorageId, u64>,
    own_bytes: u64,
}

impl ComputeStorage for Counting {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let total = self.reserved.now.load(Relaxed) + as_the_driver_rounds(size);
        self.reserved.now.store(total, Relaxed);
        self.reserved.peak.fetch_max(total, Relaxed);
        let id = StorageId::new();
        self.sizes.insert(id, size);
        self.own_bytes += size;
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        let size = self.sizes.remove(&id).unwrap_or(0);
        self.own_bytes -= size;
        self.reserved.now.fetch_sub(as_the_driver_rounds(size), Relaxed);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.own_bytes
    }
}

/// The adaptive manager moves live buffers. Here that costs it nothing.
struct FreeCopies;

impl CopyQueue<Counting> for FreeCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, _: &mut Counting, _: &StorageCopy) -> Result<(), IoError> {
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}

pub enum CubeCl {
    Exclusive,
    Adaptive,
}

impl Contender for CubeCl {
    fn name(&self) -> &'static str {
        match self {
            Self::Exclusive => "CubeCL exclusive",
            Self::Adaptive => "CubeCL adaptive",
        }
    }

    fn start<'a>(&'a mut self, events: &'a Events) -> crate::Result<Box<dyn Run + 'a>> {
        let reserved = Arc::<Reserved>::default();
        let device = MemoryDeviceProperties::new(CAPACITY / 4, ALIGNMENT).with_max_memory(CAPACITY);
        let manager = |_| {
            let storage =
                Counting { reserved: reserved.clone(), sizes: HashMap::new(), own_bytes: 0 };
            let config = match self {
                Self::Exclusive => MemoryConfiguration::ExclusivePages,
                Self::Adaptive => MemoryConfiguration::Adaptive,
            };
            let options = MemoryManagementOptions::new("peer");
            MemoryManagement::from_configuration(
                storage,
                &device,
                config,
                Default::default(),
                options,
            )
        };
        let managers = (0..events.streams).map(manager).collect();
        Ok(Box::new(CubeRun { events, managers, errors: ErrorGraph::default(), reserved }))
    }
}

struct CubeRun<'a> {
    events: &'a Events,
    managers: Vec<MemoryManagement<Counting>>,
    errors: ErrorGraph,
    reserved: Arc<Reserved>,
}

impl CubeRun<'_> {
    /// The calls that CubeCL's server makes for one request.
    fn allocate(&mut self, bytes: u64, stream: usize) -> crate::Result<ManagedMemoryHandle> {
        let Self { managers, errors, .. } = self;
        let in_all = || managers.iter().map(MemoryManagement::bytes_allocated).sum();
        let need = managers[stream].relocation_need().reason(in_all);
        let manager = &mut managers[stream];
        if let Some(reason) = need {
            manager.relocate(&mut FreeCopies, reason, errors);
        }
        let place = match manager.reserve(bytes, PageUpdate::Allow, errors) {
            Err(error) if error.may_succeed_after_reclaim() => {
                reclaim(manager, &error, errors);
                manager.reserve(bytes, PageUpdate::Allow, errors)?
            }
            outcome => outcome?,
        };
        let handle = ManagedMemoryHandle::new();
        manager.bind(place, handle.clone(), 0, errors)?;
        Ok(handle)
    }
}

fn reclaim(manager: &mut MemoryManagement<Counting>, error: &IoError, errors: &mut ErrorGraph) {
    let reason = match error {
        IoError::PageSizesExhausted { .. } => RelocationReason::ArenaFull,
        _ => RelocationReason::Explicit,
    };
    let cleans_up = matches!(reason, RelocationReason::Explicit);
    if manager.has_outdated() {
        manager.relocate(&mut FreeCopies, reason, errors);
    }
    if cleans_up {
        manager.cleanup(Cleanup::Explicit, errors);
    }
}

impl Run for CubeRun<'_> {
    fn pass(&mut self, clock: Clock) -> crate::Result<Pass> {
        let mut held = vec![None; self.events.slots];
        let nanoseconds = passes::time(self.events, clock, |event| {
            let slot = &mut held[event.slot as usize];
            match event.bytes {
                0 => *slot = None,
                bytes => *slot = Some(self.allocate(bytes as u64, event.stream as usize)?),
            }
            Ok(())
        })?;
        Ok(Pass { nanoseconds, in_driver: None })
    }

    fn peak_reserved(&mut self) -> crate::Result<usize> {
        Ok(self.reserved.peak.load(Relaxed) as usize)
    }
}
