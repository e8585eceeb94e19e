//! Device or host memory behind chosen addresses, by CUDA's virtual memory calls.

use std::collections::BTreeMap;
#[cfg(target_os = "linux")]
use std::ops::Range;
use std::sync::OnceLock;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdevice, CUmemAllocationGranularity_flags};

use super::backup::Backups;
use super::chunk_kind;
use super::host_room::{self, ChunkRoom};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::{
    AccessDesc, ChunkProperties, CudarcRef, Status, api, library, status, within,
};
use crate::backing::cuda::system::{self, Attribute};
use crate::backing::{BackingError, Backup, Mapping, Result, if_room};
use crate::sync::Mutex;

/// What to ask for to get a chunk of host memory for `device`, or why there are none.
fn host_chunk(device: CUdevice) -> Result<ChunkProperties> {
    const UNSUPPORTED: &str = "the driver cannot map host memory for this device";
    let refuse = |why: &str| Err(BackingError::Unavailable(why.into()));
    if Attribute::Integrated.holds(device) {
        return refuse("an integrated GPU shares the host's memory, so the host has none to add");
    }
    match system::driver_version()? {
        version if version < (12, 2) => {
            return refuse("mapping host memory needs a driver for CUDA 12.2");
        }
        // Drivers in between have host chunks, but not yet the attribute that reports them.
        version if version >= (12, 9) && !Attribute::HostNumaVirtualMemory.holds(device) => {
            return refuse(UNSUPPORTED);
        }
        _ => {}
    }
    let properties = ChunkProperties::new(system::nearest_host_node(device), false);
    match granularity(&properties) {
        Ok(step) if Cuda::GRANULE.is_multiple_of(step) => Ok(properties),
        Ok(_) => refuse("the driver cannot map host memory in steps of 2 MiB"),
        Err(asked) if [status::INVALID_VALUE, status::NOT_SUPPORTED].contains(&asked.code) => {
            refuse(UNSUPPORTED)
        }
        Err(asked) => Err(asked.error()),
    }
}

/// The size that such chunks must be a multiple of.
fn granularity(properties: &ChunkProperties) -> Result<usize, Status> {
    let mut minimum = 0;
    let which = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
    // SAFETY: both pointers are valid.
    let asked = unsafe { api::cuMemGetAllocationGranularity(&mut minimum, properties, which) };
    if asked.code == status::SUCCESS { Ok(minimum) } else { Err(asked) }
}

/// Whether the device can map memory in multiples of our granule.
pub(crate) fn is_supported(device: CUdevice) -> bool {
    Attribute::VirtualMemory.holds(device)
        && library::has_symbol("cuMemCreate")
        && chunk_kind::reported(device)
            .any(|kind| granularity(&kind).is_ok_and(|step| Cuda::GRANULE.is_multiple_of(step)))
}

/// The virtual memory calls of a [`Cuda`] whose device has them.
#[derive(Debug)]
pub(crate) struct Mapper {
    context: CudarcRef<CudaContext>,
    /// Locked during the driver calls, so that a new mapping cannot miss a new peer.
    state: Mutex<MapperState>,
    /// The live chunks of host memory, by handle.
    host_chunks: Mutex<BTreeMap<u64, ChunkRoom>>,
    /// The kind of chunk that works on the device, once it has had room to try one.
    kind: OnceLock<ChunkProperties>,
    /// Lengths by start. Apart from `state`, so that a lookup waits for no driver call.
    reservations: Mutex<BTreeMap<u64, usize>>,
    before_release: OnceLock<fn(u64)>,
    backups: Backups,
}

#[derive(Debug)]
struct MapperState {
    /// The access that every mapping grants: to the device itself, and to its peers.
    access: Vec<AccessDesc>,
    /// By address. A new peer has to be granted access to each one.
    mappings: BTreeMap<u64, Mapped>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only sharing reads them all"))]
struct Mapped {
    bytes: usize,
    chunk: u64,
}

impl Mapper {
    /// It fails if no kind of chunk can be mapped.
    pub fn new(context: CudarcRef<CudaContext>) -> Result<Self> {
        let access = vec![AccessDesc::by(context.cu_device())];
        let state = Mutex::new(MapperState { access, mappings: BTreeMap::new() });
        let mapper = Self {
            context,
            state,
            host_chunks: Mutex::default(),
            kind: OnceLock::new(),
            reservations: Mutex::default(),
            before_release: OnceLock::new(),
            backups: Backups::default(),
        };
        if_room(mapper.kind())?;
        Ok(mapper)
    }

    fn kind(&self) -> Result<&ChunkProperties> {
        if let Some(kind) = self.kind.get() {
            return Ok(kind);
        }
        let found = within(&self.context, || chunk_kind::find(self.context.cu_device()))?;
        Ok(self.kind.get_or_init(|| found))
    }

    /// Like [`grant`](Self::grant), for a device that nobody has said can have access.
    pub fn grant_if_possible(&self, device: CUdevice) -> Result<()> {
        let kind = self.kind()?;
        within(&self.context, || chunk_kind::try_mapping(kind, device))?;
        self.grant(device)
    }

