//! The time that one request may spend on giving memory back. The rest waits for the next upkeep.

use std::time::Duration;

use crate::backing::{Backing, Driver};
use crate::policy::tuning::RELEASE_TIME;

/// When it ends, by the backing's clock.
#[derive(Clone, Copy)]
pub(super) struct TimeSlice(Option<Duration>);

impl TimeSlice {
    pub const ENDLESS: Self = Self(None);

    pub fn start<B: Backing>(driver: &Driver<B>) -> Self {
        Self(driver.backing.clock().map(|now| now.saturating_add(RELEASE_TIME)))
    }

    pub fn is_over<B: Backing>(self, driver: &Driver<B>) -> bool {
        self.0.is_some_and(|end| driver.backing.clock().is_some_and(|now| now > end))
    }
}
