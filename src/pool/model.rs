//! Random programs, settings and faults, checked against a plain model and the strict device.

use proptest::prelude::*;
use proptest::sample::select;

use crate::backing::sim::{Fault, SimDevice, SimOptions, SimStream};
use crate::size::MIB;
use crate::{Backing, BackingError, Buffer, Config, Error, MemoryKind, Pool, Stream};

#[derive(Clone, Debug)]
enum Step {
    Allocate { stream: usize, bytes: usize },
    Use { buffer: usize, stream: usize },
    Migrate { buffer: usize, stream: usize },
    Drop(usize),
    FinishStream(usize),
    FinishDevice,
    ReplaceStream { stream: usize, destroy: bool },
    Sweep,
    TrimTo(usize),
    Fault { after: u64, out_of_memory: bool },
}

fn step() -> impl Strategy<Value = Step> {
    let bytes = (0..28_u32, any::<usize>()).prop_map(|(bits, seed)| seed % (1 << bits));
    let bytes = prop_oneof![bytes, (1..6_usize).prop_map(|n| n * 9 * MIB), Just(4096)];
    prop_oneof![
        30 => (0..3_usize, bytes).prop_map(|(stream, bytes)| Step::Allocate { stream, bytes }),
        5 => (any::<usize>(), 0..3_usize).prop_map(|(buffer, stream)| Step::Use { buffer, stream }),
        2 => (any::<usize>(), 0..3_usize).prop_map(|(buffer, stream)| Step::Migrate { buffer, stream }),
        26 => any::<usize>().prop_map(Step::Drop),
        2 => (0..3_usize).prop_map(Step::FinishStream),
        1 => Just(Step::FinishDevice),
        1 => (0..3_usize, any::<bool>()).prop_map(|(stream, destroy)| Step::ReplaceStream { stream, destroy }),
        2 => Just(Step::Sweep),
        1 => (0..300 * MIB).prop_map(Step::TrimTo),
        1 => (0..12_u64, any::<bool>()).prop_map(|(after, out_of_memory)| Step::Fault { after, out_of_memory }),
    ]
}

fn settings() -> impl Strategy<Value = String> {
    let choices: [&[&str]; 12] = [
        &["source=direct", "source=auto", "source=auto"],
        &["", "", "limit=200MiB"],
        &["", "", "max_cached=30MiB"],
        &["", "max_waste=0%, idle_allowance=0", "max_waste=none"],
        &["", "", "cross_stream=grow"],
        &["", "", "alignment=4096", "alignment=4MiB"],
        &["", "buckets_per_doubling=3, average_weight=0.5"],
        &["", "suspect_threshold=1", "suspect_threshold=2, sweep_period=7"],
        &["", "chunk_size=2MiB", "chunk_size=10MiB"],
        &["", "", "move_chunks=false"],
        &["", "max_bucket_page=0", "max_bucket_page=20MiB"],
        &["", "prefetch=true"],
    ];
    choices.map(select).prop_map(|settings| settings.join(","))
}

struct Model {
    device: SimDevice,
    config: Config,
    pool: Pool<SimDevice>,
    streams: Vec<(SimStream, Stream<SimDevice>)>,
    /// Each buffer with a stream that is ordered after its first write, and nothing more.
    live: Vec<(Buffer<SimDevice>, SimStream)>,
    peak_live: usize,
    faulted: bool,
}

impl Model {
    fn new_stream(&self) -> (SimStream, Stream<SimDevice>) {
        let queue = self.device.new_stream();
        (queue.clone(), self.pool.stream(queue).unwrap())
    }

