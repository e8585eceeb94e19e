//! Asking for a kind of memory, and the one place that decides what the asker gets.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::Cuda;
use super::driver::{MemLocation, context, library};
use super::system::{self, Attribute, DeviceInfo};
use crate::backing::{BackingError, MemoryKind, Result};

/// Opens a [`Cuda`] backing for any kind of memory.
///
/// ```no_run
/// use pagepool::backing::cuda::CudaOptions;
///
/// let staging = CudaOptions::pinned().write_combined(true).open(0)?;
/// let unified = CudaOptions::unified().on_context(staging.context().clone())?;
/// println!("{}", unified.choice());
/// # Ok::<(), pagepool::BackingError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CudaOptions {
    /// `None` for unified memory.
    kind: Option<MemoryKind>,
    stream_ordered: bool,
    write_combined: bool,
}

/// What a backing is, and why. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// Whether it comes from a stream-ordered pool of the driver's.
    pub stream_ordered: bool,
    /// Whether it can be mapped, so that a pool can use the arena.
    pub mapping: bool,
    /// Whether it is write-combined.
    pub write_combined: bool,
    /// Why unified memory is of this kind, and why it is not stream-ordered or mapped after all.
    pub reasons: Vec<String>,
    /// Where the driver's pool lies, if it is one.
    pub(super) pool_place: Option<MemLocation>,
}

impl CudaOptions {
    /// Device memory, which is what [`Cuda::new`] opens.
    pub fn device() -> Self {
        Self::of(Some(MemoryKind::Device))
    }

    /// Pinned host memory, which the streams of every context and device can use.
    ///
    /// Shares such as `limit=10%` refer to the host's memory, or the container's. From 2 MiB up, a
    /// request for more than the host has available fails before the driver sees it, since the
    /// system might kill a process instead. A request may take an idle page of four times its size,
    /// so buffers that stay for good can bring reserved bytes to twice the live peak.
    pub fn pinned() -> Self {
        Self::of(Some(MemoryKind::Pinned))
    }

    /// Managed memory. Where the CPU could crash on it, opening is [`BackingError::Unavailable`].
    ///
    /// The pool's cap on it is an estimate, as the driver does not say how much lies on the device.
    /// The driver also keeps some device memory after the frees, which no trim gives back.
    pub fn managed() -> Self {
        Self::of(Some(MemoryKind::Managed))
    }

    /// Managed memory where that works, and pinned memory where it does not, as on Windows, WSL and
    /// Tegra. [`Cuda::choice`] tells which and why.
    pub fn unified() -> Self {
        Self::of(None)
    }

    fn of(kind: Option<MemoryKind>) -> Self {
        Self { kind, stream_ordered: false, write_combined: false }
    }

    /// Whether to take the memory from a stream-ordered pool of the driver's, where it has one for
    /// this kind. The backing makes its own, and leaves the default pools alone. Frees then do not
    /// wait for the device, but there is no arena.
    ///
    /// Device memory needs CUDA 11.2, pinned memory 12.6 and no write-combining, and managed memory
    /// 13.0. Otherwise the backing uses the plain calls, and its `Choice` says why.
    pub fn stream_ordered(self, stream_ordered: bool) -> Self {
        Self { stream_ordered, ..self }
    }

    /// Whether pinned memory bypasses the CPU's caches. Uploads may be faster; reads by the CPU are
    /// very slow. With any other kind of memory it is an error.
    pub fn write_combined(self, write_combined: bool) -> Self {
        Self { write_combined, ..self }
    }

    /// Opens it in the primary context of device `ordinal`, which the CUDA runtime uses too.
    /// Without a driver or such a device the error is [`BackingError::Unavailable`].
    pub fn open(self, ordinal: usize) -> Result<Cuda> {
        // Choose first, so that a refused request makes no context, which takes device memory.
        self.choose(ordinal)?;
        self.on_context(context::open(ordinal)?)
    }

    /// Opens it in a context that the application already has.
    pub fn on_context(self, context: Arc<CudaContext>) -> Result<Cuda> {
        let context = context::CudarcRef::context(context);
        let info = DeviceInfo::of(context.ordinal())?;
        Cuda::open(context, self.choose_for(&info)?, info)
    }

    /// What [`open`](Self::open) would give, without making a context.
    pub fn choose(self, ordinal: usize) -> Result<Choice> {
        self.choose_for(&DeviceInfo::of(ordinal)?)
    }

