//! Spilling: host chunks stand in for the device's, in a zone where no hit finds them.

use super::Arena;
use super::attempt::Attempt;
use super::pace::TimeSlice;
use super::plan::{self, Side};
use super::terms::Terms;
use crate::backing::{Backing, Result};
use crate::heap::Zone;
use crate::source::{Borrow, Effort, Env, Miss, Outcome, PageSource};

impl<B: Backing> Arena<B> {
    /// Serves a miss with what the device has left, and host chunks for the rest.
    #[cold]
    pub(super) fn spill(&mut self, miss: &Miss<'_, B>) -> Result<Outcome> {
        // Idle host chunks that fit no gap, or may not move, can be traded for new ones. The second
        // release takes back what a try has made before the host ran short.
        for _ in 0..2 {
            if let served @ Outcome::Served(_) = self.try_to_spill(miss)? {
                return Ok(served);
            }
            self.release_spilled(miss.env, Effort::Thorough)?;
        }
        Ok(Outcome::NotServed)
    }

    fn try_to_spill(&mut self, miss: &Miss<'_, B>) -> Result<Outcome> {
        let (env, zone) = (miss.env, Zone::Spill);
        let terms = self.frugal_terms(miss, zone)?;
        let most = terms.most.min(env.driver.free_bytes()?);
        let most_on_host = env.ceiling.spill.saturating_sub(self.chunks.host_bytes());
        let terms = Terms { most, most_on_host, ..terms };
        let (len, borrow) = (miss.request.size, Borrow::AfterWait);
        Attempt { arena: self, miss, zone, len, borrow, terms }.run()
    }

    /// Gives back the idle host chunks, as far as `effort` lets it wait for their work.
    pub(super) fn release_host_chunks(&mut self, env: Env<'_, B>, effort: Effort) -> Result<()> {
        // Any small page may be what keeps a chunk from being idle.
        self.empty_buckets(env, env.streams.active(), usize::MAX, None);
        self.unplace(env, Effort::Thorough, false, |chunks, spans, _| {
            let idle = plan::free_runs(spans).flat_map(|run| chunks.within(run));
            idle.filter(|(_, key)| chunks.side(*key) == Side::Host).map(|(at, _)| at).collect()
        });
        if effort != Effort::Background {
            self.chunks.stale_users().wait_for_reachable(env.driver)?;
        }
        self.release_unplaced(env, TimeSlice::ENDLESS)
    }
}
