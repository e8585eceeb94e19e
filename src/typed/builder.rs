//! A check that a launch is on the stream that its arguments are meant for.
//!
//! A launch builder shows its stream nowhere but in its `Debug` text. That is too weak to order
//! work by, since cudarc may change it, but good enough to catch a mistake.

use std::fmt::{self, Write};

use cudarc::driver::LaunchArgs;

const BEFORE_HANDLE: &str = "LaunchArgs { stream: CudaStream { cu_stream: 0x";

/// The address of the handle of the builder's stream, unless the text has changed. It does not
/// allocate, and stops the formatting at the end of the handle.
pub(super) fn stream_of(builder: &LaunchArgs<'_>) -> Option<usize> {
    let mut reader = HandleParser { expected: BEFORE_HANDLE, handle: None };
    let _ = write!(reader, "{builder:?}");
    reader.handle
}

struct HandleParser {
    expected: &'static str,
    handle: Option<usize>,
}

impl Write for HandleParser {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if let Some(rest) = self.expected.strip_prefix(text) {
            self.expected = rest;
            return Ok(());
        }
        let digits = text.strip_prefix(self.expected).ok_or(fmt::Error)?;
        self.expected = "";
        for digit in digits.chars() {
            let value = digit.to_digit(16).ok_or(fmt::Error)? as usize;
            self.handle = Some(self.handle.unwrap_or(0) << 4 | value);
        }
        Ok(())
    }
}
