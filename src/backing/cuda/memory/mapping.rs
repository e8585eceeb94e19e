//! Device memory behind chosen addresses, by CUDA's virtual memory calls.

use std::collections::BTreeMap;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{
    CUdevice, CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType,
    CUmemLocation,
};

use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::{AccessDesc, CudarcRef, MemLocation, api, library, within};
use crate::backing::cuda::system::Attribute;
use crate::backing::{Mapping, Result};
use crate::sync::Mutex;

fn chunk_properties(device: CUdevice) -> CUmemAllocationProp {
    // SAFETY: it is a C struct of integers, a pointer, and enums that all have a variant for zero.
    let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    // CUDA 13.2 put the ordinal in a union, so no one struct literal suits every version of cudarc.
    // SAFETY: the layout is the same in all, and each knows devices as a type of location.
    properties.location =
        unsafe { std::mem::transmute::<MemLocation, CUmemLocation>(MemLocation::device(device)) };
    // Memory from `cuMemAlloc` can be registered with a network card; chunks must ask for that.
    properties.allocFlags.gpuDirectRDMACapable =
        Attribute::RdmaWithVirtualMemory.holds(device).into();
    properties
}

/// Whether the device can map memory in multiples of our granule.
pub(crate) fn is_supported(device: CUdevice) -> bool {
    if !Attribute::VirtualMemory.holds(device) || !library::has_symbol("cuMemCreate") {
        return false;
    }
    let (mut minimum, properties) = (0, chunk_properties(device));
    let which = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
    // SAFETY: both pointers are valid, and the virtual memory calls all came together.
    let asked = unsafe { api::cuMemGetAllocationGranularity(&mut minimum, &properties, which) };
    asked.is_ok() && Cuda::GRANULE.is_multiple_of(minimum)
}

/// The virtual memory calls of a [`Cuda`] whose device has them.
#[derive(Debug)]
pub(crate) struct Mapper {
    context: CudarcRef<CudaContext>,
    /// Locked during the driver calls, so that a new mapping cannot miss a new peer.
    state: Mutex<MapperState>,
}

#[derive(Debug)]
struct MapperState {
    /// The access that every mapping grants: to the device itself, and to its peers.
    access: Vec<AccessDesc>,
    /// The size of each mapping, by address. A new peer has to be granted access to each one.
    mappings: BTreeMap<u64, usize>,
}

impl Mapper {
    pub fn new(context: CudarcRef<CudaContext>) -> Self {
        let access = vec![AccessDesc::by(context.cu_device())];
        Self { context, state: Mutex::new(MapperState { access, mappings: BTreeMap::new() }) }
    }

    /// Opens every mapping, present and future, to `device`.
    pub fn grant(&self, device: CUdevice) -> Result<()> {
        let (access, mut state) = (AccessDesc::by(device), self.state.lock());
        if !state.access.contains(&access) {
            // SAFETY: each is a whole live mapping, and the pointer is to one description.
            let open = |(&at, &bytes)| unsafe { api::cuMemSetAccess(at, bytes, &access, 1) };
            within(&self.context, || state.mappings.iter().try_for_each(open))?;
            state.access.push(access);
        }
        Ok(())
    }
}

impl Mapping for Mapper {
    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        let (mut address, alignment) = (0, Cuda::GRANULE);
        // SAFETY: `address` is valid for a write.
        within(&self.context, || unsafe {
            api::cuMemAddressReserve(&mut address, bytes, alignment, 0, 0)
        })?;
        Ok(address)
    }

    unsafe fn release_addresses(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller promises a whole reservation with nothing mapped.
        within(&self.context, || unsafe { api::cuMemAddressFree(address, bytes) })
    }

    fn create_chunk(&self, bytes: usize) -> Result<u64> {
        let (mut chunk, properties) = (0, chunk_properties(self.context.cu_device()));
        // SAFETY: both pointers are valid.
        within(&self.context, || unsafe { api::cuMemCreate(&mut chunk, bytes, &properties, 0) })?;
        Ok(chunk)
    }

    unsafe fn release_chunk(&self, chunk: u64, _bytes: usize) -> Result<()> {
        // SAFETY: the caller promises a live chunk.
        within(&self.context, || unsafe { api::cuMemRelease(chunk) })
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
        state.mappings.insert(address, bytes);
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
