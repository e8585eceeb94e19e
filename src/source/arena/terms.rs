//! The terms of an attempt: how far it may grow the pool, and which chunks it may move instead.

use super::Arena;
use super::addresses::MAX_STALE;
use crate::backing::{Backing, Result};
use crate::heap::{Zone, Zones};
use crate::policy::tuning::NEGLIGIBLE;
use crate::policy::{ChunkSizes, Ends, Situation};
use crate::region::RegionId;
use crate::source::{Borrow, Env, Miss};
use crate::stream::StreamState;

#[derive(Clone, Debug)]
pub(super) struct Terms {
    /// Where to cut the page, and its size.
    pub zone: Zone,
    pub len: usize,
    pub borrow: Borrow,
    /// The bytes of new chunks that are preferred to moving idle ones.
    pub preferred: usize,
    /// The most bytes of new chunks. A plan that needs more is not carried out.
    pub most: usize,
    /// The same for host chunks, which a plan takes only once `most` is used up.
    pub most_on_host: usize,
    pub sizes: ChunkSizes,
    /// The governor's, in bytes.
    pub allowance: usize,
    /// Whether to move chunks, and from which zones.
    pub may_move: bool,
    pub donor_zones: Zones,
    /// The bytes of idle chunks that may be left in ragged holes.
    pub most_spared: usize,
    /// Whether the buckets keep pages where the plan looks. One may be all that keeps two free
    /// blocks apart.
    pub empties_buckets: bool,
    /// Whether memory has run out, so that no hole or stream is to be overlooked.
    pub is_thorough: bool,
}

impl<B: Backing> Arena<B> {
    /// New chunks while the budget lasts, and moves after that.
    pub(super) fn budget_terms(&mut self, miss: &Miss<'_, B>) -> Result<Terms> {
        let (env, zone, peak) = (miss.env, miss.zone(), miss.peak());
        let situation = self.situation(miss, zone)?;
        let allowance = situation.allowance.bytes;
        let budget = peak.saturating_add(allowance).max(env.budget.idle_allowance);
        let budget = budget.min(self.ends(env)?.device);
        let growth = budget.saturating_sub(env.streams.reserved() + self.chunks.away_bytes());
        let growth = growth.min(env.headroom()?);

        // A small zone that is negligible keeps to its own chunks, and keeps its buckets. It has
        // little to give, and taking chunks from the zone of large pages would cut up holes there.
        let is_minor = |of: Zone| of.is_small() && self.chunks.by_zone[of] <= peak / NEGLIGIBLE;
        let mut donor_zones =
            self.chunks.zones(|of| of != zone && !is_minor(of) && !is_minor(zone));
        donor_zones.insert(donor_zones.partition_point(|of| *of < zone), zone);
        let top = Zone::of(RegionId::REST, env.streams.policy.max_bucket_page);
        let empties_buckets = donor_zones.iter().any(|&of| of <= top && !is_minor(of));
        Ok(Terms {
            zone,
            len: miss.page_size,
            borrow: Borrow::IfPassed,
            preferred: growth,
            most: growth,
            most_on_host: 0,
            sizes: self.sizes(zone, situation),
            allowance,
            may_move: self.may_move && !self.is_stuck(env, peak),
            donor_zones,
            most_spared: self.range.largest,
            empties_buckets,
            is_thorough: false,
        })
    }

    /// As little new memory as can be: the page is no larger than the request, the stream waits on
    /// the device for other streams, and every idle chunk that helps moves.
    pub(super) fn frugal_terms(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Terms> {
        let situation = self.situation(miss, zone)?;
        let sizes = self.sizes(zone, situation);
        Ok(Terms {
            zone,
            len: miss.request.size,
            borrow: Borrow::AfterWait,
            preferred: 0,
            most: miss.env.headroom()?,
            most_on_host: 0,
            sizes: ChunkSizes {
                worth_moving: 0,
                usual: self.range.unit,
                tolerated: usize::MAX,
                ..sizes
            },
            allowance: 0,
            may_move: self.may_move,
            donor_zones: self.chunks.zones(|_| true),
            most_spared: 0,
            empties_buckets: true,
            is_thorough: true,
        })
    }

    /// With undeclared use, one kernel that never ends keeps all stale mappings for good. More of
    /// them would use up the addresses, and then have to wait for it.
    pub(super) fn is_stuck(&self, env: Env<'_, B>, peak: usize) -> bool {
        env.streams.context_for_all().is_some()
            && self.chunks.stale_bytes() > peak.saturating_mul(MAX_STALE)
    }

    /// The small zones make their chunks of one unit, as the driver does for such allocations.
    pub(super) fn sizes(&self, zone: Zone, situation: Situation) -> ChunkSizes {
        let (sizes, unit) = (self.range.sizes(situation), self.range.unit);
        if zone.is_small() { ChunkSizes { usual: unit, for_page: unit, ..sizes } } else { sizes }
    }

    /// What the size of chunks follows. It also tells the heaps what their hits may strand.
    pub(super) fn situation(&mut self, miss: &Miss<'_, B>, zone: Zone) -> Result<Situation> {
        let (env, peak) = (miss.env, miss.peak());
        let ends = self.ends(env)?;
        let streams = miss.streams();
        let pages_of =
            |of: &StreamState<B>| of.cache.lock().heap.as_ref().map(|heap| heap.pages[zone]);
        let pages = 1 + streams.iter().filter_map(|stream| pages_of(stream)).sum::<usize>();
        self.most_pages[zone] = self.most_pages[zone].max(pages);
        let by_asking = self.room_by_asking.saturating_add(self.chunks.away_bytes());
        let situation = Situation {
            len: miss.page_size,
            pages,
            most_pages: self.most_pages[zone],
            peak,
            // Pools that take turns have room whenever they ask. Their memory is made anew at each
            // turn, which would take many more calls in the small chunks of a full device.
            room: Ends { device: ends.device.max(by_asking), ..ends }.room_above(peak),
            allowance: env.budget.allowance(env.driver, peak, ends),
        };
        let may_strand = if self.may_move { situation.may_strand() } else { usize::MAX };
        for stream in &streams {
            stream.cache.lock().heap.iter_mut().for_each(|heap| heap.may_strand = may_strand);
        }
        Ok(situation)
    }

    /// Peaks count the live bytes that are [away](super::Chunks::away_bytes), so the ends do too.
    fn ends(&mut self, env: Env<'_, B>) -> Result<Ends> {
        let device = match self.device_room {
            Some(room) => room,
            None => env.streams.reserved().saturating_add(env.driver.free_bytes()?),
        };
        self.device_room = Some(device);
        let away = self.chunks.away_bytes();
        Ok(Ends {
            // The driver's margin is no place for waste.
            device: device.saturating_sub(env.driver.properties.margin).saturating_add(away),
            limit: env.ceiling.limit().unwrap_or(usize::MAX).saturating_add(away),
        })
    }
}
