//! Made-up programs, written as traces.

use std::fmt::Write;

use pagepool::trace::Trace;

use super::{MIB, random, traces};

/// A trace, as it is being written.
#[derive(Default)]
pub struct Script {
    text: String,
    buffers: usize,
}

impl Script {
    pub fn with_step_time(ms: usize) -> Self {
        Self { text: format!("# median step {ms} ms\n"), buffers: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> usize {
        self.take_on(0, bytes)
    }

    pub fn take_on(&mut self, stream: usize, bytes: usize) -> usize {
        self.buffers += 1;
        writeln!(self.text, "a {} {bytes} {stream}", self.buffers).unwrap();
        self.buffers
    }

    pub fn free(&mut self, buffers: impl IntoIterator<Item = usize>) {
        buffers.into_iter().for_each(|id| writeln!(self.text, "f {id}").unwrap());
    }

    /// Takes buffers of these sizes, and then frees them all.
    pub fn touch(&mut self, sizes: impl IntoIterator<Item = usize>) {
        let buffers: Vec<_> = sizes.into_iter().map(|bytes| self.take(bytes)).collect();
        self.free(buffers);
    }

    pub fn end_step(&mut self) {
        self.text += "s\n";
    }

    pub fn trace(&self) -> Trace {
        traces::read(&self.text).unwrap()
    }
}

/// A size from `least` to `most`, with each order of magnitude as likely as any other.
pub fn any_size(below: &mut impl FnMut(usize) -> usize, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(below(1 << 20) as f64 / MIB as f64)) as usize
}

/// A network of ten uneven layers: for each, the bytes of its weights and of its output.
pub struct Network(Vec<(usize, usize)>);

impl Network {
    /// Its weights and two moments of each stay in `script`. With its outputs they come to `bytes`.
    pub fn new(script: &mut Script, bytes: usize, seed: u64) -> Self {
        let mut below = random(seed);
        let mut split = |total: usize| {
            let parts = [(); 10].map(|()| any_size(&mut below, 1000, 30_000));
            parts.map(|part| total / parts.iter().sum::<usize>() * part)
        };
        let (weights, outputs) = (split(bytes / 10), split(bytes * 13 / 20));
        weights.repeat(3).into_iter().for_each(|bytes| _ = script.take(bytes));
        Self(weights.into_iter().zip(outputs).collect())
    }

    /// One step on a batch of `percent` of the usual size. A buffer of `kept` bytes outlives it.
    pub fn train(&self, script: &mut Script, percent: usize, kept: usize) {
        let layers = self.0.iter().map(|(weights, output)| (*weights, output * percent / 100));
        let mut saved = Vec::new();
        for (weights, output) in layers {
            let workspace = script.take(2 * output);
            saved.push((weights, output, script.take(output)));
            script.free([workspace]);
        }
        if kept > 0 {
            script.take(kept);
        }
        let (mut incoming, mut gradients) = (script.take(saved[9].1), Vec::new());
        for (weights, output, activation) in saved.into_iter().rev() {
            let outgoing = script.take(output);
            gradients.push(script.take(weights));
            script.free([std::mem::replace(&mut incoming, outgoing), activation]);
        }
        script.free([incoming]);
        self.0.iter().for_each(|(weights, _)| script.touch([*weights]));
        script.free(gradients);
        script.end_step();
    }
}

/// The same step again and again, each of 100 ms.
pub fn training(bytes: usize, seed: u64, steps: usize) -> Trace {
    let mut script = Script::with_step_time(100);
    let network = Network::new(&mut script, bytes, seed);
    (0..steps).for_each(|_| network.train(&mut script, 100, 0));
    script.trace()
}
