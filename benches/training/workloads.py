"""The programs behind the bundled traces: real model code, random weights and inputs.

Each is a generator that yields a result at the end of every step.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

Steps = Iterator[Tensor]
GPU = torch.device("cuda")
STATIC_TOKENS = 128


def integers(*shape: int, below: int = 30_000) -> Tensor:
    return torch.randint(5, below, shape, device=GPU)


def sequence_length(median: int, most: int) -> int:
    return max(8, min(most, int(random.lognormvariate(0, 0.6) * median)))


def train(model: Any, steps: int, next_loss: Callable[[], Any]) -> Steps:
    """AdamW under bf16 autocast."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = next_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def token_loss(model: Any, batch: int, length: int, **options: bool) -> Any:
    tokens = integers(batch, length)
    return model(tokens, labels=tokens, **options).loss


def llama_1b() -> Any:
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with GPU:
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


def gpt2_train() -> Steps:
    """GPT-2 124M on 8 x 1024 tokens."""
    with GPU:
        model = GPT2LMHeadModel(GPT2Config())
    return train(model, 20, lambda: token_loss(model, 8, 1024))


def resnet50_train(batch: int = 128) -> Steps:
    """ResNet-50 on images of 224 x 224."""
    model = torchvision.models.resnet50().to(GPU)

    def loss() -> Tensor:
        scores = model(torch.randn(batch, 3, 224, 224, device=GPU))
        return F.cross_entropy(scores, integers(batch, below=1000))

    return train(model, 20, loss)


def bert_varlen(batch: int = 32) -> Steps:
    """BERT-base, padded to another length at each step."""
    with GPU:
        model = BertForMaskedLM(BertConfig())
    return train(model, 60, lambda: token_loss(model, batch, sequence_length(180, 512)))


def llama_lora() -> Steps:
    """LoRA on Llama 1B, with gradient checkpointing and varying length."""
    base = llama_1b()
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).train()
    return train(
        model, 40, lambda: token_loss(model, 4, sequence_length(700, 2048), use_cache=False)
    )


def llama_decode() -> Steps:
    """Llama 1B generating with a growing KV cache. A step is one batch of requests."""
    model = llama_1b().eval()
    for _ in range(12):
        prompt = integers(random.choice([1, 4, 16, 32]), sequence_length(900, 3000))
        yield model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=20,
            min_new_tokens=20,
            do_sample=False,
            pad_token_id=0,
        ).sum()


def llama_static() -> Steps:
    """Llama 1B generating with a static cache, which compiles it into CUDA-graph trees."""
    model = llama_1b().eval()

    def generate() -> Any:
        prompt = integers(4, 64)
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=STATIC_TOKENS,
            min_new_tokens=STATIC_TOKENS,
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static",
        )
        return tokens.sum()

    # The first step compiles and captures.
    generate()
    generate()
    for _ in range(31):
        yield generate()


def gnn_sampled() -> Steps:
    """A graph attention network, on a subgraph of another size at each step."""
    # Importing it starts the driver, after which a process cannot fork workers.
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 3, 47, heads=4).to(GPU)

    def loss() -> Tensor:
        nodes = random.randint(40_000, 160_000)
        edges = torch.randint(0, nodes, (2, nodes * random.randint(6, 14)), device=GPU)
        scores = model(torch.randn(nodes, 128, device=GPU), edges)
        return F.cross_entropy(scores, integers(nodes, below=47))

    return train(model, 150, loss)


def splat_growth() -> Steps:
    """Modelled on Gaussian splatting: a point set that grows, with a varying share in view."""
    pixels, widths = 1920 * 1080, (3, 3, 4, 1, 48)
    points = [torch.randn(300_000, width, device=GPU, requires_grad=True) for width in widths]
    optimizer = torch.optim.Adam(points)
    for step in range(400):
        means, scales, rotations, opacity, colors = points
        seen = (torch.rand(len(means), device=GPU) < random.uniform(0.3, 0.8)).nonzero()[:, 0]
        shade = colors[seen].view(-1, 16, 3).sum(1) * opacity[seen].sigmoid()
        spread = (scales[seen].exp() * F.normalize(rotations[seen])[:, :3] + means[seen]).tanh()
        count = int(len(seen) * random.uniform(3, 9))
        hits = torch.randint(0, len(seen), (count,), device=GPU).sort().values
        image = torch.zeros(pixels, 3, device=GPU).index_add(
            0, hits % pixels, (shade * spread)[hits]
        )
        loss: Any = image.abs().mean()
        loss.backward()
        loss = loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            split = torch.rand(len(means), device=GPU) < 0.07
            points = [torch.cat([p.detach(), p.detach()[split]]).requires_grad_() for p in points]
            optimizer = torch.optim.Adam(points)
        yield loss


def two_streams() -> Steps:
    """ConvNeXt-T at varying resolution. A second stream prepares each batch."""
    model, side = torchvision.models.convnext_tiny().to(GPU), torch.cuda.Stream()

    def prepare() -> Any:
        with torch.cuda.stream(side):
            raw = torch.randint(0, 255, (64, 3, 640, 640), device=GPU, dtype=torch.uint8)
            size = random.choice([160, 192, 224, 256, 288])
            return F.interpolate(raw.float() / 255, size=size, mode="bilinear")

    ahead = [prepare()]

    def loss() -> Tensor:
        torch.cuda.current_stream().wait_stream(side)
        batch = ahead.pop()
        batch.record_stream(torch.cuda.current_stream())
        ahead.append(prepare())
        return F.cross_entropy(model(batch), integers(64, below=1000))

    return train(model, 40, loss)


ALL: dict[str, Callable[..., Steps]] = {
    "gpt2-train": gpt2_train,
    "resnet50-train": resnet50_train,
    "bert-varlen": bert_varlen,
    "llama-lora": llama_lora,
    "llama-decode": llama_decode,
    "gnn-sampled": gnn_sampled,
    "splat-growth": splat_growth,
    "two-streams": two_streams,
}
# Those with no trace.
OTHERS: dict[str, Callable[..., Steps]] = {"llama-static": llama_static}
