//! Tells the driver time that every step costs from the warm-up, which a run pays once.
//!
//! The steady cost is the mean over the second half of a run's steps, and the warm-up is what the
//! run takes beyond that cost for each step. In a short recording the pool is still growing in the
//! second half, so both come from a second replay in which [its steps repeat](super::repeat).

use std::time::Duration;

use super::repeat::{is_mostly_unmarked, is_short_cycle, repeat};
use super::{Outline, Profile, rounded};
use crate::trace::replay::{SETTLED_STEPS, warm_up_time};
use crate::trace::{Report, Trace};

/// A peak that rises by more than one part in this many gets a note.
const PARTS_OF_PEAK: usize = 50;

/// Where a trace's steady cost comes from.
#[derive(Clone, Debug)]
pub enum SteadyBasis {
    /// It is long enough as it is.
    Recorded {
        /// Its steps.
        steps: usize,
    },
    /// It is too short.
    Repeated {
        /// The same with its steps repeated.
        longer: Box<Trace>,
        /// The outline of that.
        outline: Outline,
    },
    /// It shows none.
    Unknown(Unsteady),
}

/// Why a trace shows no steady cost.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Unsteady {
    /// There is nothing to repeat.
    #[error("the file marks no steps")]
    NoSteps,
    /// Its steps are not typical of it.
    #[error("much of the recording comes after its last step")]
    MostlyUnmarked,
    /// Repeats would hide the cost of growing by these bytes.
    #[error("the recording is short, and its steps leave {} more live than they found", rounded(*.0))]
    Growing(usize),
    /// The host has no room for the longer trace.
    #[error("the recording has few steps, and they are too large to repeat in this memory")]
    TooLarge,
}

/// What a cost is worked out from, for one replay.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    total: Duration,
    late_step: Duration,
    peak_reserved: usize,
}

impl From<&Report> for Timing {
    fn from(run: &Report) -> Self {
        let peak_reserved = run.stats.total.reserved.peak;
        Self { total: run.driver_time, late_step: run.steady_driver_time, peak_reserved }
    }
}

impl From<&Profile> for Timing {
    fn from(run: &Profile) -> Self {
        let peak_reserved = run.peak_reserved;
        Self { total: run.driver_time, late_step: run.steady_driver_time, peak_reserved }
    }
}

/// One allocator's driver time, in its two parts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DriverCost {
    /// Paid once.
    pub warm_up: Duration,
    /// Paid in each step.
    pub steady: Duration,
    /// The peak of the replay that they come from. A pool may buy a low steady cost with memory.
    pub peak_reserved: usize,
}

impl SteadyBasis {
    /// Repeats the trace's steps if it is short.
    pub fn of(trace: &Trace) -> Self {
        if is_mostly_unmarked(trace) {
            return Self::Unknown(Unsteady::MostlyUnmarked);
        }
        let steps = Outline::of(trace).steps;
        let is_enough = steps >= SETTLED_STEPS;
        // Repeats would hide the cost of sizes that vary, so such steps are taken as they are.
        if is_enough && !is_short_cycle(trace) {
            return Self::Recorded { steps };
        }
        match repeat(trace) {
            Ok(longer) => {
                Self::Repeated { outline: Outline::of(&longer), longer: Box::new(longer) }
            }
            Err(_) if is_enough => Self::Recorded { steps },
            Err(why) => Self::Unknown(why),
        }
    }

    /// `first` is a replay of the trace itself, and `replay` runs another trace in the same way.
    /// `None` if the trace shows no steady cost, or that other replay stops.
    pub fn cost(
        &self,
        first: Timing,
        replay: impl FnOnce(&Trace) -> Option<Timing>,
    ) -> Option<DriverCost> {
        let (Timing { total, late_step, peak_reserved }, steps) = match self {
            Self::Recorded { steps } => (first, steps),
            Self::Repeated { longer, outline } => (replay(longer)?, &outline.steps),
            Self::Unknown(_) => return None,
        };
        let warm_up = warm_up_time(total, late_step, *steps);
        Some(DriverCost { warm_up, steady: late_step, peak_reserved })
    }

    /// Its name in JSON.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Recorded { .. } => "recorded",
            Self::Repeated { .. } => "repeated",
            Self::Unknown(_) => "unknown",
        }
    }

    /// What the user should know of one allocator's repeats, given its peak on the trace itself.
    pub fn note_on(&self, peak_reserved: usize, cost: Option<DriverCost>) -> Option<String> {
        let Self::Repeated { .. } = self else { return None };
        let Some(DriverCost { peak_reserved: later, .. }) = cost else {
            return Some(
                "The repeated steps did not run to their end, so it has no steady time.".into(),
            );
        };
        (later > peak_reserved + peak_reserved / PARTS_OF_PEAK)
            .then(|| format!("Over the repeated steps it comes to reserve {}.", rounded(later)))
    }

    /// What the user should know, if anything.
    pub fn note(&self) -> Option<String> {
        match self {
            Self::Recorded { .. } => None,
            Self::Repeated { outline: Outline { steps, .. }, .. } => Some(format!(
                "The recording is too short for a pool to settle, so the warm-up and the steady \
                 driver time come from repeating it to {steps} steps. A program whose sizes keep \
                 changing pays more; a longer recording would show that."
            )),
            Self::Unknown(why) => Some(format!(
                "No steady driver time can be known, since {why}. The time given includes the \
                 warm-up; record {SETTLED_STEPS} steps or more, and little else, to tell them apart."
            )),
        }
    }
}
