//! Pausing and resuming: what must hold before the source may swap, and who is told afterwards.

use std::slice;

use super::Region;
use crate::backing::{Backing, BackingError};
use crate::error::{Error, Result};
use crate::pool::{Core, Pool, SourceLock};
use crate::region::RegionState;
use crate::source::{Contents, Effort, Swap};
use crate::sync::Arc;

impl<B: Backing> Region<B> {
    /// Waits for all queued work, and gives the region's memory to the device. Its buffers keep
    /// their addresses. Their contents go to the host, unless the region
    /// [discards](crate::RegionOptions::discard) them. If it is paused already, nothing changes.
    ///
    /// Its buffers may be dropped meanwhile. Allocating in it, and each use that the pool can see,
    /// gives [`Error::Paused`].
    ///
    /// The resume takes no memory for a dropped buffer. A recording shows a pause as the frees of
    /// the region's buffers, and a resume as their allocations.
    ///
    /// It fails in a graph capture, if the host has no room, and if another process or library has
    /// any of the memory. The region is then as it was. If the driver fails again while that is put
    /// back, the region [stays paused](Self::is_paused) with its contents safe.
    ///
    /// # Safety
    ///
    /// The pool cannot see a use that began before this call, nor one by address. So until the
    /// region is resumed, no work is queued on its memory by a graph, by a raw address, or through
    /// anything that a buffer has lent before. No other thread allocates in it, uses its buffers
    /// or begins a capture during the call. Discarded contents count as uninitialised.
    pub unsafe fn pause(&self) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pool.pause_regions(slice::from_ref(&self.state)) }
    }

    /// Takes memory from the device for the region again, and copies the kept contents back. Any
    /// stream may use its buffers when this returns. If it is not paused, nothing changes.
    ///
    /// It makes room as an allocation does, but never spills. After an error the region is still
    /// paused with its contents whole, so the call can be tried again. It fails in a graph capture,
    /// and may wait for the device.
    pub fn resume(&self) -> Result<()> {
        self.pool.resume_regions(slice::from_ref(&self.state))
    }
}

impl<B: Backing> Pool<B> {
    /// [Pauses](Region::pause) every region and the rest of the pool, or after an error none. The
    /// rest keeps its contents.
    /// A region that is made afterwards is not paused.
    ///
    /// # Safety
    ///
    /// As there, for all of the pool's memory.
    pub unsafe fn pause(&self) -> Result<()> {
        self.core().check_regions()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pause_regions(&self.core().regions.all()) }
    }

    /// [Resumes](Region::resume) all that is paused, or after an error nothing.
    pub fn resume(&self) -> Result<()> {
        self.check()?;
        self.resume_regions(&self.core().regions.all())
    }

    /// [`pause`](Self::pause) for some of this pool's regions.
    ///
    /// # Safety
    ///
    /// As for [`Region::pause`], for each of them.
    pub unsafe fn pause_only(&self, regions: &[Region<B>]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pause_regions(&self.states_of(regions)?) }
    }

    /// [`resume`](Self::resume) for some of this pool's regions.
    pub fn resume_only(&self, regions: &[Region<B>]) -> Result<()> {
        self.resume_regions(&self.states_of(regions)?)
    }

    /// Each once, however often it is named.
    fn states_of(&self, regions: &[Region<B>]) -> Result<Vec<Arc<RegionState>>> {
        self.check()?;
        regions.iter().try_for_each(|region| region.check_pool(self.core()))?;
        let is_named = |state: &Arc<RegionState>| regions.iter().any(|it| it.state.id == state.id);
        Ok(self.core().regions.all().into_iter().filter(is_named).collect())
    }

    /// # Safety
    ///
    /// As for [`Region::pause`], for each of them.
    unsafe fn pause_regions(&self, regions: &[Arc<RegionState>]) -> Result<()> {
        let core = self.core();
        core.driver.check()?;
        let _swapping = core.regions.swapping.lock();
        core.wait_for_all_work()?;
        core.settle_graphs()?;
        core.check_unshared(regions)?;
        // A discarded buffer would lose its guard bytes.
        let may_discard = !core.config.debug_memory;
        let plan = |region: &Arc<RegionState>| match region.options.discard && may_discard {
            true => (region.id, Contents::Discard),
            false => (region.id, Contents::Keep),
        };
        let plan: Vec<_> = regions.iter().map(plan).collect();
        let mut lock = SourceLock::new(core);
        core.wait_for_pending()?;
        let env = lock.env;
        let outcome = core.with_openings_held(|lent| {
            core.check_not_lent(regions, lent)?;
            // SAFETY: all queued work has finished, and the caller promises that none follows.
            unsafe { lock.swap()?.swap_out(env, &plan) }
        });
        lock.after_swap(regions);
        drop(lock);
        self.backing().processes().iter().for_each(|others| others.await_returns());
        outcome
    }

    fn resume_regions(&self, regions: &[Arc<RegionState>]) -> Result<()> {
        let core = self.core();
        core.driver.check()?;
        if !regions.iter().any(|region| region.is_paused()) {
            return Ok(());
        }
        core.refuse_capture()?;
        let (env, ids) = (core.env(), regions.iter().map(|it| it.id).collect::<Vec<_>>());
        let bytes = SourceLock::new(core).swap()?.bytes_to_swap_in(env, &ids);
        self.or_reclaim(bytes, false, |_| {
            let _swapping = core.regions.swapping.lock();
            let mut lock = SourceLock::new(core);
            let bytes = lock.swap()?.bytes_to_swap_in(env, &ids);
            // As for live buffers, the driver's margin is better used than the job lost.
            if !lock.make_room(bytes)? && env.ceiling.with_margin_open(|| env.room())? < bytes {
                return Ok(None);
            }
            let reserved = env.streams.reserved();
            let outcome = core.with_openings_held(|_| lock.swap()?.swap_in(env, &ids));
            lock.after_swap(regions);
            lock.note_growth_from(reserved);
            match outcome {
                Err(Error::Backing(BackingError::OutOfMemory)) => Ok(None),
                outcome => outcome.map(Some),
            }
        })
    }
}

