//! Prefetches and advice for buffers of managed memory.

use super::Buffer;
use crate::backing::{Advice, Backing, BackingError, Location, MemoryKind};
use crate::error::Result;
use crate::pool::Stream;

/// These methods do nothing to memory that is not managed, so one program suits unified memory of
/// either kind. The driver applies them to whole pages of its own, which small buffers share.
impl<B: Backing> Buffer<B> {
    /// Queues a move of the buffer on `stream`, so that the work after it takes no page faults.
    /// A graph cannot hold a prefetch, so on a stream that is capturing it is left out.
    pub fn prefetch(&self, to: Location, stream: &Stream<B>) -> Result<()> {
        stream.check(self.core())?;
        if self.takes_hints() {
            self.use_on(stream)?;
            let (driver, queue) = (self.driver(), stream.timeline().stream()?);
            driver.call(|| driver.backing.prefetch(self.address(), self.len(), to, queue))?;
        }
        Ok(())
    }

    /// Tells the driver how the buffer will be used. The advice ends with the buffer, so the next
    /// to have the memory does not inherit it.
    /// On a stream-ordered backing it does nothing, as the driver takes no advice there.
    pub fn advise(&self, advice: Advice) -> Result<()> {
        self.driver().check()?;
        if self.takes_hints() {
            let given = &mut self.extras().advice;
            self.set_advice(advice, true)?;
            if !given.contains(&advice) {
                given.push(advice);
            }
        }
        Ok(())
    }

    /// Takes back all the advice on this buffer.
    pub fn clear_advice(&self) -> Result<()> {
        self.driver().check()?;
        if self.takes_hints() {
            let given = &mut self.extras().advice;
            while let Some(&advice) = given.last() {
                self.set_advice(advice, false)?;
                given.pop();
            }
        }
        Ok(())
    }

    fn takes_hints(&self) -> bool {
        !self.is_empty() && self.driver().properties.kind == MemoryKind::Managed
    }

    pub(super) fn set_advice(&self, advice: Advice, holds: bool) -> Result<(), BackingError> {
        let driver = self.driver();
        driver.call(|| driver.backing.advise(self.address(), self.len(), advice, holds))
    }
}
