//! Where memory comes from: the [`Backing`] trait, and the backings that ship with the crate.

mod all_streams;
pub mod conformance;
pub mod cuda;
mod driver;
pub(crate) mod error;
mod hints;
mod host;
mod mapping;
mod notices;
mod processes;
mod registration;
pub mod sim;
mod stream_order;
mod watchers;

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use self::all_streams::AllStreams;
pub(crate) use self::driver::{CallCounts, Counter, Driver};
pub(crate) use self::error::{BackingError, Result, if_room, log_failure, unless_capturing};
pub use self::hints::{Advice, Location};
pub use self::host::HostMemory;
pub use self::mapping::{Backup, BackupPart, Mapping};
pub(crate) use self::notices::Listeners;
pub use self::notices::{Listener, Notice, Notices};
pub use self::processes::{OtherProcess, Processes};
pub use self::registration::Registration;
pub use self::stream_order::StreamOrder;
#[doc(hidden)]
pub use self::watchers::Change;

/// One kind of memory on one device, and the fences of that device's streams.
///
/// A pool calls its backing only off the hit path, from any thread. A call that fails must have
/// changed nothing. No call may use the pool that it serves.
///
/// No call may break a graph capture, on any thread. One that would, such as a fence, a wait or a
/// stream-ordered call on a stream that is capturing, answers [`BackingError::Capturing`].
///
/// [`conformance::Suite`] checks an implementation against these rules.
///
/// The methods that have a default are optional:
///
/// | Implement | For |
/// |---|---|
/// | `mapping` | The arena, `spill` and regions |
/// | `stream_order` | Making room without blocking the host |
/// | `all_streams` | `undeclared_use`, and fast drops on streams that can vanish |
/// | `copy`, `prefetch`, `advise` | Migration and hints |
/// | `capture_id`, `is_capturing`, `expect_capture` | Graphs that are captured in a scope |
/// | `notices` | Hearing of other code's captures, streams, needs and registrations |
/// | `processes` | Other processes' idle memory, and their sizes in the out-of-memory error |
/// | `fill`, `read` | `debug_memory` |
/// | `host_wait_within` | Fences that pass only when they are waited for, since the default polls |
///
/// A `HostBuffer` also needs the trait `HostMemory`.
pub trait Backing: Send + Sync + 'static {
    /// A queue of device work. The pool keeps it for as long as it may record a fence on it.
    type Stream: Send + Sync + 'static;
    /// A point in a stream, which passes when all the work queued before it has finished.
    type Fence: Send + Sync + 'static;

    /// The fixed facts about this memory. The pool asks once.
    fn properties(&self) -> Properties;

    /// The bytes that the device has free now; for host memory, the host.
    fn free_bytes(&self) -> Result<usize>;

    /// Fails if the backing is [lost](BackingError::Lost) to this process. A new pool asks once, if
    /// it is [lost at a fork](Properties::lost_at_fork).
    fn check_not_lost(&self) -> Result<()> {
        match self.free_bytes() {
            Err(lost @ BackingError::Lost(_)) => Err(lost),
            _ => Ok(()),
        }
    }

    /// The address of `bytes` new bytes, which any stream may use at once. `bytes` is never zero.
    /// A lack of room must be [`BackingError::OutOfMemory`].
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Gives an allocation back.
    ///
    /// # Safety
    ///
    /// `address` came from [`allocate`](Self::allocate) with the same `bytes`, and is not yet
    /// freed. No queued work uses the memory, and nothing will use it again.
    unsafe fn free(&self, address: u64, bytes: usize) -> Result<()>;

    /// Tells streams apart, and refuses one that cannot be used with this memory.
    fn identify(&self, stream: &Self::Stream) -> Result<StreamInfo>;

    /// A fence behind all the work queued on `stream` so far.
    fn record(&self, stream: &Self::Stream) -> Result<Self::Fence>;

    /// Stands in for [`record`](Self::record) on a stream that may be gone: a fence on all the
    /// streams of its context. Unless a backing knows better, it covers [all](Self::all_streams).
    fn record_context_of(&self, stream: &Self::Stream) -> Result<Self::Fence> {
        let _ = stream;
        self.all_streams().ok_or(BackingError::Capturing)?.record_all()
    }

    /// Whether `fence` has passed. It does not block.
    fn has_passed(&self, fence: &Self::Fence) -> Result<bool>;

    /// Holds later work on `stream` back until `fence` has passed. It does not block the host, and
    /// the wait outlasts a drop of the fence.
    fn stream_wait(&self, stream: &Self::Stream, fence: &Self::Fence) -> Result<()>;

    /// Blocks until `fence` has passed.
    fn host_wait(&self, fence: &Self::Fence) -> Result<()>;

    /// Blocks until `fence` has passed, and gives the time that took; `None` if it has not passed
    /// after `patience`. It may answer [`BackingError::Capturing`] for a fence that is not worth a
    /// wait. Unless a backing knows better, it asks again and again.
    fn host_wait_within(
        &self,
        fence: &Self::Fence,
        patience: Duration,
    ) -> Result<Option<Duration>> {
        poll_within(patience, || self.has_passed(fence))
    }

    /// The time since any fixed start, by which the pool weighs [lost
    /// time](crate::Config::max_move_time). With `None` moves cost nothing. Unless a backing knows better, it is the host's clock.
    fn clock(&self) -> Option<Duration> {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Some(START.elapsed())
    }

    /// The calls that cover every stream, if there are any. The answer must not change.
    fn all_streams(&self) -> Option<&dyn AllStreams<Self::Fence>> {
        None
    }

    /// The notices of what other code does with the device, if it has any.
    fn notices(&self) -> Option<&dyn Notices<Self::Stream>> {
        None
    }

    /// The other processes on the device, if it can deal with them.
    fn processes(&self) -> Option<&dyn Processes> {
        None
    }

    /// The virtual memory calls, if this memory has them. The answer must not change.
    fn mapping(&self) -> Option<&dyn Mapping> {
        None
    }

    /// The calls that allocate and free in stream order, if this memory has them. The answer must
    /// not change. A direct pool uses them, unless the memory is host-visible.
    fn stream_order(&self) -> Option<&dyn StreamOrder<Self::Stream>> {
        None
    }

    /// Queues a copy of `bytes`, above zero, on `stream`. Either side may be the memory of another
    /// backing of this type that accepts the stream. A backing that cannot copy answers
    /// [`BackingError::Unavailable`].
    ///
    /// # Safety
    ///
    /// The two ranges do not overlap, and stay allocated until the copy is done. Until then nothing
    /// else writes to either, or reads the target.
    unsafe fn copy(&self, from: u64, to: u64, bytes: usize, stream: &Self::Stream) -> Result<()> {
        let _ = (from, to, bytes, stream);
        Err(BackingError::Unavailable(format!("{} cannot copy", self.properties().name)))
    }

    /// The number of the graph capture that `stream` is in, if any. Streams that have joined a
    /// capture share its number. A backing that cannot tell answers [`BackingError::Capturing`].
    /// Another thread may be ending the capture.
    fn capture_id(&self, stream: &Self::Stream) -> Result<Option<u64>> {
        let _ = stream;
        Ok(None)
    }

    /// Whether `stream` is in a capture, for a backing that can say so more cheaply than which.
    fn is_capturing(&self, stream: &Self::Stream) -> Result<bool> {
        Ok(self.capture_id(stream)?.is_some())
    }

    /// Says that a capture may begin on `stream` at any moment, or with `expected` false takes one
    /// such notice back. It is for calls that a look at the stream just before cannot make safe.
    fn expect_capture(&self, stream: &Self::Stream, expected: bool) {
        let _ = (stream, expected);
    }

    /// Sets `bytes`, above zero, to `value` before it returns. It waits for no stream of the
    /// application's. Only [`debug_memory`](crate::Config::debug_memory) needs it.
    ///
    /// # Safety
    ///
    /// The range is allocated, and nothing else uses it meanwhile.
    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        let _ = (address, bytes, value);
        Err(BackingError::Unavailable(format!("{} cannot fill memory", self.properties().name)))
    }

    /// The counterpart of [`fill`](Self::fill): it copies the bytes at `address` to `target`.
    ///
    /// # Safety
    ///
    /// The range stays allocated meanwhile, and the CPU does not write to it.
    unsafe fn read(&self, address: u64, target: &mut [u8]) -> Result<()> {
        let _ = (address, target);
        Err(BackingError::Unavailable(format!("{} cannot read memory", self.properties().name)))
    }

    /// Queues the move of managed memory to where it will be used. It changes no contents, and the
    /// pool calls it for [`MemoryKind::Managed`] only. In a capture it does nothing.
    fn prefetch(
        &self,
        address: u64,
        bytes: usize,
        to: Location,
        stream: &Self::Stream,
    ) -> Result<()> {
        let _ = (address, bytes, to, stream);
        Ok(())
    }

    /// Gives advice on managed memory, or with `holds` false takes it back. It changes no contents,
    /// and the pool calls it for [`MemoryKind::Managed`] only.
    fn advise(&self, address: u64, bytes: usize, advice: Advice, holds: bool) -> Result<()> {
        let _ = (address, bytes, advice, holds);
        Ok(())
    }
}

