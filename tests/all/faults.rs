//! One workload, with each of its driver calls failed in turn.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use pagepool::backing::sim::{Call, Fault, SimDevice, SimOptions};
use pagepool::{Advice, BackingError, Buffer, Error, HostBuffer, Pool};

use crate::support::{Bench, GIB, KIB, Lane, MIB, config, setups};

const SETTINGS: &str = "limit=200MiB, max_waste=0%, idle_allowance=0, prefetch=true";

struct Run<'a> {
    bench: &'a Bench,
    live: Vec<Buffer<SimDevice>>,
    errors: Vec<Error>,
}

impl Run<'_> {
    /// Notes an error, and checks the statistics either way.
    fn step<T>(&mut self, outcome: Result<T, Error>, more_live: impl Fn(&T) -> usize) -> Option<T> {
        let value = outcome.map_err(|error| self.errors.push(error)).ok();
        let live: usize = self.live.iter().map(Buffer::len).sum();
        assert_eq!(self.bench.usage().live.now, live + value.as_ref().map_or(0, more_live));
        let (stats, reserved) = (self.bench.pool.stats(), self.bench.reserved());
        let idle = stats.total.cached.now + stats.total.pending.now + stats.kept_for_graphs.now;
        assert!(live + idle <= reserved);
        value
    }

    fn call<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        self.step(outcome, |_| 0)
    }

    fn take(&mut self, lane: &Lane, bytes: usize) {
        let buffer = self.step(lane.try_take(bytes), Buffer::len);
        self.live.extend(buffer);
    }

    fn script(&mut self) {
        let (bench, pool) = (self.bench, &self.bench.pool);
        let (main, side) = (&bench.main, &bench.lane());
        [KIB, 60 * MIB, 3 * MIB].into_iter().for_each(|bytes| self.take(main, bytes));
        let mut advised = Ok(());
        for buffer in &self.live {
            if buffer.use_on(&side.stream).is_ok() {
                side.queue.wait_for(&main.queue).unwrap();
                side.queue.read(buffer.address(), buffer.len()).unwrap();
            }
            advised = advised.and(buffer.advise(Advice::ReadMostly));
        }
        self.call(advised);
        self.live.retain(|buffer| buffer.len() == 3 * MIB);
        [80 * MIB, 50 * MIB].into_iter().for_each(|bytes| self.take(side, bytes));
        self.live.retain(|buffer| buffer.len() != 80 * MIB);
        self.take(main, 120 * MIB);
        self.live.truncate(1);
        if let Some(buffer) = self.live.first_mut() {
            let outcome = buffer.migrate(pool, &side.stream);
            self.call(outcome);
        }
        (0..3).for_each(|_| _ = self.call(pool.sweep()));

        let memory = pool.graph_memory();
        if let Some(scope) = self.call(memory.capture(&main.stream)) {
            main.queue.begin_capture().unwrap();
            side.queue.wait_for(&main.queue).unwrap();
            [(main, 90 * MIB), (side, 10 * MIB)].into_iter().for_each(|(on, n)| self.take(on, n));
            self.live.clear();
            self.call(pool.trim());
            let graph = main.queue.end_capture().unwrap();
            drop(scope);
            graph.launch(&side.queue).unwrap();
        }
        drop(memory);

        if bench.is_host_visible() {
            let turns = HostBuffer::zeroed(pool, KIB, &main.stream).and_then(|mut buffer| {
                buffer.write_on(&side.stream, |address| side.queue.write(address, KIB))??;
                buffer.to_vec::<u8>(..)?;
                buffer.used_in_graph(&main.stream)
            });
            self.call(turns);
        }
        self.take(side, 150 * MIB);
        self.live.clear();
        self.call(pool.trim_to(30 * MIB));
        self.call(side.stream.retire());
    }
}

/// Runs the script with a fault, and gives the calls and the errors.
fn run(
    options: &SimOptions,
    settings: &str,
    fault: Option<Fault>,
) -> (Bench, Vec<Call>, Vec<Error>) {
    let bench = Bench::on(SimDevice::with_options(options), settings);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&calls);
    bench.device.set_call_hook(move |call| log.lock().unwrap().push(call));
    fault.into_iter().for_each(|fault| bench.device.inject(fault));
    let mut run = Run { bench: &bench, live: Vec::new(), errors: Vec::new() };
    run.script();
    let (errors, calls) = (run.errors, calls.lock().unwrap().clone());
    (bench, calls, errors)
}

/// Calls `test` with each set-up and each number of calls to spare, and gives the kinds of call.
fn at_every_call(test: impl Fn(&SimOptions, &str, Fault)) -> HashSet<Call> {
    let mut kinds = HashSet::new();
    for (options, source) in setups(GIB) {
        for debug in [false, true] {
            let settings = format!("{source}, {SETTINGS}, debug_memory={debug}");
            let (_, calls, errors) = run(&options, &settings, None);
            assert!(errors.is_empty(), "{errors:?}");
            (0..calls.len() as u64)
                .for_each(|n| test(&options, &settings, Fault::on_any_call().after(n)));
            kinds.extend(calls);
        }
    }
    kinds
}

#[test]
fn any_failed_call_gives_an_error_or_a_recovery_and_leaves_a_whole_pool() {
    let kinds = at_every_call(|options, settings, fault| {
        let out_of_memory = fault.clone().with(BackingError::OutOfMemory);
        for fault in [fault.clone(), fault.times(3), out_of_memory] {
            let (bench, _, errors) = run(options, settings, Some(fault.clone()));
            let expected = |error: &Error| match error {
                Error::Backing(BackingError::Failed(text)) => text.contains("injected"),
                Error::Backing(BackingError::OutOfMemory) | Error::OutOfMemory(_) => true,
                _ => false,
            };
            assert!(errors.len() <= 3 && errors.iter().all(expected), "{fault:?}: {errors:?}");

            bench.device.clear_faults();
            let lane = bench.lane();
            lane.touch(190 * MIB);
            bench.pool.trim().unwrap();
            let usage = bench.usage();
            assert_eq!(
                [usage.live.now, usage.cached.now, usage.pending.now, bench.reserved()],
                [0; 4]
            );
            assert_eq!(usage.driver_allocations, usage.driver_frees);
            let device = bench.device.clone();
            drop((bench, lane));
            assert_eq!((device.mappings(), device.reserved_addresses()), (0, 0));
        }
    });
    // All but the two for addresses, which come before and after the script.
    assert_eq!(kinds.len(), 22, "{kinds:?}");
}

#[test]
fn a_failure_to_reserve_addresses_is_an_error() {
    let device = SimDevice::default();
    device.inject(Fault::on(Call::ReserveAddresses));
    assert!(matches!(Pool::new(device.clone(), &config("")), Err(Error::Backing(_))));
    assert_eq!(device.reserved_addresses(), 0);
}

#[test]
fn after_a_sticky_error_every_call_gives_it_and_the_driver_is_left_alone() {
    let lost = BackingError::Lost("a kernel faulted".into());
    at_every_call(|options, settings, fault| {
        let (bench, _, errors) = run(options, settings, Some(fault.with(lost.clone())));
        bench.device.set_call_hook(|call| panic!("{call:?} was called"));
        let (pool, stream) = (&bench.pool, &bench.main.stream);
        let later = [
            pool.allocate(KIB, stream).err(),
            pool.trim().err(),
            pool.sweep().err(),
            pool.graph_memory().capture(stream).err(),
            stream.retire().err(),
        ];
        for error in errors.into_iter().map(Some).chain(later) {
            assert!(matches!(error, Some(Error::Backing(error)) if error == lost));
        }
    });
}
