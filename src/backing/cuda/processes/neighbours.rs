//! Neighbours: one user's processes on one device, which give each other their idle memory.
//!
//! Each listens on the first free one of a row of names, so there is no list to keep up. To connect
//! is to ask, and nothing is read. One byte comes back once the memory is free.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUdevice;
use rustix::process::geteuid;

use super::{lock, socket};
use crate::backing::cuda::driver::{lifetime, switch};
use crate::backing::cuda::system;

/// With the value `0` or `false`, a process neither asks nor gives.
const SWITCH: &str = "PAGEPOOL_NEIGHBOURS";
/// How many processes can listen for one user and device.
const SEATS: usize = 64;
/// The most askers that one release answers. Each has a file open until then.
const ASKERS_AT_ONCE: usize = 32;
/// How long an asker waits for all of them.
const PATIENCE: Duration = Duration::from_secs(3);

static HAS_JOINED: AtomicBool = AtomicBool::new(false);
/// The asks that had no answer in time, by the socket's name. Until one comes, as it does when a
/// stopped process goes on, that neighbour is not waited for again.
static UNANSWERED: Mutex<BTreeMap<String, UnixStream>> = Mutex::new(BTreeMap::new());

/// Has this process ask its neighbours from now on, unless that is switched off.
pub fn join() -> bool {
    let is_on = switch::check(SWITCH).is_ok();
    HAS_JOINED.store(is_on, Ordering::Relaxed);
    is_on
}

fn names(device: CUdevice) -> impl Iterator<Item = String> {
    let (user, id) = (geteuid().as_raw(), system::uuid(device));
    let name = move |seat| Some(format!("pagepool-{user}-on-{:032x}-{seat}", id?));
    (0..SEATS).map_while(name)
}

/// Starts the thread that calls `give_up_idle` when a neighbour asks. Between asks it calls
/// `when_due`, which gives the time until its next call.
pub fn serve(
    device: CUdevice,
    give_up_idle: impl Fn() + Send + 'static,
    when_due: impl Fn() -> Duration + Send + 'static,
) -> io::Result<()> {
    let listener = names(device).find_map(|name| socket::listen(&name).ok());
    if listener.is_none() {
        tracing::warn!("there is no socket on which other processes could ask for idle memory");
    }
    let run = move || {
        while lifetime::check().is_ok() {
            socket::readable(listener.iter().map(AsFd::as_fd), Some(when_due()));
            let askers: Vec<_> = listener.iter().flat_map(askers).collect();
            if !askers.is_empty() {
                give_up_idle();
                askers.iter().for_each(socket::ring);
            }
        }
    };
    thread::Builder::new().name("pagepool-idle".into()).spawn(run).map(drop)
}

fn askers(listener: &UnixListener) -> impl Iterator<Item = UnixStream> {
    let callers = std::iter::from_fn(|| socket::accept(listener)).take(ASKERS_AT_ONCE);
    callers.filter(|(_, who)| who.is_neighbour()).map(|(asker, _)| asker)
}

/// Asks all the neighbours on `device`, and waits until they have answered or `has_room` says yes.
pub fn ask(device: CUdevice, has_room: &dyn Fn() -> bool) {
    if !HAS_JOINED.load(Ordering::Relaxed) || lifetime::check().is_err() {
        return;
    }
    let mut unanswered = lock(&UNANSWERED);
    unanswered.retain(|_, ask| socket::readable([ask.as_fd()], Some(Duration::ZERO)) == [false]);
    let names: Vec<_> = names(device).filter(|name| !unanswered.contains_key(name)).collect();
    drop(unanswered);

    let (mut asks, start): (Vec<_>, _) =
        (names.into_iter().filter_map(call).collect(), Instant::now());
    while !asks.is_empty() {
        let Some(left) = PATIENCE.checked_sub(start.elapsed()) else {
            return lock(&UNANSWERED).extend(asks);
        };
        let answered = socket::readable(asks.iter().map(|(_, ask)| ask.as_fd()), Some(left));
        if answered.contains(&true) && has_room() {
            return;
        }
        let mut answered = answered.into_iter();
        asks.retain(|_| answered.next() == Some(false));
    }
}

fn call(name: String) -> Option<(String, UnixStream)> {
    let (ask, who) = socket::connect(&name).ok()?;
    // The pools of this process have been asked already, and one may be in the middle of this call.
    who.is_neighbour().then_some((name, ask))
}
