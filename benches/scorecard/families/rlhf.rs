//! Reinforcement learning of a language model. Each step generates answers with a cache that grows
//! and loses its finished rows, scores them in large batches, and trains on them in small ones.

use super::transformer::Layer;
use crate::random::Random;
use crate::script::Script;

const LAYERS: usize = 16;
const ANSWERS: usize = 128;
/// The tokens by which the cache grows at a time.
const BLOCK: usize = 64;

struct Model {
    layer: Layer,
    words: usize,
}

pub fn run(script: &mut Script, random: &mut Random) {
    let layer = Layer { width: random.pick(&[1536, 1792, 2048]) };
    let model = Model { layer, words: random.pick(&[32_000, 49_152, 50_257]) };
    // The policy, the reference, the reward model, and two moments of 32 bits.
    for factor in [1, 1, 1, 2, 2] {
        script.take_all(model.weights().into_iter().map(|bytes| factor * bytes));
    }
    for step in 0..20 {
        let prompt = random.number(100..400);
        // Answers get longer as training goes on.
        let lengths: Vec<_> =
            (0..ANSWERS).map(|_| prompt + random.magnitude(96..600 + 25 * step)).collect();
        model.generate(script, prompt, &lengths);

        let mut scores = Vec::new();
        for batch in lengths.chunks(32) {
            let tokens = padded(batch);
            (0..2 * LAYERS).for_each(|_| layer.infer(script, tokens));
            script.touch([2 * tokens * model.words]);
            scores.extend(script.take_all([4 * tokens, 4 * batch.len()]));
        }

        model.train(script, &lengths);
        script.free(scores);
        script.end_step();
    }
}

/// The tokens of a batch whose rows are all as long as its longest.
fn padded(lengths: &[usize]) -> usize {
    lengths.len() * lengths.iter().max().unwrap_or(&0)
}

impl Model {
    fn weights(&self) -> Vec<usize> {
        let mut sizes = self.layer.weights().repeat(LAYERS);
        sizes.push(self.layer.state(self.words));
        sizes
    }

    /// One pass stands for all those of a block, which have the same sizes.
    fn generate(&self, script: &mut Script, prompt: usize, lengths: &[usize]) {
        let mut caches = Vec::new();
        for _ in 0..LAYERS {
            self.layer.infer(script, ANSWERS * prompt);
            caches.extend(script.take_all([self.layer.state(ANSWERS * prompt); 2]));
        }
        for length in (prompt..).step_by(BLOCK) {
            let rows = lengths.iter().filter(|end| **end > length).count();
            if rows == 0 {
                break;
            }
            for pair in caches.chunks_mut(2) {
                for cache in pair {
                    script.replace(cache, self.layer.state(rows * (length + BLOCK)));
                }
                self.layer.infer(script, rows);
            }
            script.touch([4 * rows * self.words; 2]);
        }
        script.free(caches);
    }

    fn train(&self, script: &mut Script, lengths: &[usize]) {
        let gradients = script.take_all(self.weights());
        for batch in lengths.chunks(16) {
            let tokens = padded(batch);
            let saved: Vec<_> = (0..LAYERS).map(|_| self.layer.forward(script, tokens)).collect();
            script.touch([2, 4, 2].map(|bytes| bytes * tokens * self.words));
            saved.into_iter().rev().for_each(|saved| self.layer.backward(script, tokens, saved));
        }
        self.weights().into_iter().for_each(|bytes| script.touch([2 * bytes]));
        script.free(gradients);
    }
}
