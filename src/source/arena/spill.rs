//! Spilling: host chunks stand in for the device's, in a zone where no hit finds them.

use super::Arena;
use super::attempt::Attempt;
use super::chunks::mapping;
use super::pace::TimeSlice;
use super::plan::{self, Side};
use super::shrink::Scope;
use super::terms::Terms;
use crate::backing::{Backing, Result};
use crate::heap::Zone;
use crate::source::{Borrow, Effort, Env, Miss, Outcome, PageSource};

impl<B: Backing> Arena<B> {
    /// Serves a miss with what the device has left, and host chunks for the rest.
    #[cold]
    pub(super) fn spill(&mut self, miss: &Miss<'_, B>) -> Result<Outcome> {
        let (env, mut device_bytes) = (miss.env, miss.env.driver.free_bytes()?);
        for round in 0..3 {
            match self.try_to_spill(miss, device_bytes)? {
                served @ Outcome::Served(_) => return Ok(served),
                // A nearly full device may refuse the last bytes that it calls free.
                Outcome::NotServed => device_bytes = 0,
                Outcome::NeedsMore(_) if round > 0 => break,
                Outcome::NeedsMore(_) => {}
            }
            // Idle host chunks that fit no gap, or may not move, can be traded for new ones.
            self.release_spilled(env, Effort::Thorough)?;
        }
        Ok(Outcome::NotServed)
    }

    fn try_to_spill(&mut self, miss: &Miss<'_, B>, device_bytes: usize) -> Result<Outcome> {
        let (env, zone) = (miss.env, Zone::Spill);
        let terms = self.frugal_terms(miss, zone)?;
        let allowed = env.ceiling.spill.saturating_sub(self.chunks.host_bytes());
        let room = env.driver.call(|| mapping(env.driver)?.room_for_host_chunks())?;
        self.host_is_full = room < allowed;
        let terms =
            Terms { most: terms.most.min(device_bytes), most_on_host: allowed.min(room), ..terms };
        let (len, borrow) = (miss.request.size, Borrow::AfterWait);
        Attempt { arena: self, miss, zone, len, borrow, terms }.run()
    }

    /// Gives back the idle host chunks, as far as `effort` lets it wait for their work.
    pub(super) fn release_host_chunks(&mut self, env: Env<'_, B>, effort: Effort) -> Result<()> {
        self.unplace(env, Scope::Spilled, |chunks, spans, _| {
            let idle = plan::free_runs(spans).flat_map(|run| chunks.within(run));
            idle.filter(|(_, key)| chunks.side(*key) == Side::Host).map(|(at, _)| at).collect()
        });
        // Counted now, as the wait may fail.
        self.chunks.report_to(env.streams, None);
        if effort != Effort::Background {
            self.chunks.stale_users().wait_for_reachable(env.driver)?;
        }
        self.release_unplaced(env, TimeSlice::ENDLESS)
    }
}
