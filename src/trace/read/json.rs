//! Reading JSON as a stream, in bounded memory.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use serde_core::de::DeserializeSeed;

/// serde_json holds each string in memory whole, and a byte for each level of a value that it skips.
const MAX_PIECE_MIB: usize = 16;

/// A part of the text that is read in one go, and whose length therefore needs a limit.
pub(super) struct Piece {
    /// What it is, for the error.
    name: &'static str,
    bytes: Cell<usize>,
}

impl Piece {
    pub fn new(name: &'static str) -> Self {
        Self { name, bytes: Cell::new(0) }
    }

    pub fn start_next(&self) {
        self.bytes.set(0);
    }
}

/// Reads the whole text with `seed`, which says where each `piece` starts.
pub(super) fn read<T>(
    text: impl Read,
    piece: &Piece,
    seed: impl for<'de> DeserializeSeed<'de, Value = T>,
) -> serde_json::Result<T> {
    let text = BufReader::with_capacity(1 << 16, PieceLimit { text, piece });
    let mut json = serde_json::Deserializer::from_reader(text);
    let value = seed.deserialize(&mut json)?;
    json.end().map(|()| value)
}

struct PieceLimit<'a, R> {
    text: R,
    piece: &'a Piece,
}

impl<R: Read> Read for PieceLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Piece { name, bytes } = self.piece;
        if bytes.get() > MAX_PIECE_MIB << 20 {
            return Err(io::Error::other(format!("{name} may have at most {MAX_PIECE_MIB} MiB")));
        }
        self.text.read(buffer).inspect(|read| bytes.update(|bytes| bytes + read))
    }
}
