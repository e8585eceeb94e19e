//! Text to numbered lines, whatever their endings.

use std::io::{self, BufRead, BufReader, Read};

use super::Problem;
use crate::size::rounded;

/// Bounds on a text file. They keep a wrong or runaway file from taking all memory or time.
#[derive(Clone, Copy)]
pub(super) struct TextLimits {
    /// The length of one line, or of a CSV row that spans several.
    pub line_bytes: usize,
    /// The number of lines. Comments and blank lines count too, so this also bounds the time.
    pub lines: u64,
    pub text_bytes: usize,
}

pub(super) struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    after_carriage_return: bool,
    limits: TextLimits,
    /// The lines passed so far, and their bytes.
    passed: u64,
    consumed: usize,
}

impl<'a> Lines<'a> {
    pub fn new(input: impl Read + 'a, limits: TextLimits) -> Self {
        let input = BufReader::with_capacity(1 << 16, Box::new(input) as Box<dyn Read>);
        Self {
            input,
            line: Vec::new(),
            after_carriage_return: false,
            limits,
            passed: 0,
            consumed: 0,
        }
    }

    /// The next line with its number, and without its ending: LF, CRLF or CR.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>, Problem> {
        self.passed += 1;
        let TextLimits { lines, text_bytes, .. } = self.limits;
        let problem = match self.fill_line() {
            Ok(false) => return Ok(None),
            Err(error) => format!("cannot read on: {error}"),
            _ if self.passed > lines => format!("the file may have at most {lines} lines"),
            _ if self.consumed > text_bytes => {
                format!("the file may have at most {} of text", rounded(text_bytes))
            }
            Ok(true) => return Ok(Some((self.passed, &self.line))),
        };
        Err((Some(self.passed), problem))
    }

    /// Says whether there was another line.
    fn fill_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        loop {
            let available = self.input.fill_buf()?;
            let Some(&first) = available.first() else {
                return Ok(!self.line.is_empty());
            };
            if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = available.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let text = &available[..end.unwrap_or(available.len())];
            if self.line.len() + text.len() > self.limits.line_bytes {
                let most = rounded(self.limits.line_bytes);
                return Err(io::Error::other(format!("the line is longer than {most}")));
            }
            self.line.extend_from_slice(text);
            self.after_carriage_return = end.is_some_and(|end| available[end] == b'\r');
            let used = text.len() + usize::from(end.is_some());
            self.input.consume(used);
            self.consumed += used;
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}
