//! Threads that keep taking each other's idle memory.
//!
//! Streams share memory through the slow lock, and one that has lost memory soon misses in turn.
//! That is cheap until threads come to queue for the lock. From then on each stream grows into
//! memory of its own, until it stops missing.

use super::lane::Lane;
use super::layout::Request;
use super::miss::Served;
use super::shared::Shared;
use super::slow::Slow;
use crate::backing::Backing;
use crate::sync::Arc;

/// The misses that must find the lock taken. A few may just have met a sweep or some growth.
const CROWD: u32 = 32;

/// Misses that had to queue, in this sweep period and the last.
#[derive(Default)]
pub(super) struct Crowd([u32; 2]);

impl Crowd {
    pub fn start_sweep_period(&mut self) {
        self.0 = [0, self.0[0]];
    }
}

impl<B: Backing> Shared<B> {
    pub fn slow_for_miss(&self) -> Slow<'_, B> {
        self.try_slow().unwrap_or_else(|| {
            let mut slow = self.slow();
            slow.state.crowd.0[0] = slow.state.crowd.0[0].saturating_add(1);
            slow
        })
    }
}

impl<B: Backing> Slow<'_, B> {
    /// New memory for `lane`, if threads are queuing and the budget for that has room.
    pub fn serve_apart(&mut self, lane: &Arc<Lane<B>>, request: Request) -> Served {
        let [now, before] = self.state.crowd.0;
        if now.saturating_add(before) < CROWD {
            return Ok(None);
        }
        let peak = self.totals().recent_peak_with(request.bytes);
        let allowance = self.policy.budget_in_crowd(peak).saturating_sub(self.reserved());
        if self.arena.is_some() {
            return self.carve_apart(lane, request, allowance, peak);
        }
        let size = self.policy.new_page_size(&mut lane.cache.lock(), request);
        if size <= allowance { self.grow(lane, request, size) } else { Ok(None) }
    }
}
