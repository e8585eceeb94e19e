//! Device memory behind chosen addresses, by CUDA's virtual memory calls.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{
    self, CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use super::Cuda;
use super::context::{Held, call, within};
use crate::backing::Mapping;
use crate::error::BackingError;

/// CUDA 13.2 put the ordinal in a union, so no one struct literal suits every version of cudarc's
/// types. The layout is the same in all.
fn location(context: &CudaContext) -> CUmemLocation {
    let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.cu_device()];
    // SAFETY: the C struct is the type and then the ordinal, both 32 bits; the type is a valid one.
    unsafe { std::mem::transmute::<[i32; 2], CUmemLocation>(fields) }
}

fn attribute(context: &CudaContext, attribute: CUdevice_attribute) -> bool {
    let mut value = 0;
    // SAFETY: `value` is valid for a write. A driver too old to know the attribute leaves it zero.
    unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, context.cu_device()) };
    value != 0
}

fn chunk_properties(context: &CudaContext) -> CUmemAllocationProp {
    // SAFETY: it is a C struct of integers, a pointer, and enums that all have a variant for zero.
    let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(context);
    // Memory from `cuMemAlloc` can be registered with a network card; chunks must ask for that.
    let rdma = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    properties.allocFlags.gpuDirectRDMACapable = attribute(context, rdma).into();
    properties
}

/// Whether the device can map memory in multiples of `granule`.
pub(super) fn is_supported(context: &CudaContext, granule: usize) -> bool {
    let supported = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    if !attribute(context, supported) {
        return false;
    }
    let (mut minimum, properties) = (0, chunk_properties(context));
    let which = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: both pointers are valid, and a driver that reports the attribute has the call.
    let asked = unsafe { call!(cuMemGetAllocationGranularity(&mut minimum, &properties, which)) };
    asked.is_ok() && granule.is_multiple_of(minimum)
}

/// The virtual memory calls of a [`Cuda`] whose device has them.
#[derive(Clone, Debug)]
pub(super) struct Mapper(pub Held<CudaContext>);

impl Mapping for Mapper {
    fn reserve_addresses(&self, bytes: usize) -> Result<u64, BackingError> {
        let (mut address, alignment) = (0, Cuda::GRANULE);
        // SAFETY: `address` is valid for a write.
        within(&self.0, || unsafe {
            call!(cuMemAddressReserve(&mut address, bytes, alignment, 0, 0))
        })?;
        Ok(address)
    }

    unsafe fn release_addresses(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        // SAFETY: the caller promises a whole reservation with nothing mapped.
        within(&self.0, || unsafe { call!(cuMemAddressFree(address, bytes)) })
    }

    fn create_chunk(&self, bytes: usize) -> Result<u64, BackingError> {
        let (mut chunk, properties) = (0, chunk_properties(&self.0));
        // SAFETY: both pointers are valid.
        within(&self.0, || unsafe { call!(cuMemCreate(&mut chunk, bytes, &properties, 0)) })?;
        Ok(chunk)
    }

    unsafe fn release_chunk(&self, chunk: u64, _bytes: usize) -> Result<(), BackingError> {
        // SAFETY: the caller promises a live chunk.
        within(&self.0, || unsafe { call!(cuMemRelease(chunk)) })
    }

    unsafe fn map(&self, address: u64, chunk: u64, bytes: usize) -> Result<(), BackingError> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(&self.0), flags };
        // SAFETY: the caller promises a live chunk and vacant addresses. Nothing can have used the
        // mapping that a failure to grant access undoes.
        within(&self.0, || unsafe {
            call!(cuMemMap(address, bytes, 0, chunk, 0))?;
            call!(cuMemSetAccess(address, bytes, &access, 1)).inspect_err(|_| {
                sys::cuMemUnmap(address, bytes);
            })
        })
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Result<(), BackingError> {
        // SAFETY: the caller promises one whole mapping that nothing uses.
        within(&self.0, || unsafe { call!(cuMemUnmap(address, bytes)) })
    }
}
