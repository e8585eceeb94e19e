//! Host-visible memory that a graph uses, where no [`GraphMemory`](crate::GraphMemory) says for how
//! long. Only a wait for the whole device shows that such a graph is done.

use super::Claims;
use crate::backing::{Backing, Result, unless_capturing};
use crate::source::Env;
use crate::stats::Place;
use crate::stream::DroppedPage;
use crate::sync::Mutex;

/// [`HostMemory::wait_for_devices`](crate::backing::HostMemory::wait_for_devices), for code that
/// serves any backing.
pub(crate) type DeviceWait<B> = fn(&B) -> Result<()>;

/// Waits for the whole device, unless that would break a capture.
pub(crate) fn wait_for_device<B: Backing>(env: Env<'_, B>, wait: DeviceWait<B>) -> Result<()> {
    env.driver.host_wait(|| wait(&env.driver.backing))
}

/// The pages whose drop could not wait for the device, as during a capture. They count as pending.
#[derive_where::derive_where(Default)]
pub(crate) struct Unscoped<B: Backing>(Mutex<Vec<Waiting<B>>>);

type Waiting<B> = (DroppedPage<B>, Claims<B>, DeviceWait<B>);

impl<B: Backing> Unscoped<B> {
    pub fn push(&self, (dropped, claims, wait): Waiting<B>, from: Place) {
        dropped.home.cache.count_move(&dropped.page, from, Place::Pending);
        self.0.lock().push((dropped, claims, wait));
    }

    /// Tries the wait again. If it succeeds, the pages go where their drops would have sent them.
    pub fn retry_wait(&self, env: Env<'_, B>) -> Result<()> {
        let all = std::mem::take(&mut *self.0.lock());
        let Some(&(_, _, wait)) = all.first() else { return Ok(()) };
        let waited = wait_for_device(env, wait);
        if waited.is_err() {
            self.0.lock().extend(all);
            return unless_capturing(waited).map(drop);
        }
        for (dropped, claims, _) in all {
            if claims.is_empty() {
                env.pending.push(dropped, Place::Pending);
            } else {
                super::keep(env, dropped, claims, Place::Pending);
            }
        }
        Ok(())
    }

    #[cfg(any(test, fuzzing))]
    pub fn bytes(&self) -> usize {
        self.0.lock().iter().map(|(dropped, ..)| dropped.page.size).sum()
    }
}
