//! What both programs do: the model's size, the batches, and the lines that `compare.py` reads.

use std::fmt::Display;
use std::time::Instant;

pub const VOCABULARY: usize = 8192;
pub const WIDTH: usize = 512;
pub const HEADS: usize = 8;
pub const LAYERS: usize = 6;
pub const BATCH: usize = 16;
pub const MAX_LENGTH: usize = 512;
pub const LEARNING_RATE: f64 = 3e-4;

/// Training and generation each go through their shapes twice. The first pass compiles the kernels
/// and grows the pools, and the second is what a long run is like.
pub const PASSES: [&str; 2] = ["first", "second"];
pub const TRAINING_STEPS: u64 = 100;
pub const PROMPT_LENGTH: usize = 64;
pub const NEW_TOKENS: usize = 384;

/// `BATCH` rows of `length` tokens, and the token that follows each.
pub struct Batch {
    pub length: usize,
    pub inputs: Vec<u32>,
    pub targets: Vec<u32>,
}

impl Batch {
    /// Its length is between 64 and `MAX_LENGTH`, padded to a multiple of 8.
    pub fn for_step(step: u64) -> Self {
        Self::new(64 + 8 * (hash(step) as usize % ((MAX_LENGTH - 64) / 8 + 1)), step)
    }

    pub fn prompt() -> Self {
        Self::new(PROMPT_LENGTH, TRAINING_STEPS)
    }

    /// Each token follows from the one before, so there is something to learn.
    fn new(length: usize, seed: u64) -> Self {
        let next = |token: &u32| (token * 5 + 17) % VOCABULARY as u32;
        let row = |row: u64| {
            let first = (hash(seed << 16 | row) % VOCABULARY as u64) as u32;
            std::iter::successors(Some(first), move |token| Some(next(token))).take(length)
        };
        let inputs: Vec<_> = (0..BATCH as u64).flat_map(row).collect();
        Self { length, targets: inputs.iter().map(next).collect(), inputs }
    }
}

fn hash(seed: u64) -> u64 {
    let spread = (seed + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (spread ^ spread >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32
}

/// Each step of each pass of training.
pub fn training_steps() -> impl Iterator<Item = (&'static str, u64)> {
    PASSES.into_iter().flat_map(|pass| (0..TRAINING_STEPS).map(move |step| (pass, step)))
}

/// Prints a step that began at `start`, and whose result has just been read back. With
/// `--take-turns` it then waits for a line, so that two processes can alternate step by step.
pub fn report(phase: &str, pass: &str, start: Instant, result: impl Display) {
    println!("{phase}, {pass} pass\t{:.4}\t{result}", start.elapsed().as_secs_f64() * 1e3);
    if has_flag("--take-turns") {
        std::io::stdin().lines().next();
    }
}

pub fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}
