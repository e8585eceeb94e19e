"""Programs that use several streams, and whose host runs as far ahead as it can."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, cuda, nn

# What `sharded` and the optimiser import when they first run.
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.testing._internal.distributed.fake_pg",
]

GPU = torch.device("cuda")
HALF = torch.bfloat16
LATE_WAIT_TRIALS = 10


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Training has a mean step, and a check has a count of wrong results."""

    step_ms: float | None = None
    wrong: int | None = None


def feed_forward(width: int, blocks: int) -> nn.Sequential:
    model = nn.Sequential()
    for _ in range(blocks):
        norm = nn.LayerNorm(width, device=GPU, dtype=HALF)
        widen = nn.Linear(width, 4 * width, device=GPU, dtype=HALF)
        narrow = nn.Linear(4 * width, width, device=GPU, dtype=HALF)
        model.append(nn.Sequential(norm, widen, nn.GELU(), narrow))
    return model


class Trainer:
    """Fused AdamW on batches that a loader's stream makes."""

    def __init__(
        self,
        model: nn.Module,
        width: int,
        around_forward: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.model, self.width, self.around_forward = model, width, around_forward
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.loader = cuda.Stream()

    def load(self, rows: int) -> Tensor:
        compute = cuda.current_stream()
        with cuda.stream(self.loader):
            # The product leaves a temporary behind on this stream, as preprocessing would.
            batch = 1.01 * torch.randn(rows, self.width, device=GPU, dtype=HALF)
        compute.wait_stream(self.loader)
        batch.record_stream(compute)
        return batch

    def forward(self, batch: Tensor) -> Tensor:
        with self.around_forward():
            output: Tensor = self.model(batch)
        return output

    def step(self, rows: int) -> None:
        batch = self.load(rows)
        # A name for the output would keep it alive through the backward pass.
        self.forward(batch).float().square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, batches: Sequence[int]) -> Outcome:
        """The first step loads the libraries, and is not timed."""
        self.step(batches[0])
        cuda.synchronize()
        began = time.perf_counter()
        for rows in batches[1:]:
            self.step(rows)
        cuda.synchronize()
        return Outcome(step_ms=1e3 * (time.perf_counter() - began) / (len(batches) - 1))


class Offloader:
    """Parks the wide activations in pinned memory. They overwrite each other there."""

    def __init__(self, most_rows: int, width: int) -> None:
        self.width, self.compute, self.transfers = width, cuda.current_stream(), cuda.Stream()
        self.pinned = torch.empty(most_rows * width, dtype=HALF, pin_memory=True)

    def hooks(self) -> AbstractContextManager[object]:
        return torch.autograd.graph.saved_tensors_hooks(self.park, self.fetch)

    def park(self, activation: Tensor) -> Tensor:
        if activation.shape[-1] == self.width and activation.numel() >= 8 << 20:
            parked = self.pinned[: activation.numel()].view(activation.shape)
            self.transfers.wait_stream(self.compute)
            with cuda.stream(self.transfers):
                parked.copy_(activation.detach(), non_blocking=True)
            activation.record_stream(self.transfers)
            return parked
        return activation

    def fetch(self, kept: Tensor) -> Tensor:
        if not kept.is_cuda:
            with cuda.stream(self.transfers):
                kept = kept.to(GPU, non_blocking=True)
            self.compute.wait_stream(self.transfers)
            kept.record_stream(self.compute)
        return kept


def late_wait() -> Outcome:
    """A reader that is never declared. Its owner waits for it only after the tensor is dropped.

    PyTorch's allocator keeps the memory for the owner's stream, so the program is right there.
    """
    owner, reader, floats = cuda.Stream(), cuda.Stream(), 128 << 20
    # The first trial loads the kernels, which waits for the device, so it does not count.
    maxima = torch.zeros(1 + LATE_WAIT_TRIALS, device=GPU)
    for trial in range(len(maxima)):
        cuda.empty_cache()
        with cuda.stream(owner):
            source = torch.full([floats], 1.0, device=GPU)
        reader.wait_stream(owner)
        with cuda.stream(reader):
            cuda._sleep(100_000_000)
            maxima[trial] = source.max()
        del source
        bystander = torch.full([floats], 2.0, device=GPU)
        owner.wait_stream(reader)
        cuda.synchronize()
        del bystander
    return Outcome(wrong=sum(value != 1 for value in maxima.tolist()[1:]))


def far_ahead() -> Outcome:
    """Steps that take the device far longer than the host, on batches of many sizes."""
    batches = [random.randrange(4, 24) * 2048 for _ in range(120)]
    return Trainer(feed_forward(2048, 3), 2048).run(batches)


def offload() -> Outcome:
    """A third stream moves activations to the host, and back for the backward pass."""
    batches = [random.randrange(6000, 24_000, 8) for _ in range(40)]
    model = feed_forward(1024, 6)
    return Trainer(model, 1024, Offloader(24_000, 4096).hooks).run(batches)


def sharded() -> Outcome:
    """The first of eight FSDP2 ranks. The process group is a fake that moves no data."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = 8
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = init_device_mesh(GPU.type, (ranks,))
    model = nn.Sequential()
    # Each block is sharded before the next is made, so the whole model never exists.
    for _ in range(16):
        model.append(feed_forward(4096, 1))
        fully_shard(model[-1], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return Trainer(model, 4096).run([4096] * 15)


def growing() -> Outcome:
    """No batch fits the memory of an earlier one."""
    return Trainer(feed_forward(512, 2), 512).run(range(20_000, 140_000, 304))


ALL: dict[str, Callable[[], Outcome]] = {
    "late-wait": late_wait,
    "far-ahead": far_ahead,
    "offload": offload,
    "sharded": sharded,
    "growing": growing,
}
