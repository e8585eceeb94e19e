//! Training a mixture of experts that drops no tokens. The batch is fixed, but each expert's share
//! of it is uneven and drifts, so the same total is split differently at every step.

use crate::random::Random;
use crate::script::{Buffer, Script};

const LAYERS: usize = 12;
const EXPERTS: usize = 16;
const TOKENS: usize = 32_768;
/// Each token goes to two experts.
const ROUTED: usize = 2 * TOKENS;

/// The bytes of one token's activations, and of one of an expert's two matrices.
#[derive(Clone, Copy)]
struct Shape {
    row: usize,
    hidden_row: usize,
    matrix: usize,
}

/// What a layer keeps for the backward pass.
struct Saved {
    shared: Vec<Buffer>,
    /// For each expert, its tokens and its activations.
    experts: Vec<(usize, Vec<Buffer>)>,
}

pub fn run(script: &mut Script, random: &mut Random) {
    let width = random.pick(&[768, 1024, 1280]);
    let hidden = random.pick(&[1408, 2048, 2816]);
    let shape = Shape { row: 2 * width, hidden_row: 2 * hidden, matrix: 2 * width * hidden };
    // The weights, and two moments of 32 bits.
    for factor in [1, 2, 2] {
        for _ in 0..LAYERS {
            script.take(factor * 4 * width * shape.row);
            script.take_all([factor * shape.matrix; 2 * EXPERTS]);
        }
    }
    let mut routers = [[0.0; EXPERTS]; LAYERS];
    routers.as_flattened_mut().fill_with(|| random.real(-1.5..1.5));

    for _ in 0..70 {
        let layers: Vec<_> = routers
            .iter_mut()
            .map(|router| forward(script, shape, route(router, random)))
            .collect();
        script.touch([4 * 4096 * 32_000; 2]);
        let gradients: Vec<_> =
            layers.into_iter().rev().flat_map(|saved| backward(script, shape, saved)).collect();
        script.free(gradients);
        script.end_step();
    }
}

/// Lets the router's logits drift, and returns each expert's tokens.
fn route(logits: &mut [f64; EXPERTS], random: &mut Random) -> [usize; EXPERTS] {
    logits.iter_mut().for_each(|logit| *logit = 0.97 * *logit + random.real(-0.3..0.3));
    let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.map(|logit| (ROUTED as f64 * logit.exp() / total) as usize)
}

fn forward(
    script: &mut Script,
    Shape { row, hidden_row, .. }: Shape,
    loads: [usize; EXPERTS],
) -> Saved {
    let state = TOKENS * row;
    let mut shared = script.take_all([state, 3 * state, state, 4 * TOKENS * EXPERTS, 8 * ROUTED]);
    let mut experts = Vec::new();
    let mut outputs = Vec::new();
    for tokens in loads {
        let sizes = [8, row, hidden_row, hidden_row].map(|bytes| tokens * bytes);
        experts.push((tokens, script.take_all(sizes)));
        outputs.push(script.take(tokens * row));
    }
    shared.push(script.take(ROUTED * row));
    script.free(outputs);
    Saved { shared, experts }
}

/// Returns the gradients of the experts' weights.
fn backward(
    script: &mut Script,
    Shape { row, hidden_row, matrix }: Shape,
    saved: Saved,
) -> Vec<Buffer> {
    let incoming = script.take(ROUTED * row);
    let mut gradients = Vec::new();
    for (tokens, activations) in saved.experts.into_iter().rev() {
        let mut flowing = script.take(tokens * hidden_row);
        gradients.extend(script.take_all([matrix; 2]));
        script.replace(&mut flowing, tokens * row);
        script.free(activations);
        script.free([flowing]);
    }
    script.free([incoming]);
    script.touch([TOKENS * row, 3 * TOKENS * row]);
    script.free(saved.shared);
    gradients
}
