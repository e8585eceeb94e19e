//! The terms of an attempt: how far it may grow the pool, and which chunks it may move instead.

use std::ops::RangeInclusive;

use super::Arena;
use super::policy::Situation;
use crate::backing::{Backing, Result};
use crate::heap::{PerZone, Zone};
use crate::source::{Env, Miss};

/// The bytes of stale mappings, for each byte of the peak, from which moves may have to stop.
const MAX_STALE: usize = 4;
/// The shares of the peak that `max_waste=auto` adds for a request that does not raise the peak:
/// always, and at full [load](super::pace::Load), by the cube of that. The moves for such a request
/// are apt to recur at every step, while growth ends them for good.
const EXTRA_WASTE: f64 = 0.01;
const EXTRA_WASTE_AT_FULL_LOAD: f64 = 0.16;
/// A zone of small pages with no more than one part in this many of the peak keeps to its own
/// chunks, and grows rather than empty its buckets. Doing otherwise would save next to nothing.
const MINOR_ZONE: usize = 128;
/// While the arena is busy, chunks this many times smaller than new ones are not worth a move.
const NOT_WORTH_A_MOVE: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Terms {
    /// The bytes of new chunks that are preferred to moving idle ones.
    pub preferred: usize,
    /// The most bytes of new chunks. A plan that needs more is not carried out.
    pub most: usize,
    /// The same for host chunks, which a plan takes only once `most` is used up.
    pub most_on_host: usize,
    /// New chunks are multiples of the first size, up to the second.
    pub chunk_sizes: RangeInclusive<usize>,
    /// The most chunks to move, their sizes, and the zones that they may come from.
    pub moves: usize,
    pub donor_sizes: RangeInclusive<usize>,
    pub donor_zones: PerZone<bool>,
    /// Whether the buckets keep pages where the plan looks. One may be all that keeps two free
    /// blocks apart.
    pub empties_buckets: bool,
    /// Whether memory has run out, so that no hole or stream is to be overlooked.
    pub is_thorough: bool,
    /// Whether idle chunks of other sizes should make way for new ones.
    pub trades: bool,
}

impl<B: Backing> Arena<B> {
    /// New chunks while the waste budget lasts, and after that as many moves as there is time for.
    pub(super) fn budget_terms(&mut self, miss: &Miss<'_, B>, headroom: usize) -> Result<Terms> {
        let (env, zone, peak) = (miss.env, Zone::of(miss.page_size), miss.peak());
        let (usage, allocations) = env.streams.aggregator.with(|t| (t.usage(), t.allocations()));
        let (load, reserved) =
            (self.pace.load(env.driver.backing.clock(), allocations), usage.reserved.now);
        let budget_at = |level: f64| {
            let extra = EXTRA_WASTE + level.powi(3) * EXTRA_WASTE_AT_FULL_LOAD;
            let extra = if env.budget.is_auto { (peak as f64 * extra) as usize } else { 0 };
            env.budget.for_peak(peak).saturating_add(extra)
        };
        let is_ahead = env.throttle.host_has_time_to_spare(env.driver);
        let is_busy = self.pace.is_busy() && !is_ahead;
        let busy_waste = is_busy.then(|| budget_at(1.0).saturating_sub(peak));
        let mut situation = self.situation(miss, zone)?;
        situation.busy_waste = busy_waste.or(situation.busy_waste);
        let (chunk_sizes, zone_bytes) = (self.policy.sizes(situation), situation.zone_bytes);

        // Growth that only saves time leaves half of the room, which others may need.
        let (roomy, strict) = (peak + situation.slack / 2, env.budget.for_peak(peak));
        // A host that is ahead gets the eased budget for any request. It then waits for older work,
        // and the device has more to do while chunks move.
        let is_strict = miss.raises_peak() && !is_ahead;
        let eased = if is_strict { strict } else { budget_at(load.level).min(roomy) };
        let allowed = strict.max(eased).max(env.budget.idle_allowance);
        // The driver's margin is no place for waste.
        let margin = env.driver.properties.margin;
        let room = self.device_room.filter(|_| margin > 0).map(|room| room.saturating_sub(margin));
        let allowed = allowed.min(room.unwrap_or(usize::MAX));
        let allowance = allowed.saturating_sub(reserved).min(headroom);

        let is_paced = env.budget.is_auto && !is_ahead && reserved + miss.page_size <= roomy;
        let moves = match is_paced {
            _ if self.is_stuck(env, peak) || !self.policy.move_chunks => 0,
            true => load.affordable_moves,
            false => usize::MAX,
        };
        let trades = is_busy && zone == Zone::Large && self.policy.move_chunks;
        let donor_sizes = match zone.is_small() {
            // One survivor may pin a chunk, so a small zone takes none that is large beside it.
            true => 0..=(zone_bytes / 2).max(self.policy.unit),
            false if trades && is_paced => chunk_sizes.start() / NOT_WORTH_A_MOVE..=usize::MAX,
            false => 0..=usize::MAX,
        };
        let is_minor = |of: Zone| of.is_small() && self.chunks.by_zone[of] <= peak / MINOR_ZONE;
        let donor_zones = PerZone::new(|of| of == zone || !is_minor(of) && !is_minor(zone));
        let top = Zone::of(env.streams.policy.max_bucket_page);
        Ok(Terms {
            preferred: allowance,
            most: allowance,
            most_on_host: 0,
            chunk_sizes,
            moves,
            donor_sizes,
            donor_zones,
            empties_buckets: Zone::ALL
                .into_iter()
                .any(|of| of <= top && donor_zones[of] && !is_minor(of)),
            is_thorough: false,
            trades,
        })
    }

    /// With undeclared use, one kernel that never ends keeps all stale mappings for good. More of
    /// them would use up the addresses, and then have to wait for it.
    pub(super) fn is_stuck(&self, env: Env<'_, B>, peak: usize) -> bool {
        env.streams.context_for_all().is_some()
            && self.chunks.stale_bytes() > peak.saturating_mul(MAX_STALE)
    }

    /// As little new memory as can be: every idle chunk that helps moves, and new ones are no
    /// larger than what is lacking.
    pub(super) fn frugal_terms(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Terms> {
        let situation = self.situation(miss, zone)?;
        Ok(Terms {
            preferred: 0,
            most: miss.env.headroom()?,
            most_on_host: 0,
            chunk_sizes: self.policy.unit..=*self.policy.sizes(situation).end(),
            moves: if self.policy.move_chunks { usize::MAX } else { 0 },
            donor_sizes: 0..=usize::MAX,
            donor_zones: PerZone::new(|_| true),
            empties_buckets: true,
            is_thorough: true,
            trades: false,
        })
    }

    fn situation(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Situation> {
        let (env, peak) = (miss.env, miss.peak());
        let room = match self.device_room {
            Some(room) => room,
            None => env.streams.reserved().saturating_add(env.driver.free_bytes()?),
        };
        self.device_room = Some(room);
        // Pools that take turns have room whenever they ask, and their chunks keep moving.
        let room = room.max(self.room_by_asking.unwrap_or(0));
        let busy_waste = self.room_by_asking.map(|_| 0);
        let slack = room.min(env.ceiling.limit().unwrap_or(usize::MAX)).saturating_sub(peak);
        let (len, zone_bytes) = (miss.page_size, self.chunks.by_zone[zone]);
        Ok(Situation { len, zone, zone_bytes, peak, slack, busy_waste })
    }
}
