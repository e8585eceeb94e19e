"""Handing tensors to another process, and taking turns with one, under each allocator.

It needs only PyTorch, and a GPU that nothing else uses.
"""

import argparse
import ctypes
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch
from tables import heading, row
from torch.multiprocessing.reductions import reduce_tensor
from worker import PROCESSES, Job, check_allocator, set_up

ALLOCATORS = ["default", "expandable", "pagepool"]
MIB = 1 << 20
HAND_OVERS, TURNS = 21, 20
TURN_MIB, FREE_MIB = 8 << 10, 11 << 10
# A decoder of 2 GiB in half precision.
WIDTH, INNER, LAYERS, WORDS = 2048, 5504, 20, 16_000

Sent = Iterator[tuple[list[torch.Tensor], int]]


def filled(mib: int, value: int) -> torch.Tensor:
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


def new_tensor() -> Sent:
    for value in range(HAND_OVERS):
        yield [filled(512, value)], value


def after_small_tensors() -> Sent:
    small = [filled(2, 0) for _ in range(300)]
    del small
    yield from new_tensor()


def weights() -> Sent:
    layer = [(WIDTH,)] * 2 + [(WIDTH, WIDTH)] * 4 + [(WIDTH, INNER)] * 3
    shapes = [(WORDS, WIDTH), *layer * LAYERS, (WIDTH,), (WORDS, WIDTH)]
    model = [torch.empty(shape, dtype=torch.half, device="cuda") for shape in shapes]
    for value in range(HAND_OVERS):
        yield [weight.fill_(value) for weight in model], value


WORKLOADS: dict[str, Callable[[], Sent]] = {
    "a new tensor of 512 MiB": new_tensor,
    "the same, after many small ones": after_small_tensors,
    "the weights of a 2 GiB model": weights,
}


def receive(sender: Connection) -> None:
    """Rebuilds the tensors, reads the last element, and drops them before it answers."""
    while message := sender.recv_bytes():
        tensors = [rebuild(*arguments) for rebuild, arguments in pickle.loads(message)]
        last = int(tensors[-1].view(-1)[-1])
        del tensors
        sender.send(last)


def send(workload: str, receiver: Connection) -> list[float]:
    seconds = []
    for tensors, value in WORKLOADS[workload]():
        torch.cuda.synchronize()
        start = time.perf_counter()
        receiver.send_bytes(pickle.dumps([reduce_tensor(tensor) for tensor in tensors]))
        assert receiver.recv() == value
        seconds.append(time.perf_counter() - start)
        del tensors
        torch.cuda.ipc_collect()
    receiver.send_bytes(b"")
    return seconds


def take_turn(empties_cache: bool) -> float | None:
    """The seconds that it takes, or `None` if memory runs out."""
    start = time.perf_counter()
    try:
        [filled(256, 1) for _ in range(TURN_MIB // 256)]
    except torch.OutOfMemoryError:
        return None
    if empties_cache:
        torch.cuda.empty_cache()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def follow(empties_cache: bool, leader: Connection) -> None:
    while leader.recv():
        leader.send(take_turn(empties_cache))


def lead(empties_cache: bool, follower: Connection) -> list[float | None]:
    # The rest of the card goes to the driver's own allocator.
    rest = (torch.cuda.mem_get_info()[0] // (2 * MIB) * 2 - FREE_MIB) * MIB
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(rest)) == 0
    seconds = []
    for _ in range(TURNS):
        seconds.append(take_turn(empties_cache))
        follower.send(True)
        seconds.append(follower.recv())
    follower.send(False)
    return seconds


def play(allocator: str, part: Callable[..., Any], other: Connection, result: Connection) -> None:
    set_up(Job("", allocator))
    int(filled(1, 0)[0])
    check_allocator(allocator)
    other.send("ready")
    other.recv()
    result.send(part(other))


def run_pair(allocator: str, first: Callable[..., Any], second: Callable[..., Any]) -> Any:
    """What `first` gives. Each is called in a process of its own, with a pipe to the other."""
    results, processes = [], []
    for part, other in zip([first, second], PROCESSES.Pipe(), strict=True):
        ours, theirs = PROCESSES.Pipe(duplex=False)
        processes.append(PROCESSES.Process(target=play, args=(allocator, part, other, theirs)))
        processes[-1].start()
        results.append(ours)
        other.close()
        theirs.close()
    for process in processes:
        process.join()
    return results[0].recv()


def hand_overs() -> None:
    heading("Milliseconds for a hand-over: the median, and the first", *ALLOCATORS)
    for workload in WORKLOADS:
        runs = [run_pair(each, functools.partial(send, workload), receive) for each in ALLOCATORS]
        row(workload, *(f"{median(run[1:]) * 1e3:.1f} ({run[0] * 1e3:.0f})" for run in runs))


def turns_under(allocator: str, empties_cache: bool) -> str:
    run = run_pair(allocator, *(functools.partial(part, empties_cache) for part in (lead, follow)))
    done = [seconds * 1e3 for seconds in run if seconds is not None]
    if len(done) < len(run):
        return f"{len(run) - len(done)} of {len(run)} ran out"
    return f"{median(done):.0f} ({max(done):.0f})"


def turns() -> None:
    """The second row is the control: what PyTorch's users do without pagepool."""
    heading("Milliseconds for a turn of 8 GiB, with 11 free: median (longest)", *ALLOCATORS)
    for name, empties_cache in {"unchanged": False, "with `empty_cache`": True}.items():
        row(name, *(turns_under(allocator, empties_cache) for allocator in ALLOCATORS))


if __name__ == "__main__":
    parts = {"hand-overs": hand_overs, "turns": turns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    PROCESSES.set_forkserver_preload(["torch", "pagepool"])
    for name in parser.parse_args().parts:
        parts[name]()
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
