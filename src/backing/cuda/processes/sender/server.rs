//! The sender's socket: who gets in, and the thread that serves each receiver.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::geteuid;

use super::find;
use super::loans::{Borrower, may_open};
use crate::backing::Result;
use crate::backing::cuda::processes::ticket::{self, Sender};
use crate::backing::cuda::processes::wire::{self, Answer, Receipt, Request};
use crate::backing::cuda::processes::{lock, socket};

/// Each takes a thread and two files, for as long as its process lives.
const MAX_RECEIVERS: usize = 128;
/// Callers that have yet to show a ticket have no thread. One more turns the oldest away,
const MAX_STRANGERS: usize = 32;
/// and so does this long a silence.
const STRANGERS_TIME: Duration = Duration::from_secs(5);
/// Ample for a process to end, once its sockets have closed.
const TIME_TO_END: Duration = Duration::from_secs(2);
/// The most buffers that are given back for one receiver that dies.
const MAX_RECEIPTS: usize = 1 << 20;

static ON_ABANDONED: OnceLock<fn(&Receipt)> = OnceLock::new();

/// Has `give_back` called with the receipts that a receiver leaves when it ends. Some may have been
/// settled a moment before. Only the first call counts.
pub fn on_abandoned(give_back: fn(&Receipt)) {
    ON_ABANDONED.get_or_init(|| give_back);
}

/// This process as a sender.
pub fn start() -> io::Result<Sender> {
    static STARTED: Mutex<Option<Sender>> = Mutex::new(None);
    let mut started = lock(&STARTED);
    if let Some(sender) = *started {
        return Ok(sender);
    }
    let sender = Sender { user: geteuid().as_raw(), name: ticket::random()? };
    let listener = socket::listen(&sender.socket())?;
    thread::Builder::new().name("pagepool-ipc".into()).spawn(move || keep_door(&listener))?;
    Ok(*started.insert(sender))
}

fn keep_door(listener: &UnixListener) {
    // Each receiver's thread has a clone.
    let seats = Arc::new(());
    let mut strangers = VecDeque::<(UnixStream, Instant)>::new();
    loop {
        let watched = strangers.iter().map(|(it, _)| it.as_fd()).chain([listener.as_fd()]);
        let ready = socket::readable(watched, (!strangers.is_empty()).then_some(STRANGERS_TIME));
        for ((stranger, since), has_spoken) in std::mem::take(&mut strangers).into_iter().zip(ready)
        {
            if has_spoken {
                // Any failure ends with the connection's, which is all that the caller need know.
                let _ = admit(stranger, &seats);
            } else if since.elapsed() < STRANGERS_TIME {
                strangers.push_back((stranger, since));
            }
        }
        if let Some((caller, who)) = socket::accept(listener)
            && caller.set_nonblocking(true).is_ok()
        {
            if who.user != geteuid() && !who.user.is_root() {
                let _ = refuse(&caller, "it runs as another user");
                continue;
            }
            strangers.push_back((caller, Instant::now()));
            strangers.drain(..strangers.len().saturating_sub(MAX_STRANGERS));
        }
    }
}

fn refuse(caller: &UnixStream, reason: &str) -> io::Result<()> {
    socket::send(caller, &wire::answer_to_bytes(&Err(reason.into())), &[])
}

/// Gives a thread to a caller whose first words show a ticket. It never waits for the caller.
fn admit(caller: UnixStream, seats: &Arc<()>) -> io::Result<()> {
    let Request::Hello { token } = Request::read(&caller)? else {
        return Err(ErrorKind::InvalidData.into());
    };
    if let Err(error) = find(token) {
        return refuse(&caller, &error.to_string());
    }
    if Arc::strong_count(seats) > MAX_RECEIVERS {
        return refuse(&caller, &format!("it serves {MAX_RECEIVERS} receivers, which is the most"));
    }
    let (bell, theirs) = match UnixStream::pair() {
        Ok(pair) => pair,
        Err(error) => return refuse(&caller, &error.to_string()),
    };
    socket::send(&caller, &wire::answer_to_bytes(&Ok(Vec::new())), &[theirs.into()])?;
    caller.set_nonblocking(false)?;
    let (seat, borrower) = (Arc::clone(seats), Borrower::new(bell));
    let run = move || {
        serve(&caller, &borrower);
        drop(seat);
    };
    thread::Builder::new().name("pagepool-ipc".into()).spawn(run).map(drop)
}

fn serve(receiver: &UnixStream, borrower: &Arc<Borrower>) {
    let ending = loop {
        let served = Request::read(receiver).and_then(|request| {
            let Some((answer, files)) = answer(request, borrower) else {
                return Ok(());
            };
            socket::send(receiver, &wire::answer_to_bytes(&answer), &files)
        });
        if let Err(error) = served {
            break error.kind();
        }
    };
    let receipts: Vec<_> = lock(&borrower.open).keys().copied().collect();
    // A receiver keeps its socket open while it has any buffer. After another failure it may too.
    if matches!(
        ending,
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    ) && let Some(give_back) = ON_ABANDONED.get().filter(|_| !receipts.is_empty())
    {
        // Its kernels may write to the buffers until the driver has cleared up after it.
        if socket::peer(receiver).ok().and_then(|it| it.ends_within(5 * TIME_TO_END)).is_none() {
            thread::sleep(TIME_TO_END);
        }
        receipts.iter().for_each(give_back);
    }
}

fn answer(request: Request, borrower: &Arc<Borrower>) -> Option<(Answer, Vec<OwnedFd>)> {
    let _door = matches!(request, Request::Open { .. } | Request::Fetch { .. }).then(may_open);
    let outcome: Result<_> = match request {
        Request::Hello { .. } => return Some((Err("it has had a hello".into()), Vec::new())),
        Request::Open { token, receipt } => find(token).and_then(|offered| {
            let layout = offered.layout()?;
            let mut open = lock(&borrower.open);
            let receipt = receipt.filter(|_| open.len() < MAX_RECEIPTS);
            open.extend(receipt.map(|receipt| (receipt, offered.buffer)));
            Ok((layout.to_numbers(), Vec::new()))
        }),
        Request::Fetch { token, address, count } => find(token)
            .and_then(|offered| offered.lend(address, count, borrower))
            .map(|lent| lent.into_iter().unzip()),
        Request::Settled(receipt) => {
            lock(&borrower.open).remove(&receipt);
            return None;
        }
        Request::Recalls => Ok((borrower.next_recalls(), Vec::new())),
    };
    Some(match outcome {
        Ok((numbers, files)) => (Ok(numbers), files),
        Err(error) => (Err(error.to_string()), Vec::new()),
    })
}
