//! How many steps the device is behind the host.
//!
//! The end of a step records a fence on each stream, and allocations ask for those until they have
//! passed. A step is finished only once all its streams are, so one long job on a side stream makes
//! a replay hold back the others too, and reserve more.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use derive_where::derive_where;

use crate::backing::{Backing, Driver};
use crate::sync::Arc;

/// Older steps count as finished. CUDA's queues stop a host long before it leads by this many.
const MAX_BEHIND: usize = 256;
/// A fence takes a moment to pass even on an idle stream, so a new one gets this long.
const GRACE: Duration = Duration::from_micros(100);

#[derive_where(Default)]
pub(super) struct Progress<B: Backing> {
    /// For each step that may be unfinished, oldest first, the fences that were not seen to pass.
    steps: VecDeque<Vec<Arc<B::Fence>>>,
    last_end: Option<Instant>,
    /// What the recording says so far. The end of a step says 0, until a remark corrects it.
    reported: usize,
}

impl<B: Backing> Progress<B> {
    pub fn end_step(&mut self, fences: Vec<Arc<B::Fence>>) {
        if self.steps.len() == MAX_BEHIND {
            self.steps.pop_front();
        }
        self.steps.push_back(fences);
        (self.last_end, self.reported) = (Some(Instant::now()), 0);
    }

    /// The number of unfinished steps, if that is not what the recording says.
    pub fn poll(&mut self, driver: &Driver<B>) -> Option<usize> {
        loop {
            let is_fresh = self.last_end.is_some_and(|end| end.elapsed() < GRACE);
            self.forget_finished(driver);
            if !is_fresh || self.steps.len() != 1 {
                break;
            }
        }
        let behind = self.steps.len();
        (std::mem::replace(&mut self.reported, behind) != behind).then_some(behind)
    }

    fn forget_finished(&mut self, driver: &Driver<B>) {
        // A failing driver is for the pool's own calls to report.
        let has_passed = |fence: &mut Arc<B::Fence>| {
            driver.call(|| driver.backing.has_passed(fence)).unwrap_or(true)
        };
        while let Some(fences) = self.steps.front_mut() {
            while fences.pop_if(has_passed).is_some() {}
            if !fences.is_empty() {
                return;
            }
            self.steps.pop_front();
        }
    }
}
