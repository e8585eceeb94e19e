//! Spilling: host chunks stand in for the device's, in a zone where no hit finds them.
//!
//! No bucket keeps a page of that zone either, so slow memory goes only to a request that nothing
//! else can serve.

use super::Arena;
use super::attempt::Tried;
use super::chunks::mapping;
use super::plan;
use super::shrink::Scope;
use super::terms::Terms;
use super::time_slice::TimeSlice;
use crate::backing::{Backing, Result};
use crate::cache::Page;
use crate::heap::{Zone, ZoneKind};
use crate::source::{Effort, Env, Miss, PageSource, Side};

impl<B: Backing> Arena<B> {
    /// Serves a miss with what the device has left, and host chunks for the rest.
    #[cold]
    pub(super) fn spill_to_host(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>> {
        let (env, mut device_bytes) = (miss.env, miss.env.driver.free_bytes()?);
        for round in 0..3 {
            match self.try_to_spill(miss, device_bytes)? {
                Tried::Served(page) => return Ok(Some(page)),
                // A nearly full device may refuse the last bytes that it calls free.
                Tried::NoRoom => device_bytes = 0,
                Tried::NeedsMore(_) if round > 0 => break,
                Tried::NeedsMore(_) => {}
            }
            // Idle host chunks that fit no gap, or may not move, can be traded for new ones.
            self.release_spilled(env, Effort::Thorough)?;
        }
        Ok(None)
    }

    fn try_to_spill(&mut self, miss: &Miss<'_, B>, device_bytes: usize) -> Result<Tried> {
        let (env, zone) = (miss.env, Zone::new(miss.request.region, ZoneKind::Spill));
        let terms = self.frugal_terms(miss, zone)?;
        let most_on_host = self.room_on_host(env)?;
        self.attempt(miss, &Terms { most: terms.most.min(device_bytes), most_on_host, ..terms })
    }

    /// The bytes of new host chunks that both the config and the host allow.
    pub(super) fn room_on_host(&mut self, env: Env<'_, B>) -> Result<usize> {
        let allowed = env.ceiling.spill.saturating_sub(self.chunks.host_bytes());
        let room = env.driver.call(|| mapping(env.driver)?.room_for_host_chunks())?;
        self.host_is_full = room < allowed;
        Ok(allowed.min(room))
    }

    /// Gives back the idle host chunks, as far as `effort` lets it wait for their work.
    pub(super) fn release_host_chunks(&mut self, env: Env<'_, B>, effort: Effort) -> Result<()> {
        let zones = self.chunks.zones(|zone| !zone.is_ordinary());
        self.unplace(env, Scope::Zones(&zones), |chunks, spans, _| {
            let idle = plan::free_runs(spans).flat_map(|run| chunks.within(run));
            idle.filter(|(_, key)| chunks.side(*key) == Side::Host).map(|(at, _)| at).collect()
        });
        // Counted now, as the wait may fail.
        self.chunks.ledger.report_to(env.streams, None);
        if effort != Effort::Background {
            self.chunks.stale_users().wait_for_reachable(env.driver)?;
        }
        self.release_unplaced(env, TimeSlice::ENDLESS)
    }
}
