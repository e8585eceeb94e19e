//! What `pagepool compare` and `pagepool tune` measure. It is visible only because the command is a
//! crate of its own: it is no part of the API, and may change in any release.

mod as_recorded;
mod driver_allocators;
mod fit;
mod outline;
mod over_time;
mod pooled;
mod repeat;
mod steady;

use std::time::Duration;

pub use self::as_recorded::{AsRecorded, knows_progress, ran_on_pagepool, recorded_settings};
use self::driver_allocators::NoPooling;
pub use self::fit::smallest_device;
pub use self::outline::Outline;
pub use self::over_time::Slice;
pub use self::steady::{DriverCost, SteadyBasis, Timing, Unsteady};
pub use super::host_room::replays_that_fit;
use super::replay::device::Gpu;
use super::{ReplayError, Trace};
use crate::backing::Backing;
use crate::backing::cuda::{Cuda, MallocAsyncPool};
use crate::backing::sim::SimDevice;
pub use crate::size::rounded;
use crate::{BackingError, Config, Error, Size, Stats};

/// A run on a GPU leaves one part in this many of the free memory to the driver and to others.
const MARGIN: usize = 32;

/// What serves a trace's requests.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Allocator {
    /// One of our pools.
    Pool(Box<Config>),
    /// One driver allocation and one free for each buffer.
    NoPooling,
    /// The driver's stream-ordered pool, with no release threshold. It cannot be simulated.
    DriverPool,
}

/// One allocator's run of one trace. What cannot be known of that allocator is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The most bytes that were reserved at once, with the driver's rounding.
    pub peak_reserved: usize,
    /// What the reserved bytes were used for at that peak.
    pub waste: Option<Waste>,
    /// The most that the run could have reserved.
    pub room: usize,
    /// Allocations, frees and chunk moves.
    pub driver_calls: u64,
    /// The time in those calls, over the whole trace.
    pub driver_time: Duration,
    /// See [`Report::steady_driver_time`](super::Report::steady_driver_time).
    pub steady_driver_time: Duration,
    /// Requests that reached the driver.
    pub misses: u64,
    /// How often a stream, and how often the host, had to wait.
    pub waits: Option<(u64, u64)>,
    /// See [`Report::ns_per_op`](super::Report::ns_per_op).
    pub ns_per_op: Option<f64>,
    /// The trace in slices of equally many events.
    pub history: Vec<Slice>,
    /// The final statistics, if the allocator is one of our pools.
    pub stats: Option<Stats>,
}

/// The peak of reserved bytes in five parts, which add up to it. Of all the instants with that much
/// reserved, they are from the first with the most live bytes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Waste {
    /// The bytes of live buffers. They are not waste, but complete the sum.
    pub live: usize,
    /// Pages that are larger than their buffers, and the driver's rounding.
    pub rounding: usize,
    /// Idle in buckets.
    pub idle_pages: usize,
    /// In the arena's chunks, and in no page.
    pub chunk_edges: usize,
    /// Waiting for reuse or release.
    pub pending: usize,
}

/// Why a run stopped, and so has no figures.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// The trace does not fit.
    #[error("{0}")]
    OutOfMemory(String),
    /// The device has no such allocator.
    #[error("{0}")]
    Unavailable(String),
    /// The driver failed, or the settings do not suit the device.
    #[error("{0}")]
    Failed(String),
}

impl From<ReplayError> for Stop {
    fn from(error: ReplayError) -> Self {
        let text = error.to_string();
        match error {
            ReplayError::Pool(error) | ReplayError::Allocation { error, .. } => match error {
                Error::OutOfMemory(_) | Error::Backing(BackingError::OutOfMemory) => {
                    Self::OutOfMemory(text)
                }
                Error::Backing(BackingError::Unavailable(_)) => Self::Unavailable(text),
                _ => Self::Failed(text),
            },
            ReplayError::Corrupted(_) => Self::Failed(text),
        }
    }
}

impl From<BackingError> for Stop {
    fn from(error: BackingError) -> Self {
        ReplayError::from(error).into()
    }
}

impl Allocator {
    /// Runs on a new simulated device of `capacity` bytes.
    pub fn on_sim(&self, trace: &Trace, capacity: usize) -> Result<Profile, Stop> {
        let device = SimDevice::new(capacity);
        match self {
            Self::Pool(config) => Ok(pooled::run(trace, config, &device, capacity)?),
            Self::NoPooling => {
                Ok(driver_allocators::run(trace, &device, &NoPooling(&device), capacity)?)
            }
            Self::DriverPool => Err(Stop::Unavailable("the driver's pool needs a GPU".into())),
        }
    }

    /// Runs in a GPU's plain device memory, and stays within what is free now.
    pub fn on_cuda(&self, trace: &Trace, device: &Cuda) -> Result<Profile, Stop> {
        let free = device.free_bytes()?;
        let room = (free - free / MARGIN).max(1);
        let gpu = Gpu { device: device.clone(), verifier: None };
        let outcome = match self {
            Self::Pool(config) => {
                let own = config.limit.map(|limit| limit.of(device.properties().capacity));
                let limit = Some(Size::Bytes(own.map_or(room, |own| own.min(room))));
                pooled::run(trace, &Config { limit, ..(**config).clone() }, &gpu, room)
            }
            Self::NoPooling => driver_allocators::run(trace, &gpu, &NoPooling(&gpu), room),
            Self::DriverPool => MallocAsyncPool::with(device, |pool| {
                driver_allocators::run(trace, &gpu, pool, room)
            })?,
        };
        outcome.map_err(|error| match error.into() {
            Stop::OutOfMemory(why) => {
                Stop::OutOfMemory(format!("with {} of the card to use, {why}", rounded(room)))
            }
            other => other,
        })
    }
}
