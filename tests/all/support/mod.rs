//! A pool on a simulated device, with short ways to use it.

pub mod cli;
pub mod events;
pub mod heap;
pub mod host_memory;
pub mod programs;
pub mod quirky;
pub mod traces;

use std::path::PathBuf;

use pagepool::backing::sim::{SimDevice, SimOptions, SimStream};
use pagepool::{
    Backing, Buffer, Config, Error, MemoryKind, OutOfMemory, Pool, Region, RegionOptions, Stream,
    Usage,
};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub const SOURCES: [&str; 2] = ["source=direct", "source=arena"];

pub fn config(settings: &str) -> Config {
    let mut config = Config::default();
    config.apply_list(settings).unwrap();
    config
}

pub fn pool_on<B: Backing>(backing: B, settings: &str) -> Pool<B> {
    Pool::new(backing, &config(settings)).unwrap()
}

pub fn bundled_traces() -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        std::fs::read_dir("benches/traces").unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert_eq!(paths.len(), 8);
    paths
}

pub fn device_with(change: impl FnOnce(&mut SimOptions)) -> SimDevice {
    let mut options = SimOptions::default();
    change(&mut options);
    SimDevice::with_options(&options)
}

pub fn setups(capacity: usize) -> impl Iterator<Item = (SimOptions, &'static str)> {
    let kinds = [MemoryKind::Device, MemoryKind::Managed, MemoryKind::Pinned].into_iter();
    let direct = kinds.flat_map(|kind| [false, true].map(|ordered| (kind, ordered, SOURCES[0])));
    direct.chain([(MemoryKind::Device, false, SOURCES[1])]).map(move |(kind, ordered, source)| {
        println!("{kind} memory, stream-ordered: {ordered}, {source}");
        let mut options = SimOptions::default();
        (options.capacity, options.memory, options.stream_ordered) = (capacity, kind, ordered);
        (options, source)
    })
}

/// Fails its test at the end if anything broke the device's rules.
pub struct Bench {
    pub device: SimDevice,
    pub pool: Pool<SimDevice>,
    pub main: Lane,
}

pub struct Lane {
    pool: Pool<SimDevice>,
    pub queue: SimStream,
    pub stream: Stream<SimDevice>,
}

impl Bench {
    pub fn new(settings: &str) -> Self {
        Self::on(SimDevice::default(), settings)
    }

    pub fn on(device: SimDevice, settings: &str) -> Self {
        let pool = pool_on(device.clone(), settings);
        Self { main: Lane::new(&pool), device, pool }
    }

    pub fn of(memory: MemoryKind, settings: &str) -> Self {
        Self::on(device_with(|options| options.memory = memory), settings)
    }

    pub fn for_each_source(settings: &str, test: impl Fn(Self)) {
        for source in SOURCES {
            println!("{source}");
            test(Self::new(&format!("{source}, {settings}")));
        }
    }

    /// Both sources and every kind of memory, plain and stream-ordered, on a device of `capacity`.
    pub fn for_each_setup(capacity: usize, settings: &str, test: impl Fn(Self)) {
        for (device, source) in setups(capacity) {
            test(Self::on(SimDevice::with_options(&device), &format!("{source}, {settings}")));
        }
    }

    pub fn is_host_visible(&self) -> bool {
        self.device.properties().host_visible
    }

    pub fn lane(&self) -> Lane {
        Lane::new(&self.pool)
    }

    /// A region, and the main stream in it.
    pub fn region(&self, name: &str, options: RegionOptions) -> (Region<SimDevice>, Lane) {
        let region = self.pool.region(name, options).unwrap();
        let stream = self.main.stream.in_region(&region).unwrap();
        (region, Lane { pool: self.pool.clone(), queue: self.main.queue.clone(), stream })
    }

    pub fn usage(&self) -> Usage {
        self.pool.stats().total
    }

    /// Those of streams, and those of the host.
    pub fn waits(&self) -> (u64, u64) {
        let stats = self.pool.stats();
        (stats.stream_waits, stats.host_waits)
    }

    pub fn reserved(&self) -> usize {
        let reserved = self.usage().reserved.now;
        assert_eq!(reserved, self.device.used_bytes());
        reserved
    }

    /// Sweeps with nothing pending, and says after how many sweeps some memory went back.
    pub fn sweeps_until_release(&self) -> usize {
        self.device.synchronize();
        (1..100).find(|_| self.pool.sweep().unwrap() > 0).unwrap()
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.device.breaches().is_empty());
    }
}

impl Lane {
    pub fn new(pool: &Pool<SimDevice>) -> Self {
        let queue = pool.backing().new_stream();
        Self { pool: pool.clone(), stream: pool.stream(queue.clone()).unwrap(), queue }
    }

    /// A buffer with a write queued on it.
    pub fn try_take(&self, bytes: usize) -> Result<Buffer<SimDevice>, Error> {
        let buffer = self.pool.allocate(bytes, &self.stream)?;
        self.queue.write(buffer.address(), bytes).unwrap();
        Ok(buffer)
    }

    pub fn take(&self, bytes: usize) -> Buffer<SimDevice> {
        self.try_take(bytes).unwrap()
    }

    /// Takes a buffer, drops it, and gives the address that it had.
    pub fn touch(&self, bytes: usize) -> u64 {
        self.take(bytes).address()
    }

    pub fn refusal(&self, bytes: usize) -> OutOfMemory {
        match self.try_take(bytes) {
            Err(Error::OutOfMemory(shortage)) => *shortage,
            other => panic!("expected to run out of memory, got {other:?}"),
        }
    }

    /// Queues a read of a buffer that `owner` wrote.
    pub fn read(&self, buffer: &Buffer<SimDevice>, owner: &Self) {
        buffer.use_on(&self.stream).unwrap();
        self.queue.wait_for(&owner.queue).unwrap();
        self.queue.read(buffer.address(), buffer.len()).unwrap();
    }
}

/// Repeatable numbers below `bound`.
pub fn random(seed: u64) -> impl FnMut(usize) -> usize {
    let mut state = seed;
    move |bound| {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 24) as usize % bound
    }
}

/// Fills a buffer with `value`, once its work has finished.
pub fn fill<B: Backing>(pool: &Pool<B>, buffer: &Buffer<B>, value: u8) {
    pool.backing().all_streams().unwrap().wait_for_all().unwrap();
    // SAFETY: the buffer is live, and the device is idle.
    unsafe { pool.backing().fill(buffer.address(), buffer.len(), value) }.unwrap();
}

/// Whether a buffer has `value` at both ends, and once in each MiB.
pub fn holds<B: Backing>(pool: &Pool<B>, buffer: &Buffer<B>, value: u8) -> bool {
    (0..buffer.len()).step_by(MIB).chain([buffer.len() - 1]).all(|offset| {
        let mut found = [0];
        // SAFETY: the byte lies in a live buffer.
        unsafe { pool.backing().read(buffer.address() + offset as u64, &mut found) }.unwrap();
        found == [value]
    })
}

/// For tests that queue no work on the region until they resume it.
pub fn pause<B: Backing>(region: &Region<B>) -> Result<(), Error> {
    // SAFETY: that is what the callers promise.
    unsafe { region.pause() }
}
