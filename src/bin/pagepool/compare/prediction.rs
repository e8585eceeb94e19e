//! What a live run would reserve, by replays on the simulated device.
//!
//! The pool paces its moves by time. Where that binds, a small change of timing lays the buffers out
//! differently from then on, so one replay is a matter of luck, as one live run is.

use std::ops::RangeInclusive;
use std::slice;

use pagepool::trace::measure::{Allocator, Profile, SteadyBasis};

use super::evidence::is_gain;
use crate::input::traces::Workload;
use crate::output::text::size;
use crate::parallel;

/// Peaks that are further apart than this share get an explanation.
pub const TOLERANCE: f64 = 0.05;
/// The other replays have this much more or less time for moves.
const PACES: [f64; 8] = [0.8, 0.85, 0.9, 0.95, 1.05, 1.1, 1.15, 1.2];

pub struct Prediction {
    pub run: Profile,
    /// The peak of the replay with the trace's own settings.
    pub first_peak: usize,
    /// The peaks of all the replays that finished, if they disagree. `run` is then the median one.
    pub spread: Option<RangeInclusive<usize>>,
    /// Whether some ran out of memory.
    pub is_marginal: bool,
}

impl Prediction {
    /// `first` is the replay with the trace's own settings.
    pub fn new(workload: &Workload, first: Profile) -> Self {
        let is_paced = workload.step_time().is_some() && has_moves(&first);
        let paces: &[f64] = if is_paced { &PACES } else { &[] };
        let replay = |pace: &f64| {
            let mut config = workload.settings.clone();
            config.max_move_time = (config.max_move_time * pace).min(1.0);
            Allocator::Pool(Box::new(config)).on_sim(&workload.trace, first.room)
        };
        let mut runs: Vec<_> =
            parallel::map(slice::from_ref(workload), paces, replay).into_iter().flatten().collect();
        let (first_peak, is_marginal) = (first.peak_reserved, runs.len() < paces.len());
        runs.push(first.clone());
        runs.sort_by_key(|run| run.peak_reserved);
        let (least, most) = (runs[0].peak_reserved, runs[runs.len() - 1].peak_reserved);
        if most as f64 <= least as f64 * (1.0 + TOLERANCE) {
            return Self { run: first, first_peak, spread: None, is_marginal };
        }
        let run = runs.swap_remove(runs.len() / 2);
        Self { run, first_peak, spread: Some(least..=most), is_marginal }
    }
}

pub fn has_moves(run: &Profile) -> bool {
    run.stats.as_ref().is_some_and(|stats| stats.chunk_moves > 0)
}

/// Where more steps than a short recording has would take more than its `run` and its `fit`.
pub fn caveats_from_repeats(workload: &Workload, run: &Profile, fit: Option<usize>) -> Vec<String> {
    let SteadyBasis::Repeated { longer, .. } = &workload.basis else { return Vec::new() };
    let pool = Allocator::Pool(Box::new(workload.settings.clone()));
    let peak_on = |capacity| pool.on_sim(longer, capacity).ok().map(|run| run.peak_reserved);
    let higher = peak_on(run.room).filter(|later| is_gain(run.peak_reserved, *later));
    let higher = higher.map(|later| format!("pagepool comes to reserve {}", size(later)));
    let tight = fit.filter(|fit| peak_on(*fit).is_none());
    let tight = tight.map(|fit| format!("{} are not enough, so leave more room", size(fit)));
    let sentence = |what| format!("The recording is short. When its steps repeat, {what}.");
    higher.into_iter().chain(tight).map(sentence).collect()
}
