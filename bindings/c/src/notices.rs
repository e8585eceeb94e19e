//! Notices of captures that have no scope.

use std::ptr;
use std::sync::Mutex;

use pagepool::Pool;

use crate::device::{Device, RawStream};
use crate::shards::lock;
use crate::status::{Outcome, invalid};

/// The device counts notices together with scopes, and for all its pools. So a pool may take back
/// only those that it gave, and takes back the rest when it goes.
pub(crate) struct Notices<D: Device> {
    pool: Pool<D>,
    /// The stream that each was given with.
    given: Mutex<Vec<D::Stream>>,
}

impl<D: Device> Notices<D> {
    pub fn new(pool: Pool<D>) -> Self {
        Self { pool, given: Mutex::default() }
    }

    pub fn give(&self) {
        // A notice covers the context, so a stream that nobody can destroy stands for the real one.
        // SAFETY: every device has this stream.
        let queue = self.pool.backing().queue(unsafe { RawStream::new(ptr::null_mut()) });
        self.pool.backing().expect_capture(&queue, true);
        lock(&self.given).push(queue);
    }

    pub fn take_back(&self) -> Outcome {
        let queue = lock(&self.given).pop().ok_or_else(|| invalid("no capture is expected"))?;
        self.pool.backing().expect_capture(&queue, false);
        Ok(())
    }
}

impl<D: Device> Drop for Notices<D> {
    fn drop(&mut self) {
        while self.take_back().is_ok() {}
    }
}
