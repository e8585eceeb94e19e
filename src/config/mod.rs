//! What users set.

mod error;
#[cfg(feature = "trace")]
mod file;
mod keys;
mod migrate;
#[cfg(feature = "serde")]
mod serde;
mod setters;
mod text;

use std::path::PathBuf;
use std::time::Duration;

pub use self::error::ConfigError;
use crate::size::{GIB, KIB, MIB, Size};

/// The highest `chunk_size`.
pub(crate) const MAX_CHUNK: usize = GIB;

/// The settings of a [`Pool`](crate::Pool).
///
/// Start from the default or a [preset](Self::preset), then set fields, chain setters or apply
/// text. Each field's name is also its key in TOML, in `PAGEPOOL_CONF` and in the command's `--set`.
/// With the `serde` feature it nests in a config of your own, under the same keys.
///
/// ```
/// use pagepool::{Config, Size};
///
/// let mut config = Config::default().with_limit(Size::Percent(90.0)).with_sweep_thread(true);
/// assert_eq!(config, "limit=90%, sweep_thread=true".parse()?);
///
/// config.apply_toml("max_cached = '2 GiB'")?;
/// config.apply_env()?;
/// # Ok::<(), pagepool::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Where pages come from. Default: [`Source::Auto`].
    pub source: Source,
    /// The most the pool may reserve; a request that would pass it spills or fails. A direct pool
    /// can be one driver block over for a moment, as it learns only afterwards whether a small page
    /// was packed. Default: none.
    pub limit: Option<Size>,
    /// The most host memory that may stand in for the device's, once that or the `limit` is full
    /// and all else has failed. Work on such buffers is many times slower. It takes an arena of
    /// device memory, and a driver that can map host memory there. Default: 0.
    ///
    /// Anywhere else, as on an integrated GPU, the setting is an error. Spilled memory goes back
    /// soon after it is idle. The driver reports a wholly spilled buffer as host memory.
    pub spill: Size,
    /// The most the pool may keep idle; a drop that passes it releases memory. Default: none.
    ///
    /// Every drop then takes a lock that all threads share. The arena releases only whole chunks
    /// whose work has finished, and with many holes it can lag by drops of up to `chunk_size`.
    pub max_cached: Option<Size>,
    /// How far reserved bytes may exceed the recent peak of live bytes before the pool makes room
    /// instead of growing. Default: [`WasteBudget::Auto`].
    ///
    /// It is a target: when no room can be made, the pool grows. A share that you set holds however
    /// long the moves take, and so can slow threads that would otherwise keep their memory apart.
    pub max_waste: WasteBudget,
    /// The governor's goal under [`WasteBudget::Auto`]: the share of the time, from 0 to 1, that
    /// the program may lose to moves, waits and queues. While it loses more, the budget rises, to
    /// at most twice the recent peak. Default: 0.015.
    ///
    /// 0 does not turn moves off; [`move_chunks`](Self::move_chunks) does. At 0, time that is lost
    /// beyond a starting credit of 30 ms is never paid off, so the share of waste that the budget
    /// allows never falls again. The budget still follows the recent peak.
    pub max_move_time: f64,
    /// Keeps small programs from thrashing: whatever the waste budget says, a direct pool may keep
    /// this much idle, and an arena may grow to this size. Default: 64 MiB.
    ///
    /// This much dropped pinned or managed memory may also wait for its work before a thread is
    /// held back. Idle pinned pages that a larger one replaces may go all the same.
    pub idle_allowance: Size,
    /// What to do when the budget is spent and the memory that would serve is still in use by
    /// another stream's queued work, or for host-visible memory by any. Default:
    /// [`CrossStream::Throttle`].
    pub cross_stream: CrossStream,
    /// How long [`CrossStream::Throttle`] waits for queued work that does not finish, before the
    /// pool grows instead. Default: 250 ms.
    ///
    /// The wait doubles while waits keep failing, up to 32 times this value.
    pub patience: Duration,
    /// Whether any stream may use a buffer without [`use_on`](crate::Buffer::use_on), as under
    /// PyTorch's allocator. Memory then leaves its stream or its address only when every stream has
    /// finished what it had queued at the drop. The buffer's own stream still reuses it at once, so
    /// make that wait for the other before it allocates again. Default: false.
    ///
    /// A stream that never finishes, or a capture that is running, keeps every stream's dropped
    /// memory where it is. Before CUDA 12.5 memory stays with its stream until a trim or running
    /// out. There, a direct pool's frees and the reuse of pinned or managed memory wait for the
    /// whole device, so no queued work may depend on work that is yet to be queued.
    pub undeclared_use: bool,
    /// Every address is a multiple of this: a power of two from 256 to 1 GiB. Default: 256.
    pub alignment: usize,
    /// The smallest page, which tops the first bucket: a power of two, 256 to 1 GiB. Default: 512.
    pub min_page: usize,
    /// Buckets for each doubling of size, from 1 to 64. More buckets fit pages closer to their
    /// requests, but share them less. Default: `None`, for 8 with the arena and 1 in a direct pool.
    pub buckets_per_doubling: Option<u32>,
    /// The weight, from 0 to 1, of each request in its bucket's expected size. A new page gets the
    /// larger of that size and the request, so at 1 pages fit exactly. Default: 0.01.
    pub average_weight: f64,
    /// The suspicion at which a sweep releases a page, from 1 to 255. Default: 5.
    pub suspect_threshold: u8,
    /// Allocations between sweeps, or `None` for no such sweeps. They spare as much as the
    /// program has lately dropped and wanted again, as in a longer step. Threads that allocate
    /// at the same instant get a period each, up to 16. Default: 20,000.
    pub sweep_period: Option<u64>,
    /// The time without a sweep after which [`Pool::sweep_if_due`](crate::Pool::sweep_if_due),
    /// the sweep thread and a [shared pool](crate::shared) run one; 1 ms or more. Default: 10 s.
    pub sweep_interval: Duration,
    /// Whether the pool starts a thread to sweep by time. Default: false.
    pub sweep_thread: bool,
    /// The arena's largest chunk, from 2 MiB to 1 GiB, rounded up to the device's granule. Driver
    /// calls cost much the same at any size, so larger chunks save time and waste more at their
    /// edges. Below it the size follows the waste budget, the number of buffers and the room.
    /// Default: 128 MiB.
    pub chunk_size: usize,
    /// Whether the arena may move idle chunks to other addresses. Pages that other libraries have
    /// [registered](crate::backing::Registration) stay in place either way. Default: true.
    pub move_chunks: bool,
    /// With the arena, the largest page that a bucket keeps. Larger ones merge with their free
    /// neighbours at their drop, as an idle page would pin its chunk. Default: 64 KiB.
    pub max_bucket_page: usize,
    /// How far a pool of managed memory may go past the device's free memory. The driver then pages
    /// to and from the host, which is slow and has hung cards. Default: 0.
    pub oversubscribe: Size,
    /// Whether each new buffer of managed memory is prefetched to the device, on its stream.
    /// Every allocation then costs a driver call.
    /// Default: false.
    pub prefetch: bool,
    /// Whether to put guard bytes around each buffer and check them at its drop, and to fill new
    /// and freed memory with `0xFF`, a NaN in most float types. Each allocation and drop then waits
    /// for its streams. It implies `track_buffers`. Default: false.
    ///
    /// Those waits hang a program whose queued work depends on work that is yet to be queued. The
    /// guards take `alignment` bytes before each buffer and 256 after, which do not count as live.
    /// Buffers that are allocated in a capture have none, and what a graph keeps is not filled. A
    /// pause discards no contents.
    pub debug_memory: bool,
    /// Whether to keep a list for [`live_buffers`](crate::Pool::live_buffers). Default: false.
    pub track_buffers: bool,
    /// A file to write the pool's traffic to, as a trace for `pagepool replay`. A `run.trace` that
    /// exists already is renamed to `run.1.trace`, or the next free number. Of pools that record
    /// at the same time, on Linux the busiest has the plain name. See also
    /// [`Pool::end_step`](crate::Pool::end_step). Default: none.
    pub record: Option<PathBuf>,
}

