//! The tensors of a gated transformer layer of 16 bits, for the families that have one.

use crate::script::{Buffer, Script};

#[derive(Clone, Copy)]
pub struct Layer {
    pub width: usize,
}

impl Layer {
    /// The width of the feed-forward network.
    fn hidden(self) -> usize {
        (self.width * 8 / 3).next_multiple_of(256)
    }

    /// The bytes of each weight matrix.
    pub fn weights(self) -> [usize; 4] {
        let columns = [3 * self.width, self.width, 2 * self.hidden(), self.hidden()];
        columns.map(|columns| 2 * self.width * columns)
    }

    /// The bytes of the layer's input, and of its output.
    pub fn state(self, tokens: usize) -> usize {
        2 * tokens * self.width
    }

    /// Returns what the backward pass needs.
    pub fn forward(self, script: &mut Script, tokens: usize) -> Vec<Buffer> {
        let state = self.state(tokens);
        let hidden = 2 * tokens * self.hidden();
        let mut saved = script.take_all([state, 3 * state, state, 4 * tokens * self.width / 128]);
        script.touch([2 * state]);
        saved.extend(script.take_all([state, 2 * hidden, hidden]));
        saved
    }

    /// A forward pass that saves nothing.
    pub fn infer(self, script: &mut Script, tokens: usize) {
        let state = self.state(tokens);
        let hidden = 2 * tokens * self.hidden();
        script.touch([state, 3 * state, state]);
        script.touch([state, 2 * hidden, hidden]);
    }

    /// Frees what `forward` saved. The weights' gradients are added to buffers of the caller's.
    pub fn backward(self, script: &mut Script, tokens: usize, mut saved: Vec<Buffer>) {
        let state = self.state(tokens);
        let hidden = 2 * tokens * self.hidden();
        let [qkv, output, gate_and_up, down] = self.weights();
        script.touch([hidden, down, 2 * hidden, gate_and_up]);
        script.free(saved.split_off(4));
        script.touch([state, output, 3 * state, qkv]);
        script.free(saved);
    }
}
