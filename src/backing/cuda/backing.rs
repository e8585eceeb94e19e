//! The CUDA backing: one kind of memory in one context, and the fences of the streams that use it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;

use super::driver::{CudarcRef, Permit, api, capture, library, sight, within};
use super::memory::driver_pool::DriverPool;
use super::memory::mapping::Mapper;
use super::memory::pinned::Pinned;
use super::memory::{device, host_room, managed};
use super::options::{Choice, CudaOptions};
use super::streams::fence::CudaFence;
use super::streams::own_stream::OwnStream;
use super::streams::peers::{Found, Peers, Standing};
use super::streams::queue::CudaQueue;
use super::streams::recorder::Recorder;
use super::system::{self, Attribute, DeviceInfo};
use super::watch;
use crate::backing::{
    Advice, AllStreams, Backing, BackingError, HostMemory, Listeners, Location, Mapping,
    MemoryKind, Notices, Properties, Result, StreamInfo, StreamOrder, unless_capturing,
};
use crate::size::MIB;

/// Enough for a library's first handle, a set of streams and some modules. A small device keeps
/// this share of itself free instead.
const MARGIN: usize = 512 * MIB;
const MARGIN_SHARE: usize = 32;

/// A device's own memory, or by [`CudaOptions`] pinned or managed. Clones share everything.
///
/// Any thread may use it: each call makes its context current, and restores the caller's.
///
/// On an integrated GPU the driver counts the page cache as used, though allocations can take it.
/// There the free memory is the host's available memory if that is more, up to the device's size.
#[derive(Clone, Debug)]
pub struct Cuda(pub(super) Arc<Inner>);

#[derive(Debug)]
pub(super) struct Inner {
    pub listeners: Listeners<CudaQueue>,
    method: AllocMethod,
    mapper: Option<Mapper>,
    peers: Peers,
    /// Whether the driver can record a fence on a whole context, and that is known to be safe.
    can_record_all: bool,
    /// Whether the device has no memory but the host's.
    is_integrated: bool,
    /// The stream on which [`Backing::fill`] and [`Backing::read`] run.
    stream: OwnStream,
    pub properties: Properties,
    choice: Choice,
    info: DeviceInfo,
}

/// Which of the driver's calls allocate this backing's memory.
#[derive(Debug)]
enum AllocMethod {
    Device,
    Managed,
    Pinned(Pinned),
    Pool(DriverPool),
}

impl Cuda {
    pub(super) const GRANULE: usize = 2 * MIB;

    /// Device memory in the primary context of device `ordinal`, which the CUDA runtime uses too.
    /// Without a driver or such a device the error is [`BackingError::Unavailable`].
    pub fn new(ordinal: usize) -> Result<Self> {
        CudaOptions::device().open(ordinal)
    }

    /// Device memory in a context that the application already has.
    pub fn on_context(context: Arc<CudaContext>) -> Result<Self> {
        CudaOptions::device().on_context(context)
    }

    pub(super) fn open(
        context: CudarcRef<CudaContext>,
        mut choice: Choice,
        info: DeviceInfo,
    ) -> Result<Self> {
        let kind = choice.kind;
        let can_record_all = watch::blindness().is_none()
            && system::driver_version()? >= (12, 5)
            && library::has_symbol("cuCtxRecordEvent");
        let pool = choice.pool_place.map(|place| DriverPool::new(&context, kind, place));
        let pool = pool.and_then(|pool| pool.inspect_err(|e| choice.fall_back(&info, e)).ok());
        let capacity = free_and_total(kind, &context)?.1;
        let properties = Properties {
            name: format!("cuda:{} ({})", info.ordinal, info.name),
            capacity,
            alignment: 256,
            // A driver's pool packs allocations of any size.
            granule: if pool.is_some() { 512 } else { Self::GRANULE },
            free_waits: pool.is_none(),
            host_visible: kind != MemoryKind::Device,
            kind,
            lost_at_fork: true,
            margin: if kind == MemoryKind::Device {
                MARGIN.min(capacity / MARGIN_SHARE)
            } else {
                0
            },
        };
        let method = match (pool, kind) {
            (Some(pool), _) => AllocMethod::Pool(pool),
            (None, MemoryKind::Device) => AllocMethod::Device,
            (None, MemoryKind::Managed) => AllocMethod::Managed,
            (None, _) => AllocMethod::Pinned(Pinned::new(choice.write_combined)),
        };
        let mapper = choice.mapping.then(|| Mapper::new(context.clone()));
        let mapper =
            mapper.and_then(|made| made.inspect_err(|e| choice.do_without_mapping(e)).ok());
        let is_integrated = Attribute::Integrated.holds(context.cu_device());
        let (stream, peers) = (OwnStream::apart(context.clone()), Peers::new(context));
        let inner = Inner {
            listeners: Listeners::default(),
            method,
            mapper,
            peers,
            can_record_all,
            is_integrated,
            stream,
            properties,
            choice,
            info,
        };
        let backing = Self(Arc::new(inner));
        watch::enrol(&backing).map(|()| backing)
    }

