//! The pool: the public handles, and the order in which things happen.
//!
//! A request starts in [`allocate`], and goes on to [`miss`] if its stream's cache has no page. A
//! page comes back in [`buffer`]'s drop, and goes back to the driver by [`sweep`] or [`release`].

mod allocate;
mod buffer;
mod capture;
mod core;
mod inspect;
#[cfg(any(test, fuzzing))]
mod invariants;
mod listen;
mod margin;
mod miss;
mod reclaim;
mod regions;
mod registered;
mod release;
mod source_lock;
mod spill;
mod stream;
mod sweep;
mod ties;
mod yielding;

use std::fmt;

pub use self::buffer::Buffer;
pub use self::capture::{Capture, GraphMemory};
pub(crate) use self::core::Core;
use self::reclaim::Reclaim;
pub use self::regions::Region;
use self::source_lock::SourceLock;
pub use self::stream::Stream;
use self::sweep::{Clock, SweepThread};
use crate::backing::{Backing, BackingError, Driver, log_failure};
use crate::config::{Config, ConfigError};
use crate::error::{OutOfMemory, Result};
use crate::size::Size;
use crate::source::Effort;
use crate::sync::{Arc, Ordering};

/// A caching allocator for one [`Backing`]. Clones are cheap, and share everything.
///
/// ```
/// use pagepool::{Config, Pool, backing::sim::SimDevice};
///
/// let device = SimDevice::default();
/// let pool = Pool::new(device.clone(), &Config::default())?;
/// let stream = pool.stream(device.new_stream())?;
///
/// let first = pool.allocate(1 << 20, &stream)?.address();
/// assert_eq!(pool.allocate(1 << 20, &stream)?.address(), first);
/// assert_eq!(pool.stats().total.hits, 1);
/// # Ok::<(), pagepool::Error>(())
/// ```
///
/// When the last clone is dropped, idle memory goes back to the driver, which may wait for the
/// device. Live buffers stay valid, and theirs goes back as they are dropped.
///
/// # Threads, exit and fork
///
/// Cache hits on different streams share no lock, and a plain hit makes no driver call. It
/// therefore cannot notice a sticky error before some other call has. Hits do call the driver on
/// pinned and managed memory, during a capture or a recording, and while the pool has to give
/// memory back. About one in a thousand does the pool's upkeep, which may include a sweep.
///
/// The process's exit waits up to 2 s for other threads' driver calls, and later ones fail as
/// [`BackingError::Lost`]. In a forked child calls fail in the same way, the stats are empty and
/// drops do nothing. The parent is not affected.
///
/// # Logs
///
/// Through `tracing`, the pool logs driver calls, waits and sweeps at `debug`, memory pressure at
/// `info`, and failures at `warn`. Hits log nothing.
#[derive_where::derive_where(Clone)]
pub struct Pool<B: Backing> {
    inner: Arc<PoolInner<B>>,
}

/// What goes with the last `Pool`. The core stays for as long as any buffer or stream needs it.
struct PoolInner<B: Backing> {
    core: Arc<Core<B>>,
    /// As it was given. The core's has what the pool made of it.
    config: Config,
    reclaim: Reclaim,
    sweep_thread: Option<SweepThread>,
}

impl<B: Backing> Pool<B> {
    /// An empty pool. It takes no memory until the first allocation.
    pub fn new(backing: B, config: &Config) -> Result<Self> {
        config.validate()?;
        let core = Core::open(Driver::new(backing)?, config)?;
        let sweep_thread =
            config.sweep_thread.then(|| SweepThread::start(Arc::clone(&core))).transpose()?;
        if let Some((recording, path)) = core.recording.as_ref().zip(config.record.as_deref()) {
            recording.begin(path, &core.driver, config)?;
        }
        let (config, reclaim) = (config.clone(), Reclaim::default());
        Ok(Self { inner: Arc::new(PoolInner { core, config, reclaim, sweep_thread }) })
    }

    /// The settings that the pool was made with. [`Stats::source`](crate::Stats::source) has what
    /// `auto` came to, and [`limit`](Self::limit) the limit in force.
    pub fn config(&self) -> &Config {
        &self.inner.config
    }

    /// The backing that the pool was made with.
    pub fn backing(&self) -> &B {
        &self.core().driver.backing
    }

    /// The handle that names `stream` in this pool. Handles made from the same stream are
    /// interchangeable; keep one rather than ask again for each allocation. A handle for a
    /// thread's own default stream allocates on that thread only.
    ///
    /// The pool keeps the stream alive until no handle, buffer or cached memory needs it.
    pub fn stream(&self, stream: impl Into<B::Stream>) -> Result<Stream<B>> {
        Stream::register(&self.inner.core, stream.into())
    }

    /// Empty memory for a graph to be captured into.
    pub fn graph_memory(&self) -> GraphMemory<B> {
        GraphMemory::new(Arc::clone(&self.inner.core))
    }

