//! The pool: buckets of exclusive pages, kept for each stream, over a source of pages.
//!
//! `docs/design.md` defines the words used here. A *lane* is what the pool keeps for one stream.

mod allocate;
mod allocations;
mod books;
mod borrow;
mod bucket;
mod buffer;
mod capture;
mod carve;
mod ceiling;
mod crowd;
mod debug;
mod direct;
mod graph;
mod guards;
mod hints;
mod home;
mod host;
mod in_flight;
pub(crate) mod inside;
#[cfg(any(test, fuzzing))]
mod invariants;
mod lane;
mod layout;
mod ledger;
mod migrate;
mod miss;
mod pending;
mod policy;
mod reclaim;
mod release;
mod shared;
mod slow;
mod stock;
mod stranded;
mod stream;
mod sweep;
mod uses;

use std::fmt;
use std::ops::Range;

pub use self::buffer::Buffer;
pub use self::capture::{Capture, GraphMemory};
pub use self::host::HostBuffer;
use self::reclaim::Reclaim;
use self::shared::Shared;
use self::slow::Slow;
pub use self::stream::Stream;
use self::sweep::SweepThread;
use crate::arena::Search;
use crate::backing::{Backing, BackingError, Driver};
use crate::config::Config;
use crate::error::{OutOfMemory, Result};
use crate::stats::Stats;
use crate::sync::Arc;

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
pub struct Pool<B: Backing> {
    owner: Arc<Owner<B>>,
}

/// What goes with the last `Pool`, while `Shared` stays for the buffers.
struct Owner<B: Backing> {
    shared: Arc<Shared<B>>,
    reclaim: Reclaim,
    sweep_thread: Option<SweepThread>,
}

impl<B: Backing> Pool<B> {
    /// An empty pool. It takes no memory until the first allocation.
    pub fn new(backing: B, config: &Config) -> Result<Self> {
        config.validate()?;
        let shared = Arc::new(Shared::new(Driver::new(backing)?, config)?);
        let sweep_thread =
            config.sweep_thread.then(|| SweepThread::start(Arc::clone(&shared))).transpose()?;
        Ok(Self { owner: Arc::new(Owner { shared, reclaim: Reclaim::default(), sweep_thread }) })
    }

    /// The backing that the pool was made with.
    pub fn backing(&self) -> &B {
        &self.owner.shared.driver.backing
    }

    /// The handle that names `stream` in this pool. Handles made from the same stream are
    /// interchangeable; keep one rather than ask again for each allocation. A handle for a
    /// thread's own default stream allocates on that thread only.
    pub fn stream(&self, stream: impl Into<B::Stream>) -> Result<Stream<B>> {
        let shared = Arc::clone(&self.owner.shared);
        let lane = shared.register(stream.into())?;
        Ok(Stream::new(lane, shared))
    }

    /// Sets the function that the pool calls when it has run out of memory, in place of any other.
    ///
    /// The hook may drop buffers, say from a cache of the application's, and returns whether it
    /// did. While it returns `true` the pool tries again. It runs on the allocating thread with no
    /// lock held, so it may use the pool or panic; but a clone of the pool kept in it keeps the
    /// pool for ever.
    pub fn set_reclaim_hook(&self, hook: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static) {
        if !self.owner.shared.driver.is_in_child() {
            self.owner.reclaim.set(Arc::new(hook));
        }
    }

    /// Gives back all memory that no live buffer or graph needs, and returns how many bytes that
    /// was. It waits for the work that still uses that memory.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }

