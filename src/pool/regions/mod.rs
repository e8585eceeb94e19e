//! Regions: names for some of a pool's buffers, whose memory can be [paused](pause) or be
//! [cold](cold).

mod cold;
mod pause;
mod sharing;
mod table;

use std::fmt;

pub(super) use self::cold::Demand;
pub(super) use self::table::Regions;
use super::{Core, Pool, SourceLock, Stream};
use crate::backing::Backing;
use crate::config::Source;
use crate::error::{Error, Result};
use crate::region::{RegionOptions, RegionState};
use crate::sync::Arc;

/// A name for some of a pool's buffers, from [`Pool::region`]. Clones are cheap, and keep the pool.
///
/// A buffer is in the region of the [stream handle](Stream::in_region) that it was allocated with.
///
/// ```
/// use pagepool::{Config, Pool, RegionOptions, backing::sim::SimDevice};
///
/// let device = SimDevice::default();
/// let pool = Pool::new(device.clone(), &Config::default())?;
/// let model = pool.region("model", RegionOptions::default())?;
/// let stream = pool.stream(device.new_stream())?.in_region(&model)?;
/// let weights = pool.allocate(1 << 30, &stream)?;
///
/// // SAFETY: nothing uses the weights until the resume.
/// unsafe { model.pause() }?;
/// assert_eq!(device.used_bytes(), 0);
/// model.resume()?;
/// stream.queue().read(weights.address(), weights.len())?;
/// # Ok::<(), pagepool::Error>(())
/// ```
#[derive_where::derive_where(Clone)]
pub struct Region<B: Backing> {
    pool: Pool<B>,
    state: Arc<RegionState>,
}

impl<B: Backing> Pool<B> {
    /// The region of that name, which is made now if it is new. It is an error if the region was
    /// made with other options. A pool has up to 255, and they last as long as it does.
    ///
    /// The empty name stands for the rest: the buffers that were put in no region.
    ///
    /// Regions need the [arena](Source::Arena), and memory that the CPU cannot reach.
    pub fn region(&self, name: &str, options: RegionOptions) -> Result<Region<B>> {
        self.core().check_regions()?;
        Ok(Region { pool: self.clone(), state: self.core().regions.find_or_add(name, options)? })
    }

    /// The region of that name, if it has been made.
    pub fn find_region(&self, name: &str) -> Option<Region<B>> {
        self.core().check_regions().ok()?;
        Some(Region { pool: self.clone(), state: self.core().regions.find(name)? })
    }

    /// Whether the host memory of a pause stays after the resume, pinned, so that the next pause
    /// is quicker. By default it does not, and turning this off gives back what has been kept.
    pub fn set_keep_backups(&self, keep: bool) -> Result<()> {
        self.check()?;
        let SourceLock { env, state, .. } = &mut SourceLock::new(self.core());
        state.source.swap().into_iter().for_each(|swap| swap.keep_backups(*env, keep));
        Ok(())
    }
}

impl<B: Backing> Region<B> {
    /// The name that it was made with.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// The options that it was made with.
    pub fn options(&self) -> RegionOptions {
        self.state.options
    }

    /// Whether it is [paused](Self::pause).
    pub fn is_paused(&self) -> bool {
        self.state.is_paused()
    }

    /// Fails with [`Error::Paused`] if it is.
    #[doc(hidden)]
    pub fn check_not_paused(&self) -> Result<()> {
        check_not_paused(&self.state)
    }

    fn check_pool(&self, core: &Core<B>) -> Result<()> {
        if std::ptr::eq(self.pool.core(), core) {
            return Ok(());
        }
        Err(Error::Region(format!("the region {:?} belongs to another pool", self.name())))
    }
}

pub(super) fn check_not_paused(region: &RegionState) -> Result<()> {
    if region.is_paused() { Err(Error::Paused { region: region.name.clone() }) } else { Ok(()) }
}

impl<B: Backing> Stream<B> {
    /// A handle for the same stream, whose allocations go into `region`. They never take the
    /// fast path, so keep short-lived buffers out of regions.
    pub fn in_region(&self, region: &Region<B>) -> Result<Self> {
        region.check_pool(&self.inner.core)?;
        Ok(Self::with_region(Arc::clone(&self.inner.state), &self.inner.core, &region.state))
    }
}

impl<B: Backing> Core<B> {
    fn check_regions(&self) -> Result<()> {
        self.driver.check()?;
        let why = if self.driver.properties.host_visible {
            "regions are not for memory that the CPU can reach"
        } else if self.config.source == Source::Direct {
            "regions need the arena, and this pool's source is direct"
        } else {
            return Ok(());
        };
        Err(Error::Region(why.into()))
    }
}

impl<B: Backing> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.name()).finish()
    }
}
