//! Memory that another library or process has must not be swapped. They know it by its chunks, and
//! would go on using the old ones.

use std::ops::Range;
use std::time::Duration;

use crate::backing::{Backing, poll_within};
use crate::error::{Error, Result};
use crate::pool::Core;
use crate::region::RegionState;
use crate::sync::Arc;

/// How long another process may take to close a buffer that it has just dropped.
const TIME_TO_CLOSE: Duration = Duration::from_secs(1);

impl<B: Backing> Core<B> {
    /// Fails if others have any memory of these regions, once they have had time to let go of it.
    pub(super) fn check_unshared(&self, regions: &[Arc<RegionState>]) -> Result<()> {
        if self.first_in(regions, &self.registry.addresses()).is_some() {
            self.release_registered();
            self.prune_registered();
        }
        if let Some(address) = self.first_in(regions, &self.registry.addresses()) {
            let why = "another library has registered it, as for a network card or another \
                       process; drop it first, or keep it out of the region";
            return Err(refusal(address, why));
        }
        let mut outcome = Ok(());
        poll_within(TIME_TO_CLOSE, || {
            outcome = self.check_not_lent(regions, &self.lent());
            Ok(outcome.is_ok())
        })?;
        outcome
    }

    pub(super) fn check_not_lent(
        &self,
        regions: &[Arc<RegionState>],
        lent: &[Range<u64>],
    ) -> Result<()> {
        let why = "another process has it open; have that drop it first";
        self.first_in(regions, lent).map_or(Ok(()), |address| Err(refusal(address, why)))
    }

    /// The buffers that other processes have open, after asking them.
    pub(super) fn lent(&self) -> Vec<Range<u64>> {
        self.driver.backing.processes().map(|others| others.lent()).unwrap_or_default()
    }

    /// Gives `action` the buffers that other processes have open. They open no more meanwhile.
    pub(super) fn with_openings_held<T>(
        &self,
        mut action: impl FnMut(&[Range<u64>]) -> Result<T>,
    ) -> Result<T> {
        let Some(others) = self.driver.backing.processes() else { return action(&[]) };
        let mut outcome = None;
        others.hold_openings(&mut |lent| outcome = Some(action(lent)));
        outcome.unwrap_or_else(|| Err(Error::Region("the backing did not let the swap run".into())))
    }

    /// The address of the first of `buffers` that lies in one of these regions.
    fn first_in(&self, regions: &[Arc<RegionState>], buffers: &[Range<u64>]) -> Option<u64> {
        let is_in_one = |address: &u64| {
            let region = self.pages.region_at(*address);
            regions.iter().any(|it| Some(it.id) == region)
        };
        buffers.iter().map(|buffer| buffer.start).find(is_in_one)
    }
}

fn refusal(address: u64, why: &str) -> Error {
    Error::Region(format!("cannot pause the buffer at {address:#x}: {why}"))
}
