//! Context fences: fences behind the work of all streams, whether the pool knows them or not.
//!
//! They have two uses. With undeclared use, a drop notes the context's epoch instead of its
//! stream's, so that whatever takes the memory from its stream, or unmaps it, waits for all
//! streams. A declared use still waits for its own stream alone, so that a stalled third one cannot
//! hold it up. And a context fence stands in for that of a stream which can take none: another
//! thread's default stream, or one that was destroyed in a capture.
//!
//! One would break any graph capture in the context, so the backing refuses it during those. The
//! driver cannot say whether there is a capture, so the CUDA backing offers them only where it sees
//! captures begin. Memory that is dropped during a capture stays with its stream meanwhile.
//!
//! Without context fences, as before CUDA 12.5, undeclared use ends only with a wait for the whole
//! device. Memory then leaves its stream only at a trim, when memory runs out, when a direct pool
//! frees it, or when host-visible memory is reused past the budget. A stream that can vanish gets a
//! fence at each drop.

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
