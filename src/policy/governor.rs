//! The governor. Its goal is to **reserve as little as it can, while the program loses no more than
//! `max_move_time` of its time to moves, waits and queues.**
//!
//! It keeps one number, the *debt*. Lost time adds to it, and the goal's share of all time pays it
//! off. The *allowance* rises in step with the debt. So it climbs for as long as too much time is
//! lost, falls while less is, and comes to rest at the least that meets the goal.
//!
//! Without it, a program with short steps and changing shapes would spend much of its time on
//! moves. The goal is no guarantee: the allowance has a top, and a program that needs more keeps
//! losing time. A lower allowance releases nothing, and only stops growth.
//!
//! With a goal of 0, time pays nothing off. Once the starting credit is spent, the debt can only
//! rise.

use std::time::Duration;

use super::tuning::{MOST_CREDIT, MOST_DEBT, MOST_WASTE, PARTS_IN_FLIGHT, REFILL_TIME};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Governor {
    /// The share of the time that may be lost.
    goal: f64,
    /// In seconds, as of `time`. Below zero it is credit.
    debt: f64,
    time: Duration,
    /// What the host has lately waited for a busy device, less what it has spent on moves since.
    spare: Duration,
    /// Whether threads have queued since it was last free of debt.
    has_queued: bool,
    /// Whether the peak has risen since then.
    has_grown: bool,
}

/// What the host has spent some time on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Spent {
    /// Moving chunks, or trading them for smaller ones. That is lost, unless the host had the time to
    /// spare.
    Moving(Duration),
    /// Trading chunks for larger ones. That counts as moving in a pool that has grown while in debt.
    /// A steady pool does it once, and would only raise the very allowance that asked for it.
    Enlarging(Duration),
    /// Making chunks for a new peak. That earns as much credit, unless there is debt. A pool needs
    /// most of its moves on the way up, and those do not recur, so counting them would reserve
    /// memory that later steps do not need.
    Growing(Duration),
    /// A wait for work that has more queued behind it. The device stays busy, so nothing is lost,
    /// and moves may take as long again for free. Otherwise a program whose host runs far ahead
    /// would get more memory for moves that never delay its device.
    Waiting(Duration),
    /// A wait for a stream's newest work. What is lost is the pause until it has work again, and no
    /// time is to spare after it. If this did not count, the pool would reserve less, but would
    /// leave the device idle in every step.
    Draining(Duration),
    /// A miss that had to queue for the source lock, for each core that it may hold up in turn.
    Queueing(Duration),
}

/// The bytes that a pool may reserve above its recent peak of live bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowance {
    pub bytes: usize,
    /// The part of them that is owed to lost time.
    pub easing: usize,
}

impl Allowance {
    pub fn eased_by_at_most(self, most: usize) -> Self {
        let easing = self.easing.min(most);
        Self { bytes: self.bytes - self.easing + easing, easing }
    }
}

/// The most bytes that a pool could reserve: on the device, and by its limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub device: usize,
    pub limit: usize,
}

impl Ends {
    pub const NONE: Self = Self { device: usize::MAX, limit: usize::MAX };

    /// The bytes between `peak` and the nearer end.
    pub fn room_above(self, peak: usize) -> usize {
        self.device.min(self.limit).saturating_sub(peak)
    }
}

impl Governor {
    pub fn new(goal: f64) -> Self {
        Self {
            goal,
            debt: -MOST_CREDIT.as_secs_f64(),
            time: Duration::ZERO,
            spare: Duration::ZERO,
            has_queued: false,
            has_grown: false,
        }
    }

    /// The same at a later time, by which some debt has been paid.
    pub fn at(self, now: Duration) -> Self {
        let paid = self.goal * now.saturating_sub(self.time).as_secs_f64();
        Self { time: now.max(self.time), ..self }.owing(self.debt - paid)
    }

    pub fn after(self, spent: Spent) -> Self {
        let (debt, spare) = (self.debt, self.spare);
        match spent {
            Spent::Enlarging(_) if !self.has_grown => self,
            Spent::Moving(time) | Spent::Enlarging(time) => {
                let lost = time.saturating_sub(spare).as_secs_f64();
                Self { spare: spare.saturating_sub(time), ..self }.owing(debt + lost)
            }
            Spent::Growing(_) if self.is_in_debt() => Self { has_grown: true, ..self },
            Spent::Growing(time) => self.owing(debt - time.as_secs_f64()),
            Spent::Waiting(time) => {
                Self { spare: spare.saturating_add(time).min(MOST_CREDIT), ..self }
            }
            Spent::Draining(time) => {
                let most = debt.max(MOST_DEBT.as_secs_f64() / PARTS_IN_FLIGHT as f64);
                let lost = time.min(REFILL_TIME).as_secs_f64();
                Self { spare: Duration::ZERO, ..self }.owing(most.min(debt + lost))
            }
            Spent::Queueing(time) => {
                Self { has_queued: true, ..self }.owing(debt + time.as_secs_f64())
            }
        }
    }

    fn owing(self, debt: f64) -> Self {
        let debt = debt.clamp(-MOST_CREDIT.as_secs_f64(), MOST_DEBT.as_secs_f64());
        let [has_queued, has_grown] =
            [self.has_queued, self.has_grown].map(|has| has && debt > 0.0);
        Self { debt, has_queued, has_grown, ..self }
    }

    pub fn is_in_debt(self) -> bool {
        self.debt > 0.0
    }

    /// Whether some of the debt is from queues. It then pays to give each stream memory of its own.
    pub fn is_contended(self) -> bool {
        self.has_queued
    }

