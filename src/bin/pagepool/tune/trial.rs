//! Trying configs on the simulated device, and counting the work that takes.

use std::rc::Rc;
use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::trace::measure::{DriverCost, Outline, SteadyBasis, Timing};
use pagepool::trace::{Replay, Trace};
use pagepool::{Config, Source};

use crate::input::traces::Workload;
use crate::parallel;

/// What it costs to simulate an event, each chunk under a new buffer, and a chunk's move.
const EVENT_WORK: usize = 2;
const CHUNK_WORK: usize = 3;
const MOVE_WORK: usize = 16;

/// One config's figures on one trace.
#[derive(Clone, Copy)]
pub struct RunFigures {
    pub reserved: usize,
    /// The same, or that over the repeated steps of a short trace if it is more.
    pub most_reserved: usize,
    pub cost: Option<DriverCost>,
    /// Whether a short trace runs out of memory once its steps repeat.
    pub stops_later: bool,
    /// What a search bounds or lowers: the steady driver time, or where that is unknown the mean over
    /// all steps. A trace without steps counts as one.
    pub step_cost: Duration,
    /// The driver time over the whole trace.
    pub total_time: Duration,
    pub stream_waits: u64,
    pub host_waits: u64,
}

pub struct Trial {
    /// For the first trace. Any other gets the same `changes` to settings of its own.
    pub config: Config,
    /// The lines of TOML in which it differs from the settings that the traces were recorded with.
    pub changes: Vec<String>,
    /// For each trace its figures, or why it stopped.
    pub runs: Vec<Result<RunFigures, String>>,
}

impl Trial {
    pub fn fits(&self) -> bool {
        self.runs.iter().all(|run| run.as_ref().is_ok_and(|run| !run.stops_later))
    }
}

pub struct TrialRunner<'a> {
    pub workloads: &'a [Workload],
    capacity: usize,
    pub trials: Vec<Rc<Trial>>,
    /// The cost of all trials so far. It is counted, not timed, so a search ends alike on any
    /// machine.
    pub work: usize,
}

impl<'a> TrialRunner<'a> {
    pub fn new(workloads: &'a [Workload], capacity: usize) -> Self {
        Self { workloads, capacity, trials: Vec::new(), work: 0 }
    }

    pub fn run_one(&mut self, config: &Config) -> Rc<Trial> {
        self.run(std::slice::from_ref(config)).swap_remove(0)
    }

    /// A trial for each config. One that has been tried is not run again.
    pub fn run(&mut self, configs: &[Config]) -> Vec<Rc<Trial>> {
        let mut new: Vec<&Config> = Vec::new();
        for config in configs {
            if self.find(config).is_none() && !new.contains(&config) {
                new.push(config);
            }
        }
        let (workloads, capacity) = (self.workloads, self.capacity);
        let new: Vec<_> = new.into_iter().map(|config| (config, self.changes(config))).collect();
        let jobs =
            new.iter().flat_map(|(_, changes)| workloads.iter().map(move |one| (changes, one)));
        let jobs: Vec<_> = jobs.collect();
        let outcomes = parallel::map(workloads, &jobs, |(changes, workload)| {
            replay(changes, workload, capacity)
        });
        for ((config, changes), outcomes) in new.into_iter().zip(outcomes.chunks(workloads.len())) {
            self.work = outcomes.iter().fold(self.work, |sum, (_, work)| sum.saturating_add(*work));
            let runs = outcomes.iter().map(|(run, _)| run.clone()).collect();
            self.trials.push(Rc::new(Trial { config: config.clone(), changes, runs }));
        }
        configs.iter().filter_map(|config| self.find(config)).collect()
    }

    fn changes(&self, config: &Config) -> Vec<String> {
        config.changes_from(&self.workloads[0].settings)
    }

    fn find(&self, config: &Config) -> Option<Rc<Trial>> {
        self.trials.iter().find(|trial| trial.config == *config).cloned()
    }
}

/// The figures, and the work that they took.
fn replay(
    changes: &[String],
    workload: &Workload,
    capacity: usize,
) -> (Result<RunFigures, String>, usize) {
    let config = &mut workload.settings.clone();
    if let Err(error) = config.apply_toml(&changes.join("\n")) {
        return (Err(error.to_string()), 0);
    }
    let mut work = 0_usize;
    let mut run = |trace: &Trace, outline: &Outline| {
        let report = Replay::new(trace, config).on_sim(&SimDevice::new(capacity));
        let chunks = match config.source {
            Source::Direct => 0,
            _ => outline.total / config.chunk_size,
        };
        let moves = report.as_ref().map_or(0, |report| report.stats.chunk_moves as usize);
        work += EVENT_WORK * outline.events + CHUNK_WORK * chunks + MOVE_WORK * moves;
        report.map_err(|error| error.to_string())
    };
    let repeated = match &workload.basis {
        SteadyBasis::Repeated { outline, .. } => Some(outline),
        _ => None,
    };
    let figures = run(&workload.trace, &workload.outline).map(|report| {
        let again = |longer: &_| run(longer, repeated?).ok().as_ref().map(Timing::from);
        let cost = workload.basis.cost(Timing::from(&report), again);
        let reserved = report.stats.total.reserved.peak;
        let mean = report.driver_time / report.steps.max(1) as u32;
        RunFigures {
            reserved,
            most_reserved: cost.map_or(reserved, |cost| cost.peak_reserved.max(reserved)),
            cost,
            stops_later: cost.is_none() && repeated.is_some(),
            step_cost: cost.map_or(mean, |cost| cost.steady),
            total_time: report.driver_time,
            stream_waits: report.stats.stream_waits,
            host_waits: report.stats.host_waits,
        }
    });
    (figures, work)
}
