//! What the driver and its devices can do. Nothing here makes a context.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice;

use super::driver::{MemLocation, api, library};
use super::memory::mapping;
use super::watch;
use crate::backing::Result;

/// The driver's numbers for the attributes of a device.
#[derive(Clone, Copy)]
pub(super) enum Attribute {
    Integrated = 18,
    CanMapHostMemory = 19,
    ComputeMajor = 75,
    ComputeMinor = 76,
    ManagedMemory = 83,
    ConcurrentManagedAccess = 89,
    VirtualMemory = 102,
    PosixDescriptors = 103,
    RdmaWithVirtualMemory = 110,
    MemoryPools = 115,
    FabricHandles = 128,
    HostNumaNode = 134,
    HostNumaVirtualMemory = 141,
    HostNumaPools = 142,
    HostPools = 144,
}

impl Attribute {
    /// The attribute's value, or zero if the driver is too old to know the attribute.
    fn of(self, device: CUdevice) -> i32 {
        let mut value = 0;
        // SAFETY: `value` is valid for a write.
        let asked = unsafe { api::cuDeviceGetAttribute(&mut value, self as i32, device) };
        asked.map_or(0, |()| value)
    }

    pub fn holds(self, device: CUdevice) -> bool {
        self.of(device) != 0
    }
}

/// The installed driver and the devices that it shows to this process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct System {
    /// The newest CUDA that the driver supports, as major and minor.
    pub driver_version: (u32, u32),
    /// In the order of their ordinals.
    pub devices: Vec<DeviceInfo>,
    /// Why the driver's calls cannot be seen, if they cannot. Pools then record no fence on a whole
    /// context, a capture needs a [scope](crate::GraphMemory), and a borrowed stream must be
    /// [retired](crate::Stream::retire).
    pub blindness: Option<String>,
}

/// One device, and what it can do with this driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number in this process.
    pub ordinal: usize,
    /// Such as `NVIDIA H200`.
    pub name: String,
    /// Such as `0000:3B:00.0`, if it is on such a bus. It is the same in every process.
    pub pci_bus_id: Option<String>,
    /// Its memory in bytes.
    pub memory: usize,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// Whether it can map memory at chosen addresses, which the arena needs.
    pub mapping: bool,
    /// Whether it has the driver's stream-ordered pools.
    pub memory_pools: bool,
    /// Whether it can reach pinned host memory.
    pub host_mapping: bool,
    /// Whether it has managed memory at all.
    pub managed_memory: bool,
    /// Whether the CPU may touch managed memory while this device works.
    pub concurrent_managed_access: bool,
}

impl System {
    /// Asks the driver. Without one it fails as [`Unavailable`](crate::BackingError::Unavailable).
    pub fn probe() -> Result<Self> {
        let devices = (0..library::start()?).map(DeviceInfo::of).collect::<Result<_, _>>()?;
        let blindness = watch::blindness().map(String::from);
        Ok(Self { driver_version: driver_version()?, devices, blindness })
    }
}

impl DeviceInfo {
    pub(super) fn of(ordinal: usize) -> Result<Self> {
        let device = library::device(ordinal)?;
        let mut memory = 0;
        // SAFETY: `memory` is valid for a write.
        unsafe { api::cuDeviceTotalMem_v2(&mut memory, device) }?;
        let pool_calls = ["cuMemPoolCreate", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"];
        let [major, minor] = [Attribute::ComputeMajor, Attribute::ComputeMinor];
        Ok(Self {
            ordinal,
            name: name(device)?,
            pci_bus_id: pci_bus_id(device),
            memory,
            compute_capability: (major.of(device) as u32, minor.of(device) as u32),
            mapping: mapping::is_supported(device),
            memory_pools: Attribute::MemoryPools.holds(device)
                && pool_calls.into_iter().all(library::has_symbol),
            host_mapping: Attribute::CanMapHostMemory.holds(device),
            managed_memory: Attribute::ManagedMemory.holds(device),
            concurrent_managed_access: Attribute::ConcurrentManagedAccess.holds(device),
        })
    }
}

pub(super) fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: `version` is valid for a write.
    unsafe { api::cuDriverGetVersion(&mut version) }?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

fn name(device: CUdevice) -> Result<String> {
    let mut text = [0_u8; 256];
    // SAFETY: the driver writes no more than the length that it is given.
    unsafe { api::cuDeviceGetName(text.as_mut_ptr().cast(), 255, device) }?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

pub(super) fn pci_bus_id(device: CUdevice) -> Option<String> {
    let mut text = [0_u8; 32];
    // SAFETY: the driver writes no more than the length that it is given.
    unsafe { api::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device) }.ok()?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}

/// It is the same in every process, and each instance of a divided GPU has its own.
#[cfg(target_os = "linux")]
pub(super) fn uuid(device: CUdevice) -> Option<u128> {
    let mut id = [0; 16];
    // SAFETY: `id` is valid for a write.
    unsafe {
        api::cuDeviceGetUuid_v2(&mut id, device).or_else(|_| api::cuDeviceGetUuid(&mut id, device))
    }
    .ok()?;
    Some(u128::from_be_bytes(id))
}

/// The part of the host's memory that is closest to `device`.
pub(super) fn nearest_host_node(device: CUdevice) -> MemLocation {
    // A host without NUMA has no id, and is node 0.
    MemLocation::numa_node(Attribute::HostNumaNode.of(device).max(0))
}

/// Where a driver's pool of host memory for `device` can lie, if anywhere.
pub(super) fn host_pool_place(device: CUdevice, driver: (u32, u32)) -> Option<MemLocation> {
    let node = nearest_host_node(device);
    match driver {
        (13.., _) if Attribute::HostPools.holds(device) => Some(MemLocation::HOST),
        // These drivers have host pools, but not yet the attribute that reports them.
        (12, 6..9) => Some(node),
        (13.., _) | (12, 9..) => Attribute::HostNumaPools.holds(device).then_some(node),
        _ => None,
    }
}
