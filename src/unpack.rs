//! The content of a user's file, however it was saved. Every reader of files starts here.

use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// Enough to find a log's header below a few rows of titles.
const START_BYTES: u64 = 1 << 16;

type Peeked<'a> = (Vec<u8>, Box<dyn Read + 'a>);

/// The first bytes of the content, by which its format can be told, and a reader of all of it.
///
/// Gzip is undone, and text with a byte order mark becomes UTF-8 without one. Anything else, such as
/// a pickle, passes unchanged.
pub(crate) fn open<'a>(input: impl Read + 'a) -> io::Result<Peeked<'a>> {
    let (start, mut input) = peek(input)?;
    if start.starts_with(&[0x1f, 0x8b]) {
        input = Box::new(MultiGzDecoder::new(input));
    }
    peek(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input))
}

fn peek<'a>(mut input: impl Read + 'a) -> io::Result<Peeked<'a>> {
    let mut start = Vec::new();
    let rest: Box<dyn Read> = match input.by_ref().take(START_BYTES).read_to_end(&mut start) {
        Ok(read) if (read as u64) < START_BYTES => Box::new(io::empty()),
        Ok(_) => Box::new(input),
        Err(error) if start.is_empty() => return Err(error),
        Err(error) => Box::new(Failed(error)),
    };
    Ok((start.clone(), Box::new(Cursor::new(start).chain(rest))))
}

/// Returns an error that came up while peeking. It is put off until the parser has read the bytes
/// before it, so that the message can name the line.
struct Failed(io::Error);

impl Read for Failed {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(self.0.kind(), self.0.to_string()))
    }
}
