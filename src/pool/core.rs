//! The state behind all of a pool's handles.
//!
//! Locks are taken in this order: the swapping lock, the source lock, a graph's, the pending
//! pages', the list of streams, the totals, the arena's map, a stream's cache. Of these only the
//! first two are held across a driver call, and a hit never blocks on them. Every other lock comes
//! after them all.

use std::sync::OnceLock;

use super::listen::PoolListener;
use super::margin::Margin;
use super::regions::Regions;
use super::source_lock::{SourceLock, SourceState};
use super::spill::Spike;
use super::ties::Ties;
use crate::backing::{Backing, BackingError, Counter, Driver, MemoryKind, log_failure};
use crate::cache::{CachePolicy, SizeClasses};
use crate::config::{Config, ConfigError, Source};
use crate::error::{OutOfMemory, Result};
use crate::graph::{Scopes, Unscoped};
use crate::inspect::{Recording, Tracker};
use crate::policy::tuning::MAX_SMALL_PAGE;
use crate::source::{self, Budget, Ceiling, Effort, Env, PageMap, Throttle};
use crate::stats::Holder;
use crate::stream::{Pending, Registry, Streams};
use crate::sync::{Arc, AtomicBool, Mutex};
use crate::timeline::{Context, Marks};

pub(crate) struct Core<B: Backing> {
    /// As the pool was made. Its `source` is the one in use, never `Auto`.
    pub config: Config,
    /// `max_cached` in bytes.
    pub(super) max_cached: Option<usize>,
    pub(super) source: Mutex<SourceState<B>>,
    pub pages: Arc<dyn PageMap<B>>,
    pub pending: Pending<B>,
    pub registry: Registry<B>,
    pub streams: Streams<B>,
    pub budget: Budget,
    pub ceiling: Ceiling,
    pub throttle: Throttle<B>,
    pub scopes: Scopes<B>,
    pub unscoped: Unscoped<B>,
    pub(super) ties: Ties<B>,
    /// The backing refers to it weakly.
    pub(super) listener: OnceLock<Arc<PoolListener<B>>>,
    pub(super) margin: Margin,
    pub(super) regions: Regions,
    /// The work that a wait for another process's sake has found to stand still.
    pub(super) stalled: Mutex<Marks<B>>,
    /// How many values of graph memory there are, without their clones.
    pub(super) graphs: Counter,
    /// Only with `track_buffers` or `debug_memory`.
    pub(super) tracker: Option<Tracker>,
    /// Only with `record`.
    pub(super) recording: Option<Recording<B>>,
    /// What new host buffers start with.
    pub implicit_wait: AtomicBool,
    pub(super) spike: Spike,
    /// Set when the last `Pool` is gone. Nothing can reuse a page then, so drops release them.
    pub(super) closed: AtomicBool,
    /// Last, so that the backing outlives its streams and fences.
    pub driver: Driver<B>,
}

impl<B: Backing> Core<B> {
    pub(super) fn open(driver: Driver<B>, config: &Config) -> Result<Arc<Self>> {
        let core = Arc::new(Self::new(driver, config)?);
        if let Some(notices) = core.driver.backing.notices() {
            let listener = Arc::new(PoolListener(Arc::downgrade(&core)));
            notices.subscribe(Arc::<PoolListener<B>>::downgrade(&listener));
            core.listener.get_or_init(|| listener);
        }
        Ok(core)
    }

    fn new(driver: Driver<B>, config: &Config) -> Result<Self> {
        let (properties, context) = (&driver.properties, Context::new(&driver));
        if config.undeclared_use && context.is_none() {
            let problem =
                format!("{} cannot wait for streams that it is not told of", properties.name);
            return Err(ConfigError::new("undeclared_use", problem).into());
        }
        let recording = config.record.is_some().then(|| Recording::new(&driver));
        let tracker = Tracker::new(config);
        let (opened, ceiling) = (source::open(&driver, config)?, Ceiling::new(config, properties));
        let steps = config.buckets_per_doubling.unwrap_or(opened.buckets_per_doubling) as usize;
        let classes = SizeClasses::new(config.min_page, steps, config.alignment, opened.granule);
        let policy = CachePolicy {
            classes,
            buckets: usize::from(classes.request(ceiling.max_request.max(1)).bucket) + 1,
            average_weight: config.average_weight,
            suspect_threshold: config.suspect_threshold,
            max_bucket_page: opened.max_bucket_page,
            // Each spare byte of pinned memory is taken from the system, and takes time to pin.
            max_expected_page: if properties.kind == MemoryKind::Pinned {
                MAX_SMALL_PAGE
            } else {
                usize::MAX
            },
        };
        let prefetch = config.prefetch && properties.kind == MemoryKind::Managed;
        driver.slow_path_reasons.add((prefetch || tracker.is_some() || recording.is_some()).into());
        Ok(Self {
            config: Config { source: opened.kind, prefetch, ..config.clone() },
            max_cached: config.max_cached.map(|size| size.of(properties.capacity)),
            pages: opened.pages,
            source: Mutex::new(SourceState::new(opened.source)),
            pending: Pending::default(),
            registry: Registry::default(),
            streams: Streams::new(policy, context, config.undeclared_use),
            budget: Budget::new(config, properties.capacity, opened.least_waste),
            ceiling,
            throttle: Throttle::new(config),
            scopes: Scopes::default(),
            unscoped: Unscoped::default(),
            ties: Ties::default(),
            listener: OnceLock::new(),
            margin: Margin::default(),
            regions: Regions::default(),
            stalled: Mutex::default(),
            graphs: Counter::default(),
            tracker,
            recording,
            implicit_wait: AtomicBool::new(true),
            spike: Spike::default(),
            closed: AtomicBool::new(false),
            driver,
        })
    }

