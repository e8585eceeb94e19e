//! The receiver's side: asking for each chunk, and mapping it.

use std::io::{self, ErrorKind, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pagepool::backing::cuda::Cuda;
use pagepool::backing::cuda::sharing::Imported;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::PATIENCE;
use super::serve::send;
use super::ticket::Ticket;
use crate::status::pagepool_status::PAGEPOOL_UNAVAILABLE;
use crate::status::{Failure, Outcome};

pub(super) fn import(device: &Cuda, ticket: &Ticket) -> Outcome<Imported> {
    let sender = connect(ticket).map_err(explain)?;
    let mut imported = Imported::new(device, ticket.chunks.addresses.clone().count())?;
    let mut address = ticket.chunks.addresses.start;
    while address < ticket.chunks.addresses.end {
        let mapped = ask(&sender, ticket, address).map_err(explain).and_then(|(bytes, chunk)| {
            address = address.saturating_add(bytes);
            Ok(imported.push(chunk.as_fd(), bytes as usize)?)
        });
        if let Err(failure) = mapped {
            // SAFETY: nobody has been given the address. The first failure is the one to report.
            let _ = unsafe { imported.close() };
            return Err(failure);
        }
    }
    Ok(imported)
}

fn connect(ticket: &Ticket) -> io::Result<UnixStream> {
    let sender = UnixStream::connect_addr(&ticket.sender.socket()?)?;
    sender.set_read_timeout(Some(PATIENCE))?;
    Ok(sender)
}

/// The size and the descriptor of the chunk at the sender's `address`.
fn ask(sender: &UnixStream, ticket: &Ticket, address: u64) -> io::Result<(u64, OwnedFd)> {
    let numbers = [ticket.device as u64, ticket.chunks.serial, address].map(u64::to_le_bytes);
    send(sender, &[&ticket.sender.secret(), numbers.as_flattened()].concat(), &[])?;

    let (mut size, mut room) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut extras = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let receive = || recvmsg(sender, &mut [IoSliceMut::new(&mut size)], &mut extras, flags);
    if rustix::io::retry_on_intr(receive)?.bytes < size.len() {
        return Err(ErrorKind::ConnectionReset.into());
    }
    let chunk = extras.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match (u64::from_le_bytes(size), chunk) {
        (0, _) => Err(io::Error::other(io::read_to_string(sender.take(4096))?)),
        (bytes, Some(chunk)) => Ok((bytes, chunk)),
        (_, None) => Err(io::Error::other("its file was withheld, as when too many are open here")),
    }
}

fn explain(error: io::Error) -> Failure {
    let problem = match error.kind() {
        ErrorKind::ConnectionRefused => {
            "the sender has ended, or is on another machine or in another network namespace".into()
        }
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => "the sender has ended".into(),
        ErrorKind::WouldBlock => format!("the sender gave no answer in {PATIENCE:?}"),
        _ => format!("the sender cannot hand the memory over: {error}"),
    };
    Failure(PAGEPOOL_UNAVAILABLE, problem)
}
