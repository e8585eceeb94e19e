//! Whether the host leads the device by so much that it has time to spare.
//!
//! Such a host waits in the throttle anyway, so time in driver calls costs it nothing, as long as
//! the device has work queued meanwhile. That takes some memory, rather than fewer calls.

use std::time::Duration;

/// The host leads while it has spent this share of about the last second waiting for pending pages.
const WAITING_SHARE: f64 = 0.05;

/// The seconds of waiting, which fade within about a second, and when they were that many.
#[derive(Clone, Copy, Default)]
pub(super) struct Lead(Option<(f64, Duration)>);

impl Lead {
    pub fn has_time_to_spare(self, now: Duration) -> bool {
        self.waited(now) >= WAITING_SHARE
    }

    fn waited(self, now: Duration) -> f64 {
        let left = |(waited, then)| waited * (-now.saturating_sub(then).as_secs_f64()).exp();
        self.0.map_or(0.0, left)
    }

    pub fn note_wait(&mut self, time: Duration, now: Duration) {
        self.0 = Some((self.waited(now) + time.as_secs_f64(), now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_has_lately_waited_much_has_time_to_spare() {
        let has_time = |waits: u64, of: u64, rest: u64| {
            let (mut lead, mut now) = (Lead::default(), Duration::ZERO);
            for _ in 0..200 {
                now += Duration::from_millis(of);
                lead.note_wait(Duration::from_millis(waits), now);
            }
            lead.has_time_to_spare(now + Duration::from_millis(rest))
        };
        assert!(has_time(3, 10, 100));
        assert!(!has_time(3, 10, 3000));
        assert!(!has_time(1, 100, 0));
    }
}
