"""A trainer and a generator with a CUDA graph take turns on a device that holds only one of them.

Each round trains on what was generated, and hands the new weights over. It fails if any result
differs from that of a run with room for both.
"""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import ballast
import torch
import torch.multiprocessing  # It teaches pipes to carry tensors.
from tables import heading, row
from torch import Tensor, nn
from worker import PROCESSES

import pagepool

# 1 GiB of weights. With their gradients and AdamW's state that makes 4, and so does the generator
# with its cache.
WIDTH, LAYERS, ROWS, CACHE_ROWS = 4096, 16, 64, 3 << 16
ROOM = 5 << 30
ROUNDS, TOKENS = 6, 8


class Resident:
    """A way to make room. This one keeps everything on the device."""

    keeps_graphs = True

    def region(self, name: str, discard: bool = False) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def leave(self, name: str, tensors: Iterable[Tensor], discard: bool = False) -> None:
        pass

    def enter(self, name: str) -> None:
        pass


class Regions(Resident):
    def __init__(self) -> None:
        pagepool.torch.install()
        pagepool.keep_backups()

    def region(self, name: str, discard: bool = False) -> contextlib.AbstractContextManager[None]:
        return pagepool.region(name, discard=discard)

    def leave(self, name: str, tensors: Iterable[Tensor], discard: bool = False) -> None:
        pagepool.pause(name)

    def enter(self, name: str) -> None:
        pagepool.resume(name)


class Offload(Resident):
    """PyTorch alone: copies to pinned memory that is kept. Addresses change, so graphs are lost."""

    keeps_graphs = False

    def __init__(self) -> None:
        self.away: dict[str, list[tuple[Tensor, int]]] = {}
        self.pinned: dict[int, Tensor] = {}

    def leave(self, name: str, tensors: Iterable[Tensor], discard: bool = False) -> None:
        self.away[name] = [(tensor, tensor.nbytes) for tensor in tensors]
        for tensor, _ in [] if discard else self.away[name]:
            if id(tensor) not in self.pinned:
                self.pinned[id(tensor)] = torch.empty_like(tensor, device="cpu", pin_memory=True)
            self.pinned[id(tensor)].copy_(tensor.detach(), non_blocking=True)
        torch.cuda.synchronize()
        for tensor, _ in self.away[name]:
            tensor.untyped_storage().resize_(0)

    def enter(self, name: str) -> None:
        for tensor, size in self.away.pop(name, []):
            tensor.untyped_storage().resize_(size)
            if id(tensor) in self.pinned:
                tensor.detach().copy_(self.pinned[id(tensor)], non_blocking=True)


WAYS: dict[str, type[Resident]] = {"resident": Resident, "pagepool": Regions, "offload": Offload}


def network() -> nn.Module:
    layers = [nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(LAYERS)]
    norms = [nn.LayerNorm(WIDTH, elementwise_affine=False) for _ in layers]
    return nn.Sequential(*(each for pair in zip(layers, norms, strict=True) for each in pair))


class Trainer:
    def __init__(self, way: Resident) -> None:
        torch.manual_seed(7)
        self.way = way
        with way.region("weights"):
            self.model = network()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def train(self, rows: Tensor) -> float:
        rows = rows.cuda()
        loss = (self.model(rows) - rows).square().mean()
        loss.backward()
        with self.way.region("state"):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())

    def state(self) -> list[Tensor]:
        return [tensor for state in self.optimizer.state.values() for tensor in state.values()]


class Generator:
    def __init__(self, way: Resident) -> None:
        self.way = way
        with way.region("copy", discard=True):
            self.model = network().requires_grad_(False)
        with way.region("cache", discard=True):
            self.cache = torch.zeros(CACHE_ROWS, WIDTH, device="cuda")
            self.model(self.cache[:ROWS])
            self.graph: torch.cuda.CUDAGraph | None = self.capture()
        self.sleep()

    def capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            latest = self.model(self.cache[:ROWS] + self.cache[-ROWS:])
            self.cache[-ROWS:], self.cache[:ROWS] = self.cache[:ROWS], latest
        return graph

    def receive(self, weights: list[Tensor]) -> None:
        self.way.enter("copy")
        for ours, theirs in zip(self.model.parameters(), weights, strict=True):
            ours.copy_(theirs)
        torch.cuda.synchronize()

    def wake(self) -> None:
        self.way.enter("cache")
        self.graph = self.graph or self.capture()
        torch.cuda.synchronize()

    def generate(self, prompt: Tensor) -> Tensor:
        assert self.graph is not None
        self.cache[:ROWS], self.cache[-ROWS:] = prompt, 0
        for _ in range(TOKENS):
            self.graph.replay()
        return self.cache[:ROWS].cpu()

    def sleep(self) -> None:
        self.graph = self.graph if self.way.keeps_graphs else None
        self.way.leave("copy", self.model.parameters(), discard=True)
        self.way.leave("cache", [self.cache], discard=True)
        torch.cuda.empty_cache()


