//! What a receiver is given. It has the size of the driver's handle, and goes wherever that does.
//!
//! ```text
//! mark, 9 bytes | version, 1 | the sender's user, 4 | its name, 16 | token, 16 | zeros, 18
//! ```
//!
//! A ticket that can cross to another host goes on with where the buffer starts in its first chunk,
//! and then the size and the fabric handle of each chunk. All numbers are little-endian.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::backing::cuda::driver::api::Handle;
use crate::backing::{BackingError, Result};

/// The driver's handles begin with an address, and PyTorch's with a low version.
const MARK: &[u8] = b"\x7fpagepool";
const VERSION: u8 = 2;
/// In place of the version, if all that follows is why the sender has no ticket to give.
const REFUSAL: u8 = 0;

/// Whether `bytes` are meant as a ticket, even if it is a damaged one.
pub fn is_ticket(bytes: &[u8]) -> bool {
    bytes.starts_with(MARK)
}

/// What to give in place of a ticket. Opening it fails with `reason`.
pub fn refusal(reason: &BackingError) -> Vec<u8> {
    [MARK, &[REFUSAL], reason.to_string().as_bytes()].concat()
}

/// A number that nobody can guess.
pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u128::from_le_bytes(bytes))
}

/// The sending process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sender {
    pub user: u32,
    pub name: u128,
}

impl Sender {
    pub fn socket(&self) -> String {
        format!("pagepool-{}-{:032x}", self.user, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub sender: Sender,
    /// The secret that stands for one buffer.
    pub token: u128,
    pub fabric: Option<Fabric>,
}

/// A buffer's chunks, for a receiver that cannot reach the sender's socket.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fabric {
    /// Where the buffer starts in the first chunk.
    pub offset: u64,
    /// The size and the handle of each.
    pub chunks: Vec<(u64, Handle)>,
}

impl Ticket {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { sender: Sender { user, name }, token, fabric } = self;
        let mut bytes =
            [MARK, &[VERSION], &user.to_le_bytes(), &name.to_le_bytes(), &token.to_le_bytes()]
                .concat();
        bytes.resize(size_of::<Handle>(), 0);
        if let Some(Fabric { offset, chunks }) = fabric {
            bytes.extend(offset.to_le_bytes());
            for (size, Handle(handle)) in chunks {
                bytes.extend(size.to_le_bytes().iter().chain(handle));
            }
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some([REFUSAL, reason @ ..]) = bytes.strip_prefix(MARK) {
            return Err(BackingError::Failed(String::from_utf8_lossy(reason).into()));
        }
        let damaged = "the handle is damaged, or from another version of pagepool";
        let ticket = Self::parse(bytes).filter(|ticket| ticket.to_bytes() == bytes);
        ticket.ok_or_else(|| BackingError::Failed(damaged.into()))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (head, tail) = bytes.split_at_checked(size_of::<Handle>())?;
        let (user, rest) = head[MARK.len() + 1..].split_first_chunk()?;
        let (name, rest) = rest.split_first_chunk()?;
        let sender = Sender { user: u32::from_le_bytes(*user), name: u128::from_le_bytes(*name) };
        let chunk = |bytes: &[u8; 72]| {
            let (size, handle) = bytes.split_first_chunk()?;
            Some((u64::from_le_bytes(*size), Handle(handle.try_into().ok()?)))
        };
        let fabric = tail.split_first_chunk().map(|(offset, chunks)| Fabric {
            offset: u64::from_le_bytes(*offset),
            chunks: chunks.as_chunks().0.iter().filter_map(chunk).collect(),
        });
        Some(Self { sender, token: u128::from_le_bytes(*rest.first_chunk()?), fabric })
    }
}