/// Where a pool gets its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The arena if the backing can map memory, and direct if not.
    Auto,
    /// Each page is one driver allocation.
    Direct,
    /// Pages are cut from one range of addresses, and idle physical memory moves to where it is
    /// needed. It takes a backing with [`Mapping`](crate::backing::Mapping).
    Arena,
}

/// How much more than the recent peak of live bytes a pool may reserve before it makes room.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum WasteBudget {
    /// 1% with the arena and 50% in a direct pool, and up to 100% while the program loses more
    /// time than [`Config::max_move_time`] allows.
    Auto,
    /// Grow until memory runs out.
    Unlimited,
    /// This many hundredths of the peak.
    Percent(f64),
}

/// The choice between overlap and memory when streams share a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CrossStream {
    /// Reserve more. Streams then wait for each other only when memory runs out.
    ///
    /// The arena then cannot replace the chunks that queued work uses, so a job may need a larger
    /// device.
    Grow,
    /// Make the asking thread wait for the oldest work that holds memory, and reserve more if that
    /// takes longer than [`Config::patience`]. So it cannot hang a program whose queued
    /// work depends on work that is yet to be queued.
    Throttle,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            source: Source::Auto,
            limit: None,
            spill: Size::Bytes(0),
            max_cached: None,
            max_waste: WasteBudget::Auto,
            max_move_time: 0.015,
            idle_allowance: Size::Bytes(64 * MIB),
            cross_stream: CrossStream::Throttle,
            patience: Duration::from_millis(250),
            undeclared_use: false,
            alignment: 256,
            min_page: 512,
            buckets_per_doubling: None,
            average_weight: 0.01,
            suspect_threshold: 5,
            sweep_period: Some(20_000),
            sweep_interval: Duration::from_secs(10),
            sweep_thread: false,
            chunk_size: 128 * MIB,
            move_chunks: true,
            max_bucket_page: 64 * KIB,
            oversubscribe: Size::Bytes(0),
            prefetch: false,
            debug_memory: false,
            track_buffers: false,
            record: None,
        }
    }
}