def set_up(way: str) -> Resident:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return WAYS[way]()


def serve_generator(way: str, pipe: Connection) -> None:
    generator = Generator(set_up(way))
    pipe.send(None)
    while request := pipe.recv():
        answer = getattr(generator, request[0])(*request[1:])
        # The weights are the trainer's again before it hears that they are.
        del request
        pipe.send(answer)


class RemoteGenerator:
    def __init__(self, way: str) -> None:
        self.pipe, theirs = PROCESSES.Pipe()
        PROCESSES.Process(target=serve_generator, args=(way, theirs), daemon=True).start()
        theirs.close()
        self.pipe.recv()

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: object) -> Any:
            self.pipe.send((method, *arguments))
            return self.pipe.recv()

        return call


@dataclasses.dataclass
class Run:
    results: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    to_generator: list[float] = dataclasses.field(default_factory=list)
    to_trainer: list[float] = dataclasses.field(default_factory=list)
    ran_out: bool = False
    card: str = ""


def take_turns(name: str, processes: int, room: int | None, run: Run) -> None:
    way = set_up(name)
    generator = Generator(way) if processes == 1 else RemoteGenerator(name)
    if room:
        ballast.leave_room(room)
    trainer = Trainer(way)
    rows = torch.randn(ROWS, WIDTH)
    for _ in range(ROUNDS):
        loss = trainer.train(rows)
        start = time.perf_counter()
        way.leave("state", trainer.state())
        torch.cuda.empty_cache()
        generator.receive([weight.detach() for weight in trainer.model.parameters()])
        way.leave("weights", trainer.model.parameters())
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        generator.wake()
        run.to_generator.append(time.perf_counter() - start)
        rows = generator.generate(rows)
        start = time.perf_counter()
        generator.sleep()
        way.enter("weights")
        way.enter("state")
        torch.cuda.synchronize()
        run.to_trainer.append(time.perf_counter() - start)
        run.results.append((loss, rows.double().sum().item() + rows[0, 0].item()))


def serve(name: str, processes: int, room: int | None, pipe: Connection) -> None:
    run = Run()
    try:
        take_turns(name, processes, room, run)
    except torch.OutOfMemoryError:
        run.ran_out = True
    pipe.send(dataclasses.replace(run, card=torch.cuda.get_device_name()))


def run_alone(name: str, processes: int, room: int | None) -> Run:
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=serve, args=(name, processes, room, theirs))
    process.start()
    theirs.close()
    run: Run = ours.recv()
    process.join()
    return run


def main() -> None:
    PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])
    heading(
        f"Two sides of 4 GiB in {ROOM >> 30} GiB; the median switch after the first round, in ms",
        "Processes",
        "Results",
        "To the generator",
        "To the trainer",
        "Both in the first round",
    )
    roomy, is_right = run_alone("resident", 1, None), True
    for name, processes in [("resident", 1), *((n, p) for p in (1, 2) for n in list(WAYS)[1:])]:
        run = run_alone(name, processes, ROOM)
        if run.ran_out:
            is_right &= name == "resident"
            row(name, processes, "ran out of memory", "", "", "")
            continue
        is_right &= run.results == roomy.results and name != "resident"
        times = [median(run.to_generator[1:]), median(run.to_trainer[1:])]
        times.append(run.to_generator[0] + run.to_trainer[0])
        verdict = "identical" if run.results == roomy.results else "DIFFERENT"
        row(name, processes, verdict, *(f"{each * 1e3:.0f}" for each in times))
    print("\nOn", roomy.card)
    sys.exit(0 if is_right else "some runs did not end as they should")


if __name__ == "__main__":
    main()