impl<B: Backing> Core<B> {
    pub(super) fn refuse_capture(&self) -> Result<()> {
        if self.scopes.is_any_open(&self.driver) {
            Err(BackingError::Capturing.into())
        } else {
            Ok(())
        }
    }

    /// That includes the streams that the pool does not know, if the backing can wait for them.
    pub(super) fn wait_for_all_work(&self) -> Result<()> {
        self.refuse_capture()?;
        if let Some(streams) = self.driver.backing.all_streams() {
            self.driver.host_wait(|| streams.wait_for_all())?;
        }
        let work = self.streams.all_work();
        work.wait_for_reachable(&self.driver)?;
        if work.have_passed() { Ok(()) } else { Err(BackingError::Capturing.into()) }
    }
}

impl<B: Backing> SourceLock<'_, B> {
    pub(super) fn swap(&mut self) -> Result<&mut dyn Swap<B>> {
        self.state.source.swap().ok_or_else(|| Error::Region("this pool cannot swap".into()))
    }

    /// Releases idle memory until the pool can grow by `bytes`, and says whether it now can.
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<bool> {
        if let lacking @ 1.. = bytes.saturating_sub(self.env.room()?) {
            self.trim_to(self.env.streams.reserved().saturating_sub(lacking), Effort::Thorough)?;
        }
        Ok(self.env.room()? >= bytes)
    }

    /// Follows each swap, whether or not it failed. A region is paused if it is swapped out.
    pub(super) fn after_swap(&mut self, regions: &[Arc<RegionState>]) {
        let Core { driver, recording, .. } = self.core;
        for region in regions {
            let is_paused = self.swap().is_ok_and(|swap| swap.is_swapped_out(region.id));
            if !region.set_paused(is_paused) {
                continue;
            }
            // Only the handles of other regions never take the fast path.
            match (region.is_rest(), is_paused) {
                (true, true) => driver.slow_path_reasons.add(1),
                (true, false) => driver.slow_path_reasons.subtract(1),
                (false, _) => {}
            }
            recording.iter().for_each(|recording| recording.writer.swapped(region));
        }
    }
}
