//! The notice of a capture that has no scope.

use std::fmt;

use super::{RawBacking, RawStream};
use crate::pool::Pool;

/// While this lasts, the device's pools skip the calls that would break a capture, such as the
/// fence that [`undeclared_use`](crate::Config::undeclared_use) needs. It keeps no memory for the
/// graph. It comes from [`RawPool::expect_capture`](super::RawPool::expect_capture).
#[must_use = "the notice ends when this is dropped"]
pub struct ExpectedCapture<B: RawBacking> {
    pool: Pool<B>,
    queue: B::Stream,
}

impl<B: RawBacking> ExpectedCapture<B> {
    pub(super) fn new(pool: Pool<B>) -> Self {
        // A notice covers the context, so a stream that nobody can destroy stands for the real one.
        let queue = pool.backing().queue(RawStream::LEGACY);
        pool.backing().expect_capture(&queue, true);
        Self { pool, queue }
    }
}

impl<B: RawBacking> Drop for ExpectedCapture<B> {
    fn drop(&mut self) {
        if !self.pool.core().driver.is_in_child() {
            self.pool.backing().expect_capture(&self.queue, false);
        }
    }
}

impl<B: RawBacking> fmt::Debug for ExpectedCapture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExpectedCapture").field(&self.pool).finish()
    }
}
