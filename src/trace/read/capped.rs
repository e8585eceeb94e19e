//! A reader that fails at a limit. `Read::take` would make the file seem cut short instead.

use std::io::{self, Read};

pub(super) struct Capped<R> {
    input: R,
    read: u64,
    limit: u64,
    /// The kind of file, for the error.
    noun: &'static str,
}

impl<R> Capped<R> {
    pub fn new(input: R, limit: u64, noun: &'static str) -> Self {
        Self { input, read: 0, limit, noun }
    }
}

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.read += read as u64;
        if self.read > self.limit {
            let Self { noun, limit, .. } = self;
            return Err(io::Error::other(format!("a {noun} may have at most {limit} bytes")));
        }
        Ok(read)
    }
}