    pub fn env(&self) -> Env<'_, B> {
        let Self { driver, streams, pending, registry, pages, budget, ceiling, throttle, .. } =
            self;
        Env { driver, streams, pending, registry, pages: &**pages, budget, ceiling, throttle }
    }

    /// Blocks until the pages that are pending now are idle, unless a capture prevents that.
    pub(super) fn wait_for_pending(&self) -> Result<(), BackingError> {
        self.unscoped.retry_wait(self.env())?;
        self.env().take_batches();
        self.pending.marks().wait_for_reachable(&self.driver)?;
        self.pending.poll(&self.driver)
    }

    /// The same, and until undeclared use of the idle memory has ended. A capture may begin at any
    /// moment and rule a context fence out, while a wait can still show that.
    pub(super) fn wait_for_dropped(&self) -> Result<(), BackingError> {
        if self.streams.context_for_all().is_some() && self.streams.usage().cached.now > 0 {
            self.streams.all_work().wait_for_reachable(&self.driver)?;
        }
        self.wait_for_pending()
    }

    /// The report for a request that does not fit.
    pub(super) fn out_of_memory(&self, requested: usize) -> OutOfMemory {
        let (usage, kept, spilled, paused) = self.streams.totals(|totals| {
            (
                totals.usage(),
                totals.kept_for_graphs(),
                totals.spilled_bytes(),
                totals.footprints.paused(),
            )
        });
        let live = self.regions.unpaused(usage.live.now);
        let idle_in_paused = paused.saturating_sub(usage.live.now.saturating_sub(live));
        let can_spill =
            self.config.source == Source::Arena && source::check_spill(&self.driver).is_ok();
        let (reserved, properties) = (usage.reserved.now, &self.driver.properties);
        let device_free = self.driver.call(|| self.driver.backing.free_bytes()).ok();
        OutOfMemory {
            requested,
            live,
            reserved,
            cached: usage.cached.now.saturating_sub(idle_in_paused),
            pending: usage.pending.now,
            kept_for_graphs: kept,
            limit: self.ceiling.limit(),
            device_free,
            device_capacity: properties.capacity,
            managed_cap: device_free.and_then(|free| self.ceiling.managed_cap(free, reserved)),
            spilled,
            paused,
            spill: can_spill.then_some(self.ceiling.spill),
            kind: properties.kind,
            has_large_chunks: false,
            in_regions: self.regions.live(false),
            lacks_addresses: false,
            host_is_full: false,
            in_capture: false,
            other_processes: Vec::new(),
            holders: Vec::new(),
        }
    }

    /// Adds who has the memory. That takes milliseconds, so it is for a request's last report.
    pub(super) fn with_holders(&self, report: OutOfMemory) -> OutOfMemory {
        let processes = self.driver.backing.processes();
        let buffers = self.tracker.as_ref().map(Tracker::live_buffers);
        OutOfMemory {
            other_processes: processes.map(|others| others.list()).unwrap_or_default(),
            holders: Holder::largest_of(&buffers.unwrap_or_default()),
            ..report
        }
    }
}

impl<B: Backing> Drop for Core<B> {
    fn drop(&mut self) {
        if !self.driver.is_in_child() {
            self.release_gone_graphs();
            self.release_registered();
            let mut lock = SourceLock::new(self);
            log_failure(lock.trim_to(0, Effort::Thorough));
            log_failure(lock.state.source.close(&self.driver));
        }
    }
}
