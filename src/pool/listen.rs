//! What the pool does when its backing tells of other code's captures, streams, resets, needs and
//! registrations.

use std::sync::Weak;

use super::yielding::give_up_idle;
use super::{Core, ties};
use crate::backing::{Backing, BackingError, Listener, Notice, Result, log_failure};
use crate::config::Source;
use crate::stream::StreamState;

pub(super) struct PoolListener<B: Backing>(pub Weak<Core<B>>);

impl<B: Backing> Listener<B::Stream> for PoolListener<B> {
    fn hear(&self, notice: &Notice<'_, B::Stream>) {
        let Some(core) = self.0.upgrade().filter(|core| !core.driver.is_in_child()) else { return };
        match *notice {
            Notice::CaptureNear => log_failure(core.prepare_for_capture()),
            Notice::CaptureBegan { capture, origin } => {
                let tie = ties::tie_to(Weak::clone(&self.0));
                core.scopes.open_reported(core.env(), capture, origin, tie);
            }
            // Only those who hold the buffers can tell which it means.
            Notice::CaptureEnding { .. } => {}
            Notice::CaptureEnded(capture) => core.scopes.close_reported(core.env(), capture),
            Notice::StreamEnding(id) => core.streams.find(id).iter().for_each(|s| core.end(s)),
            Notice::Reset { ends, is_own } => {
                let streams = core.streams.all().into_iter();
                streams.filter(|s| s.timeline.stream().is_ok_and(ends)).for_each(|s| core.end(&s));
                if is_own {
                    core.release_registered();
                    drop(give_up_idle(&core));
                    core.note_reset();
                }
            }
            // The retry comes under the lock, or another thread could take the memory back first.
            Notice::NoRoom(retry) => give_up_idle(&core).into_iter().for_each(|_lock| retry()),
            Notice::Registering { address, answer } => {
                core.register(address).into_iter().for_each(answer)
            }
        }
    }
}

impl<B: Backing> Core<B> {
    /// Any stream may join the capture, and could then take no fence for what it has dropped.
    fn prepare_for_capture(&self) -> Result<()> {
        self.release_gone_graphs();
        if self.streams.reserved() > 0 {
            self.streams.all_work().fence(&self.driver)?;
        }
        Ok(())
    }

    fn end(&self, stream: &StreamState<B>) {
        // Nothing can keep the stream from going, and in a capture it takes no fence.
        if stream.timeline.retire(&self.driver).is_err() {
            stream.timeline.abandon();
        }
        stream.stop_hits();
    }

    fn note_reset(&self) {
        if self.config.source == Source::Direct && self.streams.reserved() > 0 {
            self.driver.lose(BackingError::Lost("its memory has gone in a reset".into()));
        }
    }
}
