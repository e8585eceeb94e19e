//! Unix sockets with abstract names, which leave no file behind. Anyone in the network namespace
//! can list such a name, connect to it or take a free one, so both ends ask who the other is.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, Uid, geteuid, getpid, pidfd_open};

/// The most descriptors in one message. Neither side has more than these open for chunks.
pub const MAX_FILES: usize = 16;

/// Its `accept` does not block.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// It fails with `WouldBlock` rather than wait for a listener whose queue is full.
pub fn connect(name: &str) -> io::Result<(UnixStream, Peer)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let socket = UnixStream::from(socket);
    let listener = peer(&socket)?;
    // Its forked children keep the name, but answer nobody.
    if listener.ends_within(Duration::ZERO) == Some(true) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    socket.set_nonblocking(false).map(|()| (socket, listener))
}

/// The next caller, if there is one.
pub fn accept(listener: &UnixListener) -> Option<(UnixStream, Peer)> {
    let accepted = listener.accept().inspect_err(|error| {
        if error.kind() != io::ErrorKind::WouldBlock {
            // The process is out of files, which may pass.
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    let (caller, _) = accepted.ok()?;
    peer(&caller).ok().map(|who| (caller, who))
}

/// The process at the other end.
#[derive(Clone, Copy)]
pub struct Peer {
    pub user: Uid,
    /// `None` if it is in a namespace that this process cannot see into.
    pub pid: Option<Pid>,
}

impl Peer {
    /// Whether it is another process of this user's.
    pub fn is_neighbour(self) -> bool {
        self.user == geteuid() && self.pid != Some(getpid())
    }

    /// A file that becomes readable when it ends. Its sockets may close earlier, while the driver
    /// still runs its work, or much later, if it has forked children.
    pub fn watch(self) -> Result<OwnedFd, Errno> {
        pidfd_open(self.pid.ok_or(Errno::NOSYS)?, PidfdFlags::empty())
    }

    /// Whether it has ended, or does within `patience`; `None` if there is no telling.
    pub fn ends_within(self, patience: Duration) -> Option<bool> {
        match self.watch() {
            Ok(process) => Some(readable([process.as_fd()], Some(patience)) == [true]),
            Err(error) => (error == Errno::SRCH).then_some(true),
        }
    }
}

pub fn peer(socket: &UnixStream) -> io::Result<Peer> {
    // rustix's call for this takes for granted that the pid is not 0.
    let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (place, mut len) = ((&raw mut found).cast(), size_of_val(&found) as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the socket is open, and `place` is valid for a write of `len` bytes.
    if unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, place, &mut len) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Peer { user: Uid::from_raw(found.uid), pid: Pid::from_raw(found.pid) })
}

/// Which of `sockets` can be read or have been closed, after a wait for the first that is.
pub fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    patience: Option<Duration>,
) -> Vec<bool> {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut watched: Vec<_> = sockets.into_iter().map(watch).collect();
    let patience = patience.and_then(|time| Timespec::try_from(time).ok());
    // After a signal none is ready, and the caller asks again.
    let _ = rustix::event::poll(&mut watched, patience.as_ref());
    watched.iter().map(|socket| !socket.revents().is_empty()).collect()
}

/// Sends one byte if that takes no wait.
pub fn ring(socket: &UnixStream) {
    // A peer that has a byte to read already, or that is gone, needs none.
    let _ = net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Sends all of `bytes`, with no signal if the peer is gone.
pub fn send(socket: &UnixStream, mut bytes: &[u8], files: &[OwnedFd]) -> io::Result<()> {
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut extras = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() {
        extras.push(SendAncillaryMessage::ScmRights(&files));
    }
    while !bytes.is_empty() {
        let send =
            || net::sendmsg(socket, &[IoSlice::new(bytes)], &mut extras, SendFlags::NOSIGNAL);
        bytes = &bytes[retry_on_intr(send)?..];
        extras.clear();
    }
    Ok(())
}

/// A socket whose reads keep the descriptors that come with the bytes.
pub struct WithFiles<'a> {
    pub socket: &'a UnixStream,
    pub files: Vec<OwnedFd>,
}

impl Read for WithFiles<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut extras = RecvAncillaryBuffer::new(&mut room);
        let target = &mut [IoSliceMut::new(target)];
        let received = net::recvmsg(self.socket, target, &mut extras, RecvFlags::CMSG_CLOEXEC)?;
        for message in extras.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files.take(MAX_FILES.saturating_sub(self.files.len())));
            }
        }
        Ok(received.bytes)
    }
}