    /// The context, to make streams in.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.peers.own()
    }

    /// What memory this is, and why.
    pub fn choice(&self) -> &Choice {
        &self.0.choice
    }

    /// The device of its context.
    pub fn device_info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Lets the streams of another context use this memory, present and future, and has the pool
    /// accept them. Pinned memory does this by itself, and device memory when any library is seen
    /// to enable peer access. A grant lasts as long as the backing.
    ///
    /// For device memory it takes two devices with a path between them, and the error is otherwise
    /// [`BackingError::Unavailable`]. Unless the memory is stream-ordered, the grant also opens the
    /// rest of this context's plain allocations to the peer, as the driver has no finer one.
    pub fn allow_peer(&self, peer: &Arc<CudaContext>) -> Result<()> {
        let (inner, own, _permit) = (&self.0, self.context(), Permit::new()?);
        if peer.cu_ctx() == own.cu_ctx() {
            return Ok(());
        }
        let same_device = peer.cu_device() == own.cu_device();
        if inner.properties.kind == MemoryKind::Device && !same_device {
            device::check_path(peer, own)?;
        }
        match &inner.method {
            AllocMethod::Device if same_device => {
                let problem =
                    "the driver opens no plain allocation to another context of its device";
                return Err(BackingError::Unavailable(problem.into()));
            }
            AllocMethod::Device => device::grant(peer, own)?,
            AllocMethod::Pool(pool)
                if inner.properties.kind != MemoryKind::Managed && !same_device =>
            {
                pool.grant(peer.cu_device())?;
            }
            AllocMethod::Managed | AllocMethod::Pinned(_) | AllocMethod::Pool(_) => {}
        }
        inner.mapper.iter().try_for_each(|mapper| mapper.grant(peer.cu_device()))?;
        inner.peers.add(peer, Standing::Peer);
        Ok(())
    }

    /// Follows another library's grant to `user`, which has opened only the plain allocations.
    pub(super) fn follow_grant(
        &self,
        user: CUdevice,
        peer: Option<&Arc<CudaContext>>,
    ) -> Result<()> {
        if matches!(self.0.method, AllocMethod::Device) {
            self.0.mapper.iter().try_for_each(|mapper| mapper.grant(user))?;
            peer.into_iter().for_each(|peer| self.0.peers.add(peer, Standing::Peer));
        }
        Ok(())
    }

    /// Like [`raw_queue`](Self::raw_queue), for [`Buffer::use_on`](crate::Buffer::use_on) in the
    /// pool of another device. That accepts it with no grant, and waits for its work.
    ///
    /// # Safety
    ///
    /// As there. Nothing is allocated on it in that pool.
    #[doc(hidden)]
    pub unsafe fn guest_queue(&self, handle: *mut c_void) -> CudaQueue {
        // SAFETY: the caller's promise is passed on.
        let mut queue = unsafe { self.raw_queue(handle) };
        queue.standing = Standing::Guest;
        queue
    }

    /// The stream that a raw `CUstream` or `cudaStream_t` names for the calling thread now.
    ///
    /// While a green context of this backing's context is current, the handles 0 and 1 name that
    /// green context's default stream. Use such a queue only while the same green context is
    /// current, and not through [`CudaQueue::stream`], as cudarc cannot name it. The green context
    /// may be destroyed at any time.
    ///
    /// # Safety
    ///
    /// `handle` is 0, 1 or 2, or a stream of this backing's context or of a green context in it.
    /// Such a stream stays alive until the queue and its clones are dropped, but for one in a pool.
    /// That may go once it is [retired](crate::Stream::retire), or if its end is
    /// [seen](super::System::blindness).
    pub unsafe fn raw_queue(&self, handle: *mut c_void) -> CudaQueue {
        // SAFETY: the caller's promise is passed on.
        unsafe { CudaQueue::raw(self.context(), handle.cast()) }
    }

    /// A key for a table of [raw queues](Self::raw_queue). Two handles have the same key if they
    /// name the same stream for the calling thread now.
    ///
    /// A created stream's key is its handle. Only the handles 0 and 1 take a call to the driver,
    /// for the current context.
    #[inline]
    pub fn raw_stream_key(&self, handle: *mut c_void) -> u64 {
        CudaQueue::raw_id(self.context(), handle.cast())
    }

    pub(super) fn mapper(&self) -> Option<&Mapper> {
        self.0.mapper.as_ref()
    }

    /// The device's address for one that may be the CPU's alias of this backing's memory.
    pub(crate) fn device_address(&self, address: u64) -> u64 {
        match &self.0.method {
            AllocMethod::Pinned(pinned) => pinned.device_address(address),
            _ => address,
        }
    }

    /// Waits for all the work of one context, in the least intrusive way that breaks no capture.
    fn wait_for(&self, context: &Recorder) -> Result<()> {
        let waited = match sight::sees() {
            _ if self.0.can_record_all => {
                context.record_all().and_then(|e| CudaFence::of([e]).wait())
            }
            true => context.synchronize(),
            false => Err(BackingError::Capturing),
        };
        unless_capturing(waited)?.map_or_else(|| context.wait_by_free(), Ok)
    }

    /// The number and the recorder of the stream's context, if it may use this memory.
    fn admit(&self, queue: &CudaQueue) -> Result<Found<'_>> {
        let (inner, context) = (&self.0, queue.stream().context());
        if let Some(found) = inner.peers.find(context, queue.standing) {
            return Ok(found);
        }
        if inner.properties.kind == MemoryKind::Pinned {
            self.allow_peer(context)?;
        } else if queue.standing == Standing::Guest {
            inner.peers.add(context, Standing::Guest);
        }
        inner.peers.find(context, queue.standing).ok_or_else(|| {
            BackingError::Failed(format!(
                "the stream is not of this context on {}, nor of one given to `Cuda::allow_peer`",
                inner.properties.name
            ))
        })
    }
}

