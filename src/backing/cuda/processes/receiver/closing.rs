//! Closing an import behind the work that uses it, with no wait for that work.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use super::Import;
use crate::backing::cuda::driver::lifetime;
use crate::backing::cuda::processes::lock;
use crate::backing::cuda::{Cuda, CudaFence};
use crate::backing::{AllStreams, Result, log_failure, poll_within, unless_capturing};

/// Long enough for an idle device to pass a fence. The sender then has its buffer back by the time
/// that the close returns.
const GRACE: Duration = Duration::from_millis(2);

struct Closing {
    import: Import,
    /// `None` if none could be recorded at the close.
    fence: Option<CudaFence>,
    then: Box<dyn FnOnce() + Send>,
}

struct Backlog {
    waiting: VecDeque<Closing>,
    has_thread: bool,
}

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { waiting: VecDeque::new(), has_thread: false });

impl Import {
    /// Calls `then` and drops the import, once all the work queued so far has passed. That is on
    /// another thread if the device is busy, and never if it fails.
    pub fn close_later(self, then: impl FnOnce() + Send + 'static) {
        if lifetime::check().is_err() {
            return std::mem::forget(self);
        }
        let fence = self.device.record_all().ok();
        let grace = if lock(&BACKLOG).has_thread { Duration::ZERO } else { GRACE };
        let has_passed = |fence: &CudaFence| poll_within(grace, || fence.has_passed());
        if let Some(Ok(Some(_))) = fence.as_ref().map(has_passed) {
            return then();
        }
        let mut backlog = lock(&BACKLOG);
        backlog.waiting.push_back(Closing { import: self, fence, then: Box::new(then) });
        // Without a thread, the next close tries again.
        backlog.has_thread = backlog.has_thread
            || thread::Builder::new().name("pagepool-close".into()).spawn(work_off).is_ok();
    }
}

fn work_off() {
    loop {
        let mut backlog = lock(&BACKLOG);
        let Some(Closing { import, fence, then }) = backlog.waiting.pop_front() else {
            return backlog.has_thread = false;
        };
        drop(backlog);
        match wait(&import.device, fence) {
            Ok(()) => then(),
            failure => {
                log_failure(failure);
                // Memory that is not given back cannot be corrupted.
                std::mem::forget(import);
            }
        }
    }
}

fn wait(device: &Cuda, mut fence: Option<CudaFence>) -> Result<()> {
    if !device.can_record_all() {
        return device.wait_for_all();
    }
    let has_passed = || {
        if fence.is_none() {
            fence = unless_capturing(device.record_all())?;
        }
        fence.as_ref().map_or(Ok(false), CudaFence::has_passed)
    };
    poll_within(Duration::MAX, has_passed).map(drop)
}
