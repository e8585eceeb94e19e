//! Cold memory: how much of it should lie on the host, and moving it there and back.
//!
//! A request that finds the device full spills, and the newest memory is the hottest. So the pool
//! notes what the program needed in all. When the program allows it, as much cold memory goes to
//! the host as the device lacks of that, and later requests fit.

use std::slice;

use super::Region;
use crate::backing::Backing;
use crate::error::Result;
use crate::policy::Peaks;
use crate::policy::tuning::COLD_SLACK;
use crate::pool::{Pool, SourceLock};
use crate::region::RegionState;
use crate::source::{Effort, Side};
use crate::stats::Totals;
use crate::sync::Arc;

/// The memory that the program needs, on the device and on the host together. A *period* is the
/// time between two rebalancings.
#[derive(Default)]
pub(crate) struct Demand {
    /// The most that the pool held just after a spill in this period.
    at_spills: usize,
    /// By how much that passed the bytes in use, in the last period with a spill.
    waste: usize,
    periods: Peaks,
}

impl Demand {
    pub fn note_spill(&mut self, held: usize) {
        self.at_spills = self.at_spills.max(held);
    }

    /// Ends a period with this `peak` of bytes in use. It gives the highest need of the last
    /// periods, and whether this one had a spill.
    fn end_period(&mut self, peak: usize) -> (usize, bool) {
        let at_spills = std::mem::take(&mut self.at_spills);
        if at_spills > 0 {
            self.waste = at_spills.saturating_sub(peak);
        }
        self.periods.push(peak + self.waste);
        (self.periods.highest(), at_spills > 0)
    }
}

impl<B: Backing> Pool<B> {
    /// Under [`spill`](crate::Config::spill), puts [cold](crate::RegionOptions::cold) memory on the
    /// host in place of the rest. Call it once in each step of the program.
    ///
    /// If a request has spilled since the last call, as much cold memory goes to the host as the
    /// program lacked. Other buffers that have spilled then come to the device. Cold memory comes
    /// back once the highest need of the last 32 steps leaves room for it.
    ///
    /// Addresses and contents stay as they are, and so does memory that another process or library
    /// has. It waits for all queued work if there is anything to move, and does nothing in a graph
    /// capture. After an error no contents are lost. If the driver fails twice in a row, a region
    /// may be left [paused](Region::is_paused).
    ///
    /// # Safety
    ///
    /// During the call no other thread allocates, queues work on the pool's memory, or begins a
    /// capture. After an error, a region that is paused is treated as [such](Region::pause).
    pub unsafe fn rebalance(&self) -> Result<()> {
        self.check()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.rebalance_regions(&self.core().regions.all()) }
    }

    /// # Safety
    ///
    /// As for [`Pool::rebalance`], for the memory of these regions.
    unsafe fn rebalance_regions(&self, regions: &[Arc<RegionState>]) -> Result<()> {
        let core = self.core();
        core.driver.check()?;
        if core.ceiling.spill == 0 || core.refuse_capture().is_err() {
            return Ok(());
        }
        let _swapping = core.regions.swapping.lock();
        let awake = regions.iter().filter(|region| !region.is_paused()).cloned();
        let (cold, hot): (Vec<_>, Vec<_>) = awake.partition(|region| region.options.cold);
        let Moves { cold_out, hot_in, cold_in } = SourceLock::new(core).plan_moves(&cold, &hot)?;
        if cold_out + hot_in + cold_in == 0 {
            return Ok(());
        }
        core.wait_for_all_work()?;
        // Other processes say which buffers they have closed only when asked.
        core.lent();
        let (env, mut lock) = (core.env(), SourceLock::new(core));
        core.wait_for_pending()?;
        lock.state.source.release_spilled(env, Effort::Thorough)?;
        let outcome = core.with_openings_held(|lent| {
            let fixed = [&core.registry.addresses(), lent].concat();
            let moves = [
                (&cold, Side::Host, cold_out),
                (&hot, Side::Device, hot_in),
                (&cold, Side::Device, cold_in),
            ];
            for (regions, to, mut bytes) in moves.into_iter().filter(|(.., bytes)| *bytes > 0) {
                if to == Side::Device {
                    lock.make_room(bytes)?;
                }
                for region in regions {
                    // SAFETY: all queued work has finished, and the caller promises that none follows.
                    let moved =
                        unsafe { lock.swap()?.change_side(env, region.id, to, bytes, &fixed) };
                    bytes = bytes.saturating_sub(moved?);
                }
            }
            Ok(())
        });
        lock.after_swap(regions);
        outcome
    }
}

impl<B: Backing> Region<B> {
    /// [`Pool::rebalance`] for a program that can vouch only for this region. No other memory moves.
    ///
    /// # Safety
    ///
    /// As there, but other threads may go on with memory that is not this region's.
    pub unsafe fn rebalance(&self) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pool.rebalance_regions(slice::from_ref(&self.state)) }
    }
}

/// The bytes that should go out to the host, and in to the device.
#[derive(Default)]
struct Moves {
    cold_out: usize,
    hot_in: usize,
    cold_in: usize,
}

impl<B: Backing> SourceLock<'_, B> {
    fn plan_moves(&mut self, cold: &[Arc<RegionState>], hot: &[Arc<RegionState>]) -> Result<Moves> {
        let look = |totals: &mut Totals| {
            let peak = totals.take_peak_demand().saturating_sub(totals.footprints.paused());
            let footprints = &totals.footprints;
            let sum = |regions: &[Arc<RegionState>], side| -> usize {
                let all = regions.iter().map(|region| footprints.get(region.id));
                all.map(|it| if side == Side::Host { it.spilled } else { it.reserved }).sum()
            };
            let all_cold = self.core.regions.named().into_iter().filter(|it| it.options.cold);
            let all_cold = sum(&all_cold.collect::<Vec<_>>(), Side::Host);
            (peak, all_cold, [sum(cold, Side::Device), sum(cold, Side::Host), sum(hot, Side::Host)])
        };
        let (peak, all_cold_on_host, [may_go, may_return, hot_on_host]) =
            self.env.streams.totals(look);
        let (need, has_spilled) = self.state.demand.end_period(peak);
        if !has_spilled && may_return + hot_on_host == 0 {
            return Ok(Moves::default());
        }
        let (slack, reserved) = (need / COLD_SLACK, self.env.streams.reserved());
        let target = (need + slack).saturating_sub(reserved + self.env.room()?);
        // What others use of the device goes up and down, so only a spill sends memory out, and
        // only a clear surplus brings any back.
        let lacking = target.saturating_sub(all_cold_on_host);
        let surplus = all_cold_on_host.saturating_sub(target);
        let is_clear = !has_spilled && (surplus > slack || target == 0);
        Ok(Moves {
            cold_out: if has_spilled { lacking.min(may_go) } else { 0 },
            hot_in: if has_spilled && may_go > 0 || lacking == 0 { hot_on_host } else { 0 },
            cold_in: if is_clear { surplus.min(may_return) } else { 0 },
        })
    }
}
