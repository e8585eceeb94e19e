//! The waste that the throttle tolerates, so that streams need not be drained again and again.
//!
//! A wait for another stream's idle memory takes in all that the stream has queued, so the device
//! runs dry. Now and then that costs little. Streams that need each other's memory many times a
//! second, as those of a sharded model do, are better off with some of their own.

use std::time::Duration;

/// Shares of the peak: what each drain adds, what each second takes away, and the most.
const PER_DRAIN: f64 = 0.02;
const PER_SECOND: f64 = 0.25;
const MOST: f64 = 0.1;
/// After a shorter wait the stream had nothing left to do, and no overlap was lost.
const LEAST_DRAIN: Duration = Duration::from_micros(100);

/// The share, and when it was that.
#[derive(Clone, Copy, Default)]
pub(super) struct Leeway(Option<(f64, Duration)>);

impl Leeway {
    /// As a share of the recent peak of live bytes.
    pub fn share(self, now: Duration) -> f64 {
        self.level(now).min(MOST)
    }

    /// It can rise above the most, so that the share stays there between the drains of one step.
    fn level(self, now: Duration) -> f64 {
        let left = |(level, then)| level - PER_SECOND * now.saturating_sub(then).as_secs_f64();
        self.0.map_or(0.0, left).max(0.0)
    }

    pub fn note_wait(&mut self, time: Duration, now: Duration) {
        if time >= LEAST_DRAIN {
            self.0 = Some(((self.level(now) + PER_DRAIN).min(1.5 * MOST), now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_frequent_waits_that_take_time_earn_leeway_and_only_for_a_while() {
        let share_after = |every: u64, time: u64, rest: u64| {
            let (mut leeway, mut now) = (Leeway::default(), Duration::ZERO);
            for _ in 0..100 {
                now += Duration::from_millis(every);
                leeway.note_wait(Duration::from_micros(time), now);
            }
            leeway.share(now + Duration::from_millis(rest))
        };
        assert_eq!(share_after(20, 5000, 100), MOST);
        assert_eq!(share_after(20, 5000, 1000), 0.0);
        assert_eq!(share_after(200, 5000, 0), PER_DRAIN);
        assert_eq!(share_after(20, 10, 0), 0.0);
    }
}
