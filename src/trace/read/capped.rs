//! A reader that fails at a limit. `Read::take` would make the file seem cut short instead.

use std::io::{self, Read};

use crate::size::rounded;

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
            let (noun, limit) = (self.noun, rounded(self.limit as usize));
            return Err(io::Error::other(format!("a {noun} may have at most {limit}")));
        }
        Ok(read)
    }
}
