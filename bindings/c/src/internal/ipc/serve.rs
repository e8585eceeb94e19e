//! The sender's side: a socket that hands out descriptors. It starts with the first ticket.
//!
//! Each descriptor is made on demand and closed at once. Open ones would count against the limit on
//! files, and keep chunks that the pool has released.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use pagepool::backing::cuda::sharing;
use pagepool::shared;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::geteuid;

use super::PATIENCE;
use super::ticket::Sender;
use crate::handle::lock;
use crate::status::pagepool_status::PAGEPOOL_UNAVAILABLE;
use crate::status::{Failure, Outcome};

/// This process as a sender.
pub(super) fn sender() -> Outcome<Sender> {
    static STARTED: Mutex<Option<Sender>> = Mutex::new(None);
    let refused =
        |error| Failure(PAGEPOOL_UNAVAILABLE, format!("the sender cannot open a socket: {error}"));
    let mut started = lock(&STARTED);
    let sender = started.map_or_else(start, Ok).map_err(refused)?;
    Ok(*started.insert(sender))
}

fn start() -> io::Result<Sender> {
    let sender = Sender::random()?;
    let listener = UnixListener::bind_addr(&sender.socket()?)?;
    let named = || thread::Builder::new().name("pagepool-ipc".into());
    named().spawn(move || {
        for receiver in listener.incoming() {
            // A thread for each, so that a receiver that is stopped holds no other up.
            let served = receiver.and_then(|to| named().spawn(move || serve(&to, sender)));
            if served.is_err() {
                // The process is out of files or threads, which may pass.
                thread::sleep(Duration::from_millis(100));
            }
        }
    })?;
    Ok(sender)
}

/// Answers requests until the receiver hangs up, which ends it with an error like any other.
fn serve(mut receiver: &UnixStream, sender: Sender) -> io::Result<()> {
    receiver.set_read_timeout(Some(PATIENCE))?;
    let user = socket_peercred(receiver)?.uid;
    loop {
        let (mut secret, mut numbers) = ([0; 16], [[0; 8]; 3]);
        receiver.read_exact(&mut secret)?;
        receiver.read_exact(numbers.as_flattened_mut())?;
        let exported = if user != geteuid() && !user.is_root() {
            Err("it runs as another user".into())
        } else if secret != sender.secret() {
            Err("the handle is not one of its own".into())
        } else {
            export(numbers.map(u64::from_le_bytes))
        };
        match exported {
            Ok((bytes, chunk)) => send(receiver, &(bytes as u64).to_le_bytes(), &[chunk.as_fd()])?,
            Err(reason) => return send(receiver, &[&[0; 8], reason.as_bytes()].concat(), &[]),
        }
    }
}

fn export([device, serial, address]: [u64; 3]) -> Result<(usize, OwnedFd), String> {
    let pool = shared::find(device as usize).ok_or("it has no pool on that device")?;
    sharing::export(pool.pool().backing(), address, serial).map_err(|error| error.to_string())
}

/// Sends a message that is short enough to go whole, with no signal if the peer is gone.
pub(super) fn send(peer: &UnixStream, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() {
        extras.push(SendAncillaryMessage::ScmRights(files));
    }
    let send = || sendmsg(peer, &[IoSlice::new(bytes)], &mut extras, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send).map(drop)?)
}
