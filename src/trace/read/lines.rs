//! Bytes to lines: byte order marks and line endings.

use std::io::{self, BufRead, BufReader, Read};

/// Bounds on a text file. They keep a wrong or runaway file from taking all memory or time.
#[derive(Clone, Copy)]
pub(super) struct TextLimits {
    /// The length of one line, or of a CSV row that spans several.
    pub line_bytes: usize,
    /// The number of lines. Comments and blank lines count too, so this also bounds the time.
    pub lines: u64,
    pub text_bytes: u64,
}

pub(super) struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    after_carriage_return: bool,
    max_line: usize,
    /// The bytes of text passed so far.
    pub consumed: u64,
}

impl<'a> Lines<'a> {
    pub fn new(input: impl Read + 'a, max_line: usize) -> Self {
        let input = BufReader::with_capacity(1 << 16, Box::new(input) as Box<dyn Read>);
        Self { input, line: Vec::new(), after_carriage_return: false, max_line, consumed: 0 }
    }

    /// The next line, without its ending: LF, CRLF or CR.
    pub fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        loop {
            let available = self.input.fill_buf()?;
            let Some(&first) = available.first() else {
                if self.line.is_empty() {
                    return Ok(None);
                }
                break;
            };
            if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let text = &available[..end.unwrap_or(available.len())];
            if self.line.len() + text.len() > self.max_line {
                let most = self.max_line;
                return Err(io::Error::other(format!("the line is longer than {most} bytes")));
            }
            self.line.extend_from_slice(text);
            self.after_carriage_return = end.is_some_and(|end| available[end] == b'\r');
            let used = text.len() + usize::from(end.is_some());
            self.input.consume(used);
            self.consumed += used as u64;
            if end.is_some() {
                break;
            }
        }
        // A byte order mark is dropped from any line, since files may have been concatenated.
        Ok(Some(self.line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.line)))
    }
}
