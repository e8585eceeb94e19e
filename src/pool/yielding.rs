//! Giving up idle memory within another library's call, which must not be kept waiting for good.
//!
//! The work that holds the memory may in turn wait for that call, as a collective does for its
//! connections. So every wait here has a limit.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::{Core, SourceLock};
use crate::backing::{Backing, Result, log_failure, poll_within};
use crate::error::OutOfMemory;
use crate::source::Effort;
use crate::sync::Arc;
use crate::timeline::Waited;

const PATIENCE: Duration = Duration::from_secs(8);

/// Releases all idle memory but what stalled work holds. It gives the lock, if it got that.
pub(super) fn give_up_idle<B: Backing>(core: &Arc<Core<B>>) -> Option<SourceLock<'_, B>> {
    core.driver.check().ok()?;
    let mut lock = None;
    let take_lock = || {
        lock = SourceLock::try_new(core);
        Ok(lock.is_some())
    };
    log_failure(poll_within(PATIENCE, take_lock));
    lock.iter_mut().for_each(|lock| log_failure(release(core, lock)));
    lock
}

fn release<B: Backing>(core: &Arc<Core<B>>, lock: &mut SourceLock<'_, B>) -> Result<()> {
    let env = lock.env;
    // The first wait is for pending pages and graphs, and the next for what the trim unplaces.
    for _ in 0..2 {
        core.release_gone_graphs();
        let usage = env.streams.usage();
        if usage.reserved.now <= usage.live.now {
            break;
        }
        let is_done = match lock.wait_for_drops(PATIENCE)? {
            Waited::No | Waited::For(_) => true,
            Waited::InVain => false,
            Waited::OutOfReach => wait_on_another_thread(core),
        };
        core.release_gone_graphs();
        env.poll_pending()?;
        lock.trim_idle_to(0, Effort::Background)?;
        if !is_done {
            break;
        }
    }
    lock.state.source.release_spilled(env, Effort::Background)
}

/// For work that no fence of this device's can show, whose wait takes no limit. It says whether
/// that ended in time, and otherwise leaves the thread behind.
fn wait_on_another_thread<B: Backing>(core: &Arc<Core<B>>) -> bool {
    let mut work = core.pending.marks();
    work.merge(&core.streams.all_work());
    let (core, (ended, has_ended)) = (Arc::clone(core), mpsc::channel());
    let wait = move || ended.send(work.wait_for_reachable(&core.driver).is_ok());
    let waiter = thread::Builder::new().name("pagepool-wait".into()).spawn(wait);
    waiter.is_ok() && has_ended.recv_timeout(PATIENCE) == Ok(true)
}

/// Has other pools give up their idle memory, if it is the device that lacks room for the request
/// in `report`. It says whether that has freed any. The caller holds no lock.
pub(super) fn ask_others<B: Backing>(core: &Core<B>, report: &OutOfMemory) -> Result<bool> {
    let (driver, wanted) = (&core.driver, report.requested);
    let is_short = |free: &usize| *free < wanted.saturating_add(driver.properties.granule);
    let asker = core.listener.get().zip(report.device_free.filter(is_short));
    let Some((notices, (asker, free))) = driver.backing.notices().zip(asker) else {
        return Ok(false);
    };
    notices.ask_for_room(&**asker);
    Ok(driver.free_bytes()? > free)
}
