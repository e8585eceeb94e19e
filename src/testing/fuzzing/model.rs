//! A program that keeps the pool's rules and no more, checked by a model and the strict device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::graphs::{Graphs, Origin};
use super::program::{Program, STREAMS, Step};
use super::regions::Regions;
use crate::backing::sim::{Fault, SimDevice, SimStream};
use crate::size::MIB;
use crate::{Backing, BackingError, Buffer, Config, Error, Pool, Stream};

pub(super) struct Model {
    pub device: SimDevice,
    config: Config,
    pub pool: Pool<SimDevice>,
    pub streams: Vec<(SimStream, Stream<SimDevice>)>,
    pub live: Vec<(Buffer<SimDevice>, Origin)>,
    pub graphs: Graphs,
    pub regions: Regions,
    /// The undeclared reads that a stream must wait for before it allocates again.
    late_waits: Vec<(usize, SimStream)>,
    peak_live: usize,
    calls: Arc<AtomicU64>,
    /// The count of calls by which every fault will have struck.
    faults_until: u64,
    /// Whether a fault may strike in this step.
    pub faulted: bool,
}

/// Any steps keep buffers apart and the statistics exact, and leave nothing behind.
pub fn program(bytes: &[u8]) {
    let Program { device, config, has_clock, has_regions, pool_goes_first, steps } =
        Program::read(bytes);
    let device = SimDevice::with_options(&device);
    let pool = Pool::new(device.clone(), &config).unwrap();
    let (streams, live, late_waits, peak_live, calls, faults_until, faulted) = Default::default();
    let (graphs, counter) = (Graphs::new(&pool), Arc::<AtomicU64>::clone(&calls));
    device.set_call_hook(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
    let mut model = Model {
        device: device.clone(),
        config,
        regions: if has_regions { Regions::new(&pool) } else { Regions::default() },
        pool,
        streams,
        live,
        graphs,
        late_waits,
        peak_live,
        calls,
        faults_until,
        faulted,
    };
    model.streams = (0..STREAMS).map(|_| model.new_stream().unwrap()).collect();
    for step in steps {
        model.faulted = model.calls.load(Ordering::Relaxed) < model.faults_until;
        if has_clock {
            device.advance_clock(Duration::from_millis(20));
        }
        model.apply(step);
        model.check();
    }

    device.clear_faults();
    model.end_all_captures();
    let lost = device.free_bytes().is_err();
    let Model { pool, streams, live, graphs, regions, .. } = model;
    drop(regions);
    if pool_goes_first || lost {
        drop(pool);
        // Or the last launch would release the pool, on a thread that nobody can wait for.
        drop(graphs);
        device.synchronize();
        drop((live, streams));
    } else {
        drop((graphs, live));
        pool.trim().unwrap();
        pool.check_invariants();
        assert_eq!((pool.stats().total.reserved.now, device.used_bytes()), (0, 0));
        assert_eq!(device.host_bytes(), 0);
        // A trim does not wait for a launch that keeps no memory, and that holds the pool open.
        device.synchronize();
        drop((pool, streams));
    }
    let left =
        (device.used_bytes() + device.host_bytes(), device.mappings(), device.reserved_addresses());
    assert!(lost || left == (0, 0, 0), "{left:?}");
    assert_eq!(device.breaches(), [""; 0]);
}

impl Model {
    fn new_stream(&self) -> Option<(SimStream, Stream<SimDevice>)> {
        let queue = self.device.new_stream();
        Some((queue.clone(), self.expect(self.pool.stream(queue))?))
    }

    pub fn expect<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(Error::OutOfMemory(_)) => None,
            Err(Error::Backing(error)) if self.faulted && is_injected(&error) => None,
            Err(error) => panic!("{error}"),
        }
    }

    pub fn has_faulted(&self) -> bool {
        self.faults_until > 0
    }

    /// A new stream that comes after what `queue` has queued, and nothing more.
    pub fn token(&self, queue: &SimStream) -> SimStream {
        let token = self.device.new_stream();
        token.wait_for(queue).unwrap();
        token
    }

    fn apply(&mut self, step: Step) {
        let count = self.live.len();
        match step {
            Step::Use { .. } | Step::Migrate { .. } | Step::Drop { .. } if count == 0 => {}
            Step::Allocate { stream, bytes, region } => self.allocate(stream, bytes, region),
            Step::Use { buffer, .. } if self.live[buffer % count].0.is_paused() => {}
            Step::Use { buffer, stream, declared: false } if self.config.undeclared_use => {
                self.read_undeclared(buffer % count, stream);
            }
            Step::Use { buffer, stream, .. } => self.read(buffer % count, stream),
            Step::Migrate { buffer, stream } => self.migrate(buffer % count, stream),
            Step::Drop { buffer, registered } => {
                let (buffer, _) = self.live.swap_remove(buffer % count);
                if registered && !buffer.is_empty() {
                    let page = self.device.register(buffer.address()).unwrap();
                    assert_eq!(page.addresses.start, buffer.address());
                    assert!(page.addresses.clone().count() >= buffer.len());
                }
            }
            Step::FinishStream(stream) => self.streams[stream].0.synchronize(),
            Step::FinishDevice => {
                self.check_no_bytes_are_shared();
                self.regions.forget_marks();
                self.graphs.may_linger = false;
            }
            Step::ReplaceStream { stream, .. } if self.graphs.is_capturing(stream) => {}
            Step::ReplaceStream { stream, destroy } => {
                let Some(new) = self.new_stream() else { return };
                let (queue, handle) = std::mem::replace(&mut self.streams[stream], new);
                // The pool sees the end of a stream, so retiring it is optional.
                if destroy && (stream % 2 == 0 || self.expect(handle.retire()).is_some()) {
                    queue.destroy();
                }
            }
            Step::Sweep => drop(self.expect(self.pool.sweep())),
            Step::TrimTo(bytes) => drop(self.expect(self.pool.trim_to(bytes))),
            Step::Fault { after, error } => {
                let is_lost = matches!(error, BackingError::Lost(_));
                let until = self.calls.load(Ordering::Relaxed) + after + 1;
                self.faults_until = if is_lost { u64::MAX } else { until.max(self.faults_until) };
                self.device.inject(Fault::on_any_call().after(after).with(error));
            }
            Step::BeginCapture { stream, memory } => self.begin_capture(stream, memory),
            Step::Join { stream, other } => self.join(stream, other),
            Step::EndCapture(capture) => self.end_capture(capture),
            Step::Launch { .. } if self.regions.is_any_paused() => {}
            Step::Launch { graph, stream } => {
                self.regions.forget_marks();
                self.launch(graph, stream);
            }
            Step::Release(memory) => self.release(memory),
            Step::Swap { action, region } => self.swap(action, region),
            Step::Mark => self.mark(),
        }
    }

    fn read_undeclared(&mut self, index: usize, stream: usize) {
        let ((buffer, origin), queue) = (&self.live[index], &self.streams[stream].0);
        if let Origin::Eager { written, home } = origin
            && !self.graphs.is_capturing(stream)
        {
            queue.wait_for(written).unwrap();
            queue.read(buffer.address(), buffer.len()).unwrap();
            self.late_waits.push((*home, self.token(queue)));
        }
    }

    /// A capture gets no memory of its streams, so there the waits can be put off.
    fn wait_late(&mut self, stream: usize) {
        if !self.graphs.is_capturing(stream) {
            let reads = self.late_waits.extract_if(.., |(home, _)| *home == stream);
            reads.for_each(|(_, read)| self.streams[stream].0.wait_for(&read).unwrap());
        }
    }

    fn allocate(&mut self, stream: usize, bytes: usize, number: usize) {
        self.wait_late(stream);
        let (handle, region) = (&self.streams[stream].1, self.regions.all.get(number));
        let handle = region.map_or_else(|| handle.clone(), |it| handle.in_region(it).unwrap());
        let outcome = self.pool.allocate(bytes, &handle);
        if bytes > 0 && region.is_some_and(|region| region.is_paused()) {
            return assert!(matches!(outcome, Err(Error::Paused { .. } | Error::Backing(_))));
        }
        let alone = self.live.is_empty() && self.graphs.is_idle() && bytes < 150 * MIB;
        assert!(outcome.is_ok() || self.faulted || !alone, "{outcome:?}");
        match self.expect(outcome) {
            Some(buffer) => {
                self.regions.note_new(&buffer, number);
                self.write_new(buffer, stream);
            }
            None => self.note_unseen_peak(bytes),
        }
    }

    fn migrate(&mut self, index: usize, stream: usize) {
        self.wait_late(stream);
        let ((queue, handle), (buffer, origin)) = (&self.streams[stream], &mut self.live[index]);
        let Origin::Eager { written, home } = origin else { return };
        let outcome = buffer.migrate(&self.pool, handle);
        if outcome.is_ok() {
            written.wait_for(queue).unwrap();
            *home = stream;
            self.regions.note_new(buffer, 0);
        }
        let refused = matches!(outcome, Err(Error::Backing(BackingError::Capturing)));
        let is_paused = matches!(outcome, Err(Error::Paused { .. }));
        if !(refused && self.graphs.is_any_running() || is_paused && self.regions.is_any_paused()) {
            self.expect(outcome);
        }
        self.note_unseen_peak(self.live[index].0.len());
    }

    /// For a call that may have had a buffer of `bytes` more for a moment.
    pub fn note_unseen_peak(&mut self, bytes: usize) {
        let live: usize = self.live.iter().map(|(buffer, _)| buffer.len()).sum();
        if self.pool.stats().total.live.peak == live + bytes {
            self.peak_live = self.peak_live.max(live + bytes);
        }
    }

    /// Writes from unordered streams race if any two buffers share a physical byte.
    fn check_no_bytes_are_shared(&self) {
        self.device.synchronize();
        for (buffer, _) in self.live.iter().filter(|(buffer, _)| !buffer.is_paused()) {
            self.device.new_stream().write(buffer.address(), buffer.len()).unwrap();
        }
        self.device.synchronize();
        if self.config.debug_memory {
            self.expect(self.pool.check_guards());
        }
    }

    fn check(&mut self) {
        self.pool.check_invariants();
        assert_eq!(self.device.breaches(), [""; 0]);
        let ranges = self.live.iter().map(|(buffer, _)| (buffer.address(), buffer.len() as u64));
        let mut ranges: Vec<_> = ranges.filter(|(_, bytes)| *bytes > 0).collect();
        ranges.sort_unstable();
        assert!(ranges.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        for &(address, bytes) in &ranges {
            assert_eq!(address % self.config.alignment as u64, 0);
            assert_eq!(self.pool.page_at(address + bytes - 1).unwrap().start, address);
        }
        if let Ok(list) = self.pool.live_buffers() {
            let mut list: Vec<_> = list.iter().map(|b| (b.address, b.bytes as u64)).collect();
            list.sort_unstable();
            assert_eq!(list, ranges);
        }

        let live = self.live.iter().map(|(buffer, _)| buffer.len()).sum();
        self.peak_live = self.peak_live.max(live);
        let stats = self.pool.stats();
        assert_eq!((stats.total.live.now, stats.total.live.peak), (live, self.peak_live));
        assert_eq!(stats.total.reserved.now, self.device.used_bytes());
        assert_eq!(stats.spilled.now + stats.backups, self.device.host_bytes());
        self.check_regions();
        assert!(stats.spilled.peak <= self.config.spill.of(0));
        self.graphs.check_kept(stats.kept_for_graphs.now, self.faults_until > 0);
        let limit = self.config.limit.map_or(usize::MAX, |limit| limit.of(0));
        let limit = limit.min(self.device.properties().capacity);
        // A block that the driver failed to take back stays until the next release.
        assert!(stats.total.reserved.now <= limit || self.faults_until > 0);
    }
}

fn is_injected(error: &BackingError) -> bool {
    *error == BackingError::OutOfMemory || error.to_string().ends_with("injected")
}
