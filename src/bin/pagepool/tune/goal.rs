//! What a search is after, and which of two trials is the better.

use std::time::Duration;

use pagepool::Size;

use super::trial::{RunFigures, Trial};
use crate::CliError;
use crate::input::traces::Workload;
use crate::output::text::{microseconds, size};

/// The share of a step that driver calls may take, unless the user gives another.
const DEFAULT_SHARE: f64 = 0.01;
/// The excess of a run that stopped early. It is more than any finished run can have.
const STOPPED: f64 = 10.0;

/// What a driver time is for. A trace without steps counts as one.
pub fn span(workloads: &[Workload]) -> &'static str {
    if workloads.iter().any(Workload::has_steps) { "a step" } else { "in all" }
}

/// The driver time that each step may take.
#[derive(Clone, Copy)]
pub enum Allowance {
    Share(f64),
    Time(Duration),
}

impl Allowance {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let allowance = match text.parse() {
            Ok(Size::Percent(percent)) => Some(Self::Share(percent / 100.0)),
            _ => humantime::parse_duration(&text).ok().map(Self::Time),
        };
        allowance.ok_or_else(|| {
            "expected a share of the step up to 100%, or a time in us, ms or s".into()
        })
    }

    fn on(self, workload: &Workload) -> Option<Duration> {
        match self {
            Self::Share(share) => workload.step_time().map(|step| {
                Duration::try_from_secs_f64(step.as_secs_f64() * share).unwrap_or(step)
            }),
            Self::Time(time) => Some(time),
        }
    }
}

/// What the user wants as low as possible, and the bound on the other quantity.
#[derive(Clone, Copy)]
pub enum Aim {
    LeastMemory {
        allowance: Option<Allowance>,
    },
    LeastTime {
        memory: usize,
    },
    /// The least time on a device that the settings before the search do not fit.
    Fit {
        capacity: usize,
    },
}

impl Aim {
    pub fn limit(self) -> Option<usize> {
        match self {
            Self::LeastMemory { .. } | Self::Fit { .. } => None,
            Self::LeastTime { memory } => Some(memory),
        }
    }

    /// Refuses an aim that plainly cannot be met, before any search.
    pub fn check(self, workloads: &[Workload], capacity: usize) -> Result<(), CliError> {
        let device = format!("the simulated device's {}; raise --device-memory", size(capacity));
        match self.limit() {
            Some(0) => return Err(CliError::input("--max-memory must be above zero")),
            Some(memory) if memory > capacity => {
                return Err(CliError::input(format!("--max-memory is more than {device}")));
            }
            _ => {}
        }
        for workload in workloads {
            let (name, live) = (&workload.name, workload.outline.peak_live);
            if let Self::LeastMemory { allowance: Some(allowance) } = self
                && allowance.on(workload).is_none()
            {
                let advice = "give --max-driver-time as a time, such as 500us";
                return Err(CliError::input(format!("{name} has no step time; {advice}")));
            }
            if live > self.limit().unwrap_or(capacity) {
                let room = self.limit().map_or(device, size);
                let live = size(live);
                return Err(CliError::run(format!(
                    "{name} has {live} live, so no config fits {room}"
                )));
            }
        }
        Ok(())
    }
}

/// What a config must keep to on one trace.
pub struct Bounds {
    reserved: usize,
    most_reserved: usize,
    pub step_cost: Option<Duration>,
    /// The simulated device does not price waits, so without a bound a search would add them
    /// freely.
    host_waits: u64,
    /// This trace's driver time is divided by this in a score, so that all traces weigh alike.
    unit: Duration,
}

/// An aim, with the bounds that it sets on each trace.
pub struct Goal<'a> {
    pub aim: Aim,
    workloads: &'a [Workload],
    pub bounds: Vec<Bounds>,
}

/// How good a trial is. Lower is better, and the fields are compared in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Score {
    /// How far the trial is out of bounds. It comes first, so a search first moves within them.
    excess: f64,
    /// The short traces that it fits only until their steps repeat.
    stops_later: usize,
    aimed_at: f64,
    other: f64,
    total_time: Duration,
    /// Of equal configs, one with a `limit` wins: it holds the real program to the size too.
    lacks_limit: bool,
    changes: usize,
}