/// Each preset is the settings in which it differs from the default.
const PRESETS: [(&str, &[(&str, &str)]); 4] = [
    ("default", &[]),
    (
        "low_memory",
        &[
            ("max_waste", "0%"),
            ("idle_allowance", "0"),
            ("average_weight", "1"),
            ("chunk_size", "8MiB"),
            ("max_bucket_page", "4KiB"),
        ],
    ),
    (
        "low_latency",
        &[("max_waste", "none"), ("cross_stream", "grow"), ("suspect_threshold", "20")],
    ),
    ("exclusive_pages", &[("source", "direct"), ("max_waste", "none")]),
];

impl Config {
    /// The names that [`preset`](Self::preset) takes.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }

    /// A named starting point.
    ///
    /// | Name | For |
    /// |---|---|
    /// | `default` | Most programs |
    /// | `low_memory` | The least memory, at the price of driver calls |
    /// | `low_latency` | The fewest driver calls and waits, at the price of memory |
    /// | `exclusive_pages` | Each page is a driver allocation, and there is no waste budget |
    pub fn preset(name: &str) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        config.set("preset", name)?;
        Ok(config)
    }

    /// The settings that the [shared pools](crate::shared) start from.
    #[doc(hidden)]
    pub fn for_frameworks() -> Self {
        // PyTorch, CuPy and the driver align to 512 bytes, so kernels may have come to rely on it.
        // They also leave memory with its stream, so programs use it on others unannounced.
        Self { alignment: 512, undeclared_use: true, ..Self::default() }
    }

    /// What a replay needs of these settings, to act as they do on a device of `capacity` bytes.
    pub(crate) fn for_replays(&self, capacity: usize) -> Self {
        let bytes = |size: Size| Size::Bytes(size.of(capacity));
        Self {
            limit: self.limit.map(bytes),
            spill: bytes(self.spill),
            max_cached: self.max_cached.map(bytes),
            idle_allowance: bytes(self.idle_allowance),
            oversubscribe: bytes(self.oversubscribe),
            // Sweeps by the host's clock would make two replays differ.
            sweep_thread: false,
            record: None,
            ..self.clone()
        }
    }

    /// Checks that every field is in its range. [`Pool::new`](crate::Pool::new) does this too.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let require = |key: &str, holds: bool, range: &str| {
            if holds {
                return Ok(());
            }
            Err(ConfigError::new(key, format!("must be {range}, not {}", keys::show(self, key))))
        };
        let sizes = [
            ("limit", self.limit),
            ("spill", Some(self.spill)),
            ("max_cached", self.max_cached),
            ("idle_allowance", Some(self.idle_allowance)),
            ("oversubscribe", Some(self.oversubscribe)),
        ];
        for (key, size) in sizes {
            if let Some(Size::Percent(percent)) = size {
                require(key, (0.0..=100.0).contains(&percent), "between 0% and 100%")?;
            }
        }
        require("limit", self.limit.is_none_or(|size| size.of(usize::MAX) > 0), "above zero")?;
        if let WasteBudget::Percent(percent) = self.max_waste {
            require("max_waste", percent.is_finite() && percent >= 0.0, "0% or more")?;
        }
        require("max_move_time", (0.0..=1.0).contains(&self.max_move_time), "from 0% to 100%")?;
        for (key, bytes) in [("alignment", self.alignment), ("min_page", self.min_page)] {
            let holds = bytes.is_power_of_two() && (256..=GIB).contains(&bytes);
            require(key, holds, "a power of two from 256 to 1GiB")?;
        }
        let buckets = self.buckets_per_doubling;
        require("buckets_per_doubling", matches!(buckets, None | Some(1..=64)), "from 1 to 64")?;
        require("average_weight", (0.0..=1.0).contains(&self.average_weight), "from 0 to 1")?;
        require("suspect_threshold", self.suspect_threshold > 0, "from 1 to 255")?;
        require(
            "chunk_size",
            (2 * MIB..=MAX_CHUNK).contains(&self.chunk_size),
            "from 2MiB to 1GiB",
        )?;
        let is_plain = |path: &PathBuf| {
            path.file_name().is_some() && path.extension().is_none_or(|ending| ending != "gz")
        };
        require("record", self.record.iter().all(is_plain), "a file's name, without .gz")?;
        require("sweep_period", self.sweep_period != Some(0), "1 or more, or none")?;
        require("sweep_interval", self.sweep_interval.as_millis() > 0, "1ms or more")
    }
}