    fn expect<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(Error::OutOfMemory(_)) => None,
            Err(Error::Backing(_)) if self.faulted => None,
            Err(error) => panic!("{error}"),
        }
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Allocate { stream, bytes } => {
                let (queue, stream) = &self.streams[stream];
                let outcome = self.pool.allocate(bytes, stream);
                let alone = self.live.is_empty() && bytes < 150 * MIB;
                assert!(outcome.is_ok() || self.faulted || !alone, "{outcome:?}");
                if let Some(buffer) = self.expect(outcome) {
                    queue.write(buffer.address(), bytes).unwrap();
                    let written = self.device.new_stream();
                    written.wait_for(queue).unwrap();
                    self.live.push((buffer, written));
                } else if self.config.prefetch {
                    self.note_unseen_peak(bytes);
                }
            }
            Step::Use { buffer, stream } if !self.live.is_empty() => {
                let (buffer, written) = &self.live[buffer % self.live.len()];
                let (queue, stream) = &self.streams[stream];
                buffer.use_on(stream).unwrap();
                queue.wait_for(written).unwrap();
                queue.read(buffer.address(), buffer.len()).unwrap();
            }
            Step::Migrate { buffer, stream } if !self.live.is_empty() => {
                let (index, (queue, stream)) = (buffer % self.live.len(), &self.streams[stream]);
                let (buffer, written) = &mut self.live[index];
                let outcome = buffer.migrate(&self.pool, stream);
                if outcome.is_ok() {
                    written.wait_for(queue).unwrap();
                }
                self.expect(outcome);
                self.note_unseen_peak(self.live[index].0.len());
            }
            Step::Drop(buffer) if !self.live.is_empty() => {
                self.live.swap_remove(buffer % self.live.len());
            }
            Step::Use { .. } | Step::Migrate { .. } | Step::Drop(_) => {}
            Step::FinishStream(stream) => self.streams[stream].0.synchronize(),
            Step::FinishDevice => self.check_no_bytes_are_shared(),
            Step::ReplaceStream { stream, destroy } => {
                let (queue, handle) = &self.streams[stream];
                if destroy && self.expect(handle.retire()).is_some() {
                    queue.destroy();
                }
                self.streams[stream] = self.new_stream();
            }
            Step::Sweep => drop(self.expect(self.pool.sweep())),
            Step::TrimTo(bytes) => drop(self.expect(self.pool.trim_to(bytes))),
            Step::Fault { after, out_of_memory } => {
                let fault = Fault::on_any_call().after(after);
                self.device.inject(if out_of_memory {
                    fault.with(BackingError::OutOfMemory)
                } else {
                    fault
                });
                self.faulted = true;
            }
        }
    }

    /// For a call that may have had a buffer of `bytes` more for a moment.
    fn note_unseen_peak(&mut self, bytes: usize) {
        let live: usize = self.live.iter().map(|(buffer, _)| buffer.len()).sum();
        if self.pool.stats().total.live.peak == live + bytes {
            self.peak_live = self.peak_live.max(live + bytes);
        }
    }

    /// Writes from unordered streams race if any two buffers share a physical byte.
    fn check_no_bytes_are_shared(&self) {
        self.device.synchronize();
        for (buffer, _) in &self.live {
            self.device.new_stream().write(buffer.address(), buffer.len()).unwrap();
        }
        self.device.synchronize();
    }

    fn check(&mut self) {
        self.pool.check_invariants();
        assert_eq!(self.device.breaches(), [""; 0]);
        let mut ranges: Vec<_> =
            self.live.iter().map(|(b, _)| (b.address(), b.len() as u64)).collect();
        ranges.sort_unstable();
        assert!(ranges.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert!(ranges.iter().all(|(address, _)| address % self.config.alignment as u64 == 0));

        for &(address, bytes) in ranges.iter().filter(|(_, bytes)| *bytes > 0) {
            assert_eq!(self.pool.page_at(address + bytes - 1).unwrap().start, address);
        }

        let live = self.live.iter().map(|(buffer, _)| buffer.len()).sum();
        self.peak_live = self.peak_live.max(live);
        let usage = self.pool.stats().total;
        assert_eq!((usage.live.now, usage.live.peak), (live, self.peak_live));
        assert_eq!(usage.reserved.now, self.device.used_bytes());
        let limit = self.config.limit.map_or(usize::MAX, |limit| limit.of(0));
        let limit = limit.min(self.device.properties().capacity);
        assert!(usage.reserved.now <= limit || self.faulted);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_program_keeps_its_memory_apart_and_accounted_for(
        settings in settings(),
        capacity in select(vec![256 * MIB, 4096 * MIB]),
        free_waits: bool,
        host_visible in prop::bool::weighted(0.2),
        memory in select([[MemoryKind::Device; 4].as_slice(), &[MemoryKind::Managed, MemoryKind::Pinned]].concat()),
        stream_ordered in prop::bool::weighted(0.25),
        with_faults: bool,
        pool_goes_first: bool,
        steps in prop::collection::vec(step(), 1..300),
    ) {
        let device = SimDevice::with_options(&SimOptions { capacity, free_waits, host_visible, memory, stream_ordered, mapping: true });
        let mut config = Config::default();
        config.apply_list(&settings).unwrap();
        let pool = Pool::new(device.clone(), &config).unwrap();
        let (streams, live, peak_live, faulted) = Default::default();
        let mut model = Model { device: device.clone(), config, pool, streams, live, peak_live, faulted };
        model.streams = (0..3).map(|_| model.new_stream()).collect();
        for step in steps.into_iter().filter(|step| with_faults || !matches!(step, Step::Fault { .. })) {
            model.apply(step);
            model.check();
        }

        device.clear_faults();
        let Model { pool, streams, live, .. } = model;
        if pool_goes_first {
            drop((pool, live, streams));
        } else {
            drop(live);
            pool.trim().unwrap();
            pool.check_invariants();
            assert_eq!((pool.stats().total.reserved.now, device.used_bytes()), (0, 0));
            drop((pool, streams));
        }
        assert_eq!((device.used_bytes(), device.mappings(), device.reserved_addresses()), (0, 0, 0));
        assert_eq!(device.breaches(), [""; 0]);
    }
}