impl<'a> Goal<'a> {
    /// `default` is the trial of the settings before the search, and `limited` that under the limit.
    /// If one of them meets the aim, no trace may do worse than it does there.
    pub fn new(aim: Aim, workloads: &'a [Workload], default: &Trial, limited: &Trial) -> Self {
        let bounds = |(workload, run): (&Workload, &Result<RunFigures, _>)| {
            let run = run.as_ref().ok();
            let share = Allowance::Share(DEFAULT_SHARE).on(workload);
            let usual = share.max(run.map(|run| run.step_cost));
            let (reserved, step_cost) = match aim {
                Aim::LeastMemory { allowance: None } => (usize::MAX, usual),
                Aim::LeastMemory { allowance: Some(given) } => (usize::MAX, given.on(workload)),
                Aim::LeastTime { memory } => (memory, None),
                Aim::Fit { .. } => (usize::MAX, None),
            };
            let unit = usual.unwrap_or_default().max(Duration::from_micros(1));
            Bounds { reserved, most_reserved: reserved, step_cost, host_waits: u64::MAX, unit }
        };
        let bounds = workloads.iter().zip(&default.runs).map(bounds).collect();
        let mut goal = Self { aim, workloads, bounds };
        let rival =
            [default, limited].into_iter().find(|trial| trial.fits() && goal.is_met_by(trial));
        if rival.is_none() && !limited.fits() {
            // To fit at all may take waits.
            return goal;
        }
        // If neither trial meets the aim, host waits are still bounded by those of `limited`.
        for (bounds, run) in goal.bounds.iter_mut().zip(&rival.unwrap_or(limited).runs) {
            let Ok(run) = run else { continue };
            bounds.host_waits = run.host_waits;
            match aim {
                _ if rival.is_none() => {}
                Aim::LeastMemory { .. } => {
                    (bounds.reserved, bounds.most_reserved) = (run.reserved, run.most_reserved);
                }
                Aim::LeastTime { .. } | Aim::Fit { .. } => bounds.step_cost = Some(run.step_cost),
            }
        }
        goal
    }

    pub fn describe(&self) -> String {
        let time = match self.aim {
            Aim::LeastTime { memory } | Aim::Fit { capacity: memory } => {
                return format!("the least driver time within {}", size(memory));
            }
            Aim::LeastMemory { allowance: None } => {
                match self.workloads.iter().any(|one| one.step_time().is_some()) {
                    true => "1% of the step or what it took before".into(),
                    false => "what it took before".into(),
                }
            }
            Aim::LeastMemory { allowance: Some(Allowance::Share(share)) } => {
                format!("{}% of the step", (100.0 * share) as f32)
            }
            Aim::LeastMemory { allowance: Some(Allowance::Time(time)) } => {
                format!("{time:?} {}", span(self.workloads))
            }
        };
        format!("the least memory, with driver time up to {time}")
    }

    pub fn score(&self, trial: &Trial) -> Score {
        // From 0 to 1, and above 0 for any value past its bound.
        let over = |value: f64, bound: f64| {
            if value > bound { (value - bound) / (value + 1.0) } else { 0.0 }
        };
        let (mut excess, mut memory, mut time, mut total_time) = (0.0, 0.0, 0.0, Duration::ZERO);
        for (bounds, run) in self.bounds.iter().zip(&trial.runs) {
            let Ok(run) = run else {
                excess += STOPPED;
                continue;
            };
            let allowed = bounds.step_cost.map_or(f64::INFINITY, microseconds);
            excess += over(run.reserved as f64, bounds.reserved as f64)
                + over(run.most_reserved as f64, bounds.most_reserved as f64)
                + over(microseconds(run.step_cost), allowed)
                + over(run.host_waits as f64, bounds.host_waits as f64);
            // A sum of logarithms ranks as the geometric mean does.
            memory += (run.most_reserved.max(1) as f64).ln();
            time += run.step_cost.div_duration_f64(bounds.unit);
            total_time += run.total_time;
        }
        let (aimed_at, other) = match self.aim {
            Aim::LeastMemory { .. } => (memory, time),
            Aim::LeastTime { .. } | Aim::Fit { .. } => (time, memory),
        };
        let lacks_limit = trial.config.limit.is_none();
        let changes = trial.changes.len();
        let stops_later = trial.runs.iter().flatten().filter(|run| run.stops_later).count();
        Score { excess, stops_later, aimed_at, other, total_time, lacks_limit, changes }
    }

    /// Whether every trace runs, within any size that the user gave.
    pub fn is_fitted_by(&self, trial: &Trial) -> bool {
        let most = self.aim.limit().unwrap_or(usize::MAX);
        trial.fits() && trial.runs.iter().flatten().all(|run| run.most_reserved <= most)
    }

    pub fn is_met_by(&self, trial: &Trial) -> bool {
        self.score(trial).excess == 0.0
    }

    /// An error unless the best trial of a search is within bounds.
    pub fn check(&self, best: &Trial) -> Result<(), CliError> {
        for ((workload, bounds), run) in self.workloads.iter().zip(&self.bounds).zip(&best.runs) {
            let why = match run {
                Err(error) => format!("stops at {error}"),
                Ok(run) if run.reserved > bounds.reserved => {
                    format!("reserves {}", size(run.reserved))
                }
                Ok(run) if run.most_reserved > bounds.most_reserved => {
                    format!("reserves {} once its steps repeat", size(run.most_reserved))
                }
                Ok(run) if bounds.step_cost.is_some_and(|bound| run.step_cost > bound) => {
                    format!("takes {:.1?} {}", run.step_cost, span(self.workloads))
                }
                Ok(run) if run.host_waits > bounds.host_waits => "makes the host wait".into(),
                Ok(_) => continue,
            };
            let (goal, name) = (self.describe(), &workload.name);
            return Err(CliError::run(format!(
                "found no config for {goal}, and wrote nothing; on {name} the nearest {why}"
            )));
        }
        Ok(())
    }
}
