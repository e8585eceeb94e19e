"""The time to get new memory from the driver, under pagepool and under expandable segments.

One tensor takes nearly the whole device, and a loop allocates a tensor and empties the cache. The
loop runs in an empty pool, and beside the weights of a model.
"""

import multiprocessing.forkserver
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch
from tables import heading, row
from worker import PROCESSES, answer_of, check_allocator, choose_allocator

from pagepool._torch.build import built_library

ALLOCATORS = ("pagepool", "expandable")
MIB = 1 << 20
ROUNDS = 3
LOOPS = 30
LOOP_MIB = (16, 256, 4096)
WEIGHTS = [24 * MIB] * 300

Milliseconds = dict[str, float]


def tensor(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def milliseconds(action: Callable[[int], object], size: int) -> float:
    start = time.perf_counter()
    action(size)
    return (time.perf_counter() - start) * 1e3


def allocate_and_empty(size: int) -> None:
    tensor(size)
    torch.cuda.empty_cache()


def loops(where: str) -> Milliseconds:
    return {
        f"{mib:,} MiB and `empty_cache`, {where}": median(
            milliseconds(allocate_and_empty, mib * MIB) for _ in range(LOOPS)
        )
        for mib in LOOP_MIB
    }


def measure(allocator: str, is_whole_device: bool, pipe: Connection) -> None:
    choose_allocator(allocator, "")
    allocate_and_empty(MIB)
    free, _ = torch.cuda.mem_get_info()
    if is_whole_device:
        tensors: list[torch.Tensor] = []
        whole = milliseconds(lambda size: tensors.append(tensor(size)), free // 100 * 95)
        times = {"One tensor of 95% of the device": whole}
    else:
        times = loops("alone")
        tensors = [tensor(size) for size in WEIGHTS]
        times |= loops(f"beside {len(tensors)} weights")
    check_allocator(allocator)
    pipe.send(times)


def in_a_process(allocator: str, is_whole_device: bool) -> Milliseconds:
    answer = answer_of(measure, allocator, is_whole_device, seconds=120)
    if not isinstance(answer, dict):
        raise SystemExit(f"{allocator}: {answer}")
    return answer


def main() -> None:
    folders = [str(Path(__file__).parent), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    PROCESSES.set_forkserver_preload(["worker"])
    multiprocessing.forkserver.ensure_running()
    built_library()
    runs: dict[str, list[Milliseconds]] = {allocator: [] for allocator in ALLOCATORS}
    for _ in range(ROUNDS):
        for allocator in ALLOCATORS:
            runs[allocator].append(in_a_process(allocator, True) | in_a_process(allocator, False))
    heading(f"Milliseconds, the median of {ROUNDS} processes each", *ALLOCATORS)
    for name in runs[ALLOCATORS[0]][0]:
        row(name, *(f"{median(run[name] for run in runs[one]):.2f}" for one in ALLOCATORS))
    print("\nOn", torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