/// Asks `has_passed` until it says yes, and gives the time that took; `None` after `patience`.
pub(crate) fn poll_within(
    patience: Duration,
    mut has_passed: impl FnMut() -> Result<bool>,
) -> Result<Option<Duration>> {
    let start = Instant::now();
    while !has_passed()? {
        match start.elapsed() {
            waited if waited >= patience => return Ok(None),
            // The device may run dry while the host oversleeps, so sleeps stay a small share.
            waited if waited < Duration::from_millis(20) => std::thread::yield_now(),
            waited => std::thread::sleep(waited / 200),
        }
    }
    Ok(Some(start.elapsed()))
}

/// Where memory lies, and who can reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On a device, out of the CPU's reach.
    Device,
    /// Moved by the driver to whichever processor touches it.
    Managed,
    /// On the host, locked in place so that devices can reach it.
    Pinned,
    /// Ordinary host memory, of which the driver knows nothing.
    Pageable,
}

impl MemoryKind {
    /// Whether it takes the host's memory rather than a device's.
    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Pageable)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Managed => "managed",
            Self::Pinned => "pinned",
            Self::Pageable => "pageable",
        })
    }
}

/// The fixed facts about a backing's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The device, for people to read.
    pub name: String,
    /// All the memory there is, in bytes. Sizes given as percentages refer to it.
    pub capacity: usize,
    /// A power of two that every address is a multiple of.
    pub alignment: usize,
    /// The power of two in which the driver takes memory from the device. An allocation larger than
    /// half of it is rounded up to a multiple; smaller ones are packed into aligned blocks of it.
    pub granule: usize,
    /// Whether [`Backing::free`] blocks until the whole device is idle.
    pub free_waits: bool,
    /// Whether the CPU can touch this memory. The CPU is not ordered by any stream, so the pool
    /// then reuses a page only when the device has finished with it.
    pub host_visible: bool,
    /// The kind of memory. Any but `Device` must be host-visible. A pool keeps `Managed` memory
    /// within [`Backing::free_bytes`], since the driver would oversubscribe rather than refuse.
    pub kind: MemoryKind,
    /// Whether a forked child cannot use it. The child's copy of a pool then gives
    /// [`BackingError::Lost`], and its drops do nothing.
    pub lost_at_fork: bool,
    /// The bytes that should stay free for the driver's own needs. A pool takes them only for live
    /// buffers, and gives them back as soon as it can.
    pub margin: usize,
}