    fn choose_for(self, info: &DeviceInfo) -> Result<Choice> {
        if self.write_combined && self.kind != Some(MemoryKind::Pinned) {
            return Err(BackingError::Failed("only pinned memory can be write-combined".into()));
        }
        let (kind, reason) = self.choose_kind(info)?;
        let pool = self.stream_ordered.then(|| self.pool_place(kind, info)).transpose()?;
        let pool_place = pool.and_then(Result::ok);
        let fallback = pool.and_then(Result::err).map(|why| format!("not stream-ordered: {why}"));
        Ok(Choice {
            kind,
            stream_ordered: pool_place.is_some(),
            mapping: kind == MemoryKind::Device && info.mapping && pool_place.is_none(),
            write_combined: self.write_combined,
            reasons: reason.into_iter().chain(fallback).collect(),
            pool_place,
        })
    }

    fn choose_kind(self, info: &DeviceInfo) -> Result<(MemoryKind, Option<String>)> {
        let objection = match self.kind {
            Some(MemoryKind::Managed) | None => objection_to_managed()?,
            Some(_) => None,
        };
        let (kind, reason) = match (self.kind, objection) {
            (Some(kind), None) => (kind, None),
            (Some(_), Some(why)) => {
                let problem = format!("no managed memory, as {why}; use unified memory");
                return Err(BackingError::Unavailable(problem));
            }
            (None, Some(why)) => (MemoryKind::Pinned, Some(why)),
            (None, None) => {
                (MemoryKind::Managed, Some("every device has concurrent managed access".into()))
            }
        };
        if kind == MemoryKind::Pinned && !info.host_mapping {
            let problem = format!("no pinned memory, as device {} cannot reach it", info.ordinal);
            return Err(BackingError::Unavailable(problem));
        }
        Ok((kind, reason))
    }

    /// Where the driver's pool for `kind` would lie, or why there is none.
    fn pool_place(
        self,
        kind: MemoryKind,
        info: &DeviceInfo,
    ) -> Result<Result<MemLocation, &'static str>> {
        let (device, driver) = (library::device(info.ordinal)?, system::driver_version()?);
        Ok(match kind {
            _ if driver < (11, 2) => Err("the driver is older than CUDA 11.2"),
            _ if !info.memory_pools => Err("the device has no memory pools"),
            MemoryKind::Device => Ok(MemLocation::device(device)),
            MemoryKind::Managed if driver < (13, 0) => Err("managed pools need CUDA 13.0"),
            MemoryKind::Managed => Ok(MemLocation::ANYWHERE),
            _ if self.write_combined => Err("the driver's pools cannot be write-combined"),
            _ if driver < (12, 6) => Err("host pools need CUDA 12.6"),
            _ => system::host_pool_place(device, driver).ok_or("the device has no host pools"),
        })
    }
}

/// Why managed memory is unsafe on this machine, if it is. Without concurrent access the CPU
/// crashes on managed memory while any kernel runs on any device, and no fence can prevent that.
fn objection_to_managed() -> Result<Option<String>> {
    for ordinal in 0..library::start()? {
        let device = library::device(ordinal)?;
        if !Attribute::ManagedMemory.holds(device) {
            return Ok(Some(format!("device {ordinal} has no managed memory")));
        }
        if !Attribute::ConcurrentManagedAccess.holds(device) {
            return Ok(Some(format!("device {ordinal} lacks concurrent managed access")));
        }
    }
    Ok(None)
}

impl Choice {
    /// Falls back to plain allocations, when the driver refuses a pool that it seemed to offer.
    pub(super) fn fall_back(&mut self, info: &DeviceInfo, error: &BackingError) {
        (self.stream_ordered, self.pool_place) = (false, None);
        self.mapping = self.kind == MemoryKind::Device && info.mapping;
        self.reasons.push(format!("not stream-ordered: {error}"));
    }

    /// Likewise when it refuses to map memory.
    pub(super) fn do_without_mapping(&mut self, error: &BackingError) {
        self.mapping = false;
        self.reasons.push(format!("not mapped: {error}"));
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = match self.kind {
            _ if self.stream_ordered => "a stream-ordered pool",
            MemoryKind::Device if self.mapping => "mapped chunks or cuMemAlloc",
            MemoryKind::Device => "cuMemAlloc",
            MemoryKind::Managed => "cuMemAllocManaged",
            MemoryKind::Pinned | MemoryKind::Pageable => "cuMemHostAlloc",
        };
        let mode = if self.write_combined { "write-combined " } else { "" };
        write!(f, "{mode}{} memory from {from}", self.kind)?;
        if self.reasons.is_empty() { Ok(()) } else { write!(f, " ({})", self.reasons.join("; ")) }
    }
}
