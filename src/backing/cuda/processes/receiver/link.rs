//! A receiver's connection to one sender, for one of its own devices.
//!
//! The sender takes the socket's closing for this process's end, and gives its buffers back. So
//! each import keeps its link, even one that has failed.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::process::geteuid;

use super::mirror::{Chunk, Mirror, View};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::api::POSIX_DESCRIPTOR;
use crate::backing::cuda::processes::lock;
use crate::backing::cuda::processes::socket::{self, WithFiles};
use crate::backing::cuda::processes::ticket::{Sender, Ticket};
use crate::backing::cuda::processes::wire::{self, Answer, Layout, Piece, Receipt, Request};
use crate::backing::{BackingError, Result};

/// How long to wait for a sender, which may be stopped.
const PATIENCE: Duration = Duration::from_secs(30);

/// Those that work, by the sender and our device's ordinal.
static LINKS: Mutex<BTreeMap<(Sender, usize), Arc<Link>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub struct Link {
    key: (Sender, usize),
    /// Locked from a request to its answer, and for all of an opening.
    socket: Mutex<UnixStream>,
    bell: UnixStream,
    pub mirror: Mirror,
    /// They go with the next request, so that a drop never waits for the sender.
    settled: Mutex<Vec<Receipt>>,
    has_failed: AtomicBool,
    /// Whether the last wait for the sender's queued work was in vain.
    pub is_stalled: AtomicBool,
}

pub fn on_device(ordinal: usize) -> Vec<Arc<Link>> {
    lock(&LINKS).values().filter(|link| link.key.1 == ordinal).cloned().collect()
}

impl Link {
    /// `None` if nobody listens, and the ticket can be opened without.
    pub fn to(ticket: &Ticket, device: &Cuda) -> Result<Option<Arc<Self>>> {
        let key = (ticket.sender, device.device_info().ordinal);
        if let Some(known) = lock(&LINKS).get(&key) {
            return Ok(Some(Arc::clone(known)));
        }
        let (socket, bell) = match greet(ticket) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && ticket.fabric.is_some() =>
            {
                return Ok(None);
            }
            outcome => outcome.map_err(explain)?,
        };
        let mut links = lock(&LINKS);
        // Another thread may have been quicker.
        if let Some(known) = links.get(&key) {
            return Ok(Some(Arc::clone(known)));
        }
        let link = Arc::new(Self {
            key,
            socket: Mutex::new(socket),
            bell,
            mirror: Mirror::new(device.clone()),
            settled: Mutex::default(),
            has_failed: AtomicBool::new(false),
            is_stalled: AtomicBool::new(false),
        });
        let listener = Arc::clone(&link);
        let thread = thread::Builder::new().name("pagepool-ipc".into());
        thread.spawn(move || listener.answer_bell()).map_err(explain)?;
        links.insert(key, Arc::clone(&link));
        Ok(Some(link))
    }

    /// Lets go of what the sender recalls, and of everything once it has ended.
    fn answer_bell(&self) {
        let process = socket::peer(&self.bell).ok().and_then(|sender| sender.watch().ok());
        let watched = || [self.bell.as_fd()].into_iter().chain(process.iter().map(AsFd::as_fd));
        loop {
            match socket::readable(watched(), None)[..] {
                [_, true] => break,
                [false, ..] => continue,
                _ if (&self.bell).read_exact(&mut [0]).is_err() => break,
                _ => {}
            }
            loop {
                let recalled = self.ask(&lock(&self.socket), Request::Recalls);
                match recalled {
                    Ok((ids, _)) if !ids.is_empty() => self.mirror.forget(&ids),
                    _ => break,
                }
            }
        }
        self.fail();
    }

    fn fail(&self) {
        if !self.has_failed.swap(true, Ordering::SeqCst) {
            lock(&LINKS).remove(&self.key);
            // It only wakes the thread, which may have ended.
            let _ = self.bell.shutdown(Shutdown::Both);
        }
        self.mirror.forget_all();
    }

    pub fn check(&self) -> Result<()> {
        let ended = || explain(ErrorKind::UnexpectedEof.into());
        if self.has_failed.load(Ordering::SeqCst) { Err(ended()) } else { Ok(()) }
    }

    fn ask(&self, socket: &UnixStream, request: Request) -> Result<(Vec<u64>, Vec<OwnedFd>)> {
        self.check()?;
        let settled = std::mem::take(&mut *lock(&self.settled));
        let requests = settled.into_iter().map(Request::Settled).chain([request]);
        // After a failure, a late answer would be taken for the next one.
        let (answer, files) =
            exchange(socket, requests).inspect_err(|_| self.fail()).map_err(explain)?;
        Ok((answer.map_err(|reason| explain(io::Error::other(reason)))?, files))
    }

    /// Hands the receipt in ahead of the opening.
    pub fn announce(&self, token: u128, receipt: Receipt) -> Result<()> {
        self.ask(&lock(&self.socket), Request::Open { token, receipt: Some(receipt) }).map(drop)
    }

    pub fn open(&self, token: u128, receipt: Option<Receipt>) -> Result<View> {
        let socket = lock(&self.socket);
        let (numbers, _) = self.ask(&socket, Request::Open { token, receipt })?;
        let layout =
            Layout::from_numbers(&numbers).ok_or_else(|| explain(ErrorKind::InvalidData.into()))?;
        let view = self.mirror.open(&layout, |pieces| self.fetch(&socket, token, pieces));
        if self.check().is_err() {
            // Nothing would recall what has been kept since.
            self.mirror.forget_all();
        }
        view
    }

    fn fetch(&self, socket: &UnixStream, token: u128, pieces: &[Piece]) -> Result<Vec<Chunk>> {
        let (address, count) = (pieces[0].addresses.start, pieces.len() as u64);
        let (ids, files) = self.ask(socket, Request::Fetch { token, address, count })?;
        if !ids.iter().eq(pieces.iter().map(|piece| &piece.id)) {
            return Err(explain(ErrorKind::InvalidData.into()));
        }
        if files.len() != ids.len() {
            return Err(explain(withheld()));
        }
        // SAFETY: the descriptor is open.
        let import = |file: OwnedFd| unsafe {
            Chunk::import(&self.mirror.device, file.as_raw_fd() as usize, POSIX_DESCRIPTOR)
        };
        files.into_iter().map(import).collect()
    }

    pub fn settle(&self, receipt: Receipt) {
        lock(&self.settled).push(receipt);
    }
}

