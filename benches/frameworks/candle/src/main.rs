//! Trains a small transformer at varying lengths with candle, and then generates with a growing
//! cache. It knows nothing of pagepool.

#[path = "../../workload.rs"]
mod workload;

use std::time::Instant;

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Embedding, LayerNorm, Linear, Optimizer, VarBuilder, VarMap};

use crate::workload::*;

/// The keys and values of the tokens so far.
type Cache = Option<(Tensor, Tensor)>;

struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

/// Of plain operations, since candle's fused layer norm has no backward pass.
fn normalise(norm: &LayerNorm, x: &Tensor) -> Result<Tensor> {
    let bias = norm.bias().ok_or_else(|| candle_core::Error::msg("a norm without a bias"))?;
    candle_nn::ops::layer_norm_slow(x, norm.weight(), bias, 1e-5)
}

impl Block {
    fn new(weights: &VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: candle_nn::layer_norm(WIDTH, 1e-5, weights.pp("attention_norm"))?,
            qkv: candle_nn::linear(WIDTH, 3 * WIDTH, weights.pp("qkv"))?,
            projection: candle_nn::linear(WIDTH, WIDTH, weights.pp("projection"))?,
            mlp_norm: candle_nn::layer_norm(WIDTH, 1e-5, weights.pp("mlp_norm"))?,
            up: candle_nn::linear(WIDTH, 4 * WIDTH, weights.pp("up"))?,
            down: candle_nn::linear(4 * WIDTH, WIDTH, weights.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: Option<&Tensor>, cache: &mut Cache) -> Result<Tensor> {
        let (length, head_width) = (x.dim(1)?, WIDTH / HEADS);
        let qkv = self.qkv.forward(&normalise(&self.attention_norm, x)?)?;
        let heads = |part: usize| {
            let part = qkv.narrow(2, part * WIDTH, WIDTH)?;
            part.reshape((BATCH, length, HEADS, head_width))?.transpose(1, 2)?.contiguous()
        };
        let (queries, mut keys, mut values) = (heads(0)?, heads(1)?, heads(2)?);
        if let Some((old_keys, old_values)) = cache.take() {
            keys = Tensor::cat(&[old_keys, keys], 2)?;
            values = Tensor::cat(&[old_values, values], 2)?;
        }
        let mut scores = (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?;
        if let Some(mask) = mask {
            scores = scores.broadcast_add(mask)?;
        }
        let mixed = candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&values)?;
        *cache = Some((keys, values));
        let mixed = mixed.transpose(1, 2)?.reshape((BATCH, length, WIDTH))?;
        let x = (x + self.projection.forward(&mixed)?)?;
        let hidden = self.up.forward(&normalise(&self.mlp_norm, &x)?)?.gelu()?;
        x + self.down.forward(&hidden)?
    }
}

struct Model {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl Model {
    fn new(weights: &VarBuilder) -> Result<Self> {
        Ok(Self {
            tokens: candle_nn::embedding(VOCABULARY, WIDTH, weights.pp("tokens"))?,
            positions: candle_nn::embedding(MAX_LENGTH, WIDTH, weights.pp("positions"))?,
            blocks: (0..LAYERS).map(|i| Block::new(&weights.pp(i))).collect::<Result<_>>()?,
            norm: candle_nn::layer_norm(WIDTH, 1e-5, weights.pp("norm"))?,
            head: candle_nn::linear(WIDTH, VOCABULARY, weights.pp("head"))?,
        })
    }

    /// The logits for `tokens`, which follow `seen` others. Only the first call may have several.
    fn forward(&self, tokens: &Tensor, seen: usize, caches: &mut [Cache]) -> Result<Tensor> {
        let length = tokens.dim(1)?;
        let mask = || (Tensor::tril2(length, DType::F32, tokens.device())? - 1.0)? * 1e9;
        let mask = (length > 1).then(mask).transpose()?;
        let positions = self.positions.embeddings().narrow(0, seen, length)?;
        let mut x = self.tokens.forward(tokens)?.broadcast_add(&positions)?;
        for (block, cache) in self.blocks.iter().zip(caches) {
            x = block.forward(&x, mask.as_ref(), cache)?;
        }
        self.head.forward(&normalise(&self.norm, &x)?)
    }
}

fn train(variables: &VarMap, device: &Device) -> Result<()> {
    let model = Model::new(&VarBuilder::from_varmap(variables, DType::F32, device))?;
    let mut optimiser = AdamW::new_lr(variables.all_vars(), LEARNING_RATE)?;
    for (pass, step) in training_steps() {
        let (Batch { length, inputs, targets }, start) = (Batch::for_step(step), Instant::now());
        let inputs = Tensor::from_vec(inputs, (BATCH, length), device)?;
        let targets = Tensor::from_vec(targets, BATCH * length, device)?;
        let logits = model.forward(&inputs, 0, &mut vec![None; LAYERS])?.flatten_to(1)?;
        let loss = candle_nn::loss::cross_entropy(&logits, &targets)?;
        optimiser.backward_step(&loss)?;
        report("train", pass, start, loss.to_scalar::<f32>()?);
    }
    Ok(())
}

fn generate(variables: &VarMap, pass: &str, device: &Device) -> Result<()> {
    // Detached, so that no step keeps the one before it for a backward pass.
    let variables = variables.data().lock().map_err(candle_core::Error::debug)?;
    let weights = variables.iter().map(|(name, weight)| (name.clone(), weight.detach())).collect();
    let model = Model::new(&VarBuilder::from_tensors(weights, DType::F32, device))?;
    let mut tokens = Tensor::from_vec(Batch::prompt().inputs, (BATCH, PROMPT_LENGTH), device)?;
    let (mut caches, mut seen) = (vec![None; LAYERS], 0);
    for _ in 0..NEW_TOKENS {
        let (length, start) = (tokens.dim(1)?, Instant::now());
        let logits = model.forward(&tokens, seen, &mut caches)?;
        (tokens, seen) = (logits.narrow(1, length - 1, 1)?.argmax(2)?, seen + length);
        report("generate", pass, start, format_args!("{:?}", tokens.to_vec2::<u32>()?.concat()));
    }
    Ok(())
}

fn main() -> Result<()> {
    let (device, variables) = (Device::new_cuda(0)?, VarMap::new());
    device.set_seed(0)?;
    train(&variables, &device)?;
    PASSES.into_iter().try_for_each(|pass| generate(&variables, pass, &device))
}
