//! Giving up idle memory for another library or process, and asking them for theirs.
//!
//! The work that holds the memory may in turn wait for the asker, as a collective does for its
//! connections. So every wait here has a limit.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::{Core, SourceLock};
use crate::backing::{Backing, Result, log_failure, poll_within};
use crate::config::Source;
use crate::error::OutOfMemory;
use crate::source::Effort;
use crate::sync::Arc;
use crate::timeline::{Marks, Waited};

const PATIENCE: Duration = Duration::from_secs(8);
/// The same for another process, which itself waits only a little longer.
const NEIGHBOURLY_PATIENCE: Duration = Duration::from_secs(2);

/// Releases all idle memory but what stalled work holds. It gives the lock, if it got that.
pub(super) fn give_up_idle<B: Backing>(core: &Arc<Core<B>>) -> Option<SourceLock<'_, B>> {
    core.driver.check().ok()?;
    let mut lock = lock_within(core, PATIENCE);
    lock.iter_mut().for_each(|lock| log_failure(release(core, lock)));
    core.driver.backing.processes().iter().for_each(|others| others.await_returns());
    lock
}

fn has_idle<B: Backing>(core: &Core<B>) -> bool {
    core.streams.totals(|totals| totals.held_bytes() > totals.usage().live.now)
}

fn lock_within<B: Backing>(core: &Core<B>, patience: Duration) -> Option<SourceLock<'_, B>> {
    let mut lock = None;
    let take_lock = || {
        lock = SourceLock::try_new(core);
        Ok(lock.is_some())
    };
    log_failure(poll_within(patience, take_lock));
    lock
}

fn release<B: Backing>(core: &Arc<Core<B>>, lock: &mut SourceLock<'_, B>) -> Result<()> {
    let env = lock.env;
    // The first wait is for pending pages and graphs, and the next for what the trim unplaces.
    for _ in 0..2 {
        core.release_gone_graphs();
        if !has_idle(core) {
            break;
        }
        let is_done = match lock.wait_for_drops(PATIENCE)? {
            Waited::No | Waited::For(_) => true,
            Waited::InVain => false,
            Waited::OutOfReach => wait_on_another_thread(core, PATIENCE),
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

/// Like [`give_up_idle`], for another process. This one goes on meanwhile, and must not be the
/// worse for it: no lock is held during a wait, and no call stops its launches.
pub(super) fn spare_idle<B: Backing>(core: &Arc<Core<B>>) -> Result<()> {
    let (env, start) = (core.env(), Instant::now());
    let left = || NEIGHBOURLY_PATIENCE.saturating_sub(start.elapsed());
    env.driver.check()?;
    // The first wait is for pending pages and graphs, and the next for what the trim unplaces.
    for _ in 0..2 {
        if !has_idle(core) {
            break;
        }
        let is_busy = stalls_within(core, left())? || may_be_capturing(core);
        // Each of a direct pool's frees waits for the device, and holds up launches meanwhile.
        if is_busy && core.config.source == Source::Direct {
            break;
        }
        let Some(mut lock) = lock_within(core, left()) else { break };
        core.release_gone_graphs();
        env.poll_pending()?;
        lock.trim_idle_to(0, Effort::Background)?;
    }
    env.driver.backing.processes().iter().for_each(|others| others.await_returns());
    Ok(())
}

/// Waits, with no lock held, for the work on what has been dropped. It says whether that stands
/// still. Later calls then do not wait for the same work again.
fn stalls_within<B: Backing>(core: &Arc<Core<B>>, patience: Duration) -> Result<bool> {
    let (driver, work) = (&core.driver, work_on_drops(core));
    work.fence(driver)?;
    let mut stalled = core.stalled.lock().clone();
    stalled.poll(driver)?;
    stalled.forget_passed();
    if stalled.streams() == 0
        && work.wait_within(driver, patience, &mut stalled)? == Waited::OutOfReach
        && core.streams.needs_device_waits()
        && !may_be_capturing(core)
        && !wait_on_another_thread(core, patience)
    {
        stalled = work;
    }
    let stalls = stalled.streams() > 0;
    *core.stalled.lock() = stalled;
    Ok(stalls)
}

fn may_be_capturing<B: Backing>(core: &Core<B>) -> bool {
    core.scopes.captures() > 0 || core.driver.backing.notices().is_none()
}

fn work_on_drops<B: Backing>(core: &Core<B>) -> Marks<B> {
    let mut work = core.pending.marks();
    work.merge(&core.streams.all_work());
    work
}

/// For work that no fence of this device's can show, whose wait takes no limit. It says whether
/// that ended in time, and otherwise leaves the thread behind.
fn wait_on_another_thread<B: Backing>(core: &Arc<Core<B>>, patience: Duration) -> bool {
    let work = work_on_drops(core);
    let (core, (ended, has_ended)) = (Arc::clone(core), mpsc::channel());
    let wait = move || {
        let has_passed = work.wait_for_reachable(&core.driver).is_ok();
        // First, or this thread could outlive the pool's last handle and keep its memory.
        drop((work, core));
        ended.send(has_passed)
    };
    let waiter = thread::Builder::new().name("pagepool-wait".into()).spawn(wait);
    waiter.is_ok() && has_ended.recv_timeout(patience) == Ok(true)
}

/// Has other pools give up their idle memory, if it is the device that lacks room for the request
/// in `report`: first those of this process, and then its neighbours. It says whether another
/// try may succeed. The caller holds no lock.
pub(super) fn ask_others<B: Backing>(core: &Core<B>, report: &OutOfMemory) -> Result<bool> {
    let (driver, backing) = (&core.driver, &core.driver.backing);
    let wanted = report.requested.saturating_add(driver.properties.granule);
    let Some(before) = report.device_free.filter(|free| *free < wanted) else {
        // Another process may have let go of memory since the request failed.
        return Ok(backing.processes().is_some() && report.limit.is_none());
    };
    if let Some((notices, asker)) = backing.notices().zip(core.listener.get()) {
        notices.ask_for_room(&**asker);
    }
    if let Some(others) = backing.processes() {
        others.await_returns();
        let has_room = || !driver.free_bytes().is_ok_and(|free| free < wanted);
        if !has_room() {
            others.ask_for_room(&has_room);
        }
    }
    let (mut lock, free) = (SourceLock::new(core), driver.free_bytes()?);
    lock.state.source.note_ask(core.streams.reserved() + free);
    Ok(free > before)
}
