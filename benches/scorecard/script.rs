//! A trace, as it is being written.

use std::fmt::Write;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A live buffer. It cannot be copied, so it cannot be freed twice. One that is dropped stays live.
pub struct Buffer(usize);

pub struct Script {
    text: String,
    buffers: usize,
}

impl Script {
    pub fn new(title: &str, step_ms: usize) -> Self {
        Self { text: format!("# {title}\n# median step {step_ms} ms\n"), buffers: 0 }
    }

    pub fn take_on(&mut self, stream: usize, bytes: usize) -> Buffer {
        self.buffers += 1;
        writeln!(self.text, "a {} {} {stream}", self.buffers, bytes.max(1)).unwrap();
        Buffer(self.buffers)
    }

    /// Allocates on stream 0, as do all methods that take no stream.
    pub fn take(&mut self, bytes: usize) -> Buffer {
        self.take_on(0, bytes)
    }

    pub fn take_all(&mut self, sizes: impl IntoIterator<Item = usize>) -> Vec<Buffer> {
        sizes.into_iter().map(|bytes| self.take(bytes)).collect()
    }

    pub fn use_on(&mut self, stream: usize, buffer: &Buffer) {
        writeln!(self.text, "u {} {stream}", buffer.0).unwrap();
    }

    pub fn free(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        buffers.into_iter().for_each(|buffer| writeln!(self.text, "f {}", buffer.0).unwrap());
    }

    /// Takes buffers of these sizes, and then frees them all.
    pub fn touch(&mut self, sizes: impl IntoIterator<Item = usize>) {
        let buffers = self.take_all(sizes);
        self.free(buffers);
    }

    /// Takes a new buffer, and then frees the old one, as a copy or `x = f(x)` does.
    pub fn replace(&mut self, buffer: &mut Buffer, bytes: usize) {
        let old = std::mem::replace(buffer, self.take(bytes));
        self.free([old]);
    }

    pub fn end_step(&mut self) {
        self.text += "s\n";
    }

    pub fn into_text(self) -> String {
        self.text
    }
}
