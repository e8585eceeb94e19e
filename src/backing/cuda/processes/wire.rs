//! What goes over a sender's socket. All numbers are little-endian.
//!
//! ```text
//! request   kind, 8 bytes | token, 16 | address, 8 | count, 8 | receipt, 64
//! answer    1 for a refusal or else 0, 4 | the length of the rest, 4 | the reason, or u64s
//! ```

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use crate::backing::cuda::Cuda;

/// Enough for a buffer of 1 TiB in the smallest chunks.
const MAX_ANSWER: usize = 16 << 20;

/// Whatever a framework needs to give a buffer back on behalf of a receiver that has died with it.
pub type Receipt = [u8; 64];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The first request. The answer brings the bell, a socket that rings when there are recalls.
    Hello { token: u128 },
    /// The answer is a buffer's [`Layout`].
    Open { token: u128, receipt: Option<Receipt> },
    /// The answer is the id and the descriptor of a buffer's `count` chunks from `address` on.
    Fetch { token: u128, address: u64, count: u64 },
    /// The receiver has given a buffer back. It has no answer.
    Settled(Receipt),
    /// The answer is the ids of chunks to let go of. It also says that the last ones are gone.
    Recalls,
}

impl Request {
    pub const BYTES: usize = 104;

    pub fn to_bytes(self) -> Vec<u8> {
        let (kind, token, numbers, receipt): (u64, _, _, _) = match self {
            Self::Hello { token } => (1, token, [0, 0], None),
            Self::Open { token, receipt } => (2, token, [0, 0], receipt),
            Self::Fetch { token, address, count } => (3, token, [address, count], None),
            Self::Settled(receipt) => (4, 0, [0, 0], Some(receipt)),
            Self::Recalls => (5, 0, [0, 0], None),
        };
        let (numbers, receipt) = (numbers.map(u64::to_le_bytes), receipt.unwrap_or([0; 64]));
        [&kind.to_le_bytes(), &token.to_le_bytes()[..], numbers.as_flattened(), &receipt].concat()
    }

    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut bytes = [0; Self::BYTES];
        from.read_exact(&mut bytes)?;
        let request = Self::parse(&bytes).filter(|request| request.to_bytes() == bytes);
        request.ok_or(ErrorKind::InvalidData.into())
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (head, receipt) = bytes.split_last_chunk()?;
        let [kind, low, high, address, count] = numbers(head).try_into().ok()?;
        let token = u128::from(high) << 64 | u128::from(low);
        Some(match kind {
            1 => Self::Hello { token },
            2 => Self::Open { token, receipt: Some(*receipt).filter(|it| *it != [0; 64]) },
            3 => Self::Fetch { token, address, count },
            4 => Self::Settled(*receipt),
            5 => Self::Recalls,
            _ => return None,
        })
    }
}

fn numbers(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// Some numbers, or the reason for a refusal.
pub type Answer = Result<Vec<u64>, String>;

pub fn answer_to_bytes(answer: &Answer) -> Vec<u8> {
    let body = match answer {
        Ok(numbers) => numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
        Err(reason) => reason.clone().into_bytes(),
    };
    let head = [u32::from(answer.is_err()), body.len() as u32].map(u32::to_le_bytes);
    [head.as_flattened(), &body].concat()
}

pub fn read_answer(mut from: impl Read) -> io::Result<Answer> {
    let mut head = [[0; 4]; 2];
    from.read_exact(head.as_flattened_mut())?;
    let [is_refusal, len] = head.map(|number| u32::from_le_bytes(number) as usize);
    if is_refusal > 1 || len > MAX_ANSWER {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; len];
    from.read_exact(&mut body)?;
    Ok(if is_refusal == 1 {
        Err(String::from_utf8_lossy(&body).into())
    } else {
        Ok(numbers(&body))
    })
}

/// One chunk behind a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The sender never gives another chunk the same one.
    pub id: u64,
    /// Where the sender has it.
    pub addresses: Range<u64>,
}

/// A buffer and the chunks behind it, by the sender's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub buffer: Range<u64>,
    /// Side by side. They cover the buffer, and each has a part of it.
    pub pieces: Vec<Piece>,
}

impl Layout {
    pub fn to_numbers(&self) -> Vec<u64> {
        let pieces = self.pieces.iter().map(|it| [it.id, it.addresses.start, it.addresses.end]);
        [self.buffer.start, self.buffer.end].into_iter().chain(pieces.flatten()).collect()
    }

    pub fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&[start, end], pieces) = numbers.split_first_chunk()?;
        let piece = |&[id, start, end]: &[u64; 3]| Piece { id, addresses: start..end };
        Self::new(start..end, pieces.as_chunks().0.iter().map(piece).collect())
    }

    /// `None` unless the pieces are as they must be.
    pub fn new(buffer: Range<u64>, pieces: Vec<Piece>) -> Option<Self> {
        let is_whole = |address: u64| address.is_multiple_of(Cuda::GRANULE as u64);
        let is_chunk = |Piece { addresses: Range { start, end }, .. }: &Piece| {
            start < end && *end < 1 << 63 && is_whole(*start) && is_whole(*end)
        };
        let is_sound = !buffer.is_empty()
            && pieces.first()?.addresses.contains(&buffer.start)
            && pieces.last()?.addresses.contains(&(buffer.end - 1))
            && pieces.iter().all(is_chunk)
            && pieces.windows(2).all(|pair| pair[0].addresses.end == pair[1].addresses.start);
        is_sound.then_some(Self { buffer, pieces })
    }
}