    /// Limits a pool that is in use, or with `None` lifts that again. It never raises the pool past
    /// [`Config::limit`].
    ///
    /// Idle memory above the limit goes back at once. Live buffers stay. While they keep the pool
    /// above it, each allocation first gives back what it can, which may wait for the device.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<()> {
        let core = self.core();
        core.driver.check()?;
        if let Some(Size::Percent(percent)) = limit
            && !(0.0..=100.0).contains(&percent)
        {
            let problem = format!("must be between 0% and 100%, not {percent}%");
            return Err(ConfigError::new("limit", problem).into());
        }
        let mut lock = SourceLock::new(core);
        core.ceiling
            .set_limit(limit.map_or(usize::MAX, |size| size.of(core.driver.properties.capacity)));
        Ok(lock.enforce_limit()?)
    }

    /// The limit in force, in bytes.
    pub fn limit(&self) -> Option<usize> {
        self.core().ceiling.limit()
    }

    /// Sets the function that the pool calls when it has run out of memory, in place of any other.
    ///
    /// The hook may drop buffers, say from a cache of the application's, and returns whether it
    /// did. The pool tries again after each call, and calls again after a `true`, up to 65,536
    /// times. It runs on the allocating thread with no lock held, so it may use the pool or panic;
    /// but a clone of the pool kept in it keeps the pool for ever.
    pub fn set_reclaim_hook(&self, hook: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static) {
        if !self.core().driver.is_in_child() {
            self.inner.reclaim.set(Arc::new(hook));
        }
    }

    /// Gives back all memory that no live buffer or graph needs, and returns how many bytes that
    /// was. It waits for the work that still uses that memory.
    ///
    /// That wait has no limit, so do not trim while queued work depends on work that you have yet
    /// to queue.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }

    /// Like [`trim`](Self::trim), but stops once no more than `bytes` are reserved.
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.check()?;
        self.core().settle_graphs()?;
        let released = self.released_by(|lock| lock.trim_all_to(bytes));
        if let Some(others) = self.backing().processes() {
            others.return_borrowed();
            others.await_returns();
        }
        released
    }

    /// Like [`trim_to`](Self::trim_to), but as `cuMemPoolTrimTo` does, it leaves the memory that
    /// queued work still uses. So it may be called while the device waits for the host, except with
    /// [`Config::undeclared_use`] on a driver before CUDA 12.5, where it has to wait.
    pub fn trim_finished_to(&self, bytes: usize) -> Result<usize> {
        self.released_by(|lock| lock.trim_finished_to(bytes))
    }

    /// For a pool that stands in for the driver's. Other libraries see its frees, so no graph may
    /// use a buffer after its drop, and no registration outlasts that.
    #[doc(hidden)]
    pub fn make_drops_final(&self) {
        self.core().scopes.drops_are_final.store(true, Ordering::Relaxed);
    }

    /// Ages idle memory by one step, releases what has been idle for long enough, and returns how
    /// many bytes that was. Allocations start sweeps by themselves; see [`Config::sweep_period`].
    ///
    /// In a direct pool a sweep can block, because `cuMemFree` waits for the whole device. The pool
    /// puts such frees off while it sees a stream stalled. Before CUDA 12.5 it can miss a stall on
    /// a stream that it does not know, or among more than 256 streams.
    pub fn sweep(&self) -> Result<usize> {
        self.released_by(|lock| lock.sweep(Clock::Caller))
    }

    /// Sweeps if there has been no sweep for [`Config::sweep_interval`]. Call it from an idle loop,
    /// and a process that has stopped allocating gives its memory back without a thread.
    pub fn sweep_if_due(&self) -> Result<usize> {
        self.check()?;
        if sweep::until_due(self.core()).is_zero() { self.sweep() } else { Ok(0) }
    }

    fn released_by(
        &self,
        release: impl FnOnce(&mut SourceLock<'_, B>) -> Result<(), BackingError>,
    ) -> Result<usize> {
        self.check()?;
        self.core().release_gone_graphs();
        let (mut lock, streams) = (SourceLock::new(self.core()), &self.core().streams);
        let before = streams.reserved();
        release(&mut lock)?;
        Ok(before - streams.reserved())
    }

    /// Fails if the device is known to be [lost](BackingError::Lost), as it is in a forked child.
    /// It takes no lock and makes no driver call.
    #[inline]
    pub fn check(&self) -> Result<()> {
        Ok(self.core().driver.check()?)
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &Core<B> {
        &self.inner.core
    }
}

/// For the thread that serves a shared pool's neighbours.
#[cfg(target_os = "linux")]
impl<B: Backing> Pool<B> {
    /// Gives up idle memory for another process, in a bounded time.
    pub(crate) fn spare_idle(&self) {
        log_failure(yielding::spare_idle(&self.inner.core));
    }

    /// Sweeps if it is time to, and gives the time until it next will be.
    pub(crate) fn sweep_by_time(&self) -> std::time::Duration {
        sweep::by_time(self.core())
    }
}

impl<B: Backing> Drop for PoolInner<B> {
    fn drop(&mut self) {
        if self.core.driver.is_in_child() {
            // The thread did not come along, and could never be joined.
            return std::mem::forget(self.sweep_thread.take());
        }
        self.sweep_thread = None;
        // The hook's buffers go first, so that they are released in the same batch.
        self.reclaim = Reclaim::default();
        self.core.closed.store(true, Ordering::Relaxed);
        self.core.release_gone_graphs();
        self.core.release_registered();
        log_failure(SourceLock::new(&self.core).trim_to(0, Effort::Quick));
    }
}

impl<B: Backing> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let core = self.core();
        f.debug_struct("Pool")
            .field("device", &core.driver.properties.name)
            .field("source", &core.config.source)
            .finish_non_exhaustive()
    }
}