/// The socket and the bell of the ticket's sender.
fn greet(&Ticket { sender, token, .. }: &Ticket) -> io::Result<(UnixStream, UnixStream)> {
    let (socket, listener) = socket::connect(&sender.socket())?;
    // Anyone can take the name of a sender that has ended, and must not learn the token.
    let (theirs, ours) = (listener.user, geteuid());
    if theirs != ours && !(ours.is_root() && theirs.as_raw() == sender.user) {
        return Err(io::Error::other("it runs as another user"));
    }
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let (answer, mut files) = exchange(&socket, [Request::Hello { token }])?;
    answer.map_err(io::Error::other)?;
    Ok((socket, files.pop().ok_or_else(withheld)?.into()))
}

/// Sends requests, of which only the last has an answer.
fn exchange(
    socket: &UnixStream,
    requests: impl IntoIterator<Item = Request>,
) -> io::Result<(Answer, Vec<OwnedFd>)> {
    let bytes: Vec<_> = requests.into_iter().flat_map(Request::to_bytes).collect();
    socket::send(socket, &bytes, &[])?;
    let mut reader = WithFiles { socket, files: Vec::new() };
    Ok((wire::read_answer(&mut reader)?, reader.files))
}

fn withheld() -> io::Error {
    io::Error::other("its files were withheld, as when too many are open here")
}

pub fn explain(error: io::Error) -> BackingError {
    BackingError::Failed(match error.kind() {
        ErrorKind::ConnectionRefused => {
            "the sender has ended, or is on another machine or in another network namespace".into()
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "the sender has ended".into()
        }
        ErrorKind::WouldBlock => format!("the sender gave no answer in {PATIENCE:?}"),
        _ => format!("the sender cannot hand the memory over: {error}"),
    })
}
