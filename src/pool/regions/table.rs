//! The regions that a pool has.

use crate::error::{Error, Result};
use crate::region::{RegionId, RegionOptions, RegionState};
use crate::sync::{Arc, Mutex, Ordering};

#[derive(Default)]
pub(crate) struct Regions {
    pub rest: Arc<RegionState>,
    /// The others, oldest first.
    named: Mutex<Vec<Arc<RegionState>>>,
    /// Held while chunks are swapped, and by the pool's own reads of buffers that it does not own.
    /// It is locked before the source lock.
    pub swapping: Mutex<()>,
}

impl Regions {
    pub fn named(&self) -> Vec<Arc<RegionState>> {
        self.named.lock().clone()
    }

    pub fn all(&self) -> Vec<Arc<RegionState>> {
        [Arc::clone(&self.rest)].into_iter().chain(self.named()).collect()
    }

    pub fn paused(&self) -> Vec<RegionId> {
        self.all().iter().filter(|region| region.is_paused()).map(|region| region.id).collect()
    }

    /// The live bytes of the named regions that are paused, or of those that are not.
    pub fn live(&self, is_paused: bool) -> usize {
        let named = self.named.lock();
        let those = named.iter().filter(|region| region.is_paused() == is_paused);
        those.map(|region| region.live.load(Ordering::Relaxed) as usize).sum()
    }

    /// How many of a pool's `live` bytes are not paused.
    pub fn unpaused(&self, live: usize) -> usize {
        if self.rest.is_paused() { self.live(false) } else { live.saturating_sub(self.live(true)) }
    }

    pub fn find(&self, name: &str) -> Option<Arc<RegionState>> {
        self.named.lock().iter().chain([&self.rest]).find(|known| known.name == name).cloned()
    }

    pub fn find_or_add(&self, name: &str, options: RegionOptions) -> Result<Arc<RegionState>> {
        let mut named = self.named.lock();
        if let Some(known) = named.iter().chain([&self.rest]).find(|known| known.name == name) {
            if known.options == options {
                return Ok(Arc::clone(known));
            }
            let RegionOptions { discard, cold } = known.options;
            let options = format!("discard={discard} and cold={cold}");
            return Err(Error::Region(format!("the region {name:?} exists, with {options}")));
        }
        let full = |_| Error::Region(format!("a pool has no more than {} regions", u8::MAX));
        let id = RegionId(u8::try_from(named.len() + 1).map_err(full)?);
        let new = Arc::new(RegionState::new(id, name, options));
        named.push(Arc::clone(&new));
        Ok(new)
    }
}
