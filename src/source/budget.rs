//! The budget: how much the pool likes to reserve. Unlike the ceiling, it may be passed.
//!
//! This is where the [`Governor`] is told of lost time, and asked for its allowance.

use crate::backing::{Backing, Driver};
use crate::config::{Config, WasteBudget};
use crate::policy::{Allowance, Ends, Governor, Spent};
use crate::sync::ShortLock;

pub(crate) struct Budget {
    max_waste: WasteBudget,
    /// The source's share of waste while no time is lost.
    least_waste: f64,
    /// `max_cached`, or `usize::MAX`. Memory beyond it would not stay, and so could save no time.
    most_easing: usize,
    governor: ShortLock<Governor>,
    /// The budget's floor: the bytes that a direct pool may keep idle, or an arena may reserve.
    pub idle_allowance: usize,
}

impl Budget {
    pub fn new(config: &Config, capacity: usize, least_waste: f64) -> Self {
        Self {
            max_waste: config.max_waste,
            least_waste,
            most_easing: config.max_cached.map_or(usize::MAX, |cap| cap.of(capacity)),
            governor: ShortLock::new(Governor::new(config.max_move_time)),
            idle_allowance: config.idle_allowance.of(capacity),
        }
    }

    /// The bytes that the pool may reserve above a `peak` of live bytes that is not zero.
    pub fn allowance<B: Backing>(&self, driver: &Driver<B>, peak: usize, ends: Ends) -> Allowance {
        let bytes = match self.max_waste {
            WasteBudget::Unlimited => usize::MAX,
            WasteBudget::Percent(percent) => (peak as f64 * percent / 100.0) as usize,
            WasteBudget::Auto => {
                let governor = *self.governor.lock();
                let allowance = governor.at(driver.now()).allowance(self.least_waste, peak, ends);
                return allowance.eased_by_at_most(self.most_easing);
            }
        };
        Allowance { bytes, easing: 0 }
    }

    /// See [`Governor::is_contended`].
    pub fn is_contended<B: Backing>(&self, driver: &Driver<B>) -> bool {
        let governor = *self.governor.lock();
        governor.is_contended() && governor.at(driver.now()).is_contended()
    }

    /// Tells the governor where some of the host's time has gone.
    pub fn note<B: Backing>(&self, driver: &Driver<B>, spent: Spent) {
        let now = driver.now();
        let mut governor = self.governor.lock();
        *governor = governor.at(now).after(spent);
    }
}
