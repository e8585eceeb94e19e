//! Trains a small transformer at varying lengths with Burn, and then generates with a growing
//! cache. With `--no-pools` it makes the one change that `pagepool run` needs.

#[path = "../../workload.rs"]
mod workload;

use std::time::Instant;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::{gelu, softmax};
use cubecl::config::memory::CudaAllocator;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

use crate::workload::*;

/// Has CubeCL ask the driver's stream-ordered allocator for each tensor of this thread.
fn switch_off_pools() {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.memory.cuda.allocator = CudaAllocator::Async;
    CubeClRuntimeConfig::set(config);
    let client = cubecl::Device::Cuda(Default::default()).client();
    // SAFETY: no other thread uses this thread's stream, and the mode lasts for good.
    unsafe { client.allocation_mode(cubecl::MemoryAllocationMode::Dedicated) };
}

/// The keys and values of the tokens so far.
type Cache = Option<(Tensor<4>, Tensor<4>)>;

#[derive(Module, Debug)]
struct Block {
    attention_norm: LayerNorm,
    qkv: Linear,
    projection: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(device: &Device) -> Self {
        Self {
            attention_norm: LayerNormConfig::new(WIDTH).init(device),
            qkv: LinearConfig::new(WIDTH, 3 * WIDTH).init(device),
            projection: LinearConfig::new(WIDTH, WIDTH).init(device),
            mlp_norm: LayerNormConfig::new(WIDTH).init(device),
            up: LinearConfig::new(WIDTH, 4 * WIDTH).init(device),
            down: LinearConfig::new(4 * WIDTH, WIDTH).init(device),
        }
    }

    fn forward(&self, x: Tensor<3>, mask: Option<Tensor<4, Bool>>, cache: &mut Cache) -> Tensor<3> {
        let (length, head_width) = (x.dims()[1], WIDTH / HEADS);
        let qkv = self.qkv.forward(self.attention_norm.forward(x.clone()));
        let [queries, mut keys, mut values] = [0, 1, 2].map(|part| {
            let part = qkv.clone().narrow(2, part * WIDTH, WIDTH);
            part.reshape([BATCH, length, HEADS, head_width]).swap_dims(1, 2)
        });
        if let Some((old_keys, old_values)) = cache.take() {
            keys = Tensor::cat(vec![old_keys, keys], 2);
            values = Tensor::cat(vec![old_values, values], 2);
        }
        *cache = Some((keys.clone(), values.clone()));
        let mut scores = queries.matmul(keys.swap_dims(2, 3)) / (head_width as f32).sqrt();
        if let Some(mask) = mask {
            scores = scores.mask_fill(mask, -1e9);
        }
        let mixed = softmax(scores, 3).matmul(values);
        let x = x + self.projection.forward(mixed.swap_dims(1, 2).reshape([BATCH, length, WIDTH]));
        x.clone() + self.down.forward(gelu(self.up.forward(self.mlp_norm.forward(x))))
    }
}

#[derive(Module, Debug)]
struct Model {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: EmbeddingConfig::new(MAX_LENGTH, WIDTH).init(device),
            blocks: (0..LAYERS).map(|_| Block::new(device)).collect(),
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: LinearConfig::new(WIDTH, VOCABULARY).init(device),
        }
    }

    /// The logits for `tokens`, which follow `seen` others. Only the first call may have several.
    fn forward(&self, tokens: Tensor<2, Int>, seen: usize, caches: &mut [Cache]) -> Tensor<3> {
        let (length, device) = (tokens.dims()[1], tokens.device());
        let mask = || Tensor::<2, Bool>::tril_mask([length, length], 0, &device).unsqueeze::<4>();
        let mask = (length > 1).then(mask);
        let positions = self.positions.weight.val().narrow(0, seen, length).unsqueeze::<3>();
        let mut x = self.tokens.forward(tokens) + positions;
        for (block, cache) in self.blocks.iter().zip(caches) {
            x = block.forward(x, mask.clone(), cache);
        }
        self.head.forward(self.norm.forward(x))
    }
}

fn upload<const D: usize>(tokens: Vec<u32>, shape: [usize; D], device: &Device) -> Tensor<D, Int> {
    Tensor::from_data(TensorData::new(tokens, shape), device)
}

fn train(device: &Device) -> Model {
    let (mut model, mut optimiser) = (Model::new(device), AdamWConfig::new().init());
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    for (pass, step) in training_steps() {
        let (Batch { length, inputs, targets }, start) = (Batch::for_step(step), Instant::now());
        let inputs = upload(inputs, [BATCH, length], device);
        let targets = upload(targets, [BATCH * length], device);
        let logits = model.forward(inputs, 0, &mut vec![None; LAYERS]);
        let loss = cross_entropy.forward(logits.reshape([BATCH * length, VOCABULARY]), targets);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimiser.step(LEARNING_RATE, model, gradients);
        report("train", pass, start, loss.into_scalar::<f32>());
    }
    model
}

fn generate(model: &Model, pass: &str, device: &Device) {
    let mut tokens = upload(Batch::prompt().inputs, [BATCH, PROMPT_LENGTH], device);
    let (mut caches, mut seen) = (vec![None; LAYERS], 0);
    for _ in 0..NEW_TOKENS {
        let (length, start) = (tokens.dims()[1], Instant::now());
        let logits = model.forward(tokens, seen, &mut caches);
        tokens = logits.narrow(1, length - 1, 1).argmax(2).reshape([BATCH, 1]);
        seen += length;
        let chosen: Vec<_> = tokens.to_data().iter::<u32>().collect();
        report("generate", pass, start, format_args!("{chosen:?}"));
    }
}

fn main() {
    if has_flag("--no-pools") {
        switch_off_pools();
    }
    let device = Device::cuda(0);
    device.seed(0);
    let model = train(&device.clone().autodiff()).valid();
    for pass in PASSES {
        generate(&model, pass, &device);
    }
}