impl Properties {
    /// Device memory that is aligned and rounded to 256 bytes, and freed without waiting.
    pub fn new(name: impl Into<String>, capacity: usize) -> Self {
        let name = name.into();
        Self {
            name,
            capacity,
            alignment: 256,
            granule: 256,
            free_waits: false,
            host_visible: false,
            kind: MemoryKind::Device,
            lost_at_fork: false,
            margin: 0,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let &Self { ref name, kind, alignment, granule, .. } = self;
        let unit = |bytes: usize| bytes.is_power_of_two() && bytes <= crate::size::GIB;
        let problem = if kind != MemoryKind::Device && !self.host_visible {
            format!("{kind} memory must be host_visible")
        } else if !unit(alignment) || !unit(granule) {
            let both = format!("alignment ({alignment}) and granule ({granule})");
            format!("{both} must be powers of two, up to 1 GiB")
        } else {
            return Ok(());
        };
        Err(BackingError::Failed(format!("{name}: {problem}")))
    }
}

/// What the pool needs to know of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The same for two values that name the same queue, and different otherwise. It may be used
    /// again once the stream is gone.
    pub id: u64,
    /// Whether the stream can vanish while the pool holds it, as a thread's own default stream
    /// does. The pool then records a fence at each drop, instead of when it first needs one. It
    /// also calls [`Backing::identify`] again at each allocation and use, which may refuse the
    /// calling thread.
    ///
    /// If the backing can [record on all streams](AllStreams::record_all), the pool does without
    /// both on the thread that made the handle. It asks `identify` when it needs a fence, and after
    /// a refusal records on all streams.
    pub fence_at_drop: bool,
    /// Whether its owner may destroy it with no [`Notice`]. A pool with
    /// [`undeclared_use`](crate::Config::undeclared_use) then touches it only for the calls that
    /// name it, and at the drop of a buffer that was given to it in `use_on`.
    pub may_end_unseen: bool,
}

impl StreamInfo {
    /// A stream that lasts for as long as it is held.
    pub fn new(id: u64) -> Self {
        Self { id, fence_at_drop: false, may_end_unseen: false }
    }
}
