//! Context fences: fences behind the work of all streams, whether the pool knows them or not.
//!
//! One would break any graph capture in the context, so the backing refuses it during those.

use super::Clock;
use crate::backing::{Backing, BackingError, Driver, Result};
use crate::sync::Arc;

pub(crate) struct Context<B: Backing> {
    pub(super) clock: Arc<Clock<B>>,
    /// Without fences, an epoch passes only when the host waits for the whole device.
    pub has_fences: bool,
}

impl<B: Backing> Context<B> {
    /// `None` if the backing has no calls for all streams.
    pub fn new(driver: &Driver<B>) -> Option<Arc<Self>> {
        let has_fences = driver.backing.all_streams()?.can_record_all();
        Some(Arc::new(Self { clock: Clock::new(true), has_fences }))
    }

    /// A fence that stands in for one on `stream`, or without that covers all streams.
    pub(super) fn record(
        &self,
        driver: &Driver<B>,
        stream: Option<&B::Stream>,
    ) -> Result<B::Fence> {
        let all = driver.backing.all_streams().filter(|_| self.has_fences);
        let all = all.ok_or(BackingError::Capturing)?;
        driver.call(|| match stream {
            Some(stream) => driver.backing.record_context_of(stream),
            None => all.record_all(),
        })
    }

    /// Blocks until the work of all streams is done.
    pub(super) fn wait(&self, driver: &Driver<B>) -> Result<()> {
        let all = driver.backing.all_streams().ok_or(BackingError::Capturing)?;
        driver.host_wait(|| all.wait_for_all())
    }
}
