//! Patience: how long to wait for queued work, and what to concede when that stands still.
//!
//! Queued work may depend on work that the waiting thread has yet to queue, as a send to another
//! rank does. So a wait is given up when nothing finishes, and the pool concedes some growth. While
//! waits keep failing, the patience and the concession both double: a real stall then costs few
//! waits, and work that is only slow gets little memory before a wait outlasts it.
//!
//! This is a rule against hanging, and no trade of memory for time. It stands apart from the governor.

use std::time::Duration;

use super::tuning::{FIRST_CONCESSION, MAX_PATIENCE, STALL_REMEMBERED};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Patience {
    configured: Duration,
    /// How long work may stand still before a wait is given up.
    pub limit: Duration,
    /// The pool may grow to this many bytes without a wait, since one has failed.
    pub conceded: usize,
    /// What the last of a row of failed waits added to the reserved bytes to get that.
    last_concession: usize,
    /// When a wait last needed more than the configured patience, and when one last failed.
    slow_at: Duration,
    failed_at: Duration,
}

impl Patience {
    pub fn new(configured: Duration) -> Self {
        Self { configured, limit: configured, ..Self::default() }
    }

    /// The same at a later time, without what has been forgotten by then.
    pub fn at(mut self, now: Duration) -> Self {
        if now.saturating_sub(self.failed_at) > STALL_REMEMBERED {
            self.conceded = 0;
            self.last_concession = 0;
        }
        if now.saturating_sub(self.slow_at) > STALL_REMEMBERED {
            self.limit = self.configured;
        }
        self
    }

    /// Follows a wait whose work passed after `time`. Work that is slow but steady must not be
    /// taken for stalled again and again.
    pub fn after_wait(self, time: Duration, now: Duration) -> Self {
        let wanted = self.twice(time);
        Self {
            limit: self.limit.max(wanted),
            last_concession: 0,
            slow_at: if wanted > self.configured { now } else { self.slow_at },
            ..self
        }
    }

    /// Follows a wait in vain, in a pool that had `reserved` bytes and wanted `growth`.
    pub fn after_stall(self, reserved: usize, growth: usize, now: Duration) -> Self {
        let first = growth.max(reserved / FIRST_CONCESSION);
        let concession = first.max(self.last_concession.saturating_mul(2));
        Self {
            limit: self.twice(self.limit),
            conceded: reserved.saturating_add(concession),
            last_concession: concession,
            slow_at: now,
            failed_at: now,
            ..self
        }
    }

    fn twice(self, time: Duration) -> Duration {
        time.saturating_mul(2).min(self.configured.saturating_mul(MAX_PATIENCE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn each_stall_in_a_row_doubles_the_concession_and_the_limit_up_to_a_bound() {
        let stall = |patience: &Patience| Some(patience.after_stall(800, 10, SECOND));
        let row: Vec<_> =
            std::iter::successors(Some(Patience::new(SECOND)), stall).take(8).collect();
        let conceded: Vec<_> = row.iter().map(|patience| patience.conceded).collect();
        assert_eq!(conceded[..4], [0, 900, 1000, 1200]);
        let limits: Vec<_> = row.iter().map(|patience| patience.limit.as_secs()).collect();
        assert_eq!(limits, [1, 2, 4, 8, 16, 32, 32, 32]);
    }

    #[test]
    fn a_concession_ends_while_slow_work_keeps_the_limit_up() {
        let stalled = Patience::new(SECOND).after_stall(800, 10, SECOND);
        let slow = stalled.after_wait(3 * SECOND, 50 * SECOND);
        assert_eq!(slow.at(60 * SECOND).conceded, 900);
        assert_eq!((slow.at(70 * SECOND).conceded, slow.at(70 * SECOND).limit), (0, 6 * SECOND));
        assert_eq!(slow.at(120 * SECOND).limit, SECOND);
    }
}