fn free_and_total(kind: MemoryKind, context: &CudaContext) -> Result<(usize, usize)> {
    if kind.is_on_host() { host_room::free_and_total() } else { device::free_and_total(context) }
}

impl Backing for Cuda {
    type Stream = CudaQueue;
    type Fence = CudaFence;

    fn properties(&self) -> Properties {
        self.0.properties.clone()
    }

    fn free_bytes(&self) -> Result<usize> {
        let _permit = Permit::new()?;
        let kind = self.0.properties.kind;
        let (free, total) = free_and_total(kind, self.context())?;
        if !self.0.is_integrated || kind.is_on_host() {
            return Ok(free);
        }
        // The driver counts the page cache as used, but the system gives that up on demand.
        let available = host_room::free_and_total().map_or(0, |(available, _)| available);
        Ok(available.min(total).max(free))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        if self.0.properties.kind.is_on_host() {
            host_room::check(bytes)?;
        }
        within(self.context(), || match &self.0.method {
            AllocMethod::Device => device::allocate(bytes),
            AllocMethod::Managed => managed::allocate(bytes),
            AllocMethod::Pinned(pinned) => pinned.allocate(bytes),
            AllocMethod::Pool(pool) => pool.allocate(bytes),
        })
    }

    unsafe fn free(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller promises that this is a live allocation of ours, which nothing uses.
        within(self.context(), || unsafe {
            match &self.0.method {
                AllocMethod::Device | AllocMethod::Managed => device::free(address),
                AllocMethod::Pinned(pinned) => pinned.free(address, bytes),
                AllocMethod::Pool(pool) => pool.free(address),
            }
        })
    }

    fn identify(&self, queue: &CudaQueue) -> Result<StreamInfo> {
        let (context, _) = self.admit(queue)?;
        queue.check_reach()?;
        Ok(queue.info(context))
    }

    fn record(&self, queue: &CudaQueue) -> Result<CudaFence> {
        let (_, recorder) = self.admit(queue)?;
        if !queue.is_in_absent_green() {
            return recorder.record(queue);
        }
        // The green context may be gone, but the calls on its primary context cover its work.
        if self.0.can_record_all {
            recorder.record_all().map(|event| CudaFence::of([event]))
        } else {
            self.wait_for(&recorder).map(|()| CudaFence::of([]))
        }
    }

    fn record_context_of(&self, queue: &CudaQueue) -> Result<CudaFence> {
        Ok(CudaFence::of([self.admit(queue)?.1.record_all()?]))
    }

    fn has_passed(&self, fence: &CudaFence) -> Result<bool> {
        fence.has_passed()
    }

    fn stream_wait(&self, queue: &CudaQueue, fence: &CudaFence) -> Result<()> {
        fence.hold_back(queue)
    }

    fn host_wait(&self, fence: &CudaFence) -> Result<()> {
        fence.wait()
    }