    /// The allowance for a source whose waste is the share `least` of its `peak` with no debt. It
    /// takes at most half of the device's room, as others may need that too.
    pub fn allowance(self, least: f64, peak: usize, ends: Ends) -> Allowance {
        let level = self.debt.max(0.0) / MOST_DEBT.as_secs_f64();
        let most = (ends.device.saturating_sub(peak) / 2).min(ends.limit.saturating_sub(peak));
        let bytes_for = |share: f64| ((peak as f64 * share) as usize).min(most);
        let bytes = bytes_for(least + level * (MOST_WASTE - least));
        Allowance { bytes, easing: bytes - bytes_for(least) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEAK: usize = 1_000_000;
    const STEP: Duration = Duration::from_millis(10);

    fn waste(governor: Governor) -> f64 {
        governor.allowance(0.01, PEAK, Ends::NONE).bytes as f64 / PEAK as f64
    }

    /// Runs a program that loses a share of each step, which depends on the waste that it may have.
    fn run(mut governor: Governor, steps: u32, loses: impl Fn(f64) -> f64) -> Governor {
        for _ in 0..steps {
            let lost = STEP.mul_f64(loses(waste(governor)));
            governor = governor.at(governor.time + STEP).after(Spent::Moving(lost));
        }
        governor
    }

    #[test]
    fn a_program_within_the_goal_gets_the_least() {
        assert_eq!(waste(run(Governor::new(0.015), 100_000, |_| 0.014)), 0.01);
    }

    #[test]
    fn it_comes_to_rest_at_the_least_allowance_that_meets_the_goal() {
        for (goal, expected) in [(0.015, 0.2), (0.05, 0.06)] {
            let governor = run(Governor::new(goal), 20_000, |waste| 0.003 / waste);
            assert!((waste(governor) - expected).abs() < 0.001, "{governor:?}");
        }
    }

    #[test]
    fn a_burst_within_the_credit_costs_no_memory_however_long_the_rest_before_it() {
        let rested = Governor::new(0.015).at(Duration::from_secs(3600));
        let after = |ms| waste(rested.after(Spent::Moving(Duration::from_millis(ms))));
        assert_eq!(after(30), 0.01);
        assert!((after(80) - 0.175).abs() < 0.001);
    }

    #[test]
    fn growth_pays_for_as_many_moves_but_no_debt() {
        let step =
            |governor: Governor, _| governor.after(Spent::Growing(STEP)).after(Spent::Moving(STEP));
        assert!(!(0..100).fold(Governor::new(0.0), step).is_in_debt());
        let in_debt = Governor::new(0.0).after(Spent::Moving(MOST_DEBT));
        assert_eq!(in_debt.after(Spent::Growing(STEP)), Governor { has_grown: true, ..in_debt });
    }

    #[test]
    fn enlarging_chunks_is_lost_time_only_if_the_peak_has_risen_during_the_debt() {
        let borrow = |governor: Governor| governor.after(Spent::Moving(6 * STEP));
        let steady = borrow(Governor::new(0.015).after(Spent::Growing(STEP)));
        let growing = steady.after(Spent::Growing(STEP));
        let steady_again = borrow(growing.at(Duration::from_secs(60)));
        let is_lost = |before: Governor| before.after(Spent::Enlarging(STEP)).debt > before.debt;
        assert_eq!([steady, growing, steady_again].map(is_lost), [false, true, false]);
    }

    #[test]
    fn a_host_that_waits_anyway_moves_for_free_but_drains_cost_it_all_the_same() {
        let waste_with = |spent: Spent| {
            let step = |governor: Governor, _| governor.after(Spent::Waiting(STEP)).after(spent);
            waste((0..80).fold(Governor::new(0.0), step))
        };
        assert_eq!(waste_with(Spent::Moving(STEP)), 0.01);
        assert!((waste_with(Spent::Draining(STEP)) - 0.134).abs() < 0.001, "up to an eighth more");
    }

    #[test]
    fn moves_after_a_drain_are_lost_however_long_the_waits_before_it() {
        let drained = Governor::new(0.0).after(Spent::Waiting(STEP)).after(Spent::Draining(STEP));
        let lost = drained.after(Spent::Moving(STEP)).debt - drained.debt;
        assert!((lost - STEP.as_secs_f64()).abs() < 1e-9, "{lost}");
    }

    #[test]
    fn contention_lasts_until_its_debt_is_paid() {
        let after = |spent| Governor::new(0.015).after(spent);
        let queued = after(Spent::Queueing(6 * STEP));
        let is_contended = [1, 3].map(|time| queued.at(Duration::from_secs(time)).is_contended());
        assert_eq!(is_contended, [true, false]);
        assert!(!after(Spent::Queueing(STEP)).is_contended());
        assert!(!after(Spent::Moving(6 * STEP)).is_contended());
    }

    #[test]
    fn the_worst_loss_doubles_the_pool_and_is_paid_off_within_seconds() {
        let stalled = Governor::new(0.015).after(Spent::Moving(Duration::from_secs(3600)));
        assert_eq!(waste(stalled), 1.0);
        assert_eq!(waste(stalled.at(Duration::from_secs(21))), 0.01);
    }

    #[test]
    fn it_takes_half_of_the_devices_room_and_all_of_a_limits() {
        let stalled = Governor::new(0.015).after(Spent::Moving(MOST_DEBT));
        let within = |ends| stalled.allowance(0.01, 1000, ends);
        assert_eq!(
            within(Ends { device: 1200, ..Ends::NONE }),
            Allowance { bytes: 100, easing: 90 }
        );
        assert_eq!(within(Ends { limit: 1200, ..Ends::NONE }).bytes, 200);
        assert_eq!(within(Ends { limit: 900, ..Ends::NONE }), Allowance { bytes: 0, easing: 0 });
    }
}
