//! What a receiver needs to know, as one line of text.

use std::fmt;
use std::io;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::str::FromStr;

use pagepool::backing::cuda::sharing::Chunks;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::status::{Failure, invalid};

/// The sending process.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    /// It names the socket, which any process can list.
    name: u128,
    /// It shows that a request comes from one who was given a ticket.
    secret: u128,
}

impl Sender {
    pub fn random() -> io::Result<Self> {
        let random = || {
            let mut bytes = [0; 16];
            getrandom(&mut bytes, GetRandomFlags::empty()).map(|_| u128::from_ne_bytes(bytes))
        };
        Ok(Self { name: random()?, secret: random()? })
    }

    /// An abstract name leaves no file behind.
    pub fn socket(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("pagepool-{:x}", self.name))
    }

    pub fn secret(&self) -> [u8; 16] {
        self.secret.to_le_bytes()
    }
}

/// All buffers on the same chunks have the same ticket, so a receiver maps those once.
pub(super) struct Ticket {
    pub sender: Sender,
    pub device: usize,
    pub chunks: Chunks,
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sender: Sender { name, secret }, device, chunks } = self;
        let Chunks { addresses: Range { start, end }, serial } = chunks;
        write!(f, "v1 {name:032x} {secret:032x} {device:x} {start:x} {end:x} {serial:x}")
    }
}

impl FromStr for Ticket {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let parse = || {
            let numbers = text.strip_prefix("v1 ")?.split(' ');
            let numbers: Option<Vec<_>> =
                numbers.map(|n| u128::from_str_radix(n, 16).ok()).collect();
            let [name, secret, device, start, end, serial] = numbers?.try_into().ok()?;
            let addresses = start.try_into().ok()?..end.try_into().ok()?;
            let chunks = Chunks { addresses, serial: serial.try_into().ok()? };
            let (sender, device) = (Sender { name, secret }, device.try_into().ok()?);
            (start < end).then_some(Self { sender, device, chunks })
        };
        parse().ok_or_else(|| invalid("the handle is damaged, or from another version of pagepool"))
    }
}
