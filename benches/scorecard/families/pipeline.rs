//! A middle stage of pipeline-parallel training, with activation checkpointing. Forward and backward
//! passes alternate, so microbatches of different lengths are freed in the order that they came.

use std::collections::VecDeque;

use super::transformer::Layer;
use crate::random::Random;
use crate::script::{Buffer, Script};

const COMPUTE: usize = 0;
const NETWORK: usize = 1;
const LAYERS: usize = 6;
const MICROBATCHES: usize = 12;

struct Microbatch {
    tokens: usize,
    /// The input of each layer.
    checkpoints: Vec<Buffer>,
}

pub fn run(script: &mut Script, random: &mut Random) {
    let layer = Layer { width: random.pick(&[3072, 3584, 4096]) };
    let later_stages = random.number(3..7);
    // The weights and their gradients. The optimiser's state is sharded over eight ranks.
    let weights = layer.weights().repeat(LAYERS);
    let total: usize = weights.iter().sum();
    script.take_all(weights);
    script.take(2 * total);
    script.take_all([2 * total / 8; 3]);

    for step in 0..56 {
        // The context is lengthened twice.
        let longest = [8192, 12_288, 16_384][step / 20];
        let mut in_flight = VecDeque::new();
        for turn in 0..MICROBATCHES + later_stages {
            if turn < MICROBATCHES {
                let tokens = random.scale(longest, 0.55..1.0).next_multiple_of(128);
                in_flight.push_back(forward(script, layer, tokens));
            }
            if turn >= later_stages
                && let Some(oldest) = in_flight.pop_front()
            {
                backward(script, layer, oldest);
            }
        }
        for _ in 0..LAYERS {
            let reduced = receive(script, 2 * total / LAYERS / 8);
            script.free([reduced]);
        }
        script.touch([2 * total / 8]);
        script.end_step();
    }
}

fn forward(script: &mut Script, layer: Layer, tokens: usize) -> Microbatch {
    let mut state = receive(script, layer.state(tokens));
    let mut checkpoints = Vec::new();
    for _ in 0..LAYERS {
        layer.infer(script, tokens);
        checkpoints.push(state);
        state = script.take(layer.state(tokens));
    }
    send(script, state);
    Microbatch { tokens, checkpoints }
}

fn backward(script: &mut Script, layer: Layer, Microbatch { tokens, checkpoints }: Microbatch) {
    let mut gradient = receive(script, layer.state(tokens));
    for checkpoint in checkpoints.into_iter().rev() {
        let recomputed = layer.forward(script, tokens);
        layer.backward(script, tokens, recomputed);
        script.replace(&mut gradient, layer.state(tokens));
        script.free([checkpoint]);
    }
    send(script, gradient);
}

fn receive(script: &mut Script, bytes: usize) -> Buffer {
    let buffer = script.take_on(NETWORK, bytes);
    script.use_on(COMPUTE, &buffer);
    buffer
}

fn send(script: &mut Script, buffer: Buffer) {
    script.use_on(NETWORK, &buffer);
    script.free([buffer]);
}
