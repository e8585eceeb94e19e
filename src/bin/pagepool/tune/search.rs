//! The search: a coarse grid, then one key at a time, then random jumps out of a local optimum.

use std::rc::Rc;

use pagepool::Config;

use super::goal::Goal;
use super::report;
use super::space::SearchSpace;
use super::trial::{Trial, TrialRunner};
use crate::output::progress::Progress;

/// The budget for each trace, in the units of [`TrialRunner::work`]: about 30 s of one core.
const WORK: usize = 120_000_000;
/// Even on long traces, enough trials for the grid and the two keys that matter most.
const MIN_TRIALS: usize = 40;
const MAX_TRIALS: usize = 400;
/// Jumps are tried in batches. The size is fixed, so that the result is the same on any cores.
const BATCH: usize = 12;
const MAX_BATCHES: usize = 30;

pub struct Tuner<'a, 'w> {
    runner: &'a mut TrialRunner<'w>,
    space: &'a SearchSpace,
    goal: &'a Goal<'w>,
    best: Rc<Trial>,
    random: u64,
    progress: &'a Progress,
}

impl<'a, 'w> Tuner<'a, 'w> {
    /// The result is `first` unless another trial is better.
    pub fn new(
        runner: &'a mut TrialRunner<'w>,
        space: &'a SearchSpace,
        goal: &'a Goal<'w>,
        first: Rc<Trial>,
        progress: &'a Progress,
    ) -> Self {
        Self { runner, space, goal, best: first, random: 0, progress }
    }

    pub fn run(mut self) -> Rc<Trial> {
        self.try_all(&self.space.seeds());
        self.descend();
        for _ in 0..MAX_BATCHES {
            if self.percent_done() == 100 {
                break;
            }
            let (space, from) = (self.space, Rc::clone(&self.best));
            let jumps = (0..BATCH).filter_map(|_| space.jump(&from.config, |n| self.below(n)));
            let jumps: Vec<_> = jumps.collect();
            if self.try_all(&jumps) {
                self.descend();
            }
        }
        if !self.goal.is_fitted_by(&self.best) && self.try_all(&self.space.last_resorts()) {
            self.descend();
        }
        // A jump may have brought along changes that do nothing.
        while self.try_all(&self.space.simpler(&self.best.config)) {}
        self.best
    }

    /// Tries every value of each key in turn, and keeps the best, until no key helps.
    fn descend(&mut self) {
        let mut fruitless = 0;
        for axis in (0..SearchSpace::AXES).cycle() {
            if fruitless == SearchSpace::AXES || self.percent_done() == 100 {
                return;
            }
            let helped = self.try_all(&self.space.line(&self.best.config, axis));
            fruitless = if helped { 1 } else { fruitless + 1 };
        }
    }

    /// Tries each config, and says whether any became the new best.
    fn try_all(&mut self, configs: &[Config]) -> bool {
        self.report();
        let before = Rc::clone(&self.best);
        for trial in self.runner.run(configs) {
            if self.goal.score(&trial) < self.goal.score(&self.best) {
                self.best = trial;
            }
        }
        !Rc::ptr_eq(&before, &self.best)
    }

    fn percent_done(&self) -> usize {
        let trials = self.runner.trials.len();
        let by_work = self.runner.work / (WORK / 100 * self.runner.workloads.len());
        by_work.min(100 * trials / MIN_TRIALS).max(100 * trials / MAX_TRIALS).min(100)
    }

    fn report(&self) {
        let (percent, trials) = (self.percent_done(), self.runner.trials.len());
        let best = match self.goal.is_met_by(&self.best) {
            true => format!("the best has {}", report::brief(self.runner.workloads, &self.best)),
            false => "none meets the aim yet".into(),
        };
        self.progress.set(format!("searching, {percent}% done, {trials} configs tried; {best}"));
    }

    /// A pseudo-random number below `bound`. The sequence is fixed, so that a search is repeatable.
    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 33) as usize % bound
    }
}