    /// Opens every mapping, present and future, to `device`.
    pub fn grant(&self, device: CUdevice) -> Result<()> {
        let (access, mut state) = (AccessDesc::by(device), self.state.lock());
        if !state.access.contains(&access) {
            // SAFETY: each is a whole live mapping, and the pointer is to one description.
            let open = |(&at, &Mapped { bytes, .. })| unsafe {
                api::cuMemSetAccess(at, bytes, &access, 1)
            };
            within(&self.context, || state.mappings.iter().try_for_each(open))?;
            state.access.push(access);
        }
        Ok(())
    }
}

/// What sharing needs.
#[cfg(target_os = "linux")]
impl Mapper {
    /// Whether it has reserved `address`.
    pub fn has(&self, address: u64) -> bool {
        let reservations = self.reservations.lock();
        let nearest = reservations.range(..=address).next_back();
        nearest.is_some_and(|(start, bytes)| address - start < *bytes as u64)
    }

    pub fn has_fabric_chunks(&self) -> bool {
        self.kind.get().is_some_and(ChunkProperties::is_for_fabric)
    }

    /// Gives `action` the addresses and the handle of each chunk that has a part of `wanted`, from
    /// the lowest up. No mapping changes meanwhile.
    pub fn with_chunks_in<T>(
        &self,
        wanted: Range<u64>,
        action: impl FnOnce(&mut dyn Iterator<Item = (Range<u64>, u64)>) -> T,
    ) -> T {
        let mappings = &self.state.lock().mappings;
        let first = mappings.range(..=wanted.start).next_back().map_or(0, |(start, _)| *start);
        let all = mappings.range(first..).map(|(&at, it)| (at..at + it.bytes as u64, it.chunk));
        let below_end = all.take_while(|(at, _)| at.start < wanted.end && !wanted.is_empty());
        action(&mut below_end.filter(|(at, _)| at.end > wanted.start))
    }

    /// Has `tell` called with each chunk's handle before its release. Only the first call counts.
    pub fn before_each_release(&self, tell: fn(u64)) {
        self.before_release.get_or_init(|| tell);
    }
}

impl Mapping for Mapper {
    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        let (mut address, alignment) = (0, Cuda::GRANULE);
        // SAFETY: `address` is valid for a write.
        within(&self.context, || unsafe {
            api::cuMemAddressReserve(&mut address, bytes, alignment, 0, 0)
        })?;
        self.reservations.lock().insert(address, bytes);
        Ok(address)
    }

    unsafe fn release_addresses(&self, address: u64, bytes: usize) -> Result<()> {
        // Forgotten first, as the driver may give the addresses to another thread at once.
        self.reservations.lock().remove(&address);
        // SAFETY: the caller promises a whole reservation with nothing mapped.
        within(&self.context, || unsafe { api::cuMemAddressFree(address, bytes) })
    }

    fn create_chunk(&self, bytes: usize) -> Result<u64> {
        let (mut chunk, kind) = (0, self.kind()?);
        // SAFETY: both pointers are valid.
        within(&self.context, || unsafe { api::cuMemCreate(&mut chunk, bytes, kind, 0) }.check())?;
        Ok(chunk)
    }

    fn room_for_host_chunks(&self) -> Result<usize> {
        within(&self.context, || host_chunk(self.context.cu_device()))?;
        let unknown = |error: BackingError| BackingError::Unavailable(error.to_string());
        host_room::for_chunks().map_err(unknown)
    }

    fn create_host_chunk(&self, bytes: usize) -> Result<u64> {
        within(&self.context, || {
            let (mut chunk, properties) = (0, host_chunk(self.context.cu_device())?);
            let room = ChunkRoom::take(bytes)?;
            // SAFETY: both pointers are valid.
            unsafe { api::cuMemCreate(&mut chunk, bytes, &properties, 0) }.check()?;
            self.host_chunks.lock().insert(chunk, room);
            Ok(chunk)
        })
    }

    fn create_backup(&self, bytes: usize) -> Result<Box<dyn Backup>> {
        Ok(Box::new(self.backups.create(&self.context, bytes)?))
    }

    unsafe fn release_chunk(&self, chunk: u64, _bytes: usize) -> Result<()> {
        self.before_release.get().inspect(|tell| tell(chunk));
        within(&self.context, || {
            // Locked first, as the driver may give the handle to another thread's new chunk.
            let mut host_chunks = self.host_chunks.lock();
            // SAFETY: the caller promises a live chunk.
            unsafe { api::cuMemRelease(chunk) }?;
            host_chunks.remove(&chunk);
            Ok(())
        })
    }

    unsafe fn map(&self, address: u64, chunk: u64, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        let (access, count) = (state.access.as_ptr(), state.access.len());
        // SAFETY: the caller promises a live chunk and vacant addresses. Nothing can have used the
        // mapping that a failure to grant access undoes.
        within(&self.context, || unsafe {
            api::cuMemMap(address, bytes, 0, chunk, 0)?;
            api::cuMemSetAccess(address, bytes, access, count).inspect_err(|_| {
                let _ = api::cuMemUnmap(address, bytes);
            })
        })?;
        state.mappings.insert(address, Mapped { bytes, chunk });
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        // SAFETY: the caller promises one whole mapping that nothing uses.
        within(&self.context, || unsafe { api::cuMemUnmap(address, bytes) })?;
        state.mappings.remove(&address);
        Ok(())
    }
}