    /// Like [`trim`](Self::trim), but stops once no more than `bytes` are reserved.
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.released_by(|slow| slow.trim_to(bytes, Search::Thorough))
    }

    /// Ages idle memory by one step, releases what has been idle for long enough, and returns how
    /// many bytes that was. Allocations start sweeps by themselves; see [`Config::sweep_period`].
    pub fn sweep(&self) -> Result<usize> {
        self.released_by(|slow| slow.sweep())
    }

    /// Sweeps if there has been no sweep for [`Config::sweep_interval`]. Call it from an idle loop,
    /// and a process that has stopped allocating gives its memory back without a thread.
    pub fn sweep_if_due(&self) -> Result<usize> {
        self.owner.shared.driver.check()?;
        if self.owner.shared.is_timed_sweep_due() { self.sweep() } else { Ok(0) }
    }

    fn released_by(
        &self,
        release: impl FnOnce(&mut Slow<'_, B>) -> Result<(), BackingError>,
    ) -> Result<usize> {
        self.owner.shared.driver.check()?;
        let mut slow = self.owner.shared.slow();
        let before = slow.reserved();
        release(&mut slow)?;
        Ok(before - slow.reserved())
    }

    /// The page that `address` lies in, if it is this pool's. It never waits for the driver, except
    /// behind [`check_guards`](Self::check_guards).
    ///
    /// A live buffer starts where its page does, and may be shorter. For memory that no buffer has,
    /// the answer is whatever piece of the pool lies there now, if any.
    pub fn page_at(&self, address: u64) -> Option<Range<u64>> {
        let shared = &self.owner.shared;
        let page = match &shared.arena {
            _ if shared.driver.is_in_child() => None,
            Some(arena) => arena.block_at(address),
            None => shared.allocations.lock().page_at(address),
        }?;
        let guarded = shared.tracker.as_ref().and_then(|tracker| tracker.buffer_in(&page));
        Some(guarded.filter(|start| *start <= address).unwrap_or(page.start)..page.end)
    }

    /// The figures of the pool and of each bucket. It never waits for the driver.
    pub fn stats(&self) -> Stats {
        self.owner.shared.stats()
    }

    /// Marks the end of a training step or a request in the [recording](Config::record), and brings
    /// its file up to date. Without that setting it does nothing.
    ///
    /// A replay takes the device to be synchronised at each mark. Once a write has failed the
    /// recording ends, and this gives [`Error::Recording`](crate::Error::Recording).
    pub fn end_step(&self) -> Result<()> {
        self.owner.shared.recorder.as_ref().map_or(Ok(()), |recorder| recorder.step())
    }

    /// Fails if the device is known to be [lost](BackingError::Lost), as it is in a forked child.
    /// It takes no lock and makes no driver call.
    #[inline]
    pub fn check(&self) -> Result<()> {
        Ok(self.owner.shared.driver.check()?)
    }

    /// Fails in a forked child, where the backing's locks must not be taken either.
    pub(crate) fn check_process(&self) -> Result<(), BackingError> {
        if self.owner.shared.driver.is_in_child() { Err(BackingError::forked()) } else { Ok(()) }
    }

    /// [`Stats::driver_time`] alone, cheap enough to read after every allocation.
    #[cfg(feature = "trace")]
    pub(crate) fn driver_time(&self) -> std::time::Duration {
        self.owner.shared.driver.time()
    }

    /// Sets each peak in the stats to its current value.
    pub fn reset_peaks(&self) {
        if !self.owner.shared.driver.is_in_child() {
            self.owner.shared.totals().reset_peaks();
        }
    }
}

impl<B: Backing> Drop for Owner<B> {
    fn drop(&mut self) {
        if self.shared.driver.is_in_child() {
            // The thread did not come along, and could never be joined.
            return std::mem::forget(self.sweep_thread.take());
        }
        self.sweep_thread = None;
        // The hook's buffers go first, so that they are released in the same batch.
        self.reclaim = Reclaim::default();
        self.shared.close();
    }
}

impl<B: Backing> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self { owner: Arc::clone(&self.owner) }
    }
}

impl<B: Backing> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shared = &self.owner.shared;
        f.debug_struct("Pool")
            .field("device", &shared.driver.properties.name)
            .field("source", &shared.policy.source)
            .finish_non_exhaustive()
    }
}