    fn host_wait_within(&self, fence: &CudaFence, patience: Duration) -> Result<Option<Duration>> {
        fence.wait_within(patience)
    }

    fn notices(&self) -> Option<&dyn Notices<CudaQueue>> {
        sight::sees().then_some(self)
    }

    #[cfg(target_os = "linux")]
    fn processes(&self) -> Option<&dyn crate::backing::Processes> {
        (self.0.properties.kind == MemoryKind::Device).then_some(self)
    }

    fn all_streams(&self) -> Option<&dyn AllStreams<CudaFence>> {
        Some(self)
    }

    fn mapping(&self) -> Option<&dyn Mapping> {
        self.0.mapper.as_ref().map(|mapper| mapper as _)
    }

    fn stream_order(&self) -> Option<&dyn StreamOrder<CudaQueue>> {
        match &self.0.method {
            AllocMethod::Pool(pool) => Some(pool),
            _ => None,
        }
    }

    unsafe fn copy(&self, from: u64, to: u64, bytes: usize, queue: &CudaQueue) -> Result<()> {
        // SAFETY: `queue` keeps the stream alive, and the caller vouches for both ranges.
        let copy = || unsafe { api::cuMemcpyAsync(to, from, bytes, queue.handle()) };
        queue.within(copy)
    }

    fn capture_id(&self, queue: &CudaQueue) -> Result<Option<u64>> {
        queue.capture_id()
    }

    fn is_capturing(&self, queue: &CudaQueue) -> Result<bool> {
        queue.is_capturing()
    }

    fn expect_capture(&self, queue: &CudaQueue, expected: bool) {
        capture::expect(queue.stream().context().cu_device(), expected);
    }

    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the range.
        self.0.stream.run(|stream| unsafe { api::cuMemsetD8Async(address, value, bytes, stream) })
    }

    unsafe fn read(&self, address: u64, target: &mut [u8]) -> Result<()> {
        let (to, bytes) = (target.as_mut_ptr().expose_provenance() as u64, target.len());
        // SAFETY: as in `fill`. A copy to pageable memory is done when its call returns.
        self.0.stream.run(|stream| unsafe { api::cuMemcpyAsync(to, address, bytes, stream) })
    }

    fn prefetch(&self, address: u64, bytes: usize, to: Location, queue: &CudaQueue) -> Result<()> {
        let own = self.context().cu_device();
        // SAFETY: `queue` keeps the stream alive. The driver checks the range, and writes nothing.
        let prefetch = |stream| unsafe {
            api::cuMemPrefetchAsync(address, bytes, managed::processor(to, own)?, stream)
        };
        unless_capturing(queue.outside_capture(prefetch)).map(drop)
    }

    fn advise(&self, address: u64, bytes: usize, advice: Advice, holds: bool) -> Result<()> {
        // The driver takes no advice on the memory of its pools.
        if matches!(self.0.method, AllocMethod::Pool(_)) {
            return Ok(());
        }
        let context = self.context();
        within(context, || managed::advise(address, bytes, advice, holds, context.cu_device()))
    }
}

impl AllStreams<CudaFence> for Cuda {
    fn can_record_all(&self) -> bool {
        self.0.can_record_all
    }

    fn record_all(&self) -> Result<CudaFence> {
        if !self.0.can_record_all {
            let problem =
                "a fence on all streams needs a driver for CUDA 12.5, whose calls are seen";
            return Err(BackingError::Unavailable(problem.into()));
        }
        self.0.peers.record_all()
    }

    fn wait_for_all(&self) -> Result<()> {
        self.0.peers.wait_for_all(|recorder| self.wait_for(recorder))
    }
}

// SAFETY: the driver keeps allocations apart and events behind their work. Pinned and managed
// memory is mapped for the CPU until it is freed, and managed memory is opened only where every
// device allows concurrent access.
unsafe impl HostMemory for Cuda {
    fn host_pointer(&self, address: u64, _bytes: usize) -> Result<NonNull<u8>> {
        let on_host = match &self.0.method {
            AllocMethod::Pinned(pinned) => pinned.host_address(address),
            _ => address,
        };
        let pointer = NonNull::new(ptr::with_exposed_provenance_mut(on_host as usize));
        let unreachable = || BackingError::Failed(format!("the CPU cannot reach {address:#x}"));
        pointer.filter(|_| self.0.properties.host_visible).ok_or_else(unreachable)
    }

    fn wait_for_devices(&self) -> Result<()> {
        // The caller may be after what captured work is yet to write.
        self.0.peers.wait_for_all(|each| capture::unless_expected(&each.context, || Ok(())))?;
        self.wait_for_all()
    }
}
